"""Names that count from some start, put in terms of the iteration, so that `__init__` need not record them."""

from __future__ import annotations

from dataclasses import replace

from nnx_codemod.analysis import arithmetic
from nnx_codemod.analysis.linen_order import has_closed_name, name_code
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.symbols import Sym, Text, Var, expanded, rewrite


def name_by_iteration(site: Site) -> None:
    code, given = name_code(site), site.name
    if code is None or given is None or has_closed_name(site):
        return
    counters: dict[Sym, Sym] = {}
    for level in site.levels:
        if level.loop and isinstance(counter := level.loop.target, Var):
            bounds = level.loop.iterable
            if isinstance(bounds, Text) and bounds.pieces[0] == "range" and len(bounds.parts) == 2:
                counters[counter] = arithmetic.add(bounds.parts[0], level.index)
    site.name = replace(given, value=rewrite(expanded(code), counters.get))
    if not has_closed_name(site):
        site.name = given
