"""Tells whether a module, taken as a pytree, has just the leaves that its `params` had in Linen."""

from __future__ import annotations

import ast
import re
from collections import Counter

from nnx_codemod.interpret.trace.sites import Layer, Site, Weight
from nnx_codemod.interpret.trace.summary import Summary
from nnx_codemod.interpret.trace.trace import ClassTrace
from nnx_codemod.symbolic.values import Array, members

_ARRAY_TYPES = re.compile(r"[Aa]rray|Tensor")


def is_parameter_tree(site: Site) -> bool:
    if not site.is_eager or site.target.factory or site.draws_keys or site.collections != {"params"}:
        return False
    if site.target.rule and site.target.rule.holds:
        held = [inner.original for inner in site.held]
        is_only_holder = len(held) == len(set(held)) and all(map(is_parameter_tree, held))
        return site.target.rule.linen == "Sequential" and is_only_holder
    return site.target.summary is None or site.target.summary.is_parameter_tree


def holds_only_parameters(trace: ClassTrace, summary: Summary, sites: list[Site]) -> bool:
    """No state, keys or other arrays, and nothing in two places."""
    if not summary.is_eager or summary.collections or summary.draws_keys or summary.sows:
        return False
    annotations = (ast.unparse(spec.annotation) for spec in trace.cls.fields.values() if spec.annotation)
    stored = [part for value in trace.stored.values() for part in members(value)]
    if any(map(_ARRAY_TYPES.search, annotations)) or any(type(part) is Array for part in stored):
        return False
    places = Counter(part.site.original for part in stored if isinstance(part, Layer | Weight))
    places.update(inner.original for site in sites for inner in site.held)
    places.update(site for site in sites if site.usage.holder and any(use.node for use in site.usage.calls))
    return all(places[site] < 2 and is_parameter_tree(site) for site in sites)
