"""What can only be checked of lifted methods and functions once their whole class is known."""

from __future__ import annotations

import ast

from nnx_codemod.design.draft import Draft
from nnx_codemod.design.gradient_uses import check_gradient_uses
from nnx_codemod.design.parameter_trees import is_parameter_tree
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.lifted_methods import jitted, rematerialised, scanned
from nnx_codemod.interpret.trace.trace import ClassTrace
from nnx_codemod.project.linen_names import LIFTS, linen_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.symbolic.symbols import Library

_NNX_TRANSFORMS = {
    f"nnx.{name}" for name in "scan vmap remat jit cond switch while_loop vjp custom_vjp".split()
}


def check_lifted_code(draft: Draft) -> None:
    trace = draft.trace
    for owner in draft.cls.lineage:
        for method in owner.own_methods.values():
            _check_method(draft, owner, method)
            _hand_over_self(draft, owner, method)
    for node, file in trace.lifts.functions.items():
        if node not in trace.lifts.called and node not in trace.lifts.custom_gradients:
            raise Unsupported(
                "linen-transform", "the calls of this lifted function cannot be seen", node, file
            )
    _check_gradients(draft)
    for site, pairs in draft.sites.items():
        if (
            site.usage.stacked_by
            and site.usage.holder
            and site.usage.stacked_by.node is site.usage.holder.at.node
        ):
            if site.usage.holder.why_wrapped:
                raise site.problem(
                    "wrapped-holder",
                    f"{site.usage.holder.why_wrapped.message}; but it is given a layer to stack",
                )
        elif site.usage.stacked_by and (
            site.usage.escaped or site.usage.holder or not all(use.is_stacked for _, use in pairs)
        ):
            raise site.problem(
                "linen-transform", f"`{site.label}` is stacked by a transform, and also used outside it"
            )


def _check_gradients(draft: Draft) -> None:
    trace = draft.trace
    for site, (node, file) in trace.lifts.differentiated.items():
        if not (is_parameter_tree(site) if site else draft.summary.is_parameter_tree):
            message = "it differentiates a module that holds more than parameters, or holds one twice"
            raise Unsupported("linen-transform", message, node, file)
    check_gradient_uses(trace.lifts.vjps, [*trace.lifts.custom_gradients.values()], draft.cls.index)


def _hand_over_self(draft: Draft, owner: ModuleClass, method: ast.FunctionDef) -> None:
    """Under `@jax.vmap` a method would change a copy of the module, and so draw the same keys in every call."""
    if "jax.vmap" not in owner.decorators(method):
        return
    draws = any(member.kind == "stream" for member in draft.trace.edits.members)
    changed = (use for site, pairs in draft.sites.items() if site.changes_when_called for _, use in pairs)
    if (
        draws
        or draft.summary.module_fields
        or any(f.node is method for use in changed for f in use.frame.chain())
    ):
        for node in (part for decorator in method.decorator_list for part in descendants(decorator)):
            if (
                isinstance(node, ast.Name | ast.Attribute)
                and owner.index.external_name(node, owner.file) == "jax.vmap"
            ):
                draft.trace.edits.rewrites[node] = (Library("flax.nnx.vmap"), owner.file)
                draft.summary.runs_transforms = True


def runs_transforms(trace: ClassTrace) -> bool:
    """For a class of either kind."""
    if trace.cls.framework == "nnx":
        nodes = (node for cls in trace.cls.lineage for node in descendants(cls.node))
        is_own = any(
            isinstance(node, ast.Attribute) and ast.unparse(node) in _NNX_TRANSFORMS for node in nodes
        )
    else:
        names = (
            name
            for cls in trace.cls.lineage
            for method in cls.own_methods.values()
            for name in cls.decorators(method)
        )
        is_own = trace.lifts.runs_transforms or any(linen_name(name) in LIFTS for name in names)
    return is_own or any(site.runs_transforms for site in trace.sites)


def _calls_itself(draft: Draft) -> bool:
    """Only the adapter's own `__call__` can derive its keys as `nn.jit` did."""
    nodes = (node for cls in draft.cls.mro for node in descendants(cls.node))
    callees = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
    return any(callee == "self" or callee.endswith(".__call__") for callee in callees)


def _check_method(draft: Draft, owner: ModuleClass, method: ast.FunctionDef) -> None:
    summary, scan = draft.summary, scanned(owner, method)
    takes_more = summary.call_fields or any(factory.has_flag for factory in summary.factories.values())
    if jitted(owner, method) is not None and (takes_more or _calls_itself(draft)):
        message = "its jitted method is called by another, or would need more arguments"
        raise Unsupported("linen-transform", message, method.decorator_list[0], owner.file)
    if not scan and not rematerialised(owner, method):
        return
    is_helper = any(
        frame.node is method and frame is not site.at.activation
        for site in draft.sites
        for frame in site.at.frame.chain()
    )
    if scan and (summary.collections or summary.draws_keys):  # NNX's scan cannot change what its steps share
        why = "has state or draws keys"
    elif summary.sows or not summary.is_eager:
        why = "sows values, or holds a layer that is only built by its first call"
    elif takes_more or is_helper:
        why = "would need keyword arguments, which NNX's transform does not pass on"
    else:
        return
    raise Unsupported("linen-transform", f"its lifted method {why}", method.decorator_list[0], owner.file)
