"""The shapes that array operations give."""

from __future__ import annotations

import ast

from nnx_codemod.analysis.geometry import Geometry
from nnx_codemod.analysis.symbols import Sym, Value
from nnx_codemod.analysis.values import Array, Opaque
from nnx_codemod.rules.arrays.call import Rule


def function_rule(dotted: str) -> Rule | None:
    """The rule for a library function, by its canonical dotted name."""
    return None


def method_rule(name: str) -> Rule | None:
    return None


def attribute(geometry: Geometry, array: Value, name: str) -> Value | None:
    """`array.shape`, `.ndim`, `.size`, `.T`, `.real` and the like."""
    return None


def operator(geometry: Geometry, op: ast.operator | ast.cmpop, left: Value, right: Value) -> Value:
    return Array(
        geometry.broadcast(geometry.of(left), geometry.of(right), is_sum=isinstance(op, ast.Add | ast.Sub))
    )


class Slice(Value):
    def __init__(self, start: Value | None, stop: Value | None, step: Value | None):
        self.start, self.stop, self.step = start, stop, step


def index(geometry: Geometry, array: Value, key: Value) -> Value:
    """`array[key]`. Several indices come as a `Seq`; `...` and `None` come as `Const`."""
    return Opaque()


def keeps_shape(dotted: str) -> bool:
    """Whether the function, called on one array, returns one of the same shape."""
    return False
