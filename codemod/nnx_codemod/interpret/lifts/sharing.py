"""The options of a lifted transform that decide what it shares between steps."""

from __future__ import annotations

import ast
from typing import Any

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.frames import Argument, Transformed
from nnx_codemod.project.file import File
from nnx_codemod.symbolic.program import If, Line
from nnx_codemod.symbolic.symbols import Const, Field, Op, Sym, any_of, constant, definition_of, text
from nnx_codemod.symbolic.values import Map, Seq, as_sequence

SHARING_OPTIONS = ("variable_axes", "variable_broadcast", "variable_carry", "split_rngs")


def sharing_options(m: Machine, lift: Transformed) -> dict[str, Any] | None:
    """Their values, or `None` if one is not known. A field that nothing sets counts as its default."""
    values, assumed = {}, {}
    for name in (name for name in SHARING_OPTIONS if name in lift.options):
        given = lift.options[name]
        held = definition_of(given.value) if isinstance(given.value, Sym) else None
        try:
            if isinstance(held, Field):
                values[name] = assumed[held.name] = _unchanged_default(m, held.name)
            else:
                values[name] = _written_out(m, given)
        except ValueError:
            return None
    if assumed and lift.node not in m.lifts.called:
        _refuse_other_values(m, assumed, lift.node)
    return values


def _written_out(m: Machine, given: Argument) -> Any:
    value = as_sequence(given.value)
    if known := constant(value):
        return known.value
    if isinstance(value, Map) and not value.is_open:
        return {key: _written_out(m, Argument(held)) for key, held in value.entries}
    if isinstance(value, Seq) and value.is_fixed:
        return tuple(_written_out(m, Argument(item)) for item in value.items)
    return _literal(m, given.node, m.file)


def _literal(m: Machine, node: ast.expr | None, file: File) -> Any:
    if node is None:
        raise ValueError("there is no expression")
    if isinstance(node, ast.Call) and not node.keywords:
        if m.index.external_name(node.func, file).endswith(("FrozenDict", ".freeze")):
            return ast.literal_eval(node.args[0]) if node.args else {}
    return ast.literal_eval(node)


def _unchanged_default(m: Machine, name: str) -> Any:
    classes, positional = m.flows.classes, m.cls.positional_fields
    if m.flows.gets_unknown_keywords(m.cls, name):
        raise ValueError("the project may set it")
    for file in classes.files.values():
        for call in file.calls:
            is_library = m.index.external_name(call.func, file).startswith("flax.")
            if not is_library and any(keyword.arg == name for keyword in call.keywords):
                raise ValueError("the project may set it")
            if name in positional[: len(call.args)] and classes.of(call.func, file) is m.cls:
                raise ValueError("the project sets it")
    return _literal(m, m.cls.fields[name].default, m.cls.fields[name].file)


def _refuse_other_values(m: Machine, assumed: dict[str, Any], node: ast.Call) -> None:
    names = ", ".join(f"`{name}`" for name in assumed)
    m.note("fixed-option", f"nothing sets {names}, and the constructor now takes only the default", node)
    tests = (
        Op("!=", (Field(name), _code(value))) if value else Field(name) for name, value in assumed.items()
    )
    check = If(any_of(*tests))
    message = Const("The options of the transform are fixed." if len(assumed) > 1 else f"{names} is fixed.")
    check.then.add(Line(text("raise NotImplementedError(", message, ")"), is_raise=True, keep=True))
    m.program.root.add(check, 0)


def _code(value: Any) -> Sym:
    if isinstance(value, dict):
        entries = tuple(text(Const(key), ": ", Const(held)) for key, held in value.items())
        return text("{", Op("arguments", entries), "}")
    return Const(value)
