"""Operations that move, add or drop axes."""

from __future__ import annotations

from collections.abc import Sequence

from nnx_codemod.rules.arrays.call import Call, array, axes_in, is_none, rule
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.spans import blurred, rank, split_span, unknown_shape
from nnx_codemod.symbolic.symbols import ONE, SizeOrOne, Sym, Value, integer
from nnx_codemod.symbolic.values import Shape


def permuted(geometry: Geometry, shape: Shape, order: Sequence[int] | None) -> Shape | None:
    """`None` as the order reverses the axes."""
    if order is None:
        return blurred(shape) if rank(shape) is None else shape[::-1]
    shape = geometry.with_rank(shape, len(order))
    return tuple(shape[axis] for axis in order) if geometry.locate(shape, order) else None


def swapped(geometry: Geometry, shape: Shape, first: int, second: int) -> Shape:
    found = geometry.locate(shape, [first, second])
    if found is None:
        return blurred(shape)
    sizes, (a, b) = list(found[0]), found[1]
    sizes[a], sizes[b] = sizes[b], sizes[a]
    return tuple(sizes)


def inserted(geometry: Geometry, shape: Shape, axis: int, size: Sym) -> Shape | None:
    """`shape` with a new axis, whose position counts in the result."""
    if axis in (0, -1):
        return (size, *shape) if axis == 0 else (*shape, size)
    found = geometry.locate(shape, [axis - 1 if axis > 0 else axis + 1])
    if found is None:
        if size != ONE or axis < 0:
            return blurred((*shape, size))
        last = geometry.dim(shape, -1)
        return blurred((*shape, last if isinstance(last, SizeOrOne) else SizeOrOne(size=last)), keep=1)
    shape, (neighbour,) = found
    at = neighbour + (axis > 0)
    return (*shape[:at], size, *shape[at:])


def removed(geometry: Geometry, shape: Shape, axes: Sequence[int]) -> Shape | None:
    assumed = len(geometry.pooled)
    found = geometry.locate_pooled(shape, axes)
    if found and len(geometry.pooled) > assumed:  # nothing but the last size may rest on that
        return (*unknown_shape(), found[0][-1])
    return found and tuple(size for i, size in enumerate(found[0]) if i not in found[1])


def _transposed(call: Call, order: Value | None) -> Value:
    axes = axes_in((), order)
    if axes is None and not is_none(order):
        return array(blurred(call.shape()))
    return array(permuted(call.geometry, call.shape(), axes))


rule(numpy="transpose permute_dims", lax="transpose")(
    lambda call: _transposed(call, call.get(1, "axes", "permutation"))
)
rule(method="transpose")(lambda call: _transposed(call, call.rest(1)))
rule(numpy="matrix_transpose")(lambda call: array(swapped(call.geometry, call.shape(), -1, -2)))


@rule(numpy="swapaxes", method="swapaxes")
def _swapaxes(call: Call) -> Value:
    first, second = call.axis(1, None, "axis1"), call.axis(2, None, "axis2")
    if first is None or second is None:
        return array(blurred(call.shape()))
    return array(swapped(call.geometry, call.shape(), first, second))


@rule(numpy="moveaxis")
def _moveaxis(call: Call) -> Value:
    shape = call.shape()
    sources, targets = axes_in(shape, call.get(1, "source")), axes_in(shape, call.get(2, "destination"))
    found = call.geometry.locate(shape, sources + targets) if sources and targets else None
    if found is None or sources is None:
        return array(blurred(shape))
    shape, moved, places = found[0], found[1][: len(sources)], found[1][len(sources) :]
    sizes = [size for i, size in enumerate(shape) if i not in moved]
    for place, source in sorted(zip(places, moved)):
        sizes.insert(place, shape[source])
    # A move across the span shifts it, which is right only while each position stays on its own side.
    at, old = len(split_span(tuple(sizes))[0]), len(split_span(shape)[0])
    is_valid = rank(shape) is not None or all((place < at) == (place < old) for place in places)
    return array(tuple(sizes) if is_valid else blurred(shape))


@rule(numpy="expand_dims", lax="expand_dims")
def _expand_dims(call: Call) -> Value | None:
    axes = axes_in((), call.get(1, "axis", "dimensions"))
    value = call.get(0, "a", "array")
    if axes is None or isinstance(value, Sym):
        return None
    shape: Shape | None = call.geometry.of(value)
    if shape is not None and rank(shape) is not None:
        axes = [axis % (len(shape) + len(axes)) for axis in axes]
    if axes and min(axes) < 0 <= max(axes) and sorted(axes) != [-1, 0]:
        return None
    for axis in sorted(axes, key=abs):
        shape = None if shape is None else inserted(call.geometry, shape, axis, ONE)
    return array(shape)


@rule(numpy="squeeze", lax="squeeze", method="squeeze")
def _squeeze(call: Call) -> Value:
    shape, value = call.shape(), call.get(1, "axis", "dimensions")
    if not is_none(value):
        axes = axes_in(shape, value)
        return array(None if axes is None else removed(call.geometry, shape, axes))
    if all(integer(size) is not None for size in shape):
        return array(tuple(size for size in shape if integer(size) != 1))
    # Any size that is not a constant may be one, and then goes.
    kept: Shape = ()
    while shape and integer(shape[-1]) is not None:
        shape, kept = shape[:-1], kept if integer(shape[-1]) == 1 else (shape[-1], *kept)
    return array((*array(None).shape, *kept))
