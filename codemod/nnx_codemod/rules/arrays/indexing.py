"""Subscripts, and the functions that pick parts of an array."""

from __future__ import annotations

from dataclasses import dataclass

from nnx_codemod.rules.arrays.axes import removed
from nnx_codemod.rules.arrays.call import Call, array, flag, is_none, rule, string
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.geometry import Geometry, is_integer
from nnx_codemod.symbolic.spans import blurred, chain, opened, rank, unknown_shape
from nnx_codemod.symbolic.symbols import (
    ONE,
    Const,
    Op,
    Query,
    Sym,
    Unknown,
    Value,
    Var,
    constant,
    definition_of,
    integer,
)
from nnx_codemod.symbolic.values import Array, Choice, Opaque, Seq, Shape, as_sequence, as_size

#: The methods of `x.at[...]`.
UPDATES = frozenset(
    ["add", "apply", "divide", "get", "max", "min", "mul", "multiply", "power", "set", "subtract"]
)


@dataclass(frozen=True)
class Slice(Value):
    start: Value | None
    stop: Value | None
    step: Value | None

    @property
    def is_whole(self) -> bool:
        return (
            is_none(self.start)
            and is_none(self.stop)
            and (is_none(self.step) or integer(self.step) in (1, -1))
        )


@dataclass(frozen=True)
class At(Value):
    """`array.at`, or with a key `array.at[key]`."""

    array: Value
    key: Value | None = None

    def result(self, geometry: Geometry, method: str) -> Value:
        if method == "get" and self.key is not None:
            return index(geometry, self.array, self.key)
        return Array(geometry.of_array(self.array))


def _position(bound: Value | None, size: Sym) -> Sym | None:
    """Where a slice's bound falls. Python clips it to the axis."""
    place = as_size(bound)
    if arithmetic.is_negative(place):
        return arithmetic.subtract(size, arithmetic.smaller(arithmetic.multiply(Const(-1), place), size))
    # A difference may be negative, and then counts from the end.
    is_natural = not arithmetic.has_mixed_signs(place) or arithmetic.at_most(Const(0), place)
    return arithmetic.smaller(place, size) if is_natural else None


def sliced(size: Sym, bounds: Slice) -> Sym:
    """The length of a slice of an axis."""
    if bounds.is_whole:
        return size
    given = (bounds.start, bounds.stop, bounds.step)
    if (length := integer(size)) is not None and all(is_none(v) or integer(v) for v in given):
        return Const(len(range(length)[slice(*map(integer, given))]))
    step = ONE if is_none(bounds.step) else as_size(bounds.step)
    start = Const(0) if is_none(bounds.start) else _position(bounds.start, size)
    stop = size if is_none(bounds.stop) else _position(bounds.stop, size)
    if start is None or stop is None or arithmetic.is_negative(step):
        return Unknown()
    extent = arithmetic.subtract(stop, start)
    if not (is_none(bounds.start) or is_none(bounds.stop) or _is_ordered(bounds)):
        extent = extent if arithmetic.at_most(start, stop) else Op("max", (extent, Const(0)))
    return arithmetic.floor_divide(arithmetic.add(extent, step, Const(-1)), step)


def _is_ordered(bounds: Slice) -> bool:
    start, stop = as_size(bounds.start), as_size(bounds.stop)
    return arithmetic.is_negative(start) == arithmetic.is_negative(stop) and arithmetic.at_most(start, stop)


def _index_shape(geometry: Geometry, key: Value) -> Shape:
    """The shape of an index. A field may hold a number or a table of them; a loop's variable is a number."""
    key = as_sequence(key)
    if isinstance(key, Sym) and not is_integer(key) and not isinstance(definition_of(key), Var | Query):
        return unknown_shape()
    return geometry.of(key)


def index(geometry: Geometry, value: Value, key: Value) -> Value:
    """`value[key]`. Several indices come as a `Seq`; `...` and `None` come as `Const`."""
    if isinstance(value, At):
        return At(value.array, key)
    key = as_sequence(key)
    if isinstance(key, Choice):
        arms = [geometry.of(index(geometry.copy(), value, arm)) for arm in (key.then, key.otherwise)]
        return Array(geometry.join(key.test, *arms))
    keys = key.items if isinstance(key, Seq) and key.kind == "tuple" else (key,)
    if not Seq(keys).is_fixed or any(string(item) is not None for item in keys):
        return Opaque()
    if any(
        isinstance(item, Choice) or isinstance(getattr(constant(item), "value", 0), bool) for item in keys
    ):
        return array(None)
    return array(_indexed(geometry, geometry.of_array(value), keys))


def _is_whole_axis(key: Value) -> bool:
    return isinstance(key, Slice) and key.is_whole


def _indexed(geometry: Geometry, shape: Shape, keys: tuple[Value, ...]) -> Shape | None:
    if all(map(_is_whole_axis, keys)):
        geometry.at_least(shape, len(keys))
        return shape
    if _is_whole_axis(keys[-1]) and all(constant(key) != Const(...) for key in keys):
        # `x[:, 0, :]` is `x[:, 0, ...]`, with at least one axis after the others.
        geometry.at_least(shape, sum(not is_none(key) for key in keys))
        keys = keys[:-1]
        while _is_whole_axis(keys[-1]):
            keys = keys[:-1]
    dots = next((i for i, key in enumerate(keys) if constant(key) == Const(...)), len(keys))
    front, back = ([key for key in part if not is_none(key)] for part in (keys[:dots], keys[dots + 1 :]))
    if rank(shape) is not None and len(front) + len(back) > len(shape):
        return None
    geometry.at_least(shape, len(front) + len(back))
    located = _written_out(geometry, shape, front, len(back))
    if located is None:
        return None
    sizes = iter((*located[: len(front)], *located[len(located) - len(back) :]))
    middle = located[len(front) : len(located) - len(back)]
    parts: list[Shape] = []
    picks: dict[int, Shape] = {}
    for key in keys if dots < len(keys) else (*keys, Const(...)):
        if constant(key) == Const(...):
            parts.append(middle)
        elif is_none(key):
            parts.append((ONE,))
        elif isinstance(key, Slice):
            parts.append((sliced(next(sizes), key),))
        else:
            next(sizes)
            picks[len(parts)] = _index_shape(geometry, key)
            parts.append(())
    picked: Shape = ()
    for pick in picks.values():
        picked = geometry.broadcast(picked, pick)
    if picks:
        # Index arrays side by side leave their axes in place; otherwise those go first.
        are_adjacent = max(picks) - min(picks) == len(picks) - 1
        parts.insert(min(picks) if are_adjacent else 0, picked)
    return chain(*parts)


def _written_out(geometry: Geometry, shape: Shape, front: list[Value], back: int) -> Shape | None:
    """`shape` with a size for each key before and after the `...`."""
    if rank(shape) is not None or not (front or back):
        return shape
    axes = [*range(len(front)), *range(-back, 0)]
    picks_token = len(front) == 2 and not back and not isinstance(front[1], Slice)
    picks_token &= bool(front) and (_is_whole_axis(front[0]) or isinstance(front[0], Array))
    found = (geometry.locate_pooled if picks_token else geometry.locate)(shape, axes)
    if found or back:
        return found and found[0]
    return opened(shape, len(front))


@rule(numpy="take", method="take")
def _take(call: Call) -> Value:
    indices = call.get(1, "indices")
    picked = unknown_shape() if indices is None else _index_shape(call.geometry, indices)
    if is_none(call.get(2, "axis")):
        return Array(picked)
    axis = call.axis(2, None)
    found = None if axis is None else call.geometry.locate(call.shape(), [axis])
    if found is None:
        return array(None)
    shape, (at,) = found
    return Array(chain(shape[:at], picked, shape[at + 1 :]))


@rule(numpy="take_along_axis")
def _take_along_axis(call: Call) -> Value:
    geometry, indices, axis = call.geometry, call.shape(1, "indices"), call.axis(2, -1)
    if axis is None:
        return array(blurred(indices))
    shape = call.shape()
    if rank(shape) is not None:
        indices = geometry.with_rank(indices, len(shape))
    elif rank(indices) is not None:
        shape = geometry.with_rank(shape, len(indices))
    geometry.at_least(shape, geometry.lowest_rank(indices))
    if geometry.locate(shape, [axis]) is None:
        return array(blurred(shape))
    return Array(geometry.broadcast(geometry.changed(shape, axis, lambda _: ONE), indices))


@rule(lax="dynamic_slice")
def _dynamic_slice(call: Call) -> Value:
    return Array(call.geometry.sizes(call.get(2, "slice_sizes")))


@rule(lax="dynamic_slice_in_dim")
def _dynamic_slice_in_dim(call: Call) -> Value:
    axis, size = call.axis(3, 0), as_size(call.get(2, "slice_size"))
    return Array(call.geometry.changed(call.shape(), axis, lambda _: size))


@rule(lax="slice_in_dim")
def _slice_in_dim(call: Call) -> Value:
    bounds = Slice(call.get(1, "start_index"), call.get(2, "limit_index"), call.get(3, "stride"))
    axis = call.axis(4, 0)
    return Array(call.geometry.changed(call.shape(), axis, lambda n: sliced(n, bounds)))


@rule(lax="index_in_dim dynamic_index_in_dim")
def _index_in_dim(call: Call) -> Value | None:
    axis, keepdims = call.axis(2, 0), flag(call.get(3, "keepdims"), True)
    if axis is None or keepdims is None:
        return None
    if keepdims:
        return Array(call.geometry.changed(call.shape(), axis, lambda _: ONE))
    return array(removed(call.geometry, call.shape(), [axis]))
