"""The code that freezes lists and dicts as Linen did, for a value that is stored or given to a layer."""

from __future__ import annotations

from dataclasses import replace

from nnx_codemod.discover.attributes.freezing import OUTER_LIST, Container, in_value
from nnx_codemod.discover.flows import Flows
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.frames import Argument
from nnx_codemod.interpret.trace.sites import Layer, Site
from nnx_codemod.rules.nnx_names import FROZEN
from nnx_codemod.symbolic.symbols import (
    Const,
    Library,
    Op,
    Sym,
    call,
    definition_of,
    expanded,
    rewrite,
    text,
    walk,
)
from nnx_codemod.symbolic.values import Array, Map, Seq, code_of, holds, with_code


def frozen_code(code: Sym, containers: set[Container], *, is_list: bool) -> Sym:
    """`code` with at least these containers frozen."""
    if all(kind == "list" for _, kind in containers) and _is_written_out(code):
        return rewrite(Op("tuple", code.parts), _frozen)
    return call(text("tuple") if containers == {OUTER_LIST} and is_list else FROZEN, code)


def _is_written_out(code: Sym) -> bool:
    is_sequence = isinstance(code, Op) and code.name in ("list", "tuple")
    return is_sequence and all(isinstance(item, Const) or _is_written_out(item) for item in code.parts)


def freeze_arguments(site: Site, m: Machine) -> None:
    """Write the lists inside a list as tuples, as `Conv` needs for padding. The outer one is a matter for the class.

    A layer keeps what it is given, so it gets a copy of a variable whose object is changed in place.
    """
    changing = _changed_after(m, site)
    for name, given in site.given.fields.items():
        code = code_of(given.value)
        if code is None or holds(given.value, Layer):
            continue
        if getattr(given.node, "id", "") in changing and _is_container(given, m.flows):
            new: Sym = call(Library("copy.deepcopy"), code)
        else:
            new = rewrite(expanded(code), _frozen) if any(map(_holds_list, walk(expanded(code)))) else code
        if new is not code:
            frozen = replace(given, value=with_code(given.value, new))
            site.given.fields[name], old = frozen, site.given.arguments
            site.given.arguments = replace(
                old,
                positional=tuple(frozen if each is given else each for each in old.positional),
                keywords={key: frozen if each is given else each for key, each in old.keywords.items()},
            )


def _is_container(given: Argument, flows: Flows) -> bool:
    if not isinstance(given.value, Sym) or given.node is None or given.frame is None:
        return isinstance(given.value, Seq | Map) and not holds(given.value, Array)
    may_be_layer = any(held.kind == "instance" for held in flows.of(given.node, given.frame.file))
    return not may_be_layer and bool(in_value(flows, given.node, given.frame.file))


def _is_list(sym: Sym) -> bool:
    return isinstance(held := definition_of(sym), Op) and held.name == "list"


def _holds_list(sym: Sym) -> bool:
    return isinstance(sym, Op) and sym.name in ("list", "tuple") and any(map(_is_list, sym.args))


def _frozen(sym: Sym) -> Sym | None:
    if not _holds_list(sym):
        return None
    items = (rewrite(item, _frozen) for item in sym.parts)
    return sym.rebuilt(tuple(Op("tuple", item.parts) if _is_list(item) else item for item in items))


def _changed_after(m: Machine, site: Site) -> set[str]:
    """The variables whose objects may change once the layer has been made."""
    return {
        name
        for node, change in m.calls.changes.items()
        if site.at.levels or getattr(node, "lineno", 0) >= site.at.node.lineno
        for name in change.names
    }
