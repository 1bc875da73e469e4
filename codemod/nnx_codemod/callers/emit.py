"""Carries out a plan."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nnx_codemod.callers import signatures
from nnx_codemod.callers.callables import Callables, Function, parameter_names
from nnx_codemod.callers.code import MODEL, OPTIMIZER, Arguments, Code, Helper, Holder, joined, nnx
from nnx_codemod.callers.lookup import Variable
from nnx_codemod.callers.naming import choose_names, choose_renames
from nnx_codemod.callers.plan import Plan
from nnx_codemod.callers.signatures import Change
from nnx_codemod.callers.writer import Writer

_TYPES = {MODEL: nnx("Module"), OPTIMIZER: nnx("Optimizer")}


@dataclass(frozen=True)
class Step:
    """A jitted function that is called in a loop, and its leading parameters, which hold NNX objects."""

    path: Path
    qualname: str
    objects: tuple[str, ...]
    #: Whether no layer of the models is reachable in two ways.
    is_tree: bool


def emit(plan: Plan, callables: Callables) -> tuple[dict[Path, str], dict[Step, ast.FunctionDef]]:
    renames = choose_renames(plan, callables)
    writer = Writer(plan.lookup, choose_names(plan, renames))
    for variable, name in renames.items():
        _rename(writer, callables, variable, name, is_factory=variable in plan.factory_variables)
    steps = _functions(writer, plan, renames)
    for node, code in plan.replacements.entries.items():
        writer.replace(node, code)
    _statements(writer, plan)
    entries = [*plan.replacements.entries.items(), *plan.hoists.entries.items()]
    writer.add_helpers((node, helper) for node, code in entries for helper in _helpers_in(code))
    return writer.texts(), steps


def _rename(writer: Writer, callables: Callables, variable: Variable, name: str, *, is_factory: bool) -> None:
    scope, old = variable
    for node in writer.lookup.names_of(variable):
        writer.replace(node, name)
    first = scope.bindings[old][0].node
    if isinstance(first, ast.arg) and isinstance(scope.node, Function):
        writer.replace(first, (name, ": ", first.annotation) if first.annotation and not is_factory else name)
        for keyword in (
            k for call in callables.uses(scope.node).calls for k in call.keywords if k.arg == old
        ):
            writer.replace(keyword, (f"{name}=", keyword.value))


def _functions(writer: Writer, plan: Plan, renames: dict[Variable, str]) -> dict[Step, ast.FunctionDef]:
    changes: dict[Function, Change] = {}
    steps = {}
    for function in plan.dependents:
        holders: dict[str, tuple[Holder, ...]] = dict(plan.parameters.entries.get(function, ()))
        ordered = {name: holders[name] for name in parameter_names(function) if name in holders}
        names = {old: [writer.names[holder] for holder in new] for old, new in ordered.items()}
        types: dict[str, Code] = {writer.names[h]: _TYPES[h.role] for new in ordered.values() for h in new}
        is_step = function in plan.hot_steps and not plan.hot_steps[function][1]
        renamed = {old: new for (scope, old), new in renames.items() if scope.node is function}
        change = changes[function] = Change(function, names, is_step, types, renamed)
        layout = plan.results.entries.get(function, (None, None))[1]
        if isinstance(function, ast.Lambda):
            if names:
                signatures.rewrite_header(writer, change, None)
        elif names or layout and function.returns:
            signatures.rewrite_header(
                writer, change, function.returns and _annotation(function.returns, layout)
            )
        if is_step and isinstance(function, ast.FunctionDef):
            file = plan.lookup.file(function)
            is_tree = not any(flow.model_class.may_share_layers for flow in plan.hot_steps[function][0])
            steps[Step(file.path, file.qualname(function), tuple(change.added), is_tree)] = function
    for node, (function, arguments) in plan.arguments.entries.items():
        if arguments:
            signatures.rewrite_call(writer, changes[function], node, dict(arguments))
    for transform, function in plan.transforms.items():
        layout = plan.results.entries.get(function, (None, None))[1]
        to_nnx = bool(changes[function].added or _returns_objects(layout))
        loses_aux = layout == ("items", None, ("roles",))
        signatures.rewrite_transform(writer, changes[function], transform, to_nnx=to_nnx, loses_aux=loses_aux)
    return steps


def _returns_objects(layout: object) -> bool:
    return layout in _TYPES or isinstance(layout, tuple) and any(map(_returns_objects, layout))


def _annotation(old: ast.expr, layout: tuple | None) -> Code | None:
    """The annotation of a result that has changed as `layout` says. `None` if it cannot be told."""
    items = _annotations(old, layout)
    if items is None or len(items) == 1:
        return items[0] if items else None
    return ("tuple[", joined(items), "]") if items else "None"


def _annotations(old: ast.expr, layout: tuple | None) -> list[Code] | None:
    if not layout:
        return [old]
    kind, *entries = layout
    if kind == "roles":
        return [_TYPES[role] for role in entries]
    elements = old.slice.elts if isinstance(old, ast.Subscript) and isinstance(old.slice, ast.Tuple) else []
    if kind != "items" or len(elements) != len(entries) or any(isinstance(e, ast.Constant) for e in elements):
        return None
    items: list[Code] = []
    for element, entry in zip(elements, entries):
        new = _annotations(element, entry) if entry and entry[0] == "roles" else [_annotation(element, entry)]
        if new is None or None in new:
            return None
        items += filter(None, new)
    return items


def _statements(writer: Writer, plan: Plan) -> None:
    hoisted: dict[ast.stmt, list[Code]] = defaultdict(list)
    for node, codes in plan.hoists.entries.items():
        hoisted[plan.lookup.file(node).statement_of(node)] += codes
    for statement, code in plan.statements.entries.items():
        # The last hoisted statement takes the place of one that vanishes, and so keeps its comment.
        if code := code or (hoisted[statement].pop() if hoisted.get(statement) else None):
            writer.replace(statement, code)
        else:
            writer.remove(statement, keep_comments=True)
    for statement, codes in hoisted.items():
        for code in codes:
            writer.insert_before(statement, code)


def _helpers_in(code: Code) -> Iterator[Helper]:
    if isinstance(code, Helper):
        yield code
    for piece in code if isinstance(code, tuple) else code.items if isinstance(code, Arguments) else ():
        yield from _helpers_in(piece)
