"""Converts the independent parts of a project in several processes."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.flows import Flows
from nnx_codemod.project.file import File
from nnx_codemod.project.outcomes import Conversion

#: Below this, starting processes costs more than it saves.
_FEWEST_CLASSES = 100

Work = Callable[[list[ModuleClass]], Conversion]
_pending: tuple[Work, list[list[ModuleClass]]] | None = None


def shares(flows: Flows, jobs: int) -> list[list[ModuleClass]]:
    """The classes in up to `jobs` groups of like size, such that no file uses classes of two groups."""
    classes = flows.classes
    can_fork = (
        "fork" in multiprocessing.get_all_start_methods() and "jax" not in sys.modules
    )  # JAX has threads
    if jobs < 2 or len(classes.linen) < _FEWEST_CLASSES or not can_fork:
        return [classes.linen]
    groups: dict[File, set[File]] = {file: {file} for file in classes.files.values()}
    for file in list(groups):
        for other in _files_used_by(file, flows):
            if groups.setdefault(other, {other}) is not groups[file]:
                joined = groups[file] | groups[other]
                groups.update(dict.fromkeys(joined, joined))
    parts: dict[int, list[ModuleClass]] = {}
    for cls in classes.linen:
        parts.setdefault(id(groups[cls.file]), []).append(cls)
    result: list[list[ModuleClass]] = [[] for _ in range(jobs)]
    for part in sorted(parts.values(), key=len, reverse=True):
        min(result, key=len).extend(part)
    return [[cls for cls in classes.linen if cls in members] for members in map(set, result) if members]


def _files_used_by(file: File, flows: Flows) -> set[File]:
    """The files whose classes it mentions, or whose functions it does if those may build layers."""
    classes = flows.classes
    nodes = (node for name in classes.names & file.mentions.keys() for node in file.mentions[name])
    used = {cls.file for node in nodes if (cls := classes.of(node, file))}
    for call in file.calls:
        home = getattr(classes.index.resolve(call.func, file), "file", None)
        if home and home.path in classes.files and flows.builds_layers(call.func, file):
            used.add(home)
    return used


def _run(position: int) -> Conversion:
    assert _pending is not None
    return _pending[0](_pending[1][position])


def in_processes(work: Work, parts: list[list[ModuleClass]]) -> Conversion | None:
    """The merged results, or `None` if the parts turn out to want different changes to one file."""
    global _pending
    _pending = (work, parts)
    try:
        with multiprocessing.get_context("fork").Pool(len(parts) - 1) as pool:
            others = pool.map_async(_run, range(1, len(parts)))
            results = [work(parts[0]), *others.get()]
    finally:
        _pending = None
    merged = Conversion()
    for result in results:
        for path, text in result.texts.items():
            if merged.texts.setdefault(path, text) != text:
                return None
    merged.texts = dict(sorted(merged.texts.items()))
    merged.classes = sorted(
        (c for result in results for c in result.classes), key=lambda c: (c.id.path, c.line)
    )
    merged.errors = sorted({error for result in results for error in result.errors})
    return merged
