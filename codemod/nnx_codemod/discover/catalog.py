"""All that is known of a project before any class is interpreted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nnx_codemod.discover.classes import Classes, ModuleClass
from nnx_codemod.discover.effects import Effects
from nnx_codemod.discover.flows import Flows
from nnx_codemod.discover.libraries import Libraries
from nnx_codemod.discover.obstacles.outside_uses import unsafe_uses
from nnx_codemod.project.index import Index
from nnx_codemod.project.outcomes import Reason


@dataclass(frozen=True)
class Catalog:
    classes: Classes
    flows: Flows
    effects: Effects
    libraries: Libraries

    #: The classes that are used in a way which the adapter cannot stand in for.
    obstacles: Mapping[ModuleClass, Reason]


def discover(index: Index, targets: frozenset[Path] | None, search_path: Iterable[Path] = ()) -> Catalog:
    """The Linen classes among `targets`, and all that use them. `None` is the whole project."""
    classes = Classes(index)
    classes.discover(targets)
    flows = Flows(classes)
    obstacles = unsafe_uses(flows) if classes.linen else {}
    return Catalog(classes, flows, Effects(classes), Libraries(search_path), obstacles)
