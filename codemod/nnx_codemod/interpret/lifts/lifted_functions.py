"""`nn.scan`, `nn.vmap` and `nn.remat` over a function whose first argument is a module."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from nnx_codemod.discover.attributes.post_init import changed_fields
from nnx_codemod.discover.lifted_methods import keeps_static_defaults
from nnx_codemod.interpret.lifts import lifted_classes
from nnx_codemod.interpret.lifts.bodies import Body
from nnx_codemod.interpret.lifts.sharing import SHARING_OPTIONS, sharing_options
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python import functions
from nnx_codemod.interpret.python.sequences import unpacked
from nnx_codemod.interpret.trace.frames import Argument, Arguments, Function, Self, Transformed
from nnx_codemod.interpret.trace.sites import LENGTH, Layer, Source
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.arrays.call import axis_in
from nnx_codemod.rules.arrays.elementwise import same_shapes
from nnx_codemod.symbolic.symbols import (
    NONE,
    Const,
    Field,
    Library,
    Op,
    Sym,
    Value,
    call,
    constant,
    definition_of,
    integer,
    text,
)
from nnx_codemod.symbolic.values import Array, Opaque, Outside, Seq, as_sequence, code_of

CARRY = Library("flax.nnx.Carry")
#: The options that NNX's transform takes as they are.
_KEPT = {
    "scan": ("length", "reverse", "unroll"),
    "vmap": ("axis_size", "axis_name"),
    "remat": ("prevent_cse", "static_argnums", "policy"),
}
_TRANSLATED = (*SHARING_OPTIONS, "in_axes", "out_axes", "metadata_params")


def lift_function(m: Machine, lift: Transformed) -> Transformed:
    """Note the transform, which is rewritten once a call shows how many arguments it takes."""
    m.effects += 1
    m.lifts.functions[lift.node] = m.file
    return lift


def call_lifted_function(m: Machine, lift: Transformed, arguments: Arguments, node: ast.Call) -> Value:
    name = lift.transform.rpartition(".")[2].replace("checkpoint", "remat")
    allowed = (*_KEPT.get(name, ()), *_TRANSLATED * (name != "remat"))
    if name not in _KEPT or {*lift.options} - {*allowed} or not all(a.node for a in lift.options.values()):
        m.refuse("linen-transform", f"`nn.{name}` on a function is not translated in this form", lift.node)
    if arguments.keywords or arguments.is_open or len(arguments.positional) < 1 + (name == "scan"):
        m.refuse("linen-transform", f"its `nn.{name}` is called with keywords or `*args`", node)
    body = Body(m, name, node, arguments.positional[0])
    operands = [argument.value for argument in arguments.positional[1:]]
    options: dict[str, Sym] = {key: _source(a) for key, a in lift.options.items() if key in _KEPT[name]}
    if name == "remat":
        result = _rematerialise(body, lift, operands)
    else:
        result, axes = _map(body, lift, operands)
        options = axes | options
    code = call(Library(f"flax.nnx.{name}"), Source(lift.node.args[0]), **options)
    if m.lifts.called.setdefault(lift.node, code) != code or lift.node not in m.lifts.functions:
        body.refuse("is called in different ways")
    m.rewrite(lift.node, code)
    return result


def _source(given: Argument) -> Sym:
    assert given.node is not None
    return Source(given.node)


def _rematerialise(body: Body, lift: Transformed, operands: list[Value]) -> Value:
    result = body.run(lift.target, operands, may_build=True)
    body.require_plain_layers()
    assert isinstance(lift.target, Function)
    static = lift.options["static_argnums"].node if "static_argnums" in lift.options else None
    if not keeps_static_defaults(lift.target.node.args, static, len(operands) + 1):
        body.refuse("lifts a function with defaults, which NNX would trace")
    return result


def _map(body: Body, lift: Transformed, operands: list[Value]) -> tuple[Value, dict[str, Sym]]:
    """The result of a scan or vmap, and the options for its axes."""
    m, is_scan = body.m, body.transform == "scan"
    settings = sharing_options(m, lift)
    if settings is None or settings.get("variable_carry"):
        body.refuse("carries variables, or has options that are not written out")
    is_stacked = settings.get("variable_axes", {}).get("params") is not None
    carry, mapped = [v if m.is_dry else same_shapes(v) for v in operands[:is_scan]], operands[is_scan:]
    axes = _in_axes(body, lift, mapped)
    in_axes = [axis for axis, _ in axes]
    positions, steps = _steps(m, mapped, in_axes)
    earlier = {site: len(site.usage.calls) for site in m.sites}
    result = body.run(lift.target, [*carry, *steps], may_build=not is_stacked)
    body.require_plain_layers()
    options: dict[str, Sym] = {}
    lengths = (
        lifted_classes.length_of(m, v, p) for v, p in zip(mapped, positions) if p and constant(v) != NONE
    )
    length = next(filter(None, lengths), None)
    if is_stacked:
        _stack(body, lift, settings, earlier, length)
        module: Sym = Const(0)
        if "metadata_params" in lift.options:
            options["transform_metadata"] = _source(lift.options["metadata_params"])
    else:
        module = _share(body, settings)
    out_axes = lift.options.get("out_axes")
    if out_axes and "broadcast" in ast.unparse(out_axes.node or body.node):
        body.refuse("has an output that is the same in every step")
    options = {"in_axes": Op("tuple", (module, *[CARRY] * is_scan, *(code for _, code in axes)))} | options
    if is_scan:
        options["out_axes"] = Op("tuple", (CARRY, _source(out_axes) if out_axes else Const(0)))
    elif out_axes:
        options["out_axes"] = _source(out_axes)
    out_axis = out_axes.value if out_axes else Const(0)
    return _gathered(m, result, carry, out_axis, zip(in_axes, positions), length), options


def _in_axes(body: Body, lift: Transformed, mapped: list[Value]) -> list[tuple[Value, Sym]]:
    """For each argument after the carry: its axis, and how the method writes that."""
    m, given = body.m, lift.options.get("in_axes")
    pairs: list[tuple[Value, Sym]] = [(given.value, _source(given)) if given else (Const(0), Const(0))] * len(
        mapped
    )
    if given and isinstance(axes := as_sequence(given.value), Seq):
        nodes = getattr(given.node, "elts", [])
        if not len(nodes) == len(axes.items) == len(mapped):
            body.refuse("has `in_axes` that are not written out for each argument")
        pairs = [(axis, Source(node)) for axis, node in zip(axes.items, nodes)]
    pairs = [(NONE, NONE) if _is_broadcast(axis) else (axis, code) for axis, code in pairs]
    for value, (axis, _) in zip(mapped, pairs):
        is_traced = isinstance(value, Array) or value in m.geometry.arrays or constant(value) == NONE
        if isinstance(axis, Seq) or (axis == NONE and body.transform == "scan" and not is_traced):
            body.refuse("has nested `in_axes`, or gives every step a value that NNX would trace")
    return pairs


def _is_broadcast(axis: Value) -> bool:
    return constant(axis) == NONE or (isinstance(axis, Outside) and axis.name.endswith(".broadcast"))


def _position(m: Machine, value: Value, axis: Value) -> Const | None:
    """The axis as a constant. One that is written as `x.ndim - 2` counts from the back."""
    if known := constant(axis):
        return known
    position = (
        axis_in(m.geometry.of(value), axis)
        if isinstance(value, Array) or value in m.geometry.arrays
        else None
    )
    return None if position is None else Const(position)


def _steps(m: Machine, mapped: list[Value], axes: Sequence[Value]) -> tuple[list[Const | None], list[Value]]:
    """The position of each argument's axis, and one step's part of that argument."""
    positions = [_position(m, value, axis) for value, axis in zip(mapped, axes)]
    return positions, [
        lifted_classes.one_step(m, value, at) if at else Opaque() for value, at in zip(mapped, positions)
    ]


def _gathered(
    m: Machine,
    result: Value,
    carry: list[Value],
    out_axis: Value,
    inputs: Iterable[tuple[Value, Const | None]],
    length: Sym | None = None,
) -> Value:
    """`inputs` are the axes of the arguments, with their positions."""
    result = unpacked(m, result, 2, None)[1] if carry else result
    axis = integer(out_axis)
    if axis is None and any(given == out_axis and at and at.value != -1 for given, at in inputs):
        outputs = functions.last_axis_only(m, same_shapes(result))
    else:
        outputs = lifted_classes.stacked(m, result, axis, length)
    return Seq((lifted_classes.shapes_of(carry[0]), outputs)) if carry else outputs


def _share(body: Body, settings: dict[str, Any]) -> Sym:
    """Check a transform whose steps have the same weights. Returns the axis for the module."""
    if body.transform == "scan":
        shares = settings.get("variable_broadcast") in ("params", ("params",)) and not settings.get(
            "variable_axes"
        )
    else:
        shares = settings.get("variable_axes") == {"params": None}
    if not shares or settings.get("split_rngs") != {"params": False}:
        body.refuse("shares more than `params` between its steps, or splits keys")
    if body.collections or body.draws_keys:
        body.refuse("shares weights between steps, and has state or draws keys")
    if not body.fields:
        return NONE
    if body.transform != "scan":
        body.refuse("runs a module in a field, which may draw keys")
    body.m.fields.shared |= body.fields
    return call(
        Library("flax.nnx.StateAxes"), text("{", Library("flax.nnx.RngState"), ": ", CARRY, ", ...: None}")
    )


def _stack(
    body: Body, lift: Transformed, settings: dict[str, Any], earlier: dict[Any, int], length: Sym | None
) -> None:
    """Check a transform whose steps each have their own weights, and have the module built for each."""
    layer, splits = body.module.value, settings.get("split_rngs", {})
    if body.fields and not body.is_own:
        return _stack_field(body, lift, settings)
    if not isinstance(layer, Layer) or body.m.probing:
        body.refuse("stacks a module that this class does not build")
    site = layer.site
    is_plain = all(settings["variable_axes"].get(name) == 0 for name in ("params", *body.collections))
    if (
        not is_plain
        or settings.get("variable_broadcast")
        or not splits.get("params")
        or not all(splits.values())
    ):
        body.refuse("does not stack all its collections and keys on the first axis")
    if (
        body.draws_keys
        and len(splits) < 2
        or (site.target.rule and site.target.rule.holds)
        or site.target.summary
        and site.target.summary.module_fields
    ):
        body.refuse("hides a stream from its module, or stacks a module that holds others")
    count = lift.options.get("length") or lift.options.get("axis_size")
    if count is None and length is None or count and code_of(count.value) is None:
        body.refuse("has a number of steps that is not known")
    site.original.usage.stacked_by = lift
    for use in site.usage.calls[earlier.get(site, 0) :]:
        use.is_stacked = True
        use.sizes |= {LENGTH: length} if length else {}


def _stack_field(body: Body, lift: Transformed, settings: dict[str, Any]) -> None:
    """Whoever builds the class has to stack that module, and so has to know the number of rows."""
    m, (name,), given = body.m, body.fields, lift.options.get("axis_size")
    count = definition_of(given.value) if given and isinstance(given.value, Sym) else None
    rows = count.name if isinstance(count, Field) else integer(count)
    is_plain = settings == {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    if body.transform != "vmap" or not is_plain or rows is None or "metadata_params" in lift.options:
        body.refuse("stacks a module in a field, other than by `params` alone and a field as `axis_size`")
    uses = [
        node
        for cls in m.flows.classes.family_of(m.cls)
        for node in descendants(cls.node)
        if isinstance(node, ast.Attribute) and node.attr == name
    ]
    if len(uses) > 1 or {name, rows} & changed_fields(m.cls):
        body.refuse(f"stacks `{name}`, which is also used elsewhere")
    m.fields.stacked[name] = rows
    m.note("stacked-field", f"`{name}` now has to be built once for each of `{rows}` rows", body.node)


def read_back(m: Machine, lift: Transformed, arguments: Arguments, node: ast.Call) -> Value | None:
    """The result of an `nnx.scan` or `nnx.vmap` that an earlier run wrote for a lifted function."""
    axes = as_sequence(lift.options["in_axes"].value) if "in_axes" in lift.options else None
    if m.in_setup or not isinstance(lift.target, Function) or not isinstance(axes, Seq):
        return None
    is_scan, given = lift.transform.endswith("scan"), arguments.positional
    if len(axes.items) != len(given) or not given or not isinstance(given[0].value, Layer | Self | Field):
        return None
    carry = [same_shapes(argument.value) for argument in given[1 : 1 + is_scan]]
    mapped, in_axes = [argument.value for argument in given[1 + is_scan :]], axes.items[1 + is_scan :]
    positions, steps = _steps(m, mapped, in_axes)
    result = m.apply(lift.target, Arguments((given[0], *map(Argument, (*carry, *steps)))), node)
    out_axis = lift.options["out_axes"].value if "out_axes" in lift.options else Const(0)
    out_axis = out_axis.items[-1] if is_scan and isinstance(out_axis, Seq) else out_axis
    return _gathered(m, result, carry, out_axis, zip(in_axes, positions))
