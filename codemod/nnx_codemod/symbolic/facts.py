"""What follows from the tests on a path."""

from __future__ import annotations

import itertools

from nnx_codemod.symbolic.availability import dependence, is_call_time
from nnx_codemod.symbolic.program import Guard
from nnx_codemod.symbolic.symbols import (
    Cond,
    Op,
    Sym,
    Var,
    all_of,
    any_of,
    cond,
    constant,
    definition_of,
    expanded,
    negated,
    rewrite,
)


def either(test: Sym, then: Sym, otherwise: Sym) -> Sym:
    """The test `then if test else otherwise`, written simply."""
    first, second = constant(then), constant(otherwise)
    if first:
        return any_of(test, otherwise) if first.value else all_of(negated(test), otherwise)
    if second:
        return any_of(negated(test), then) if second.value else all_of(test, then)
    return cond(test, then, otherwise)


def consequences(test: Sym, holds: bool) -> list[tuple[Sym, bool]]:
    """What follows from a test's result."""
    test = definition_of(test)
    if isinstance(test, Op):
        if test.name in ("not", "flag"):
            return consequences(test.args[0], holds != (test.name == "not"))
        if test.name in ("is not", "!=", "not in"):
            return consequences(negated(test), not holds)
        if test.name == ("and" if holds else "or"):
            return [
                (expanded(test), holds),
                *(atom for arg in test.args for atom in consequences(arg, holds)),
            ]
    return [(expanded(test), holds)]


def facts_of(guards: tuple[Guard, ...]) -> dict[Sym, bool]:
    return dict(atom for guard in guards for atom in consequences(guard.test, True))


def decide(facts: dict[Sym, bool], test: Sym) -> bool | None:
    if known := constant(test):
        return bool(known.value)
    if not facts:
        return None
    atom, holds = consequences(test, True)[0]
    if atom in facts:
        return facts[atom] == holds
    if isinstance(atom, Op) and atom.name in ("and", "or"):
        results = [decide(facts, arg) for arg in atom.args]
        if (atom.name == "or") in results or None not in results:
            return (any(results) if atom.name == "or" else all(results)) == holds
    return None


def given_facts(facts: dict[Sym, bool], sym: Sym) -> Sym:
    """`sym` without the alternatives that the facts rule out."""

    def rule(part: Sym) -> Sym | None:
        choice = part.definition if isinstance(part, Var) and part.generated else part
        if isinstance(choice, Cond) and (result := decide(facts, choice.test)) is not None:
            return rewrite(choice.then if result else choice.otherwise, rule)
        return None

    return rewrite(sym, rule) if facts else sym


def staged_part(test: Sym) -> Sym:
    """What `__init__` can check of a test: if that fails, so does the test."""
    return all_of(
        *(
            atom if holds else negated(atom)
            for atom, holds in _conjuncts(test, True)
            if not is_call_time(atom) and not dependence(atom)
        )
    )


def _conjuncts(test: Sym, holds: bool) -> list[tuple[Sym, bool]]:
    if isinstance(test, Op) and test.name == "not":
        return _conjuncts(test.args[0], not holds)
    if isinstance(test, Op) and test.name == ("and" if holds else "or"):
        return [part for arg in test.args for part in _conjuncts(arg, holds)]
    return [(test, holds)]


def implies(tests: frozenset[Sym], others: frozenset[Sym]) -> bool:
    if others <= tests:
        return True
    facts = facts_of(tuple(Guard(test, True) for test in tests))
    return all(decide(facts, test) for test in others - tests)


_MOST_TESTS = 6


def is_exhaustive(paths: list[Sym]) -> bool:
    """Whether one of these tests always holds."""
    guards = [
        Guard(part, True)
        for path in paths
        for part in (path.args if isinstance(path, Op) and path.name == "and" else [path])
    ]
    atoms = list(
        dict.fromkeys(next(iter(facts_of((guard,)))) for guard in guards if not constant(guard.test))
    )
    if len(atoms) > _MOST_TESTS:
        return False
    worlds = (dict(zip(atoms, values)) for values in itertools.product((True, False), repeat=len(atoms)))
    return all(any(decide(world, path) for path in paths) for world in worlds)
