"""Chooses the sizes to build each layer with, from all the calls of it."""

from __future__ import annotations

from dataclasses import dataclass

from nnx_codemod.interpret.trace.declarations import may_be_none
from nnx_codemod.interpret.trace.sites import LENGTH, Site, Use, home_of
from nnx_codemod.interpret.trace.summary import LEFT_OUT
from nnx_codemod.interpret.trace.trace import ClassTrace
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import dependence, is_unknown, leaves
from nnx_codemod.symbolic.facts import decide, facts_of, given_facts, is_exhaustive
from nnx_codemod.symbolic.homes import hoisted, reads_from_loop
from nnx_codemod.symbolic.program import Carry, Guard, Home, Loop
from nnx_codemod.symbolic.symbols import (
    NONE,
    TRUE,
    Broadcast,
    Cond,
    Field,
    Input,
    Query,
    Sym,
    Unknown,
    Var,
    all_of,
    any_of,
    cond,
    constant,
    negated,
    resolved,
    rewrite,
    unalias,
)


@dataclass
class _Sighting:
    """A size as one call shows it, and the tests that lead to that call."""

    use: Use
    tests: tuple[Sym, ...]
    size: Sym


def sizes_at(use: Use) -> dict[str, Sym]:
    """For a layer that a dry run builds just before this call."""
    return {name: size for name, size in use.sizes.items() if size != LEFT_OUT}


def choose_sizes(trace: ClassTrace, site: Site, uses: list[Use]) -> None:
    if first_call := site.usage.sized_by or next(iter(site.usage.builds.values()), None):
        site.decision.sizes = sizes_at(first_call)
        if site.usage.builds and site.usage.escaped:
            site.wrap("unknown-size", "it may be called where its input cannot be seen")
        return
    is_sized = site.target.summary is not None and not site.target.summary.is_by_example
    optional = (
        {size.name for size in site.target.summary.sizes if size.is_optional}
        if site.target.summary and is_sized
        else set()
    )
    wanted = [size.name for size in site.target.summary.sizes] if site.target.summary else []
    conditions = []
    for name in dict.fromkeys([*wanted, *(name for use in uses for name in use.sizes)]):
        stand_in = site.target.rule.default_sizes.get(name) if site.target.rule else None
        shown = ((use, use.sizes.get(name) or use.sizes.get(stand_in or name)) for use in uses)
        sightings = [_sighting(trace, site, use, size) for use, size in shown if size]
        if (
            name in optional
        ):  # what some call needs has to be built, unless the configuration rules that call out
            sightings = [s for s in sightings if constant(s.size) != NONE]
        if sightings and sightings[0].size == LEFT_OUT:
            continue
        if not sightings:
            if name not in optional:
                _wrap_unseen(site, f"nothing here shows what `{name}` it needs")
            continue
        first = [s for s in sightings if s.use.entry == sightings[0].use.entry]
        is_partial = name in optional and len(first) < sum(use.entry == first[0].use.entry for use in uses)
        size, condition = _combine(trace, site, first, is_partial=is_partial)
        if name in optional:
            is_passed_on = isinstance(size, Query) and size.kind == "given"
            guard = TRUE if is_passed_on else _inputs_given(trace, site, size)
            site.decision.sizes[name] = cond(all_of(condition, guard), size, NONE)
        else:
            site.decision.sizes[name] = (
                Unknown("a call passes `None` for the input that sizes it") if size == NONE else size
            )
            conditions += [condition, _inputs_given(trace, site, size)] if name != LENGTH else []
    if site.target.rule and site.target.rule.needs_sizes and not site.decision.sizes:
        _wrap_unseen(site, "no call of it shows the size of its input")
    condition = all_of(*conditions)
    site.decision.condition = None if condition == TRUE else condition


def _wrap_unseen(site: Site, why: str) -> None:
    if site.usage.escaped:
        site.wrap("unknown-size", f"it is called by other code, and {why}")
    else:
        site.wrap("never-called", why)


def size_at_first_call(trace: ClassTrace, site: Site, use: Use, size: Sym) -> Sym:
    """`size` in the first iteration of the loops that are round the call but not round the construction."""
    own = {level.loop.final for level in site.at.levels if level.loop}
    loops = [level for level in use.levels if level.loop and level.loop.final not in own]
    if not own <= {level.loop.final for level in use.levels if level.loop}:
        return size  # a call of some item of a list
    for level in reversed(loops):
        if level.loop and not any(guard.staged for guard in use.guards[level.depth :]):
            size = _at_start(trace, size, level.loop.final)
    return size


def _at_start(trace: ClassTrace, size: Sym, loop: Loop) -> Sym:
    starts = {carry.inside: carry.initial for carry in loop.carries.steps if isinstance(carry, Carry)}

    def rule(part: Sym) -> Sym | None:
        if isinstance(part, Var) and part.definition and reads_from_loop(trace.program.homes, part, loop):
            return rewrite(part.definition, rule)
        return starts.get(part) if isinstance(part, Var) else None

    return rewrite(size, rule)


def _sighting(trace: ClassTrace, site: Site, use: Use, size: Sym) -> _Sighting:
    home, facts = home_of(site.at.guards, site.at.levels), facts_of(site.at.guards)
    tests: list[Sym] = []
    for guard in use.guards:
        if guard.staged and not decide(facts, guard.test):
            test = hoisted(trace.program.homes, guard.test, Home(home.tests | set(tests), home.loops))
            tests += [] if is_unknown(test) else [test]
    size = given_facts(facts, size_at_first_call(trace, site, use, resolved(size)))
    size = hoisted(trace.program.homes, size, Home(home.tests | set(tests), home.loops))
    return _Sighting(use, tuple(tests), arithmetic.simplest(size))


def _combine(
    trace: ClassTrace, site: Site, sightings: list[_Sighting], *, is_partial: bool
) -> tuple[Sym, Sym]:
    """The size, and when it can be computed."""
    own = [level.loop.final for level in site.at.levels if level.loop]
    exact = [s for s in sightings if set(own) <= {level.loop.final for level in s.use.levels if level.loop}]
    if not exact:
        is_one_size = all(arithmetic.same(s.size, sightings[0].size) for s in sightings)
        exact = (
            sightings[:1]
            if is_one_size
            else [_Sighting(sightings[0].use, (), Unknown("its items are called one by one"))]
        )
    elif len(exact) < len(sightings):
        # `for layer in layers[:-1]` and then `layers[-1]`: the last item gets what the loop leaves.
        ends = {c.after: c.inside for c in own[-1].carries.steps if isinstance(c, Carry)}
        for other in (s for s in sightings if s not in exact):
            raw = [unalias(size) for size in other.use.sizes.values()]
            agrees = any(ends.get(size) is exact[0].size for size in raw if isinstance(size, Var))
            if exact[0].tests and not (agrees or arithmetic.same(other.size, exact[0].size)):
                return Unknown("its items are called one by one"), TRUE
        exact = [_Sighting(exact[0].use, (), exact[0].size)]
    if always := next((s for s in exact if not s.tests and not is_unknown(s.size)), None):
        return always.size, TRUE
    size = exact[-1].size
    for sighting in reversed(exact[:-1]):
        size = (
            size
            if arithmetic.same(sighting.size, size)
            else cond(all_of(*sighting.tests), sighting.size, size)
        )
    paths = [all_of(*sighting.tests) for sighting in exact]
    return size, (
        any_of(*paths)
        if (is_partial or _needs_guard(trace, site, size)) and not is_exhaustive(paths)
        else TRUE
    )


def _needs_guard(trace: ClassTrace, site: Site, size: Sym) -> bool:
    """Whether computing `size` might fail where the layer is never called."""
    if hoisted(trace.program.homes, size, home_of(site.at.guards, site.at.levels)) != size or dependence(
        size
    ):
        return True
    return any(isinstance(part, Field) and may_be_none(trace, part) for part in leaves(size))


def _inputs_given(trace: ClassTrace, site: Site, size: Sym) -> Sym:
    """The test that the optional inputs which `size` reads are there."""
    found: dict[Input, None] = {}

    def visit(sym: Sym, guards: tuple[Guard, ...]) -> None:
        sym = unalias(sym)
        if isinstance(sym, Cond):
            visit(sym.then, (*guards, Guard(sym.test, True)))
            visit(sym.otherwise, (*guards, Guard(negated(sym.test), True)))
        elif isinstance(sym, Query) and sym.kind != "given":
            source = Input(sym.source.method, sym.source.name)
            for each in (source, sym.source):
                if each in trace.inputs.optional and not decide(facts_of(guards), Query(each, "given")):
                    found[each] = None
        elif isinstance(sym, Var) and sym.definition and id(sym) not in seen:
            seen.add(id(sym))
            visit(sym.definition, guards)
        else:
            for part in sym.parts[: 1 if isinstance(sym, Broadcast) else None]:
                visit(part, guards)

    seen: set[int] = set()
    visit(size, site.at.guards)
    return all_of(*(Query(source, "given") for source in found))
