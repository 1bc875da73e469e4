"""Reshaping, and the size that a `-1` stands for."""

from __future__ import annotations

from nnx_codemod.rules.arrays.call import Call, array, rule
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import is_unknown, leaves
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.spans import chain, root_of, write_out
from nnx_codemod.symbolic.symbols import (
    Axis,
    Cond,
    Const,
    Op,
    Resized,
    Span,
    Sym,
    Unknown,
    Value,
    definition_of,
    integer,
    rewrite,
    walk,
)
from nnx_codemod.symbolic.values import Array, Choice, Shape


def reshaped(geometry: Geometry, source: Shape, target: Shape) -> Shape:
    sizes = list(target)
    for at, size in enumerate(target):
        if integer(size) == -1:
            sizes[at] = quotient(geometry, source, target[:at] + target[at + 1 :])
        elif _may_be_inferred(size):
            sizes[at] = Unknown()
    return tuple(sizes)


def _may_be_inferred(size: Sym) -> bool:
    size = definition_of(size)
    if isinstance(size, Cond):
        return _may_be_inferred(size.then) or _may_be_inferred(size.otherwise)
    if isinstance(size, Op) and size.name in ("or", "and"):
        return any(map(_may_be_inferred, size.args))
    return integer(size) == -1


def quotient(geometry: Geometry, source: Shape, divisors: Shape) -> Sym:
    """The number of elements of `source` over that of `divisors`."""
    above, below = list(source), []
    # Cancelling whole sizes first keeps the author's names in what remains.
    for divisor in divisors:
        match = next((i for i, size in enumerate(above) if _is_same(size, divisor)), None)
        if match is None:
            below.append(divisor)
        else:
            del above[match]
    factors = [geometry.size((size,)) for size in (*above, *below)]
    candidates = []
    for forms in (factors, [arithmetic.canonical(factor) for factor in factors]):
        forms = _in_common_terms(geometry, forms)
        total = arithmetic.multiply(*forms[: len(above)])
        candidates.append(arithmetic.divide_exactly(total, forms[len(above) :]))
    return min(candidates, key=lambda size: (is_unknown(size), sum(1 for _ in walk(size))))


def _is_same(left: Sym, right: Sym) -> bool:
    return any(
        arithmetic.same(a, b) for a in arithmetic.alternatives(left) for b in arithmetic.alternatives(right)
    )


def _in_common_terms(geometry: Geometry, factors: list[Sym]) -> list[Sym]:
    """The factors with all spans of one shape cut at the same axes, and one spelling for each axis."""
    depths: dict[Sym, tuple[int, int]] = {}
    for part in (part for factor in factors for part in leaves(factor)):
        if isinstance(part, Span | Axis):
            front, back = depths.get(root_of(part.base), (0, 0))
            if isinstance(part, Span):
                front, back = max(front, part.front), max(back, part.back)
            else:
                front, back = max(front, part.index + 1), max(back, -part.index)
            depths[root_of(part.base)] = front, back

    def respell(part: Sym) -> Sym | None:
        if isinstance(part, Axis) and (total := geometry.ranks.get(part.base)):
            return Axis(part.base, -1 if part.index in (-1, total - 1) else part.index % total)
        if isinstance(part, Op) and part.name == "prod" and isinstance(span := part.args[0], Span):
            root = root_of(span.base)
            if root in geometry.ranks:
                return geometry.size(geometry.expand((span,)))
            front, back = depths.get(root, (span.front, span.back))
            if front and back and front + back > geometry.lowest_ranks.get(root, 0):
                return part  # the two ends might overlap
            return geometry.size(write_out((span,), front - span.front, back - span.back))
        return part if isinstance(part, Resized) and not isinstance(part.base, Axis) else None

    return [rewrite(factor, respell) for factor in factors]


def _reshape(geometry: Geometry, source: Shape, target: Value | None) -> Shape:
    if isinstance(target, Choice):
        arms = (_reshape(geometry, source, arm) for arm in (target.then, target.otherwise))
        return geometry.join(target.test, *arms)
    return reshaped(geometry, source, geometry.sizes(target))


@rule(numpy="reshape", lax="reshape")
def _function(call: Call) -> Value:
    return Array(_reshape(call.geometry, call.shape(), call.get(1, "shape", "newshape", "new_sizes")))


@rule(method="reshape")
def _method(call: Call) -> Value:
    return Array(_reshape(call.geometry, call.shape(), call.rest(1, "shape")))


@rule(numpy="ravel", method="ravel flatten")
def _ravel(call: Call) -> Value:
    return Array(reshaped(call.geometry, call.shape(), (Const(-1),)))


@rule(lax="collapse")
def _collapse(call: Call) -> Value:
    shape, start, stop = call.shape(), call.axis(1, None, "start_dimension"), call.get(2, "stop_dimension")
    geometry, end = call.geometry, integer(stop)
    if start is None or (stop is not None and end is None):
        return array(None)
    parts = geometry.slice(shape, 0, start), geometry.slice(shape, start, end)
    rest = () if end is None else geometry.slice(shape, end, None)
    return Array(chain(parts[0], (geometry.size(parts[1]),), rest))
