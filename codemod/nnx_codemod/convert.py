"""The compiler's entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nnx_codemod.project.sources import Sources
from nnx_codemod.report.model import ClassId, Conversion, Reason


@dataclass(frozen=True)
class Observed:
    """What a recording saw of one class, over all its cases."""

    #: (method, argument) to rank, where every case agreed.
    ranks: Mapping[tuple[str, str], int] = field(default_factory=dict)
    #: Field to the dotted names of the functions and classes that it held.
    callables: Mapping[str, frozenset[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Options:
    #: Files whose classes are converted and reported; `None` is all. Their users are fixed everywhere.
    targets: frozenset[Path] | None = None
    #: Converts just these classes, with their families. Others stay Linen and are not reported.
    only: frozenset[ClassId] | None = None
    #: Tells whether the user excluded the class that starts at this line (its first decorator, if any).
    is_skipped: Callable[[ClassId, int], bool] = lambda class_id, line: False
    #: Classes that must stay Linen, each with the reason to report.
    demoted: Mapping[ClassId, Reason] = field(default_factory=dict)
    observed: Mapping[ClassId, Observed] = field(default_factory=dict)
    jobs: int = 1
    #: Called with the units of work done and their total.
    progress: Callable[[int, int], None] = lambda done, total: None


def convert(sources: Sources, options: Options) -> Conversion:
    """Compute the conversion of a project. Writes nothing and runs none of its code."""
    raise NotImplementedError
