"""Names that count from some start, put in terms of the iteration, so that `__init__` need not record them."""

from __future__ import annotations

from dataclasses import replace

from nnx_codemod.interpret.trace.sites import Site, has_closed_name, name_code
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.program import late_counter
from nnx_codemod.symbolic.symbols import Const, Sym, Text, Var, expanded, rewrite


def name_by_iteration(site: Site) -> None:
    code, given = name_code(site), site.given.name
    if code is None or given is None or has_closed_name(site):
        return
    counters: dict[Sym, Sym] = {}
    for level in site.at.levels:
        if level.loop and isinstance(counter := level.loop.target, Var):
            bounds = level.loop.iterable
            if isinstance(bounds, Text) and bounds.pieces[0] == "range" and len(bounds.parts) == 2:
                counters[counter] = arithmetic.add(bounds.parts[0], level.index)
        elif level.loop:
            name, start = late_counter(level.node)
            named = (var for var in level.loop.targets if var.name == name)
            counters |= dict.fromkeys(named, arithmetic.add(level.index, Const(start)))
    site.given.name = replace(given, value=rewrite(expanded(code), counters.get))
    if not has_closed_name(site):
        site.given.name = given
