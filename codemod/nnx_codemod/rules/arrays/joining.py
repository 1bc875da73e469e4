"""Joining, splitting, repeating and padding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from nnx_codemod.rules.arrays.axes import inserted, removed
from nnx_codemod.rules.arrays.call import Call, array, axis_in, is_none, items, rule
from nnx_codemod.rules.arrays.indexing import Slice, sliced
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import is_unknown, leaves
from nnx_codemod.symbolic.geometry import Geometry, is_integer
from nnx_codemod.symbolic.spans import blurred, rank, tail_length, unknown_shape
from nnx_codemod.symbolic.symbols import (
    ONE,
    Const,
    Op,
    Query,
    Span,
    Sym,
    Unknown,
    Value,
    Var,
    constant,
    integer,
    walk,
)
from nnx_codemod.symbolic.values import Array, Choice, Each, Rest, Seq, Shape, as_sequence, as_size

_MOST_PARTS = 64


def best(sizes: list[Sym]) -> Sym:
    """Of sizes that must be equal, the one that asks least of `__init__`."""

    def cost(size: Sym) -> tuple[bool, int]:
        return is_unknown(size), len({part for part in leaves(size) if isinstance(part, Query)})

    return min(sizes, key=cost)


def _same_rank(geometry: Geometry, shapes: list[Shape]) -> list[Shape]:
    """Shapes that must have one rank, with what each of them shows of it."""
    known = next((len(shape) for shape in shapes if rank(shape) is not None), None)
    if known is not None:
        return [geometry.with_rank(geometry.expand(shape), known) for shape in shapes]
    lowest = max(map(geometry.lowest_rank, shapes))
    for shape in shapes:
        geometry.at_least(shape, lowest)
    return shapes


def common(geometry: Geometry, shapes: list[Shape]) -> Shape:
    """One shape for several that must be equal."""

    def merge(left: Shape, right: Shape) -> Shape:
        if left == right:
            return left
        left, right = geometry.aligned(left, right)
        count = min(tail_length(left), tail_length(right))
        tail = tuple(best([left[-i], right[-i]]) for i in range(count, 0, -1))
        head = min(
            left[: len(left) - count],
            right[: len(right) - count],
            key=lambda s: (not count and not tail_length(s), any(map(is_unknown, s))),
        )
        return (*head, *tail)

    return reduce(merge, _same_rank(geometry, shapes))


def _member_shapes(geometry: Geometry, parts: Seq) -> list[Shape]:
    """The shapes of the arrays in a list. What depends on a loop's variables is left out."""
    shapes = []
    for item in parts.items:
        if isinstance(item, Each):
            # The loop may never run, so its arrays only speak when no other does.
            if len(parts.items) == 1:
                shape = geometry.of(item.item)
                shapes.append(tuple(map(_outside_loop, shape)))
        elif not isinstance(item, Rest | Span):
            shapes.append(
                geometry.of(item) if not isinstance(item, Sym) or constant(item) else unknown_shape()
            )
    return shapes or [unknown_shape()]


def _outside_loop(size: Sym) -> Sym:
    if any(isinstance(part, Var) for part in walk(size)):
        return Span(Unknown()) if isinstance(size, Span) else Unknown()
    return size


def _with_first_width(geometry: Geometry, shape: Shape, parts: Seq) -> Shape:
    if parts.widths is None:
        return shape
    first = Op("[]", (parts.widths, Const(0)))
    return geometry.changed(shape, -1, lambda size: first if is_unknown(size) else size)


def _over_lists(geometry: Geometry, value: Value | None, join: Callable[[Seq], Shape | None]) -> Shape:
    value = value and as_sequence(value)
    if isinstance(value, Choice):
        return geometry.join(
            value.test, *(_over_lists(geometry, arm, join) for arm in (value.then, value.otherwise))
        )
    shape = join(value) if isinstance(value, Seq) and value.items else None
    return unknown_shape() if shape is None else shape


def concatenated(geometry: Geometry, parts: Seq, axis: int | None) -> Shape | None:
    shapes = _same_rank(geometry, _member_shapes(geometry, parts))
    found = [None if axis is None else geometry.locate(s, [axis]) for s in shapes]
    located = [(shape, at) for shape, (at,) in filter(None, found)]
    if axis is None or len(located) < len(shapes):
        return blurred(shapes[0])
    is_last = [at == len(shape) - 1 for shape, at in located]
    if parts.is_fixed:
        total = arithmetic.add(*(shape[at] for shape, at in located))
    else:
        total = Op("sum", (parts.widths,)) if parts.widths is not None and all(is_last) else Unknown()
    if all(is_last):
        return (*common(geometry, [shape[:-1] for shape, _ in located]), total)
    shape = common(geometry, [(*shape[:at], total, *shape[at + 1 :]) for shape, at in located])
    return _with_first_width(geometry, shape, parts)


def stacked(geometry: Geometry, parts: Seq, axis: int | None) -> Shape | None:
    if axis is None or not parts.items:
        return None
    count = (
        Const(len(parts.items))
        if parts.is_fixed
        else Op("len", (parts.widths,)) if parts.widths else Unknown()
    )
    if all(isinstance(item, Sym) and not isinstance(item, Span) and is_integer(item) for item in parts.items):
        return (count,)
    shape = _with_first_width(geometry, common(geometry, _member_shapes(geometry, parts)), parts)
    return inserted(geometry, shape, axis, count)


@rule(numpy="concatenate concat", lax="concatenate")
def _concatenate(call: Call) -> Value:
    given = call.get(1, "axis", "dimension")

    def join(parts: Seq) -> Shape | None:
        axis = 0 if given is None else axis_in(_member_shapes(call.geometry, parts)[0], given)
        return concatenated(call.geometry, parts, axis)

    if (
        isinstance(stack := call.get(0, "arrays"), Array)
        and (axis := integer(given)) is not None
        and axis < 0
    ):
        count, shape = call.geometry.dim(stack.shape, 0), removed(call.geometry, call.shape(), [0])
        return array(shape and call.geometry.changed(shape, axis, lambda n: arithmetic.multiply(count, n)))
    return Array(_over_lists(call.geometry, call.get(0, "arrays", "operands"), join))


@rule(numpy="append")
def _append(call: Call) -> Value | None:
    first, second, axis = call.get(0, "arr"), call.get(1, "values"), call.axis(2, None)
    if first is None or second is None or axis is None:
        return None
    return array(concatenated(call.geometry, Seq((first, second)), axis))


@rule(numpy="stack")
def _stack(call: Call) -> Value:
    axis = integer(call.get(1, "axis") or Const(0))
    return Array(
        _over_lists(call.geometry, call.get(0, "arrays"), lambda parts: stacked(call.geometry, parts, axis))
    )


def _lowest_and_known(geometry: Geometry, parts: Seq) -> tuple[int, set[int | None]]:
    shapes = _member_shapes(geometry, parts)
    return min(map(geometry.lowest_rank, shapes)), set(map(rank, shapes))


@rule(numpy="hstack")
def _hstack(call: Call) -> Value:
    def join(parts: Seq) -> Shape | None:
        lowest, ranks = _lowest_and_known(call.geometry, parts)
        return (
            concatenated(call.geometry, parts, 0 if ranks == {1} else 1)
            if ranks == {1} or lowest > 1
            else None
        )

    return Array(_over_lists(call.geometry, call.get(0, "tup"), join))


@rule(numpy="vstack")
def _vstack(call: Call) -> Value:
    def join(parts: Seq) -> Shape | None:
        lowest, ranks = _lowest_and_known(call.geometry, parts)
        if ranks == {1} or lowest > 1:
            return (stacked if ranks == {1} else concatenated)(call.geometry, parts, 0)
        return (
            (*unknown_shape(), call.geometry.dim(_member_shapes(call.geometry, parts)[0], -1))
            if lowest
            else None
        )

    return Array(_over_lists(call.geometry, call.get(0, "tup"), join))


@rule(numpy="split")
def _split(call: Call) -> Value:
    geometry, shape, sections = call.geometry, call.shape(), call.get(1, "indices_or_sections")
    axis = call.axis(2, 0)

    def part(change: Callable[[Sym], Sym]) -> Array:
        return Array(geometry.changed(shape, axis, change))

    if (cuts := items(sections)) is not None:
        bounds = [Slice(start, stop, None) for start, stop in zip((None, *cuts), (*cuts, None))]
        return Seq(tuple(part(partial(sliced, bounds=b)) for b in bounds), "list")
    if not isinstance(sections, Sym) or not is_integer(sections):
        return Seq((Rest(),), "list")
    each = part(lambda size: arithmetic.divide_exactly(size, [sections]))
    if (count := integer(sections)) is not None and count <= _MOST_PARTS:
        return Seq((each,) * count, "list")
    width = geometry.dim(each.shape, -1)
    widths = None if is_unknown(width) else Op("*", (Op("list", (width,)), sections))
    return Seq((Rest(),), "list", widths)


@rule(numpy="array_split")
def _array_split(call: Call) -> Value | None:
    sections = call.get(1, "indices_or_sections")
    if items(sections) is not None:
        return _split(call)
    count = integer(sections)
    if count is None or not 0 < count <= _MOST_PARTS:
        return None

    def part(extra: int) -> Array:
        def share(size: Sym) -> Sym:
            return arithmetic.floor_divide(arithmetic.add(size, Const(extra)), Const(count))

        return Array(call.geometry.changed(call.shape(), call.axis(2, 0), share))

    return Seq(tuple(map(part, reversed(range(count)))), "list")


@rule(numpy="unstack")
def _unstack(call: Call) -> Value | None:
    shape, axis = call.shape(), call.axis(-1, 0)
    count = None if axis is None else integer(call.geometry.dim(shape, axis))
    if axis is None or count is None or count > _MOST_PARTS:
        return None
    return Seq((array(removed(call.geometry, shape, [axis])),) * count)


@rule(numpy="tile")
def _tile(call: Call) -> Value:
    geometry, shape, counts = call.geometry, call.shape(), call.geometry.sizes(call.get(1, "reps"))
    if rank(shape) is not None and rank(counts) is not None:
        shape = (*(ONE,) * (len(counts) - len(shape)), *shape)
    is_covered = rank(counts) is not None and geometry.lowest_rank(shape) >= len(counts)
    depth = len(counts) if is_covered else min(tail_length(counts), max(geometry.lowest_rank(shape), 1))
    found = geometry.locate(shape, [-depth]) if depth else None
    if found is None:
        return array(None)
    shape, (at,) = found
    tail = tuple(map(arithmetic.multiply, shape[at:], counts[-depth:]))
    result = (*(shape[:at] if is_covered or len(counts) == 1 else unknown_shape()), *tail)
    geometry.at_least(result, geometry.lowest_rank(counts))
    return Array(result)


@rule(numpy="repeat", method="repeat")
def _repeat(call: Call) -> Value:
    shape, count, axis = call.shape(), call.get(1, "repeats"), call.axis(2, None)
    if is_none(call.get(2, "axis")):
        shape, axis = (call.geometry.size(shape),), 0
    total = call.keywords.get("total_repeat_length")

    def repeated(size: Sym) -> Sym:
        if not is_none(total):
            return as_size(total)
        return (
            arithmetic.multiply(size, count) if isinstance(count, Sym) and items(count) is None else Unknown()
        )

    return Array(call.geometry.changed(shape, axis, repeated))


def _padded(size: Sym, widths: Value | None) -> Sym:
    pair = items(widths)
    if pair is None or len(pair) not in (1, 2):
        return Unknown()
    return arithmetic.add(size, as_size(pair[0]), as_size(pair[-1]))


@rule(numpy="pad")
def _pad(call: Call) -> Value:
    geometry, shape, widths = call.geometry, call.shape(), call.get(1, "pad_width")
    widths = widths and as_sequence(widths)
    pairs = items(widths)
    if pairs is not None and len(pairs) > 1 and (len(pairs) > 2 or any(items(p) is not None for p in pairs)):
        return Array(tuple(map(_padded, geometry.with_rank(shape, len(pairs)), pairs)))
    if isinstance(widths, Seq) and pairs is None:  # such as `[(0, 0)] * (x.ndim - 1) + [(0, extra)]`
        pair, exact = widths.items[-1], False
    elif isinstance(widths, Sym) and is_integer(widths):
        pair, exact = Seq((widths,)), True
    elif pairs and all(isinstance(p, Sym) and is_integer(p) for p in pairs):
        pair, exact = Seq(pairs), True
    else:
        return Array(blurred(shape))
    if exact and rank(shape) is not None:
        return Array(tuple(_padded(size, pair) for size in shape))
    return Array(blurred(geometry.changed(shape, -1, lambda size: _padded(size, pair)), keep=1))
