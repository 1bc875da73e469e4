"""The compiler's entry point."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from nnx_codemod.design.plan import ClassPlan
from nnx_codemod.discover.catalog import Catalog, discover
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.emit.formatting import Formatter
from nnx_codemod.emit.project import name_exports, write_project
from nnx_codemod.pipeline.parallel import in_processes, shares
from nnx_codemod.pipeline.planner import Project
from nnx_codemod.pipeline.reports import class_report
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Index
from nnx_codemod.project.outcomes import ClassId, Conversion, Observed, Reason
from nnx_codemod.project.problems import reason
from nnx_codemod.project.sources import Sources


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
    with _without_garbage_collection():
        catalog = discover(Index(sources), options.targets)
        classes, flows = catalog.classes, catalog.flows
        if not classes.linen:
            return Conversion(errors=classes.index.errors)
        held_back = _held_back(catalog, options)

        def work(part: list[ModuleClass]) -> Conversion:
            return _convert(Project(catalog, options.observed, held_back), part, options)

        parts = shares(flows, options.jobs)
        return (len(parts) > 1 and in_processes(work, parts)) or work(classes.linen)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Millions of syntax nodes stay alive to the end, and the collector would visit them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # or the next collection would visit them all
            gc.enable()


def _held_back(catalog: Catalog, options: Options) -> dict[ModuleClass, Reason]:
    held_back = dict(catalog.obstacles)
    for cls in catalog.classes.linen:
        if options.is_skipped(cls.id, cls.file.first_line(cls.node)):
            held_back[cls] = reason("skipped", "it is excluded", cls.node, cls.file)
        elif cls.id in options.demoted:
            held_back[cls] = options.demoted[cls.id]
    return held_back


def _convert(project: Project, classes: list[ModuleClass], options: Options) -> Conversion:
    # First as if all were converted, so that a class comes out the same in whichever step it goes.
    name_exports([plan for family in _settle(project, classes, options) for plan in family])
    groups = project.families(with_interfaces=True)
    selected = {
        member
        for cls in classes
        if options.targets is None or cls.file.path in options.targets
        if options.only is None or cls.id in options.only
        for member in groups[cls]
    }
    for cls in classes:
        if cls not in selected:
            project.hold_back(cls, None)
    formatters: dict[File, Formatter] = {}
    while True:
        families = _settle(project, classes, options)
        name_exports([plan for family in families for plan in family])
        texts, failures = write_project(project, families, formatters)
        if not failures:
            reports = [class_report(project, cls, groups[cls]) for cls in classes if cls in selected]
            return Conversion(texts, reports, project.classes.index.errors)
        for cls, why in failures.items():
            project.hold_back(cls, why)


def _settle(project: Project, classes: list[ModuleClass], options: Options) -> list[list[ClassPlan]]:
    """The families that can be converted. Where one class cannot, those that share code with it stay too."""
    while True:
        candidates = [cls for cls in classes if cls not in project.held_back]
        project.analyse(candidates, options.progress)
        families = project.families()
        stuck = {}
        for cls in candidates:
            related = (*families[cls], *cls.lineage)
            failed = [c for c in related if c in project.held_back or isinstance(project.result(c), Reason)]
            if failed and cls not in failed:
                message = f"it shares code with `{failed[0].name}`, which stays Linen"
                stuck[cls] = reason("family", message, cls.node, cls.file)
        if not stuck:
            results = {
                cls: result for cls in candidates if isinstance(result := project.result(cls), ClassPlan)
            }
            return [
                [results[member] for member in families[cls]] for cls in results if families[cls][0] is cls
            ]
        for cls, why in stuck.items():
            project.hold_back(cls, why)
