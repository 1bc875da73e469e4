"""Finds the flows of a project and traces them until only those that can be rewritten are left."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from nnx_codemod.callers import checks, expressions, statements
from nnx_codemod.callers.callables import Callables, Function, parameter_names
from nnx_codemod.callers.classes import ModelClass
from nnx_codemod.callers.functions import TooLarge
from nnx_codemod.callers.lookup import Lookup
from nnx_codemod.callers.plan import Plan
from nnx_codemod.callers.tracer import Frame, Tracer
from nnx_codemod.callers.values import Flow, Memory, Plain
from nnx_codemod.project.file import FUNCTIONS
from nnx_codemod.project.outcomes import Reason

ADAPTER = "nnx_runtime.NNXToLinen"


@dataclass
class Analysis:
    plan: Plan
    kept: dict[Flow, list[Reason]] = field(default_factory=dict)
    #: What any pass found, also for flows that a later pass no longer traced.
    followers: dict[Flow, Flow] = field(default_factory=dict)
    initialized: set[Flow] = field(default_factory=set)
    class_uses: set[ast.Call] = field(default_factory=set)


def find_flows(lookup: Lookup) -> tuple[list[Flow], list[tuple[ast.Call, ast.ClassDef]]]:
    """The constructions outside model code, and the places where a class itself is put on the adapter."""
    classes: dict[ast.ClassDef, ModelClass] = {}
    flows, class_uses = [], []
    for file in lookup.files_mentioning("NNXToLinen"):
        for node in ast.walk(file.tree):
            name = lookup.called(node)
            if name not in (ADAPTER, f"{ADAPTER}.of") or not isinstance(node, ast.Call) or not node.args:
                continue
            definition, parent = lookup.definition(node.args[0]), file.parent(node)
            if not isinstance(definition, ast.ClassDef) or _is_in_module_class(lookup, node):
                continue
            model_class = classes.setdefault(definition, ModelClass(lookup, definition))
            if name == ADAPTER:
                flows.append(Flow(node, model_class, node.args[0], (*node.args[1:], *node.keywords)))
            elif isinstance(parent, ast.Call) and parent.func is node:
                flows.append(Flow(parent, model_class, node.args[0], (*parent.args, *parent.keywords)))
            else:
                class_uses.append((node, definition))
    return flows, class_uses


def _is_in_module_class(lookup: Lookup, node: ast.AST) -> bool:
    classes = [outer for outer in lookup.file(node).ancestors(node) if isinstance(outer, ast.ClassDef)]
    for outer in classes:
        for base in (part for root in outer.bases for part in ast.walk(root) if isinstance(part, ast.expr)):
            if lookup.external(base).startswith(("flax.linen.", "flax.nnx.")):
                return True
            if isinstance(definition := lookup.definition(base), ast.ClassDef) and definition not in classes:
                classes.append(definition)
    return False


def analyse(callables: Callables, flows: list[Flow], protection: Callable[[Path], str | None]) -> Analysis:
    """A flow that is blocked becomes ordinary code to the others, which may block them in turn."""
    result = Analysis(Plan(callables.lookup))
    factories: frozenset[Flow] = frozenset()
    while True:
        t = _trace(callables, [flow for flow in flows if flow not in result.kept], factories)
        if not t.plan.factories <= factories:
            factories |= t.plan.factories
            continue
        if not t.plan.blockers:
            checks.check_all(t, protection)
        result.plan = t.plan
        result.kept |= t.plan.blockers
        result.followers |= t.plan.followers
        result.initialized |= t.plan.initialized
        result.class_uses |= t.plan.class_uses
        if not t.plan.blockers:
            return result


def _trace(callables: Callables, flows: list[Flow], factories: frozenset[Flow]) -> Tracer:
    lookup = callables.lookup
    constructions = {flow.call: flow for flow in flows}
    t = Tracer(callables, constructions, factories, expressions.evaluate, statements.run)
    roots = {flow: _roots(t, flow) for flow in flows}
    for root in dict.fromkeys(root for group in roots.values() for root in group):
        t.memory, t.frames, t.attempts = Memory(), [Frame(lookup.file(root).scope_in(root))], []
        t.calls_followed = 0
        try:
            _run_root(t, root)
        except Exception as error:
            is_large = isinstance(error, TooLarge | RecursionError)
            code, cause = ("flow-escapes", "it is too large") if is_large else ("internal-error", repr(error))
            for flow in (flow for flow in flows if root in roots[flow]):
                t.plan.block(
                    [flow], flow.call, code, f"the code that uses this model was not traced: {cause}"
                )
    return t


def _run_root(t: Tracer, root: ast.AST) -> None:
    if isinstance(root, FUNCTIONS):
        for name in parameter_names(root):  # type: ignore[arg-type]
            statements.set_variable(t, (t.frame.scope, name), Plain())
    if isinstance(root, ast.Lambda):
        statements.finish(t, root.body, root.body)
    else:
        t.run(root.body)  # type: ignore[attr-defined]


def _roots(t: Tracer, flow: Flow) -> list[ast.AST]:
    """The modules and functions from which the flow can start, and which nothing known calls."""
    readers: list[ast.Name] = []
    if t.is_global(flow) and (variable := t.lookup.variable(t.lookup.parent(flow.call).targets[0])):  # type: ignore[union-attr]
        readers = t.lookup.reads(variable)
    t.leads_to_flow.update(_callers(t, [flow.call, *readers]))
    starters = [
        node for node in readers if getattr(t.lookup.parent(node), "attr", "") not in ("apply", "bind")
    ]
    return [body for body, is_root in _callers(t, [flow.call, *starters]).items() if is_root]


def _callers(t: Tracer, nodes: list[ast.AST]) -> dict[ast.AST, bool]:
    """The bodies that hold the nodes and all that call those, each with whether unknown code may call it."""
    reached, found = list(dict.fromkeys(_bodies(t.lookup, nodes))), {}
    for body in reached:
        uses = t.callables.uses(body) if isinstance(body, Function) else None
        found[body] = not uses or bool(uses.others) or not uses.calls
        reached += [
            b for b in dict.fromkeys(_bodies(t.lookup, uses.calls if uses else ())) if b not in reached
        ]
    return found


def _bodies(lookup: Lookup, nodes: Iterable[ast.AST]) -> Iterable[ast.AST]:
    for node in nodes:
        scope = lookup.scope(node)
        while scope.parent and not isinstance(scope.node, FUNCTIONS):
            scope = scope.parent
        yield scope.node
