"""Asking `eval_shape` where arithmetic cannot say.

When a class needs this, each array variable `x` of the method gets a shadow in `__init__`: a `ShapeDtypeStruct` that
is taken through the same step. Only the shadows that some size depends on are written out.
"""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from nnx_codemod.discover.flows import returned
from nnx_codemod.interpret.linen.structs import completed, struct_of
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.frames import Argument, Arguments, Frame
from nnx_codemod.interpret.trace.sites import Layer, Weight
from nnx_codemod.symbolic.availability import is_unknown
from nnx_codemod.symbolic.spans import blurred, rank
from nnx_codemod.symbolic.symbols import Const, Input, Op, Sym, Unknown, Value
from nnx_codemod.symbolic.values import Array, Opaque, Seq, holds, options


def shadow(m: Machine, name: str, value: Value, source: ast.expr | None, position: int | None = None) -> None:
    if not m.probing or m.in_setup or holds(value, Layer) or not holds(value, Array, Input, Opaque):
        m.locals.pop(f"~{name}", None)
        return
    code = struct_of(m, value, source if position is None else None)
    if position is not None and source is not None and is_unknown(code):
        code = Op("[]", (struct_of(m, Opaque(), source), Const(position)))
    m.locals[f"~{name}"] = var = m.define(name, code)
    var.definition = None


def shadow_inputs(m: Machine, frame: Frame) -> None:
    variables = m.at.path.variables[frame]
    for name, value in list(variables.items()) if m.probing and not m.in_setup else ():
        if isinstance(value, Input):
            tests = (frame.file.parent(use) for use in frame.file.scope_in(frame.node).uses(name))
            if any(
                isinstance(test, ast.Compare) and ast.unparse(test.comparators[0]) == "None" for test in tests
            ):
                m.inputs.optional.add(value)  # the test itself comes too late for the shadow
            variables[f"~{name}"] = var = m.define(name, struct_of(m, value, None))
            var.definition = None


def shadow_parameters(m: Machine, frame: Frame) -> None:
    for name, given in frame.arguments.items() if m.probing and not m.in_setup else ():
        if holds(given.value, Array, Input, Opaque):
            m.at.path.variables[frame][f"~{name}"] = struct_of(
                m, given.value, given.node if given.frame is m.at.frame else None
            )


def shadow_result(m: Machine, node: ast.Return, value: Value) -> None:
    """Keep the shadow of what a helper that builds or calls layers returns, if it has just this one `return`."""
    frame = m.at.frame
    if m.probing and not m.in_setup and frame.call and holds(value, Array, Input, Opaque):
        if returned(frame.node) == [node.value] and any(frame in site.frames for site in m.sites):
            m.returned[frame.call] = struct_of(m, value, node.value)


def as_binary(m: Machine, node: ast.AugAssign, value: Value) -> ast.expr | None:
    """For `x += y`: `x`, if the shape stays the same."""
    old = m.values.get(node.target)
    return node.target if isinstance(old, Array) and m.geometry.of(old) == m.geometry.of(value) else None


def measured(m: Machine, value: Value, node: ast.expr | None) -> Value:
    """`value`, with whatever is unknown of its shape read from a probe."""
    if m.probing and isinstance(value, Seq) and value.is_fixed and holds(value, Array):
        return _measured_items(m, value, node)
    if (
        not m.probing
        or m.in_setup
        or node is None
        or not all(isinstance(option, Array | Opaque) for option in options(value))
        or isinstance(value, Weight)
    ):
        return value
    shape = m.geometry.of(value)
    is_known = not shape or not any(map(is_unknown, (*shape, m.geometry.dim(shape, -1))))
    if is_known or (isinstance(value, Opaque) and isinstance(m.file.parent(node), ast.Return)):
        return value
    struct = struct_of(m, value, node)
    if isinstance(struct, Unknown):
        return value
    struct = struct if isinstance(node, ast.Name) else m.define("x", struct, generated=True)
    return Array(completed(m, shape, struct))


def _measured_items(m: Machine, value: Seq, node: ast.expr | None) -> Value:
    if isinstance(node, ast.Tuple) and len(node.elts) == len(value.items):
        items = [
            measured(m, i, part) if isinstance(i, Array) else i for i, part in zip(value.items, node.elts)
        ]
    elif isinstance(node, ast.Name) and isinstance(struct := m.lookup(f"~{node.id}"), Sym):
        items = [
            (
                Array(completed(m, m.geometry.of(item), Op("[]", (struct, Const(position)))))
                if isinstance(item, Array) and any(map(is_unknown, item.shape))
                else item
            )
            for position, item in enumerate(value.items)
        ]
    else:
        return value
    return Seq(tuple(items), value.kind)


def before_flattening(m: Machine, value: Value, node: ast.Name) -> Value:
    """An array whose sizes a `-1` multiplies is measured first, since arithmetic can then do that step."""
    user = m.file.parent(node)
    call = m.file.parent(user) if isinstance(user, ast.Attribute) else user
    if not isinstance(call, ast.Call) or not isinstance(value, Array) or isinstance(value, Weight):
        return value
    name, struct = getattr(call.func, "attr", ""), m.lookup(f"~{node.id}")
    target = ast.unparse(call.args[-1]) if call.args and name == "reshape" else ""
    is_flattened = name in ("ravel", "flatten") or re.search(r"(^|[(\[ ])-1,?[)\]]?$", target) is not None
    is_flattened &= not target.endswith("shape[-1]")
    if not is_flattened or (user is not call.func and call.args[:1] != [node]) or not isinstance(struct, Sym):
        return value
    shape = m.geometry.of(value)
    if not any(map(is_unknown, shape)):
        return value
    return Array(completed(m, shape if rank(shape) else blurred(shape), struct))


def measured_arguments(m: Machine, arguments: Arguments, starts_with_array: bool) -> Arguments:
    def measure(given: Argument) -> Argument:
        is_first = any(given is first for first in arguments.positional[:1])
        is_array = isinstance(given.value, Array | Seq) or (is_first and starts_with_array)
        return (
            replace(given, value=measured(m, given.value, given.node))
            if is_array and given.frame is m.at.frame
            else given
        )

    if not m.probing:
        return arguments
    keywords = {name: measure(given) for name, given in arguments.keywords.items()}
    return replace(arguments, positional=tuple(map(measure, arguments.positional)), keywords=keywords)
