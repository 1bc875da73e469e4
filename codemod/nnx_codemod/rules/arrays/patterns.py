"""The pattern language of `einops`."""

from __future__ import annotations

import re

from nnx_codemod.rules.arrays.call import Call, array, rule, string
from nnx_codemod.rules.arrays.joining import stacked
from nnx_codemod.rules.arrays.products import DOTS, contracted, matched
from nnx_codemod.rules.arrays.reshape import quotient
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.spans import chain
from nnx_codemod.symbolic.symbols import Const, Value
from nnx_codemod.symbolic.values import Seq, Shape, as_size

_NAME = r"\.\.\.|\w+"


def _groups(side: str) -> list[str | list[str]]:
    """One entry for each axis: a name, or the names in a pair of brackets."""
    tokens = re.findall(rf"\([^)]*\)|{_NAME}", side)
    return [re.findall(_NAME, token) if token.startswith("(") else token for token in tokens]


@rule(einops="rearrange repeat reduce")
def _rearrange(call: Call) -> Value | None:
    pattern, tensor, geometry = string(call.get(1, "pattern")), call.get(0, "tensor"), call.geometry
    if pattern is None or pattern.count("->") != 1:
        return None
    source = array(stacked(geometry, tensor, 0)).shape if isinstance(tensor, Seq) else call.shape()
    before, after = map(_groups, pattern.split("->"))
    sizes: dict[str, Shape] = {number: (Const(int(number)),) for number in re.findall(r"\b\d+\b", pattern)}
    sizes |= {name: (as_size(value),) for name, value in call.keywords.items()}
    for group, part in zip(before, matched(geometry, source, before)):
        names = [group] if isinstance(group, str) else group
        missing = [name for name in names if name not in sizes]
        if len(missing) > 1:
            return None
        if missing:
            given = tuple(sizes[name][0] for name in names if name in sizes)
            sizes[missing[0]] = (quotient(geometry, part, given),) if given else part
    parts = []
    for group in after:
        names = [group] if isinstance(group, str) else group
        if not set(names) <= set(sizes):
            return None
        is_spread = group == DOTS
        parts.append(
            sizes[DOTS] if is_spread else (arithmetic.multiply(*(geometry.size(sizes[n]) for n in names)),)
        )
    return array(chain(*parts))


@rule(einops="einsum")
def _einsum(call: Call) -> Value | None:
    pattern = string(call.args[-1]) if call.args else None
    if pattern is None or pattern.count("->") != 1:
        return None
    left, right = pattern.split("->")
    inputs = [re.findall(_NAME, term) for term in left.split(",")]
    shapes = [call.geometry.of_array(arg) for arg in call.args[:-1]]
    return array(contracted(call.geometry, inputs, re.findall(_NAME, right), shapes))
