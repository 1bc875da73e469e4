"""Names that count from some start, put in terms of the iteration, so that `__init__` need not record them."""

from __future__ import annotations

import ast
from dataclasses import replace

from nnx_codemod.analysis import arithmetic
from nnx_codemod.analysis.linen_order import has_closed_name, name_code
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.symbols import Const, Sym, Text, Var, expanded, rewrite


def late_counter(loop: ast.AST) -> tuple[str, int]:
    """The variable that counts in a loop over `range(1, n)` or `enumerate(items, 1)`, and where it starts."""
    match getattr(loop, "target", None), getattr(loop, "iter", None):
        case ast.Name(id=name), ast.Call(func=ast.Name(id="range"), args=[first, _]):
            starts = [first]
        case ast.Tuple(elts=[ast.Name(id=name), _]), ast.Call(func=ast.Name(id="enumerate")) as call:
            starts = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
        case _:
            return "", 0
    start = getattr(starts[0], "value", None) if len(starts) == 1 else None
    return (name, start) if type(start) is int else ("", 0)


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
        elif level.loop:
            name, start = late_counter(level.node)
            named = (var for var in level.loop.targets if var.name == name)
            counters |= dict.fromkeys(named, arithmetic.add(level.index, Const(start)))
    site.name = replace(given, value=rewrite(expanded(code), counters.get))
    if not has_closed_name(site):
        site.name = given
