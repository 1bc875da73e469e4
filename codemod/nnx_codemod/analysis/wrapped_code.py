"""The code that builds a layer in `LinenToNNX`."""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from nnx_codemod.analysis.availability import leaves
from nnx_codemod.analysis.dependencies import Dependencies
from nnx_codemod.analysis.interpreter import callables
from nnx_codemod.analysis.interpreter.construction import written_call
from nnx_codemod.analysis.interpreter.library import PARTITIONED
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import ClassCode, Site
from nnx_codemod.analysis.symbols import (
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
from nnx_codemod.analysis.twin_choice import follows_weights
from nnx_codemod.analysis.values import (
    Argument,
    Arguments,
    Layer,
    code_of,
    holds,
)
from nnx_codemod.project.nodes import child_nodes

WRAPPER = Library("nnx_runtime.LinenToNNX")
_ONLY_SHOWS = re.compile(r"^print$|^log\w*\.|^warnings\.|\.debug\.|\.named_scope$")


def wrapped_layer(m: Machine, site: Site, dependencies: Dependencies) -> Sym:
    if site.must_be_native:
        why = site.lazy.message if site.lazy else ""
        raise site.problem("wrapped-and-inspected", f"{why}; but {site.must_be_native[0]}")
    module = _linen_construction(m, site, dependencies)
    wrapper = Library(f"{WRAPPER.name}.of") if site.is_uncertain else WRAPPER
    site.settings = {}
    if _position_read_by(site) not in ("", "name" * bool(site.name)):
        return call(wrapper, module, rngs=RNGS, needs_path=TRUE)
    if (
        site.summary
        and site.lazy
        and site.lazy.code == "child-is-linen"
        and not (site.call_fields or site.lifts or site.summary.factories)
    ):
        # It will be converted in a later step, which can then drop the wrapper without touching anything else.
        entries = [text(Const(name), ": ", size) for name, size in site.sizes.items()]
        sizes = text("{", Op("arguments", tuple(entries)), "}")
        if entries and not site.condition and not site.builds and not dependencies.gap(sizes):
            return call(wrapper, module, sizes=sizes, rngs=RNGS)
    return call(wrapper, module, rngs=RNGS)


def _linen_construction(m: Machine, site: Site, dependencies: Dependencies) -> Sym:
    agreed = m.context.passed_fields(site.anchor) or ()
    late = [
        name
        for name, given in site.fields.items()
        if name in agreed
        or dependencies.gap_of_option(code_of(given.value))
        or follows_weights(m, code_of(given.value), dependencies)
    ]
    is_passable = not site.in_setup and site.holder is None and not site.lifts and set(late) <= site.in_reach
    is_passable &= not (site.rule and site.rule.holds) and not any(
        holds(site.fields[n].value, Layer) for n in late
    )
    if late and (not is_passable or any(name.startswith("#") for name in late)):
        message = f"the `{late[0]}` of `{site.label}` is only known during a call, and cannot be passed with the call"
        raise site.problem("call-time-argument", message)
    site.call_fields = tuple(late)
    replaced = {id(site.fields[name]): Argument(NONE) for name in late}
    for given in site.fields.values():
        if id(given) not in replaced:
            replaced[id(given)] = _linen_argument(m, site, given, dependencies)
    arguments = replace(
        site.arguments,
        positional=tuple(replaced.get(id(given), given) for given in site.arguments.positional),
        keywords={name: replaced.get(id(given), given) for name, given in site.arguments.keywords.items()},
    )
    asked = _position_read_by(site)
    if asked == "name" and site.name:
        arguments = arguments.followed_by(Arguments((), {"name": site.name}))
    elif asked == "parent" or (asked and site.is_absorbed):
        message = f"`{site.label}` reads its own `{asked}`, which it only has when Linen code is the caller"
        raise site.problem("reads-own-path", message)
    callee = definition_of(site.callee) if site.callee else None
    callee = callee if isinstance(callee, ClassCode | Library) else site.callee
    code = callee and written_call(callee, arguments)
    if why := dependencies.gap(code):
        raise site.problem("not-build-time", f"`{site.label}` cannot be built in `__init__`, as {why}")
    assert code is not None
    if PARTITIONED in leaves(code) and not (site.child and m.context.is_converted(site.child)):
        raise site.problem(
            "partitioning", f"`{site.label}` has to be wrapped, and is given a partitioned initializer"
        )
    return code


def _position_read_by(site: Site) -> str:
    """The attribute by which a Linen child asks where it is in the model, if any."""
    nodes: list[ast.AST] = [cls.node for cls in (site.child.mro if site.child else ())]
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


def _linen_argument(m: Machine, site: Site, given: Argument, dependencies: Dependencies) -> Argument:
    """A Linen module cannot hold NNX ones, so layers that it is given have to stay Linen with it."""
    value = given.value
    field = definition_of(value) if isinstance(value, Sym) else None
    is_module_field = isinstance(field, Field) and callables.holds_modules(m, field.name)
    if not holds(value, Layer) and not is_module_field:
        return given
    inner = value.site if isinstance(value, Layer) and not value.path else None
    if (
        inner is None
        or not inner.in_setup
        or inner.is_stored
        or inner.name
        or inner.holder is not site
        or not inner.ref.generated
    ):
        why = site.lazy.message if site.lazy else f"`{site.label}` is wrapped"
        raise site.problem("wrapped-holder", f"{why}; but it is given a layer that belongs to this class")
    inner.is_absorbed = True
    return Argument(_linen_construction(m, inner, dependencies))
