"""What can only be checked once all code is traced: above all, that no use of a flow was missed."""

from __future__ import annotations

import ast
from collections.abc import Callable
from pathlib import Path

from nnx_codemod.callers.callables import Function
from nnx_codemod.callers.saving import restoring_calls
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import Flow

_TRANSPARENT = (ast.Tuple, ast.Call, ast.keyword, ast.Subscript, ast.Attribute, ast.Dict, ast.Starred)


def check_all(t: Tracer, protection: Callable[[Path], str | None]) -> None:
    for check in (_every_read_was_traced, _every_call_was_followed, _every_module_has_weights):
        check(t)
    if not t.plan.blockers:
        _statements_can_change(t)
        _checkpoints_stay_readable(t)
        _files_can_change(t, protection)


def _every_read_was_traced(t: Tracer) -> None:
    for variable, flows in t.plan.tracked.items():
        for node in t.lookup.reads(variable):
            if node not in t.plan.reads.entries:
                _block_unreached(t, flows, node, "{} is used in code whose callers cannot be followed")
        for use in t.lookup.foreign_uses(variable)[:1]:
            t.block(flows, use, "flow-escapes", "another file uses {}")


def _every_call_was_followed(t: Tracer) -> None:
    for function, flows in t.plan.dependents.items():
        uses = t.callables.uses(function)
        for node in uses.others:
            if name := _transform_of(t, node):
                t.block(flows, node, "raw-transform", f"{{}} passes through `{name}`")
            else:
                t.block(flows, node, "flow-escapes", "{} would change, but is also used other than by a call")
        for call in uses.calls:
            if call not in t.plan.followed:
                _block_unreached(
                    t, flows, call, "the function in {} would change, but this call is not part of the flow"
                )


def _block_unreached(t: Tracer, flows: frozenset[Flow], node: ast.AST, message: str) -> None:
    for function in (n for n in t.lookup.file(node).ancestors(node) if isinstance(n, Function)):
        places = [*getattr(function, "decorator_list", ()), *t.callables.uses(function).others]
        if name := next(filter(None, (_transform_of(t, place) for place in places)), ""):
            t.block(flows, node, "raw-transform", f"{{}} is used under `{name}`")
            return
    t.block(flows, node, "flow-escapes", message)


def _transform_of(t: Tracer, node: ast.AST) -> str:
    """The raw transform that a decorator is, or that a function value is passed to."""
    parent = t.lookup.parent(node)
    return t.transform_at(parent if isinstance(parent, ast.Call) else node)


def _every_module_has_weights(t: Tracer) -> None:
    for call, flow in t.constructions.items():
        if flow not in t.checked:
            t.block([flow], call, "flow-escapes", "{} is constructed in code that cannot be followed")
        elif flow not in t.plan.initialized and flow not in t.plan.followers and flow not in t.plan.blockers:
            t.block([flow], call, "no-init", "{} is never initialised")


def _statements_can_change(t: Tracer) -> None:
    plan, lookup = t.plan, t.lookup
    for node, flows in [*plan.hoists.owners.items(), *plan.statements.owners.items()]:
        file = lookup.file(node)
        statement = file.statement_of(node)
        above = list(file.ancestors(node))
        between = above[: above.index(statement)] if node is not statement else []
        start, end = file.span(statement)
        is_alone = not file.text[file.line_starts[statement.lineno - 1] : start].strip() and not (
            file.text[end:].lstrip(" \t").startswith(";")
        )
        if (
            hasattr(statement, "body")
            or not is_alone
            or not all(isinstance(n, _TRANSPARENT) for n in between)
        ):
            t.block(flows, node, "unsupported-form", "{} cannot become a statement of its own here")
        elif node is not statement and (earlier := _overtaken(t, node, statement)):
            t.block(flows, node, "unsupported-form", f"{{}} would run before {lookup.quote(earlier)}")
    for node, flows in plan.replacements.owners.items():
        file = lookup.file(node)
        # Python 3.11 gives wrong positions inside some f-strings.
        if any(isinstance(outer, ast.JoinedStr) for outer in file.ancestors(node)) and not _is_at(
            node, file.source(node)
        ):
            t.plan.block(
                flows, file.statement_of(node), "unsupported-form", "an f-string here uses the model"
            )


def _is_at(node: ast.expr, text: str) -> bool:
    try:
        return ast.dump(ast.parse(text, mode="eval").body) == ast.dump(node)
    except SyntaxError:
        return False


def _overtaken(t: Tracer, hoisted: ast.AST, statement: ast.stmt) -> ast.AST | None:
    """Something that ran before `hoisted` in its statement, and would now run after it and notice."""
    file, plan = t.lookup.file(statement), t.plan
    start = file.span(hoisted)[0]
    for node in ast.walk(statement):
        if not isinstance(node, ast.expr) or file.span(node)[1] > start:
            continue
        around = [node, *file.ancestors(node)]
        if any(n in plan.hoists.entries and file.span(n)[1] <= start for n in around):
            continue
        if (
            node in plan.replacements.entries and node not in t.constructions or node in plan.followed
        ) and not any(n in plan.erased and not isinstance(n, ast.Call) for n in around):
            return node
        is_effect = isinstance(node, ast.Call) and node not in plan.erased and not t.lookup.is_pure_call(node)
        if is_effect and not any(n in plan.hoists.entries for n in around):
            return node
    return None


def _checkpoints_stay_readable(t: Tracer) -> None:
    for flow, layout in t.plan.saves.values():
        for call in restoring_calls(t.lookup):
            reader, other = t.plan.restores.get(call, (None, ""))
            if not reader or reader.model_class is flow.model_class and other != layout:
                t.block([flow], call, "checkpoint-shared", "{} may read what this flow saves")


def _files_can_change(t: Tracer, protection: Callable[[Path], str | None]) -> None:
    plan = t.plan
    for table in (plan.replacements, plan.hoists, plan.statements, plan.parameters, plan.arguments):
        for node, flows in table.owners.items():
            if cause := protection(t.lookup.file(node).path):
                plan.block(flows, node, "flow-excluded", f"this file would have to change, but {cause}")
