"""Linen names unnamed layers by counting them. These checks make sure that `__init__` can count the same way."""

from __future__ import annotations

from collections.abc import Iterable

from nnx_codemod.analysis.availability import is_call_time, is_gap
from nnx_codemod.analysis.interpreter.branches import decide, facts_of
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.program import Carry
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.symbols import Op, Query, Sym, Text, Var, expanded, unalias, walk
from nnx_codemod.analysis.values import code_of

_LIFT_PREFIXES = {
    "scan": "Scan",
    "vmap": "Vmap",
    "remat": "Checkpoint",
    "checkpoint": "Checkpoint",
    "jit": "Jit",
}


def prefix(site: Site) -> str:
    """The class name in Linen's automatic name; `*` if it is not known."""
    lifts = [_LIFT_PREFIXES.get(lift.transform.rpartition(".")[2], "?") for lift in reversed(site.lifts)]
    return (
        "".join(lifts) + site.label
        if (site.rule or site.child) and not site.factory and "?" not in lifts
        else "*"
    )


def name_code(site: Site) -> Sym | None:
    return code_of(site.name.value) if site.name else None


def has_closed_name(site: Site) -> bool:
    """Whether the name follows from the fields and the loop indices alone."""
    indices = {unalias(level.index) for level in site.levels}
    code = name_code(site)
    return code is None or not any(
        isinstance(part, Query) or is_gap(part) or (isinstance(part, Var) and part not in indices)
        for part in walk(expanded(code))
    )


def with_name(m: Machine, site: Site, code: Sym) -> Sym:
    """A name that has to be recorded at construction keeps alive what it is computed from."""
    name = name_code(site)
    return (
        Text((code, Op("needs", (name,))), getattr(code, "precedence", 0))
        if name and not has_closed_name(site)
        else code
    )


def at_start(m: Machine, size: Sym) -> Sym:
    """For a size that a loop carries, what it is before the loop."""
    home = m.homes.get(size) if isinstance(size, Var) else None
    for loop in home.loops[-1:] if home else ():
        for carry in loop.final.carries.steps:
            if isinstance(carry, Carry) and carry.inside is size and carry.initial:
                return at_start(m, unalias(carry.initial))
    return size


def are_exclusive(first: Site, second: Site) -> bool:
    facts = facts_of(tuple(guard for guard in first.guards if guard.staged and not is_call_time(guard.test)))
    return any(guard.staged and decide(facts, guard.test) is False for guard in second.guards)


def has_weights(site: Site) -> bool:
    if site.rule:
        return site.rule.linen not in ("Dropout", "Sequential")
    return site.summary is None or site.summary.has_variables


def check_names(sites: Iterable[Site]) -> None:
    by_name: dict[object, list[Site]] = {}
    compact = [site for site in sites if not site.in_setup and not site.is_dead]
    unnamed = [site for site in compact if site.name is None and has_weights(site)]
    for site in compact:
        if (code := name_code(site)) and not site.shares_scope:
            by_name.setdefault((expanded(code), site.collection), []).append(site)
    for group in by_name.values():
        for first, second in zip(group, group[1:]):
            if not are_exclusive(first, second) and not (first.levels and first.levels != second.levels):
                raise second.problem(
                    "automatic-names",
                    "two places make something of the same name, so Linen shares its weights",
                )
    first_of_kind: dict[str, Site] = {}
    uncertain: list[Site] = []
    for site in unnamed:
        first = first_of_kind.setdefault(prefix(site), site)
        if getattr(first.activation, "node", None) is not getattr(site.activation, "node", None):
            raise site.problem(
                "automatic-names",
                f"two compact methods each number their `{site.label}` from 0, so Linen shares them",
            )
        for other in uncertain:
            if (
                _may_be_alike(site, other)
                and not are_exclusive(site, other)
                and not _is_always_with(site, other)
            ):
                raise site.problem(
                    "automatic-names",
                    f"its number depends on whether the call reaches the `{other.label}` on line {other.node.lineno}",
                )
        if _is_uncounted(site):
            uncertain.append(site)
            loops = {level.node for level in site.levels}
            for other in unnamed[: unnamed.index(site)] if loops else ():
                if (
                    _may_be_alike(site, other)
                    and loops & {level.node for level in other.levels}
                    and not _is_always_with(other, site)
                ):
                    raise other.problem(
                        "automatic-names",
                        f"its number depends on whether the call reaches the `{site.label}` on line {site.node.lineno}",
                    )


def _is_uncounted(site: Site) -> bool:
    """Whether `__init__` may count it when Linen does not, or the reverse."""
    outside = site.activation.depths[1] if site.activation else 0
    return site.shares_scope or any(not guard.staged for guard in site.guards[outside:])


def _may_be_alike(first: Site, second: Site) -> bool:
    return prefix(first) == prefix(second) or "*" in (prefix(first), prefix(second))


def _is_always_with(site: Site, other: Site) -> bool:
    """Whether any call that makes `site` makes `other` too."""
    if other.shares_scope:
        return site.shares_scope
    return all(guard in site.guards for guard in other.guards if not guard.staged)
