"""The compiler's entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nnx_codemod.analysis.classes import Classes, ModuleClass
from nnx_codemod.analysis.outside_uses import unsafe_uses
from nnx_codemod.analysis.problems import reason
from nnx_codemod.analysis.project import Project
from nnx_codemod.analysis.staging import Staged
from nnx_codemod.emit.project import name_exports, write_project
from nnx_codemod.project.index import Index
from nnx_codemod.project.sources import Sources
from nnx_codemod.report.classes import class_report
from nnx_codemod.report.model import ClassId, Conversion, Observed, Reason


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
    index = Index(sources)
    classes = Classes(index)
    classes.discover(options.targets)
    if not classes.linen:
        return Conversion(errors=index.errors)
    project = Project(classes, options.observed)
    skipped = {cls for cls in classes.linen if options.is_skipped(cls.id, cls.file.first_line(cls.node))}
    for cls in skipped:
        project.hold_back(cls, reason("skipped", "it is excluded", cls.node, cls.file))
    for cls in classes.linen:
        if cls.id in options.demoted:
            project.hold_back(cls, options.demoted[cls.id])
    for cls, why in unsafe_uses(project.flows).items():
        project.hold_back(cls, why)

    # All classes are analysed as if all were converted, so that a class comes out the same in whichever step it goes.
    families = _settle(project, options)
    name_exports([staged for family in families for staged in family])
    selected = _selection(project, options)
    for cls in classes.linen:
        if cls not in selected:
            project.hold_back(cls, None)
    while True:
        families = _settle(project, options)
        name_exports([staged for family in families for staged in family])
        texts, failures = write_project(project, families)
        if not failures:
            groups = project.families(with_interfaces=True)
            reports = [class_report(project, cls, groups[cls]) for cls in classes.linen if cls in selected]
            return Conversion(texts, reports, index.errors)
        for cls, why in failures.items():
            project.hold_back(cls, why)


def _settle(project: Project, options: Options) -> list[list[Staged]]:
    """The families that can be converted. Where one class cannot, those that share code with it stay too."""
    classes = project.classes.linen
    while True:
        candidates = [cls for cls in classes if cls not in project.held_back]
        project.analyse(candidates, lambda done: options.progress(done, len(candidates)))  # noqa: B023
        families = project.families()
        stuck = {}
        for cls in candidates:
            failed = [
                c
                for c in (*families[cls], *cls.lineage)
                if c in project.held_back or isinstance(project.result(c), Reason)
            ]
            if failed and cls not in failed:
                message = f"it shares code with `{failed[0].name}`, which stays Linen"
                stuck[cls] = reason("family", message, cls.node, cls.file)
        if not stuck:
            results = {cls: result for cls in candidates if isinstance(result := project.result(cls), Staged)}
            return [
                [results[member] for member in families[cls]] for cls in results if families[cls][0] is cls
            ]
        for cls, why in stuck.items():
            project.hold_back(cls, why)


def _selection(project: Project, options: Options) -> set[ModuleClass]:
    families = project.families(with_interfaces=True)
    return {
        member
        for cls in project.classes.linen
        if options.targets is None or cls.file.path in options.targets
        if options.only is None or cls.id in options.only
        for member in families[cls]
    }
