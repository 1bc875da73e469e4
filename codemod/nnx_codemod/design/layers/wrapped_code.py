"""The code that builds a layer in `LinenToNNX`."""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from nnx_codemod.design.layers.precision import follows_weights
from nnx_codemod.interpret.trace.declarations import holds_modules
from nnx_codemod.interpret.trace.dependencies import Dependencies
from nnx_codemod.interpret.trace.frames import Argument, Arguments, written_call
from nnx_codemod.interpret.trace.sites import ClassCode, Layer, Site
from nnx_codemod.interpret.trace.trace import ClassTrace
from nnx_codemod.project.nodes import child_nodes
from nnx_codemod.rules.nnx_names import LOGICALLY_PARTITIONED, PARTITIONED
from nnx_codemod.symbolic.availability import leaves
from nnx_codemod.symbolic.symbols import (
    NONE,
    RNGS,
    TRUE,
    Const,
    Field,
    Library,
    Op,
    Sym,
    call,
    definition_of,
    text,
)
from nnx_codemod.symbolic.values import code_of, holds

WRAPPER = Library("nnx_runtime.LinenToNNX")
_ONLY_SHOWS = re.compile(r"^print$|^log\w*\.|^warnings\.|\.debug\.|\.named_scope$")


def wrapped_layer(trace: ClassTrace, site: Site, dependencies: Dependencies) -> Sym:
    if site.usage.must_be_native:
        why = site.why_wrapped.message if site.why_wrapped else ""
        raise site.problem("wrapped-and-inspected", f"{why}; but {site.usage.must_be_native[0]}")
    module = _linen_construction(trace, site, dependencies)
    wrapper = Library(f"{WRAPPER.name}.of") if site.target.may_be_no_module else WRAPPER
    site.decision.settings = {}
    may_read_name = site.target.may_be_no_module and any(cls.takes_name for cls in trace.flows.classes.linen)
    if (position_read_by(site) or "name" * may_read_name) not in ("", "name" * bool(site.given.name)):
        return call(wrapper, module, rngs=RNGS, needs_path=TRUE)
    if (
        site.target.summary
        and site.why_wrapped
        and site.why_wrapped.code == "child-is-linen"
        and not (site.decision.call_fields or site.target.lifts or site.target.summary.factories)
    ):
        # It will be converted in a later step, which can then drop the wrapper without touching anything else.
        entries = [text(Const(name), ": ", size) for name, size in site.decision.sizes.items()]
        sizes = text("{", Op("arguments", tuple(entries)), "}")
        if entries and not site.decision.condition and not site.usage.builds and not dependencies.gap(sizes):
            return call(wrapper, module, sizes=sizes, rngs=RNGS)
    return call(wrapper, module, rngs=RNGS)


def _linen_construction(trace: ClassTrace, site: Site, dependencies: Dependencies) -> Sym:
    agreed = trace.context.passed_fields(site.at.anchor) or ()
    late = [
        name
        for name, given in site.given.fields.items()
        if name in agreed
        or dependencies.gap_of_option(code_of(given.value))
        or follows_weights(trace, code_of(given.value), dependencies)
    ]
    is_passable = (
        not site.at.in_setup
        and site.usage.holder is None
        and not site.target.lifts
        and set(late) <= site.given.in_reach
    )
    is_passable &= not (site.target.rule and site.target.rule.holds) and not any(
        holds(site.given.fields[n].value, Layer) for n in late
    )
    if late and (not is_passable or any(name.startswith("#") for name in late)):
        message = f"the `{late[0]}` of `{site.label}` is only known during a call, and cannot be passed with the call"
        raise site.problem("call-time-argument", message)
    site.decision.call_fields = tuple(late)
    replaced = {id(site.given.fields[name]): Argument(NONE) for name in late}
    for given in site.given.fields.values():
        if id(given) not in replaced:
            replaced[id(given)] = _linen_argument(trace, site, given, dependencies)
    arguments = replace(
        site.given.arguments,
        positional=tuple(replaced.get(id(given), given) for given in site.given.arguments.positional),
        keywords={
            name: replaced.get(id(given), given) for name, given in site.given.arguments.keywords.items()
        },
    )
    asked = position_read_by(site)
    if asked == "name" and site.given.name:
        arguments = arguments.followed_by(Arguments((), {"name": site.given.name}))
    elif asked == "parent" or (asked and site.decision.is_absorbed):
        message = f"`{site.label}` reads its own `{asked}`, which it only has when Linen code is the caller"
        raise site.problem("reads-own-path", message)
    callee = definition_of(site.target.callee) if site.target.callee else None
    callee = callee if isinstance(callee, ClassCode | Library) else site.target.callee
    code = callee and written_call(callee, arguments)
    if why := dependencies.gap(code):
        raise site.problem("not-build-time", f"`{site.label}` cannot be built in `__init__`, as {why}")
    assert code is not None
    if {PARTITIONED, LOGICALLY_PARTITIONED} & {*leaves(code)} and not (
        site.target.child and trace.context.is_converted(site.target.child)
    ):
        raise site.problem(
            "partitioning", f"`{site.label}` has to be wrapped, and is given a partitioned initializer"
        )
    return code


def position_read_by(site: Site) -> str:
    """The attribute by which a Linen child asks where it is in the model, if any."""
    nodes: list[ast.AST] = [cls.node for cls in (site.target.child.mro if site.target.child else ())]
    for node in nodes:
        callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if not isinstance(node, ast.Raise | ast.Assert) and not _ONLY_SHOWS.search(callee):
            nodes += child_nodes(node)
    read = {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr in ("path", "name", "parent")
    }
    found = [
        code
        for code in ("self.parent", "self.scope.parent", "self.path", "self.scope.path", "self.name")
        if code in read
    ]
    return found[0].rpartition(".")[2] if found else ""


def _linen_argument(trace: ClassTrace, site: Site, given: Argument, dependencies: Dependencies) -> Argument:
    """A Linen module cannot hold NNX ones, so layers that it is given have to stay Linen with it."""
    value = given.value
    field = definition_of(value) if isinstance(value, Sym) else None
    is_module_field = isinstance(field, Field) and holds_modules(trace, field.name)
    if not holds(value, Layer) and not is_module_field:
        return given
    inner = value.site if isinstance(value, Layer) and not value.path else None
    if (
        inner is None
        or not inner.at.in_setup
        or inner.usage.is_stored
        or inner.given.name
        or inner.usage.holder is not site
        or not inner.ref.generated
    ):
        why = site.why_wrapped.message if site.why_wrapped else f"`{site.label}` is wrapped"
        raise site.problem("wrapped-holder", f"{why}; but it is given a layer that belongs to this class")
    inner.decision.is_absorbed = True
    return Argument(_linen_construction(trace, inner, dependencies))
