"""Orders a conversion into steps, leaves first, and finds what holds the most classes back."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnx_codemod.project.file import File
from nnx_codemod.project.index import Definition, External, Index
from nnx_codemod.project.outcomes import ClassId, ClassReport, Outcome, Reason
from nnx_codemod.project.skips import named_classes
from nnx_codemod.project.sources import Sources
from nnx_codemod.report.run import is_converted
from nnx_codemod.rules.layers import EXTENSIBLE

Graph = Mapping[ClassId, Sequence[ClassId]]


@dataclass(frozen=True)
class Step:
    classes: tuple[ClassReport, ...]
    #: The numbers, from 1, of the earlier steps whose classes this one builds.
    builds_on: tuple[int, ...]


@dataclass(frozen=True)
class Blocker:
    code: str
    #: The classes that fall back for this reason, and those above them that are therefore not native.
    held_back: frozenset[ClassId]
    #: Where it occurs, the place that holds back most first.
    reasons: tuple[Reason, ...]


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    staying: Sequence[ClassReport]
    blockers: Sequence[Blocker]
    #: The number of NNX classes there already are.
    done: int

    @property
    def remaining(self) -> int:
        return sum(len(step.classes) for step in self.steps)

    @property
    def total(self) -> int:
        return self.done + self.remaining + len(self.staying)


def make_plan(classes: Iterable[ClassReport], step_size: int, done: int = 0) -> Plan:
    """`classes` is the account of a full conversion that was not written."""
    reports = {
        report.id: report for report in sorted(classes, key=lambda report: (report.id.path, report.line))
    }
    staying = [report for report in reports.values() if not is_converted(report)]
    return Plan(_steps(reports, step_size), staying, _blockers(reports), done)


def count_nnx_classes(sources: Sources, targets: Collection[Path] | None) -> int:
    index, modules = Index(sources), {"flax.nnx.Module", *(rule.nnx for rule in EXTENSIBLE.values())}

    def is_nnx(node: ast.ClassDef, file: File, seen: frozenset[ast.ClassDef]) -> bool:
        for base in node.bases:
            target = index.resolve(base.value if isinstance(base, ast.Subscript) else base, file)
            if isinstance(target, External) and target.name in modules:
                return True
            if not isinstance(target, Definition) or target.node in seen:
                continue
            if isinstance(target.node, ast.ClassDef) and is_nnx(target.node, target.file, seen | {node}):
                return True
        return False

    files = index.files(path for path in index.paths_with(b"nnx") if targets is None or path in targets)
    return sum(is_nnx(node, file, frozenset()) for file in files for _, node in named_classes(file.tree))


def _steps(reports: Mapping[ClassId, ClassReport], step_size: int) -> list[Step]:
    position = {class_id: number for number, class_id in enumerate(reports)}
    edges = {
        class_id: position.keys() & (report.children | report.family) for class_id, report in reports.items()
    }
    for class_id, report in reports.items():
        for member in position.keys() & report.family:
            edges[member].add(class_id)
    graph = {class_id: sorted(targets, key=position.__getitem__) for class_id, targets in edges.items()}

    batches: list[list[ClassReport]] = []
    for component in _components(graph):
        group = [reports[member] for member in sorted(component, key=position.__getitem__)]
        group = list(filter(is_converted, group))
        if group and batches and len(batches[-1]) + len(group) <= step_size:
            batches[-1] += group
        elif group:
            batches.append(group)

    step_of = {report.id: number for number, batch in enumerate(batches, 1) for report in batch}
    steps = []
    for number, batch in enumerate(batches, 1):
        earlier = {step_of.get(child, number) for report in batch for child in report.children} - {number}
        steps.append(Step(tuple(batch), tuple(sorted(earlier))))
    return steps


def _components(graph: Graph) -> Iterator[list[ClassId]]:
    """The strongly connected components, each after all that it reaches (Gabow's algorithm).

    The order is depth first, so a model's parts come together, and it does not shift when a step is taken.
    """
    open_nodes: list[ClassId] = []
    starts: list[int] = []
    depth: dict[ClassId, int] = {}
    finished: set[ClassId] = set()
    stack: list[tuple[ClassId | None, Iterator[ClassId]]] = [(None, iter(graph))]
    while stack:
        node, successors = stack[-1]
        successor = next(successors, None)
        if successor is None:
            stack.pop()
            if node is not None and starts[-1] == depth[node]:
                component = open_nodes[starts.pop() :]
                del open_nodes[depth[node] :]
                finished.update(component)
                yield component
        elif successor not in depth:
            depth[successor] = len(open_nodes)
            starts.append(len(open_nodes))
            open_nodes.append(successor)
            stack.append((successor, iter(graph[successor])))
        elif successor not in finished:
            while starts[-1] > depth[successor]:
                starts.pop()


def _blockers(reports: Mapping[ClassId, ClassReport]) -> list[Blocker]:
    affected = [report for report in reports.values() if report.outcome in (Outcome.MIXED, Outcome.WRAPPED)]
    parents: dict[ClassId, list[ClassId]] = defaultdict(list)
    for report in affected:
        for child in report.children:
            parents[child].append(report.id)

    held_back: dict[Reason, set[ClassId]] = defaultdict(set)
    for report in affected:
        above = _reachable(report.id, parents)
        for reason in report.reasons:
            held_back[reason] |= above
    by_code: dict[str, list[Reason]] = defaultdict(list)
    for reason in sorted(held_back, key=lambda reason: (-len(held_back[reason]), reason)):
        by_code[reason.code].append(reason)
    blockers = [
        Blocker(
            code, frozenset(class_id for reason in reasons for class_id in held_back[reason]), tuple(reasons)
        )
        for code, reasons in by_code.items()
    ]
    return sorted(blockers, key=lambda blocker: (-len(blocker.held_back), blocker.code))


def _reachable(start: ClassId, graph: Graph) -> set[ClassId]:
    found, pending = {start}, [start]
    while pending:
        new = set(graph.get(pending.pop(), ())) - found
        found |= new
        pending += new
    return found
