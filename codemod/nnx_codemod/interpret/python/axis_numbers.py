"""Axes that a method counts from the front, though only their distance from the back is known."""

from __future__ import annotations

from dataclasses import dataclass

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.symbols import Const, Sym, Value
from nnx_codemod.symbolic.values import Opaque, Seq


@dataclass(frozen=True, eq=False, kw_only=True)
class AxisNumber(Opaque):
    """`rank + from_back`. It has no code, so that `__init__` never asks for a whole shape to compute it."""

    rank: Sym
    from_back: int


def as_index(m: Machine, sizes: Seq, key: Value) -> Value:
    """`key` as a constant, if it is such a number and `sizes` has that rank."""
    if isinstance(key, AxisNumber) and all(isinstance(size, Sym) for size in sizes.items):
        if arithmetic.same(m.geometry.length(m.geometry.sizes(sizes)), key.rank):
            return Const(key.from_back)
    return key
