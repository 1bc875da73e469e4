"""Moving an expression to a place in `__init__` where not all its variables are assigned."""

from __future__ import annotations

from collections.abc import Mapping

from nnx_codemod.symbolic.facts import implies
from nnx_codemod.symbolic.program import Home, Loop
from nnx_codemod.symbolic.symbols import Cond, Op, Sym, Unknown, Var, cond, negated, rewrite, walk


def reads_from_loop(homes: Mapping[Var, Home], sym: Sym, loop: Loop) -> bool:
    found = (homes.get(part) for part in walk(sym) if isinstance(part, Var))
    return any(home and loop.final in [inner.final for inner in home.loops] for home in found)


def hoisted(homes: Mapping[Var, Home], sym: Sym, place: Home) -> Sym:
    """`sym` as it can be written at `place`: variables that are not assigned there give way to their definitions."""
    loops = {loop.final for loop in place.loops}

    def under(tests: frozenset[Sym], start: Sym) -> Sym:
        def rule(part: Sym) -> Sym | None:
            if isinstance(part, Cond):
                then, otherwise = under(tests | {part.test}, part.then), under(
                    tests | {negated(part.test)}, part.otherwise
                )
                return cond(under(tests, part.test), then, otherwise)
            if isinstance(part, Op) and part.name == "and":
                return Op(
                    "and", tuple(under(tests | set(part.args[:i]), arg) for i, arg in enumerate(part.args))
                )
            home = homes.get(part) if isinstance(part, Var) else None
            if home is None or not isinstance(part, Var):
                return None
            if all(loop.final in loops for loop in home.loops) and implies(tests, home.tests):
                return part
            return (
                under(tests, part.definition)
                if part.definition
                else Unknown("it is computed in another branch or loop")
            )

        return rewrite(start, rule)

    return under(place.tests, sym)
