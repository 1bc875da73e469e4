"""Chooses the sizes to build each layer with, from all the calls of it."""

from __future__ import annotations

import ast
import itertools
import re
from dataclasses import dataclass

from nnx_codemod.analysis import arithmetic
from nnx_codemod.analysis.availability import dependence, is_unknown, leaves
from nnx_codemod.analysis.interpreter import names
from nnx_codemod.analysis.interpreter.branches import decide, facts_of, given_facts
from nnx_codemod.analysis.interpreter.homes import hoisted, is_local
from nnx_codemod.analysis.interpreter.lifts import LENGTH
from nnx_codemod.analysis.interpreter.state import Home, Machine, home_of
from nnx_codemod.analysis.program import Carry, Guard, Loop
from nnx_codemod.analysis.site import Site, Use
from nnx_codemod.analysis.summary import LEFT_OUT
from nnx_codemod.analysis.symbols import (
    NONE,
    TRUE,
    Broadcast,
    Cond,
    Field,
    Input,
    Op,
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
from nnx_codemod.analysis.values import Layer, Seq, holds
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import descendants

_MOST_TESTS = 6


@dataclass
class _Sighting:
    """A size as one call shows it, and the tests that lead to that call."""

    use: Use
    tests: tuple[Sym, ...]
    size: Sym


def is_unused(m: Machine, site: Site, uses: list[Use]) -> bool:
    """Whether `setup` stores a layer that needs sizes in an attribute which nothing in the project reads."""
    needs_sizes = (
        site.rule.needs_sizes if site.rule else site.summary is not None and bool(site.summary.sizes)
    )
    is_alone = (
        site.holder is None and not site.escaped and not holds(Seq(tuple(site.arguments.values)), Layer)
    )
    if uses or not needs_sizes or not is_alone or not site.in_setup or not site.ref.name.startswith("self."):
        return False
    name, classes = site.ref.name.removeprefix("self."), m.flows.classes
    family = {cls.node for member in classes.family_of(m.cls) for cls in member.mro}
    if any(_may_look_up(call, file, name) for file in classes.files.values() for call in file.calls):
        return False
    for file in m.index.files(m.index.paths_mentioning([name])):
        if re.search(rf"""["']{name}["']""", file.text):
            return False
        for node in file.mentions.get(name, ()):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                if ast.unparse(node.value) != "self" or not family.isdisjoint(file.ancestors(node)):
                    return False
    return True


def _may_look_up(call: ast.Call, file: File, name: str) -> bool:
    """Whether it is a `getattr` on some object, by a computed name that may be this one."""
    if ast.unparse(call.func) != "getattr" or len(call.args) < 2 or isinstance(call.args[1], ast.Constant):
        return False
    owner, parts = call.args[0], descendants(call.args[1])
    bindings = file.scope_of(owner).lookup(owner.id) if isinstance(owner, ast.Name) else []
    pieces = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    is_imported = any(isinstance(binding.node, ast.alias) for binding in bindings)
    return not is_imported and all(word in name for piece in pieces for word in re.split(r"{.*?}|%\w", piece))


def sizes_at(use: Use) -> dict[str, Sym]:
    """For a layer that a dry run builds just before this call."""
    return {name: size for name, size in use.sizes.items() if size != LEFT_OUT}


def choose_sizes(m: Machine, site: Site, uses: list[Use]) -> None:
    if first_call := site.sized_by or next(iter(site.builds.values()), None):
        site.sizes = sizes_at(first_call)
        if site.builds and site.escaped:
            site.wrap("unknown-size", "it may be called where its input cannot be seen")
        return
    is_sized = site.summary is not None and not site.summary.is_by_example
    optional = (
        {size.name for size in site.summary.sizes if size.is_optional} if site.summary and is_sized else set()
    )
    wanted = [size.name for size in site.summary.sizes] if site.summary else []
    conditions = []
    for name in dict.fromkeys([*wanted, *(name for use in uses for name in use.sizes)]):
        sightings = [_sighting(m, site, use, use.sizes[name]) for use in uses if name in use.sizes]
        if (
            name in optional
        ):  # what some call needs has to be built, unless the configuration rules that call out
            sightings = [s for s in sightings if constant(s.size) != NONE]
        if sightings and sightings[0].size == LEFT_OUT:
            continue
        if not sightings:
            if name not in optional:
                site.wrap("never-called", f"nothing here shows what `{name}` it needs")
            continue
        first = [s for s in sightings if s.use.entry == sightings[0].use.entry]
        is_partial = name in optional and len(first) < sum(use.entry == first[0].use.entry for use in uses)
        size, condition = _combine(m, site, first, is_partial=is_partial)
        if name in optional:
            is_passed_on = isinstance(size, Query) and size.kind == "given"
            guard = TRUE if is_passed_on else _inputs_given(m, site, size)
            site.sizes[name] = cond(all_of(condition, guard), size, NONE)
        else:
            site.sizes[name] = (
                Unknown("a call passes `None` for the input that sizes it") if size == NONE else size
            )
            conditions += [condition, _inputs_given(m, site, size)] if name != LENGTH else []
    if site.rule and site.rule.needs_sizes and not site.sizes:
        site.wrap("never-called", "no call of it shows the size of its input")
    condition = all_of(*conditions)
    site.condition = None if condition == TRUE else condition
    site.may_be_unbuilt = site.condition is not None


def size_at_first_call(m: Machine, site: Site, use: Use, size: Sym) -> Sym:
    """`size` in the first iteration of the loops that are round the call but not round the construction."""
    own = {level.loop.final for level in site.levels if level.loop}
    loops = [level for level in use.levels if level.loop and level.loop.final not in own]
    if not own <= {level.loop.final for level in use.levels if level.loop}:
        return size  # a call of some item of a list
    for level in reversed(loops):
        if level.loop and not any(guard.staged for guard in use.guards[level.depth :]):
            size = _at_start(m, size, level.loop.final)
    return size


def _at_start(m: Machine, size: Sym, loop: Loop) -> Sym:
    starts = {carry.inside: carry.initial for carry in loop.carries.steps if isinstance(carry, Carry)}

    def rule(part: Sym) -> Sym | None:
        if isinstance(part, Var) and part.definition and is_local(m, part, loop):
            return rewrite(part.definition, rule)
        return starts.get(part) if isinstance(part, Var) else None

    return rewrite(size, rule)


def _sighting(m: Machine, site: Site, use: Use, size: Sym) -> _Sighting:
    home, facts = home_of(site.guards, site.levels), facts_of(site.guards)
    tests: list[Sym] = []
    for guard in use.guards:
        if guard.staged and not decide(facts, guard.test):
            test = hoisted(m, guard.test, Home(home.tests | set(tests), home.loops))
            tests += [] if is_unknown(test) else [test]
    size = given_facts(facts, size_at_first_call(m, site, use, resolved(size)))
    size = hoisted(m, size, Home(home.tests | set(tests), home.loops))
    return _Sighting(use, tuple(tests), arithmetic.simplest(size))


def _combine(m: Machine, site: Site, sightings: list[_Sighting], *, is_partial: bool) -> tuple[Sym, Sym]:
    """The size, and when it can be computed."""
    own = [level.loop.final for level in site.levels if level.loop]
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
        any_of(*paths) if (is_partial or _needs_guard(m, site, size)) and not is_exhaustive(paths) else TRUE
    )


def _needs_guard(m: Machine, site: Site, size: Sym) -> bool:
    """Whether computing `size` might fail where the layer is never called."""
    if hoisted(m, size, home_of(site.guards, site.levels)) != size or dependence(size):
        return True
    return any(isinstance(part, Field) and names.may_be_none(m, part) for part in leaves(size))


def _inputs_given(m: Machine, site: Site, size: Sym) -> Sym:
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
                if each in m.found.optional and not decide(facts_of(guards), Query(each, "given")):
                    found[each] = None
        elif isinstance(sym, Var) and sym.definition and id(sym) not in seen:
            seen.add(id(sym))
            visit(sym.definition, guards)
        else:
            for part in sym.parts[: 1 if isinstance(sym, Broadcast) else None]:
                visit(part, guards)

    seen: set[int] = set()
    visit(size, site.guards)
    return all_of(*(Query(source, "given") for source in found))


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
