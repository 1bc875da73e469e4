"""`conv = block.conv`: a parent that builds a layer of its own with a child's factory."""

from __future__ import annotations

from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.summary import Factory
from nnx_codemod.analysis.symbols import Sym, Text, Value, definition_of


def borrowed_factory(m: Machine, value: Value) -> Factory | None:
    match definition_of(value) if isinstance(value, Sym) else None:
        case Text(pieces=(Sym() as owner, str(attribute))) if attribute.startswith("."):
            for site in m.found.sites:
                factory = site.summary and site.summary.factories.get(attribute[1:])
                if factory and not factory.has_flag and definition_of(site.ref) is definition_of(owner):
                    return factory
    return None
