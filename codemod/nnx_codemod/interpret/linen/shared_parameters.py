"""Two compact methods that declare a parameter of one name use the same one, so `__init__` makes it once."""

from __future__ import annotations

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.sites import Member, Site
from nnx_codemod.symbolic.arithmetic import Poly
from nnx_codemod.symbolic.symbols import (
    Axis,
    Global,
    Op,
    Query,
    Sym,
    Text,
    constant,
    definition_of,
    text,
    unalias,
)


def share_parameters(m: Machine) -> None:
    """Turn each later declaration into a look-up, if it would give the same initial value under the same tests."""
    firsts: dict[str, Site] = {}
    for site in m.sites:
        name = constant(site.given.name.value) if site.given.name and site.kind == "param" else None
        if name is None or site.at.in_setup or site.at.is_dead or site.same_as or site.at.levels:
            continue
        first = firsts.setdefault(name.value, site)
        is_plain = (
            site.at.anchor is site.at.node and site.at.frame.is_editable and site.step.block is not None
        )
        if first.at.entry != site.at.entry and is_plain and (pairs := _matched(m, first, site)) is not None:
            assert site.step.block is not None
            site.step.block.steps.remove(site.step)
            site.same_as, site.ref.alias = first, first.ref
            member = Member("state", ("params", name.value))
            m.edits.members[member] = None
            m.edits.rewrites[site.at.node] = (text(member, "[...]"), site.at.frame.file)
            m.inputs.same_sizes += pairs


def _matched(m: Machine, first: Site, second: Site) -> list[tuple[Sym, Sym]] | None:
    def recipe(site: Site) -> Sym:
        return Op("arguments", (site.given.initial or text(), *(g.test for g in site.at.guards if g.staged)))

    def match(left: Sym, right: Sym) -> bool:
        if unalias(left) is unalias(right):
            return True
        left, right = definition_of(left), definition_of(right)
        if isinstance(left, Axis) and isinstance(right, Axis):
            if isinstance(left.base, Query) and isinstance(right.base, Query):
                return pairs.setdefault(left, right) == right
        if isinstance(left, Global) and isinstance(right, Global):
            return len({m.index.resolve_name(name.name, name.file.scope) for name in (left, right)}) == 1
        if not left.parts or _outline(left) != _outline(right):
            return left == right
        return all(map(match, left.parts, right.parts))

    pairs: dict[Sym, Sym] = {}
    return list(pairs.items()) if match(recipe(first), recipe(second)) else None


def _outline(sym: Sym) -> object:
    """All that tells two expressions apart besides their parts."""
    if isinstance(sym, Text):
        return ["".join(piece.split()) if isinstance(piece, str) else None for piece in sym.pieces]
    if isinstance(sym, Poly):
        return [([power for _, power in monomial], factor) for monomial, factor in sym.terms]
    return (sym.name, len(sym.args)) if isinstance(sym, Op) else sym
