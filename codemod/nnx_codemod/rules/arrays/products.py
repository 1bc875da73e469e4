"""Matrix products and `einsum`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nnx_codemod.rules.arrays.call import Call, array, axes_in, items, rule, string
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.spans import chain, opened, rank, unknown_shape
from nnx_codemod.symbolic.symbols import Sym, Unknown, Value, integer
from nnx_codemod.symbolic.values import Array, Shape

DOTS = "..."


def matched(geometry: Geometry, shape: Shape, labels: Sequence[object]) -> list[Shape]:
    """For each label its one size, and for `DOTS` all those that it stands for."""
    if DOTS not in labels:
        return [(size,) for size in geometry.with_rank(geometry.expand(shape), len(labels))]
    front = labels.index(DOTS)
    back = len(labels) - front - 1
    geometry.at_least(shape, front + back)
    axes = [*range(front), *range(-back, 0)]
    found = geometry.locate(shape, axes)
    if found:
        shape = found[0]
    elif back:
        shape = (
            *(Unknown() for _ in range(front)),
            *unknown_shape(),
            *(geometry.dim(shape, i) for i in range(-back, 0)),
        )
    else:
        shape = opened(shape, front)
    end = len(shape) - back
    return [*((size,) for size in shape[:front]), shape[front:end], *((size,) for size in shape[end:])]


def contracted(
    geometry: Geometry, inputs: Sequence[Sequence[str]], output: Sequence[str], shapes: Sequence[Shape]
) -> Shape | None:
    if len(inputs) != len(shapes) or any(labels.count(DOTS) > 1 for labels in inputs):
        return None
    sizes: dict[str, Shape] = {DOTS: ()}
    for labels, shape in zip(inputs, shapes):
        for label, part in zip(labels, matched(geometry, shape, labels)):
            sizes[label] = geometry.broadcast(sizes.get(label, ()), part, is_sum=True)
    return chain(*(sizes[label] for label in output)) if set(output) <= set(sizes) else None


def einsum_shape(geometry: Geometry, spec: str, shapes: Sequence[Shape]) -> Shape | None:
    left, arrow, right = spec.partition("->")
    *inputs, output = (re.findall(r"\.\.\.|\w", term) for term in (*left.split(","), right))
    if not arrow:
        letters = [label for labels in inputs for label in labels if label != DOTS]
        output = [DOTS, *sorted(label for label in letters if letters.count(label) == 1)]
    return contracted(geometry, inputs, output, shapes)


@rule(numpy="einsum")
def _einsum(call: Call) -> Value | None:
    spec = string(call.get(0))
    shapes = [call.geometry.of_array(arg) for arg in call.args[1:]]
    return None if spec is None else array(einsum_shape(call.geometry, spec, shapes))


def _without(geometry: Geometry, shape: Shape, axes: Sequence[int]) -> tuple[Shape, list[Sym]] | None:
    """The other sizes, and those at `axes`."""
    found = geometry.locate(shape, axes)
    return found and (
        tuple(s for i, s in enumerate(found[0]) if i not in found[1]),
        [found[0][i] for i in found[1]],
    )


def matmul_shape(geometry: Geometry, left: Shape, right: Shape) -> Shape | None:
    if rank(right) == 1:
        return einsum_shape(geometry, "...k,k->...", [left, right])
    if geometry.lowest_rank(right) < 2:  # it may be a vector
        return None
    if rank(left) == 1:
        return einsum_shape(geometry, "k,...kn->...n", [left, right])
    if rank(right) == 2:
        return einsum_shape(geometry, "...k,kn->...n", [left, right])
    if geometry.lowest_rank(left) < 2:
        return (*unknown_shape(), geometry.dim(right, -1))
    return einsum_shape(geometry, "...mk,...kn->...mn", [left, right])


@rule(numpy="matmul", lax="batch_matmul")
def _matmul(call: Call) -> Value:
    return array(matmul_shape(call.geometry, call.shape(), call.shape(1, "b")))


@rule(numpy="dot", method="dot", lax="dot")
def _dot(call: Call) -> Value | None:
    if "dimension_numbers" in call.keywords:
        return _dot_general(call)
    geometry, left, right = call.geometry, call.shape(0, "a", "lhs"), call.shape(1, "b", "rhs")
    if not left or not right:
        return Array(left or right)
    if rank(right) != 1 and geometry.lowest_rank(right) < 2:
        return None
    return _paired(geometry, left, right, [-1], [-1 if rank(right) == 1 else -2])


def _paired(
    geometry: Geometry, left: Shape, right: Shape, left_axes: list[int], right_axes: list[int], batch: int = 0
) -> Value:
    """A product over pairs of axes, of which the first `batch` pairs are kept."""
    first, second = _without(geometry, left, left_axes), _without(geometry, right, right_axes)
    if first and second:
        return Array(chain(tuple(first[1][:batch]), first[0], second[0]))
    return array(chain(unknown_shape(), second[0]) if second else None)


@rule(numpy="tensordot")
def _tensordot(call: Call) -> Value | None:
    axes, shapes = call.get(2, "axes"), (call.shape(), call.shape(1, "b"))
    count = 2 if axes is None else integer(axes)
    pair = (
        list(map(axes_in, shapes, items(axes) or ()))
        if count is None
        else [[*range(-count, 0)], [*range(count)]]
    )
    if len(pair) != 2 or pair[0] is None or pair[1] is None:
        return None
    return _paired(call.geometry, *shapes, pair[0], pair[1])


@rule(lax="dot_general")
def _dot_general(call: Call) -> Value | None:
    left, right = call.shape(0, "lhs"), call.shape(1, "rhs")
    pairs = items(call.get(2, "dimension_numbers")) or ()
    numbers = [axes for pair in pairs for axes in map(axes_in, (left, right), items(pair) or ())]
    known = [axes for axes in numbers if axes is not None]
    if len(known) != 4:
        return None
    return _paired(call.geometry, left, right, known[2] + known[0], known[3] + known[1], len(known[2]))


@rule(numpy="outer")
def _outer(call: Call) -> Value:
    return Array((call.geometry.size(call.shape()), call.geometry.size(call.shape(1, "b"))))


@rule(numpy="kron")
def _kron(call: Call) -> Value | None:
    left, right = call.shape(), call.shape(1, "b")
    is_plain = rank(left) is not None and rank(left) == rank(right)
    return Array(tuple(map(arithmetic.multiply, left, right))) if is_plain else None
