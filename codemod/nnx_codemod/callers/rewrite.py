"""The entry point of `nnx-codemod callers`: trace, rewrite, tidy, bind."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nnx_codemod.callers.analysis import Analysis, analyse, find_flows
from nnx_codemod.callers.binding import bind_steps
from nnx_codemod.callers.callables import Callables
from nnx_codemod.callers.emit import emit
from nnx_codemod.callers.lookup import Lookup
from nnx_codemod.callers.prune import prune
from nnx_codemod.callers.values import Flow
from nnx_codemod.project.index import Index
from nnx_codemod.project.outcomes import ClassId, FileError, Reason
from nnx_codemod.project.sources import ProjectError, Sources


@dataclass(frozen=True)
class FlowReport:
    """One model, from where it is constructed. It was rewritten unless there are reasons."""

    model: ClassId
    path: Path
    line: int
    reasons: tuple[Reason, ...] = ()
    notes: tuple[Reason, ...] = ()

    @property
    def outcome(self) -> str:
        return "kept" if self.reasons else "rewritten"


@dataclass
class Rewrite:
    texts: dict[Path, str] = field(default_factory=dict)
    flows: list[FlowReport] = field(default_factory=list)
    errors: list[FileError] = field(default_factory=list)


def rewrite_callers(
    sources: Sources,
    is_chosen: Callable[[ClassId, Path], bool] = lambda model, path: True,
    protection: Callable[[Path], str | None] = lambda path: None,
) -> Rewrite:
    """Computes the rewrite of the flows that `is_chosen` accepts, given their class and file. Writes nothing."""
    lookup = Lookup(Index(sources))
    callables = Callables(lookup)
    flows, class_uses = find_flows(lookup)
    flows = [f for f in flows if is_chosen(_class_id(lookup, f.model_class.node), lookup.file(f.call).path)]
    analysis = analyse(callables, flows, protection)
    plan = analysis.plan

    texts, steps = emit(plan, callables)
    texts = prune(sources, texts, lambda path: not protection(path))
    bound, unbound = bind_steps(sources, texts, steps)
    if bound != texts:
        texts = prune(sources, bound, lambda path: not protection(path))
    for function, (owners, cause) in plan.hot_steps.items():
        if cause or isinstance(function, ast.Lambda) or function in map(steps.get, unbound):
            message = f"`{getattr(function, 'name', 'lambda')}` is not bound ahead of its loop"
            for flow in owners:
                plan.note(flow, function, "slow-jit", f"{message}: {cause}" if cause else message)
    for path, text in texts.items():
        sources.parse(path, text)

    reports = [_report(lookup, analysis, flow) for flow in flows if _leader(analysis, flow) is flow]
    for node, definition in class_uses:
        model, path = _class_id(lookup, definition), lookup.file(node).path
        if node not in analysis.class_uses and is_chosen(model, path):
            reason = plan.reason(node, "class-as-value", f"{lookup.quote(node)} is stored or passed on")
            reports.append(FlowReport(model, path, node.lineno, (reason,)))
    return Rewrite(texts, sorted(reports, key=lambda report: (report.path, report.line)), lookup.index.errors)


def classes_named(sources: Sources, name: str) -> set[ClassId]:
    """The classes that `Name`, `package.module.Name` or `file.py:Name` may mean."""
    place, _, dotted = name.rpartition(":")
    is_file = place.endswith((".py", ".ipynb"))
    files = {Path(place).resolve(), (sources.root / place).resolve()}
    ending = f".{dotted}" if is_file or not place else f".{place}.{dotted}"
    found = set()
    for file in Lookup(Index(sources)).files_mentioning(dotted.rpartition(".")[2] or "class"):
        module = file.path.parent if file.path.stem == "__init__" else file.path.with_suffix("")
        for qualname in map(file.qualname, file.classes):
            if ".".join([*module.parts, qualname]).endswith(ending) and (
                not is_file or file.path.resolve() in files
            ):
                found.add(ClassId(file.path, qualname))
    if not found:
        raise ProjectError(f"--only {name}: the project has no such class.")
    return found


def _class_id(lookup: Lookup, node: ast.ClassDef) -> ClassId:
    return ClassId(lookup.file(node).path, lookup.file(node).qualname(node))


def _leader(analysis: Analysis, flow: Flow) -> Flow:
    """A module that is only applied to another's weights is part of that flow."""
    leader = analysis.followers.get(flow, flow)
    return flow if flow in analysis.initialized or leader not in analysis.initialized else leader


def _report(lookup: Lookup, analysis: Analysis, flow: Flow) -> FlowReport:
    return FlowReport(
        _class_id(lookup, flow.model_class.node),
        lookup.file(flow.call).path,
        flow.call.lineno,
        tuple(analysis.kept.get(flow, ())),
        tuple(analysis.plan.notes[flow].values()),
    )
