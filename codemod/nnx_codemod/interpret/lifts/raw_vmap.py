"""`jax.vmap` over a module. Linen allowed it, but NNX can only change a module that its own `vmap` was handed."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.declarations import holds_modules
from nnx_codemod.interpret.trace.frames import Arguments, Function, Self, Transformed
from nnx_codemod.interpret.trace.sites import Layer, Source
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import (
    LOOSE,
    NONE,
    SELF,
    Const,
    Field,
    Library,
    Op,
    Sym,
    Text,
    call,
    constant,
    definition_of,
    text,
)
from nnx_codemod.symbolic.values import Method, members


@contextmanager
def handing_over_modules(
    m: Machine, vmap: Transformed, arguments: Arguments, node: ast.Call
) -> Iterator[None]:
    """Round the interpretation of a mapped function. Turns to `nnx.vmap` if that may change a module."""
    uses, field_calls, members = (
        {s: len(s.usage.calls) for s in m.sites},
        len(m.fields.calls),
        m.edits.members,
    )
    m.edits.members = {}
    try:
        yield
    finally:
        draws = any(member.kind in ("stream", "sown") for member in m.edits.members)
        m.edits.members = members | m.edits.members
    called = (site for site, count in uses.items() if len(site.usage.calls) > count)
    fields = (each.field for each in m.fields.calls[field_calls:])
    may_change = (
        draws or any(site.changes_when_called for site in called) or any(holds_modules(m, f) for f in fields)
    )
    if may_change and m.cls.framework == "linen":
        _rewrite(m, vmap, arguments, node)


def _rewrite(m: Machine, vmap: Transformed, arguments: Arguments, node: ast.Call) -> None:
    options = {{"#0": "in_axes", "#1": "out_axes"}.get(key, key): each for key, each in vmap.options.items()}
    axes, count = options.pop("in_axes", None), len(arguments.positional)
    is_one_axis = axes is not None and constant(axes.value) is not None and axes.node is not None
    written = [axes.node] * count if axes and is_one_axis else getattr(axes and axes.node, "elts", [])
    in_axes: list[Sym] = [Source(axis) for axis in written if axis] if axes else [Const(0)] * count
    parts = _function_and_module(m, vmap, count)
    is_plain = len(in_axes) == count and not arguments.keywords and not arguments.is_open
    if parts is None or not is_plain or {*options} - {"out_axes", "axis_name", "axis_size"}:
        m.refuse("raw-vmap", "`jax.vmap` closes over a module that draws keys or has state", vmap.node)
    kept = {key: Source(each.node) for key, each in options.items() if each.node}
    mapped = call(Library("flax.nnx.vmap"), parts[0], in_axes=Op("tuple", (NONE, *in_axes)), **kept)
    m.lifts.runs_transforms = True
    if node.func is vmap.node:
        m.rewrite(node, call(mapped, parts[1], *map(Source, node.args)))
    else:
        m.rewrite(vmap.node, call(Library("functools.partial"), mapped, parts[1]))


def _function_and_module(m: Machine, vmap: Transformed, count: int) -> tuple[Sym, Sym] | None:
    """The mapped function with the module as its first parameter, and that module."""
    target, source = vmap.target, Source(vmap.node.args[0])
    if isinstance(target, Layer) or (isinstance(target, Sym) and isinstance(definition_of(target), Field)):
        inputs = "x" if count == 1 else "*inputs"
        return Text((f"lambda layer, {inputs}: layer({inputs})",), LOOSE), source
    if isinstance(target, Method) and isinstance(target.owner, Self) and not target.owner.after:
        return text("type(", SELF, f").{target.name}"), SELF
    if not isinstance(target, Function) or target.frame is not m.at.frame or not target.node.args.args:
        return None
    names = [part.id for part in descendants(target.node) if isinstance(part, ast.Name)]
    closed = [part for name in names if name != "self" for part in members(m.lookup(name) or NONE)]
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
