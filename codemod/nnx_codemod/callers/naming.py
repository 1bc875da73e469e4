"""Chooses the names of the new variables, and new names for old ones that change their meaning."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator

from nnx_codemod.callers.callables import Callables, Function
from nnx_codemod.callers.code import MODEL, OPTIMIZER, Holder
from nnx_codemod.callers.lookup import Lookup, Variable
from nnx_codemod.callers.plan import Plan
from nnx_codemod.project.file import Scope

_WEIGHT_WORDS = re.compile(r"(^|_)(train_state|opt_state|state|params|parameters|variables|weights|vars)$")
_GENERIC_PREFIXES = ("", "init", "initial", "new", "train", "model", "opt", "optimizer")


def choose_renames(plan: Plan, callables: Callables) -> dict[Variable, str]:
    """A module that becomes a `partial`, and an Optax transformation, give up their names to the new objects."""
    lookup = plan.lookup
    wanted = {v: f"make_{v[1]}" for v in plan.factory_variables - plan.kept}
    files = {holder.scope.file for holder in plan.holders if holder.role == OPTIMIZER}
    for node in (node for file in files for node in file.mentions.get(OPTIMIZER, ())):
        if (
            isinstance(node, ast.Name)
            and isinstance(node.ctx, ast.Load)
            and (variable := lookup.variable(node))
        ) and all(lookup.called(origin).startswith("optax.") for origin in callables.origins(node)):
            wanted[variable] = "tx"
    return {v: name for v, name in wanted.items() if _can_rename(plan, callables, v, name)}


def _can_rename(plan: Plan, callables: Callables, variable: Variable, new: str) -> bool:
    scope, name = variable
    is_clash = scope.lookup(new) or any(
        getattr(node, "id", None) == new or isinstance(node, ast.arg) and node.arg == new
        for node in ast.walk(scope.node)
    )
    if is_clash or callables.lookup.foreign_uses(variable):
        return False
    if all(isinstance(binding.node, ast.Name) for binding in scope.bindings[name]):
        return True
    if not isinstance(scope.node, Function) or not isinstance(scope.bindings[name][0].node, ast.arg):
        return False
    uses = callables.uses(scope.node)
    callees = filter(None, (callables.callee(call.func) for call in uses.calls))
    options = [option or "" for callee in callees for t in callee.transforms for option in t.options]
    is_in_options = any("argnames" in option for option in options) and scope.node not in plan.dependents
    return not uses.others and not is_in_options and all(k.arg for call in uses.calls for k in call.keywords)


def choose_names(plan: Plan, renames: dict[Variable, str]) -> dict[Holder, str]:
    names: dict[Holder, str] = {}
    for holder in plan.holders:
        names[holder] = next(
            n for n in _candidates(plan, holder) if _is_free(plan, renames, names, holder, n)
        )
    return names


def _candidates(plan: Plan, holder: Holder) -> Iterator[str]:
    """A scope with several models tells them apart as it told their modules or weights apart."""
    lookup = plan.lookup
    module_name = _assigned_name(lookup, plan.holder_flows[holder].call, directly=True) or MODEL
    old = holder.source if isinstance(holder.source, str) else _assigned_name(lookup, holder.source)
    prefix = _WEIGHT_WORDS.sub("", old or "")
    prefixes = [p for p in (prefix if prefix != old else "", module_name) if p not in _GENERIC_PREFIXES]
    rivals = [h for h in plan.holders if h.scope is holder.scope and h.role == holder.role]
    if holder.role == MODEL and all(
        plan.holder_flows[h] is not plan.holder_flows[holder] for h in rivals if h != holder
    ):
        first = [module_name] if module_name != MODEL or len(rivals) == 1 else []
    else:
        first = [holder.role] if len(rivals) == 1 else []
    yield from first
    yield from (f"{p}_{holder.role}" for p in prefixes)
    yield from (holder.role, f"nnx_{holder.role}") if len(rivals) == 1 else (holder.role,)
    yield from (f"{holder.role}_{number}" for number in itertools.count(2))


def _assigned_name(lookup: Lookup, node: ast.AST, *, directly: bool = False) -> str | None:
    match lookup.file(node).statement_of(node):
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
            return name if value is node or not directly else None
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return next((getattr(t, "id", None) for t, value in zip(targets, values) if value is node), None)
    return None


def _is_free(
    plan: Plan, renames: dict[Variable, str], names: dict[Holder, str], holder: Holder, name: str
) -> bool:
    def survives(variable: Variable | None) -> bool:
        if variable in renames:
            return False
        if variable not in plan.tracked or variable in plan.kept or variable in plan.factory_variables:
            return True
        return not all(isinstance(b.node, ast.Name | ast.arg) for b in variable[0].bindings[name])

    # The name must not be another variable between the holder and its uses...
    for use in plan.holders[holder]:
        for scope in _outwards(use, holder.scope):
            is_visible = scope is use or not isinstance(scope.node, ast.ClassDef)
            if is_visible and name in scope.bindings and survives((scope, name)):
                return False
    # ...nor hide one from further out.
    for node in holder.scope.file.mentions.get(name, ()):
        if isinstance(node, ast.Name) and holder.scope in _outwards(plan.lookup.scope(node), None):
            variable = plan.lookup.variable(node)
            if survives(variable) and not (variable and holder.scope in _outwards(variable[0], None)):
                return False
    rivals = (other for other, taken in names.items() if taken == name)
    return not any(_hides(plan, holder, other) or _hides(plan, other, holder) for other in rivals)


def _hides(plan: Plan, inner: Holder, outer: Holder) -> bool:
    if outer.scope not in _outwards(inner.scope, None):
        return False
    return inner.scope is outer.scope or any(
        inner.scope in _outwards(use, None) for use in plan.holders[outer]
    )


def _outwards(scope: Scope, last: Scope | None) -> list[Scope]:
    scopes = [scope]
    while scopes[-1] is not last and (parent := scopes[-1].parent):
        scopes.append(parent)
    return scopes
