"""Shapes through a class under `nn.scan`, `nn.vmap` or `nn.remat`."""

from __future__ import annotations

from collections.abc import Callable

from nnx_codemod.analysis.geometry import rank
from nnx_codemod.analysis.interpreter import functions
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Site, Use
from nnx_codemod.analysis.symbols import NONE, Const, Input, Sym, Unknown, Value, constant, integer
from nnx_codemod.analysis.values import (
    Argument,
    Arguments,
    Array,
    Opaque,
    Outside,
    Seq,
    Transformed,
    as_sequence,
)

REMAT = ("flax.linen.remat", "flax.linen.checkpoint")
SCAN, VMAP = "flax.linen.scan", "flax.linen.vmap"
#: The size of the mapped axis, among a use's sizes.
LENGTH = "<length>"


def axes_of(lift: Transformed, option: str, count: int) -> list[Value] | None:
    """The axis of each of `count` values: an integer, or `None` if it is not mapped."""
    given = as_sequence(lift.options[option].value) if option in lift.options else Const(0)
    axes = list(given.items) if isinstance(given, Seq) else [given] * count
    axes = [NONE if isinstance(axis, Outside) and axis.name.endswith(".broadcast") else axis for axis in axes]
    is_plain = all(constant(axis) == NONE or integer(axis) is not None for axis in axes)
    return axes if is_plain and len(axes) == count else None


def call_lifted(
    m: Machine, site: Site, use: Use, arguments: Arguments, call: Callable[[Arguments], Value]
) -> Value:
    mapping = [lift for lift in site.lifts if lift.transform not in (*REMAT, "flax.linen.jit")]
    if not mapping or use.method != "__call__":
        return call(arguments)
    lift = mapping[-1]
    carries = arguments.positional[:1] if lift.transform == SCAN else ()
    mapped = arguments.positional[len(carries) :]
    axes = axes_of(lift, "in_axes", len(mapped))
    if axes is None or len(mapping) > 1 or lift.transform not in (SCAN, VMAP) or arguments.is_open:
        site.wrap("lifted-transform", "its transform has a form that is not translated")
        m.escape(Seq(tuple(site.arguments.values)))
        return Opaque()
    inner = [Argument(_one_step(m, given.value, axis)) for given, axis in zip(mapped, axes)]
    result = call(Arguments((*carries, *inner), arguments.keywords))
    lengths = [
        _length(m, given.value, axis) for given, axis in zip(mapped, axes) if constant(given.value) != NONE
    ]
    if length := next((size for size in lengths if size), None):
        use.sizes[LENGTH] = length
    out_axis = integer(lift.options["out_axes"].value) if "out_axes" in lift.options else 0
    if lift.transform == VMAP:
        return _stacked(m, result, out_axis)
    outputs = (
        result.items[1]
        if isinstance(result, Seq) and len(result.items) == 2 and result.is_fixed
        else Opaque()
    )
    return Seq((carries[0].value if carries else Opaque(), _stacked(m, outputs, out_axis)))


def _length(m: Machine, value: Value, axis: Value) -> Sym | None:
    position = integer(axis)
    if position is None:
        return None
    return m.geometry.dim(m.geometry.of(value), position) if isinstance(value, Array | Input) else Unknown()


def _one_step(m: Machine, value: Value, axis: Value) -> Value:
    position = integer(axis)
    if position is None or constant(value) == NONE:
        return value
    if isinstance(value, Seq) and value.is_fixed:
        return Seq(tuple(_one_step(m, item, axis) for item in value.items), value.kind)
    if not isinstance(value, Array | Input):
        return Opaque()
    exposed = m.geometry.expose(m.geometry.of(value), position, assume_inner=position in (0, 1))
    return Array(exposed[0][: exposed[1]] + exposed[0][exposed[1] + 1 :]) if exposed else Opaque()


def _stacked(m: Machine, value: Value, axis: int | None) -> Value:
    if isinstance(value, Array) and axis is not None and 0 <= axis < (rank(value.shape) or 0):
        return Array((*value.shape[:axis], Unknown(), *value.shape[axis:]))
    return functions.last_axis_only(m, value) if axis in (0, 1) else Opaque()
