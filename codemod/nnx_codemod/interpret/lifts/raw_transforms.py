"""`jax.vmap` and `jax.grad` over a module. NNX can only change a module that one of its own transforms was handed."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.declarations import holds_modules
from nnx_codemod.interpret.trace.frames import Arguments, Function, Self, Transformed
from nnx_codemod.interpret.trace.sites import Layer, Source
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import (
    FALSE,
    LOOSE,
    NONE,
    SELF,
    Const,
    Field,
    Library,
    Op,
    Sym,
    Text,
    Value,
    call,
    constant,
    definition_of,
    text,
)
from nnx_codemod.symbolic.values import Method, members

#: With this option a module may also be one that an outer JAX transform closes over, as long as it does not change.
#: It is not for a field under a lift, which may be a stack that the adapter has yet to fill.
_TOLERANT = {"graph_updates": FALSE}


def _is_nested(m: Machine) -> bool:
    return m.at.frame.caller not in (None, m.root)


def _changes(m: Machine, run: Callable[[], Value]) -> tuple[Value, bool, bool]:
    """Interpret a function. Gives its result, whether it changes a module, and whether it calls one in a field."""
    uses, field_calls = {site: len(site.usage.calls) for site in m.sites}, len(m.fields.calls)
    outer, m.edits.members = m.edits.members, {}
    try:
        result = run()
    finally:
        draws = any(member.kind in ("stream", "sown") for member in m.edits.members)
        m.edits.members = outer | m.edits.members
    called = (site for site, count in uses.items() if len(site.usage.calls) > count)
    calls_field = any(holds_modules(m, each.field) for each in m.fields.calls[field_calls:])
    return result, draws or any(site.changes_when_called for site in called), calls_field


def call_mapped(
    m: Machine, vmap: Transformed, rows: Arguments, arguments: Arguments, node: ast.Call
) -> Value:
    """The result for one row. Turns to `nnx.vmap` if the call may change a module."""
    result, changes, calls_field = _changes(m, lambda: m.apply(vmap.target, rows, node))
    if (changes or calls_field) and m.cls.framework == "linen":
        _rewrite(m, vmap, arguments, node, {} if changes or _is_nested(m) else _TOLERANT)
    return result


def differentiate(m: Machine, name: str, target: Value, node: ast.Call, follow: Callable[[], Value]) -> Value:
    """Likewise for `jax.grad(function)(...)`. Any other form is left as it is."""
    result, changes, calls_field = _changes(m, follow)
    changes |= isinstance(target, Layer) and target.site.changes_when_called
    field, use = definition_of(target) if isinstance(target, Sym) else None, m.file.parent(node)
    calls_field |= isinstance(field, Field) and holds_modules(m, field.name)
    options = {str(keyword.arg): keyword.value for keyword in node.keywords}
    position = getattr(options.pop("argnums", ast.Constant(0)), "value", None)
    if (
        (changes or (calls_field and not _is_nested(m)))
        and m.at.frame.is_editable
        and isinstance(use, ast.Call)
        and (use.func, use.keywords, len(node.args)) == (node, [], 1)
        and not any(isinstance(arg, ast.Starred) for arg in (*node.args, *use.args))
        and isinstance(position, int)
        and {*options} <= {"has_aux"}
        and (parts := _function_and_module(m, target, node, len(use.args)))
    ):
        kept = {key: Source(value) for key, value in options.items()} | _TOLERANT
        function = call(
            Library(name.replace("jax", "flax.nnx")), parts[0], argnums=Const(position + 1), **kept
        )
        m.rewrite(use, call(function, parts[1], *map(Source, use.args)))
    return result


def _rewrite(
    m: Machine, vmap: Transformed, arguments: Arguments, node: ast.Call, extra: Mapping[str, Sym]
) -> None:
    options = {{"#0": "in_axes", "#1": "out_axes"}.get(key, key): each for key, each in vmap.options.items()}
    axes, count = options.pop("in_axes", None), len(arguments.positional)
    is_one_axis = axes is not None and constant(axes.value) is not None and axes.node is not None
    written = [axes.node] * count if axes and is_one_axis else getattr(axes and axes.node, "elts", [])
    in_axes: list[Sym] = [Source(axis) for axis in written if axis] if axes else [Const(0)] * count
    parts = _function_and_module(m, vmap.target, vmap.node, count)
    is_plain = len(in_axes) == count and not arguments.keywords and not arguments.is_open
    if parts is None or not is_plain or {*options} - {"out_axes", "axis_name", "axis_size"}:
        m.refuse("raw-vmap", "`jax.vmap` closes over a module that draws keys or has state", vmap.node)
    kept = {key: Source(each.node) for key, each in options.items() if each.node}
    mapped = call(Library("flax.nnx.vmap"), parts[0], in_axes=Op("tuple", (NONE, *in_axes)), **kept, **extra)
    m.lifts.runs_transforms = True
    if node.func is vmap.node:
        m.rewrite(node, call(mapped, parts[1], *map(Source, node.args)))
    else:
        m.rewrite(vmap.node, call(Library("functools.partial"), mapped, parts[1]))


def _becomes_attribute(m: Machine, name: str) -> bool:
    """Whether this variable stands for just one layer, so that the method will say `self.name` for it."""
    layer, frame = m.lookup(name), m.at.frame
    if not isinstance(layer, Layer) or layer.site.at.levels or layer.site.at.activation is not frame:
        return False
    bindings = m.file.scope_in(frame.node).lookup(name)
    return [binding.value for binding in bindings] == [layer.site.at.anchor]


def _function_and_module(m: Machine, target: Value, node: ast.Call, count: int) -> tuple[Sym, Sym] | None:
    """The transformed function with the module as its first parameter, and that module."""
    source = Source(node.args[0])
    if isinstance(target, Layer) or (isinstance(target, Sym) and isinstance(definition_of(target), Field)):
        inputs = "x" if count == 1 else "*inputs"
        return Text((f"lambda layer, {inputs}: layer({inputs})",), LOOSE), source
    if isinstance(target, Method) and isinstance(target.owner, Self) and not target.owner.after:
        return text("type(", SELF, f").{target.name}"), SELF
    if not isinstance(target, Function) or target.frame is not m.at.frame or not target.node.args.args:
        return None
    names = [part.id for part in descendants(target.node) if isinstance(part, ast.Name)]
    names = [name for name in names if name != "self" and not _becomes_attribute(m, name)]
    closed = [part for name in names for part in members(m.lookup(name) or NONE)]
    reaches = any(
        isinstance(part, Layer | Function | Method)
        or (isinstance(part, Field) and holds_modules(m, part.name))
        for part in closed
    )
    own = getattr(target.node, "name", None)
    is_used_once = sum(getattr(part, "id", "") == own for part in descendants(m.at.frame.node)) <= 1
    if not is_used_once or reaches:
        return None
    m.edits.take_self[target.node] = m.file
    return source, SELF
