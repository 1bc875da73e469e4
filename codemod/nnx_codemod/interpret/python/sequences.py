"""Tuples, lists and dicts, which may hold sizes, arrays or layers."""

from __future__ import annotations

import ast
from dataclasses import replace

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python.axis_numbers import as_index
from nnx_codemod.interpret.python.branches import join, over
from nnx_codemod.interpret.trace.frames import Partial, ProjectClass, Transformed
from nnx_codemod.interpret.trace.sites import Layer
from nnx_codemod.project.linen_names import MODULE_CLASSES, linen_name
from nnx_codemod.rules import arrays
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import dependence, is_call_time, is_unknown
from nnx_codemod.symbolic.program import Loop
from nnx_codemod.symbolic.spans import unknown_shape
from nnx_codemod.symbolic.symbols import (
    ONE,
    Const,
    Input,
    Op,
    Query,
    Span,
    Sym,
    Unknown,
    Value,
    constant,
    integer,
    text,
    unalias,
)
from nnx_codemod.symbolic.values import (
    Array,
    Choice,
    Each,
    Impossible,
    Map,
    Missing,
    Opaque,
    Outside,
    Rest,
    Seq,
    as_sequence,
    as_size,
    code_of,
    holds,
    members,
)

_LONGEST_REPEAT = 16


def is_module_class(m: Machine, value: Value) -> bool:
    if isinstance(value, ProjectClass):
        return bool(m.flows.classes.get(value.node, value.file).framework)
    return isinstance(value, Outside) and linen_name(value.name) in MODULE_CLASSES


def holds_module_class(m: Machine, value: Value) -> bool:
    return any(is_module_class(m, member) for member in members(value))


def is_shape(value: Seq) -> bool:
    return (
        all(isinstance(item, Sym) for item in value.items)
        and sum(isinstance(i, Span) for i in value.items) == 1
    )


def spread(m: Machine, value: Value) -> tuple[Value, ...]:
    """The items that `*value` gives."""
    value = as_sequence(value)
    if isinstance(value, Seq) and value.kind != "dict":
        return value.items
    m.escape(value)
    return (Span(value),) if isinstance(value, Sym) else (Rest(),)


def width_of(m: Machine, value: Value) -> Sym:
    return m.geometry.dim(m.geometry.of(value), -1)


def with_width(width: Sym) -> Array:
    return Array((*unknown_shape(), width))


def widths_of(m: Machine, value: Value) -> Sym | None:
    """A build-time list of the last sizes of a sequence of arrays."""
    if not isinstance(value, Seq):
        return None
    if value.widths is None and all(isinstance(item, Array | Input | Opaque) for item in value.items):
        return Op("list", tuple(width_of(m, item) for item in value.items))
    return value.widths


def common_width(value: Value) -> Sym | None:
    """The last size of equal parts, as `jnp.split` gives them."""
    match getattr(value, "widths", None):
        case Op(name="*", args=(Op(name="list", args=(width,)), _)):
            return width
    return None


def concatenated(m: Machine, op: ast.AST, left: Value, right: Value) -> Value:
    sequence = left if isinstance(left, Seq) else right
    assert isinstance(sequence, Seq)
    if isinstance(op, ast.Add):
        widths = None
        if any(isinstance(side, Seq) and side.widths for side in (left, right)):
            first, second = widths_of(m, left), widths_of(m, right)
            widths = Op("+", (first, second)) if first and second else None
        return Seq((*spread(m, left), *spread(m, right)), sequence.kind, widths)
    count = integer(right if sequence is left else left)
    if isinstance(op, ast.Mult) and count is not None and count <= _LONGEST_REPEAT and sequence.is_fixed:
        return Seq(sequence.items * count, sequence.kind)
    if isinstance(op, ast.Mult) and holds(sequence, Layer):
        return Seq(tuple(Each(None, item, Unknown()) for item in sequence.items), sequence.kind)
    return Opaque()


def only_loop(value: Value, *, by_index: bool = False) -> tuple[Loop, Value] | None:
    """The loop that made one item of `value` in each iteration, and that item.

    `by_index` is for containers that the codemod wrote, which have an iteration's item under its number if at all.
    """
    if isinstance(value, Seq) and len(value.items) == 1 and isinstance(each := value.items[0], Each):
        if each.loop and (each.guard is None or by_index) and not isinstance(each.item, Each):
            return each.loop.final, each.item
    return None


def is_constant_array(value: Value) -> bool:
    """Whether `__init__` has the array itself, and so can read its shape."""
    return isinstance(value, Array) and value.code is not None and not is_call_time(value.code)


def length(m: Machine, value: Value) -> Value:
    value = as_sequence(value)
    if isinstance(value, Seq) and value.is_fixed:
        return Const(len(value.items))
    if isinstance(value, Seq) and is_shape(value):
        return m.geometry.length(m.geometry.sizes(value))
    if (found := only_loop(value)) and found[0].count:
        return found[0].count
    if isinstance(value, Seq) and value.widths:
        return Op("len", (value.widths,))
    if isinstance(value, Array) or value in m.geometry.arrays:
        size = m.geometry.dim(m.geometry.of(value), 0)
        if not (is_unknown(size) and is_constant_array(value)):
            return size
    if isinstance(value, Input):
        return Query(value, "len")
    code = code_of(value)
    return Op("len", (code,)) if code else Unknown()


def item(m: Machine, value: Seq, key: Value) -> Value:
    """`value[key]`."""
    if isinstance(key, arrays.Slice):
        return _sliced(m, value, key)
    key = as_index(m, value, key)
    position = integer(key) if value.kind != "dict" else None
    if position is not None and is_shape(value):
        return m.geometry.dim(m.geometry.sizes(value), position)
    if position is not None:
        reach = value.items[: position + 1] if position >= 0 else value.items[position:]
        if not any(isinstance(part, Span | Each | Rest) for part in reach):
            return value.items[position] if -len(value.items) <= position < len(value.items) else Impossible()
    if value.widths:
        return with_width(common_width(value) or Op("[]", (value.widths, as_size(key))))
    if (found := only_loop(value, by_index=m.cls.framework == "nnx")) and isinstance(key, Sym):
        if unalias(key) is unalias(found[0].index):
            return found[1]
    return any_item(m, value)


def any_item(m: Machine, value: Seq) -> Value:
    """One of the items, where it is not known which."""
    items = [_innermost(part) for part in value.items]
    if not holds(value, Layer) or any(isinstance(part, Rest | Span) for part in items):
        m.escape(value)
        if items and all(isinstance(part, Array) for part in items) and value.is_fixed:
            return _any_of(m, items)
        return Opaque()
    # The item of another iteration than the current one must not pass for this one's.
    current = {level.loop.final for level in m.at.levels if level.loop}
    if any(isinstance(part, Each) and part.loop and part.loop.final in current for part in value.items):
        m.escape(value)
        return Opaque()
    return _any_of(m, items)


def _innermost(value: Value) -> Value:
    return _innermost(value.item) if isinstance(value, Each) else value


def _any_of(m: Machine, items: list[Value]) -> Value:
    result = items[0]
    for other in items[1:]:
        result = join(m, Unknown(), result, other)
    return result


def _sliced(m: Machine, value: Seq, key: arrays.Slice) -> Value:
    given = [key.start, key.stop, key.step]
    start, stop, step = (integer(part) for part in given)
    is_constant = all(part is None or integer(part) is not None for part in given)
    if is_constant and value.is_fixed:
        return Seq(value.items[start:stop:step], value.kind)
    if is_constant and step is None and is_shape(value):
        return Seq(m.geometry.slice(m.geometry.sizes(value), start, stop))
    if is_constant and (stop, step) == (None, None) and (start or 0) > 0 and holds(value, Layer):
        if Seq(value.items[:start]).is_fixed:
            return Seq(value.items[start:], value.kind)
    widths = widths_of(m, value) if value.items else None
    bounds = slice_code(key)
    widths = Op("[]", (widths, bounds)) if widths and bounds else None
    if (
        (found := only_loop(value))
        and (start, stop, step) == (None, -1, None)
        and is_constant
        and found[0].count
    ):
        guard = Op("<", (found[0].index, arithmetic.subtract(found[0].count, ONE)))
        return Seq((Each(found[0], found[1], guard),), value.kind)
    if holds(value, Layer):
        return Seq(tuple(Each(None, _innermost(part), Unknown()) for part in value.items), value.kind)
    return Seq((Rest(),), value.kind, widths)


def slice_code(key: arrays.Slice) -> Sym | None:
    pieces: list[str | Sym] = []
    for part in [key.start, key.stop, *([key.step] if key.step else [])]:
        if part is not None and (code := code_of(part)) is None:
            return None
        pieces += [":"] if part is None or code is None else [code, ":"]
    return text(*pieces[:-1])


def entry(m: Machine, value: Map, key: Value) -> Value:
    """`value[key]`."""
    known = constant(key)
    if value.kind == "record" and known and isinstance(known.value, int):
        in_range = -len(value.entries) <= known.value < len(value.entries)
        return (
            value.entries[known.value][1] if in_range and not value.is_open or known.value == 0 else Opaque()
        )
    if known:
        return value.get(known.value) or (Opaque() if value.is_open else Impossible())
    code = code_of(key)
    if (
        code is None
        or value.is_open
        or not (holds(value, Layer, Partial, Transformed) or holds_module_class(m, value))
    ):
        m.escape(value)
        return Opaque()
    result: Value = Impossible() if holds(value, Layer) else Missing(code)
    for name, option in reversed(value.entries):
        result = Choice(Op("==", (code, Const(name))), option, result)
    return result


def unpacked(m: Machine, value: Value, count: int, star: int | None) -> list[Value]:
    """The values for `count` targets, of which the one at `star` takes what is left."""
    value = as_sequence(value)
    if isinstance(value, Choice):
        return [over(m, value, lambda option, i=i: unpacked(m, option, count, star)[i]) for i in range(count)]  # type: ignore[misc]
    if isinstance(value, Seq) and is_shape(value):
        shape = m.geometry.sizes(value)
        if star is None:
            return list(m.geometry.with_rank(shape, count))
        m.geometry.at_least(shape, count - 1)
    if isinstance(value, Map) and value.kind == "record" and len(value.entries) == count:
        return [field for _, field in value.entries]
    keys: list[Value] = [Const(i if star is None or i < star else i - count) for i in range(count)]
    if star is not None:
        keys[star] = arrays.Slice(
            Const(star) if star else None, Const(star + 1 - count) if star + 1 < count else None, None
        )
    return [subscripted(m, value, key) for key in keys]


def subscripted(m: Machine, value: Value, key: Value) -> Value:
    """`value[key]`, for any value."""
    value = as_sequence(value)
    if isinstance(value, Choice):
        return over(m, replace(value, code=None), lambda option: subscripted(m, option, key))
    if isinstance(value, Seq):
        return item(m, value, key)
    if isinstance(value, Map):
        return entry(m, value, key)
    known = constant(key)
    if (
        isinstance(value, Input)
        and known
        and type(known.value) in (int, str)
        and value not in m.geometry.arrays
    ):
        return value.step("[]", known.value)
    if isinstance(value, Impossible) or constant(value) == Const(None):
        return Impossible()
    is_array_key = isinstance(key, Seq | Array) or (known is not None and known.value in (None, ...))
    if isinstance(value, Sym) and not is_array_key:
        return Op("[]", (value, known)) if known and m.is_dry and dependence(value) else Opaque()
    if isinstance(value, Input | Opaque) and not is_array_key and value not in m.geometry.arrays:
        return Opaque()  # it may be a tuple
    m.inputs.integral.update(part for part in members(key) if isinstance(part, Input))
    return arrays.index(
        m.geometry, Array(m.geometry.of_array(value)) if isinstance(value, Sym) else value, key
    )


def key_code(key: Value) -> Sym | None:
    if isinstance(key, arrays.Slice):
        return slice_code(key)
    if isinstance(key, Seq) and key.kind == "tuple" and key.is_fixed and len(key.items) > 1:
        parts = [key_code(part) for part in key.items]
        known = tuple(part for part in parts if part is not None)
        return Op("arguments", known) if len(known) == len(parts) else None
    return code_of(key)
