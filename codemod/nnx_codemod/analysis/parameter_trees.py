"""Tells whether a module, taken as a pytree, has just the leaves that its `params` had in Linen."""

from __future__ import annotations

import ast
import re
from collections import Counter

from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.summary import Summary
from nnx_codemod.analysis.values import Array, Layer, Weight, members

_ARRAY_TYPES = re.compile(r"[Aa]rray|Tensor")


def is_parameter_tree(site: Site) -> bool:
    if not site.is_eager or site.factory or site.draws_keys or site.collections != {"params"}:
        return False
    if site.rule and site.rule.holds:
        held = [inner.real for inner in site.held]
        is_only_holder = len(held) == len(set(held)) and all(map(is_parameter_tree, held))
        return site.rule.linen == "Sequential" and is_only_holder
    return site.summary is None or site.summary.is_parameter_tree


def holds_only_parameters(m: Machine, summary: Summary, sites: list[Site]) -> bool:
    """No state, keys or other arrays, and nothing in two places."""
    if not summary.is_eager or summary.collections or summary.draws_keys or summary.sows:
        return False
    annotations = (ast.unparse(spec.annotation) for spec in m.cls.fields.values() if spec.annotation)
    stored = [part for value in m.attributes.values() for part in members(value)]
    if any(map(_ARRAY_TYPES.search, annotations)) or any(type(part) is Array for part in stored):
        return False
    places = Counter(part.site.real for part in stored if isinstance(part, Layer | Weight))
    places.update(inner.real for site in sites for inner in site.held)
    places.update(site for site in sites if site.holder and any(use.node for use in site.uses))
    return all(places[site] < 2 and is_parameter_tree(site) for site in sites)
