"""Two compact methods that declare a parameter of one name use the same one, so `__init__` makes it once."""

from __future__ import annotations

from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Member, Site
from nnx_codemod.analysis.symbols import (
    Axis,
    Global,
    Op,
    Poly,
    Query,
    Sym,
    Text,
    constant,
    definition_of,
    text,
    unalias,
)

#: A size from one method's input, and the same size from another's.
SameSizes = list[tuple[Sym, Sym]]


def share_parameters(m: Machine) -> SameSizes:
    """Turn each later declaration into a look-up, if it would give the same initial value under the same tests."""
    firsts: dict[str, Site] = {}
    same: SameSizes = []
    for site in m.found.sites:
        name = constant(site.name.value) if site.name and site.kind == "param" else None
        if name is None or site.in_setup or site.is_dead or site.twin or site.levels:
            continue
        first = firsts.setdefault(name.value, site)
        is_plain = site.anchor is site.node and site.frame.is_editable and site.step.block is not None
        if first.entry != site.entry and is_plain and (pairs := _matched(m, first, site)) is not None:
            assert site.step.block is not None
            site.step.block.steps.remove(site.step)
            site.twin, site.ref.alias = first, first.ref
            member = Member("state", ("params", name.value))
            m.found.members[member] = None
            m.found.rewrites[site.node] = (text(member, "[...]"), site.frame.file)
            same += pairs
    return same


def _matched(m: Machine, first: Site, second: Site) -> SameSizes | None:
    def recipe(site: Site) -> Sym:
        return Op("arguments", (site.initial or text(), *(g.test for g in site.guards if g.staged)))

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
