"""Initializers that may still give one of Linen's boxes when an NNX constructor calls them."""

from __future__ import annotations

import re

from nnx_codemod.analysis.dependencies import Dependencies, written
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.symbols import Field, Global, Library, Sym, Text, call

_UNBOXED = Library("nnx_runtime.unboxed")


def unboxed(m: Machine, site: Site, code: Sym, dependencies: Dependencies) -> Sym:
    """`code` is an initializer or a first value. The box that it may give becomes the variable's metadata."""
    values, names = m.flows.linen_values, _names_in(m, code, dependencies)
    if own := names & values.own_box_names:
        raise site.problem("partitioning", f"`{min(own)}` may give a box of the project's own")
    return call(_UNBOXED, code) if names & values.boxing_names else code


def may_give_box(m: Machine, code: Sym) -> bool:
    values = m.flows.linen_values
    return bool(_names_in(m, code, None) & (values.boxing_names | values.own_box_names))


def _names_in(m: Machine, code: Sym, dependencies: Dependencies | None) -> set[str]:
    if not m.flows.linen_values.boxing_names and not m.flows.linen_values.own_box_names:
        return set()
    dependencies = dependencies or Dependencies(m.program, m.found.size_inputs)
    steps = dependencies.slice(syms=[code])
    parts = [*written(code), *(part for step in steps for part in dependencies.parts(step))]
    return {name for part in parts for name in _names(part)}


def _names(part: Sym) -> list[str]:
    if isinstance(part, Field | Global):
        return [part.name]
    if isinstance(part, Library):
        return [] if part.name.startswith("flax.nnx.") else [part.name.rpartition(".")[2]]
    pieces = part.pieces if isinstance(part, Text) else ()
    return [name for piece in pieces if isinstance(piece, str) for name in re.findall(r"\.(\w+)", piece)]
