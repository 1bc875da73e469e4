"""Runs the compiler on a project, within what the user allows to be changed."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Callable

from nnx_codemod.cli.delivery import file_errors
from nnx_codemod.pipeline.convert import Options, convert
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.layout import STATE_FOLDER
from nnx_codemod.project.outcomes import ClassId, Conversion, Reason
from nnx_codemod.project.syntax import MAX_DEPTH
from nnx_codemod.report.run import Places, is_converted

_FRAMES_PER_LEVEL = 12


def project_options(sources: DiskSources, jobs: int | None, progress: Callable[[int, int], None]) -> Options:
    options = Options(
        targets=sources.targets, is_skipped=sources.is_skipped, jobs=jobs or _cpu_count(), progress=progress
    )
    if (sources.root / STATE_FOLDER).is_dir():
        from nnx_codemod.verify import observed

        options = dataclasses.replace(options, observed=observed.load(sources.root))
    return options


def compile_project(sources: DiskSources, options: Options) -> Conversion:
    """A conversion that changes no protected file.

    A class stays Linen if converting it would mean editing a file that the user excluded.
    """
    sys.setrecursionlimit(max(sys.getrecursionlimit(), MAX_DEPTH * _FRAMES_PER_LEVEL))
    while True:
        conversion = convert(sources, options)
        held_back = _held_back(sources, conversion)
        if held_back.keys() <= options.demoted.keys():
            return _settled(sources, conversion)
        options = dataclasses.replace(options, demoted={**options.demoted, **held_back})


def _settled(sources: DiskSources, conversion: Conversion) -> Conversion:
    texts = conversion.texts
    if not any(map(is_converted, conversion.classes)):
        # With no class converted, what is left for a protected file is tidying that it can do without.
        texts = {path: text for path, text in texts.items() if not sources.protection(path)}
    return dataclasses.replace(conversion, texts=texts, errors=file_errors(sources, conversion.errors))


def _held_back(sources: DiskSources, conversion: Conversion) -> dict[ClassId, Reason]:
    converted = [report.id for report in conversion.classes if is_converted(report)]
    held_back = {}
    for path, text in sorted(conversion.texts.items()):
        protection = sources.protection(path)
        if not protection:
            continue
        message = f"{Places(sources).name(path)} would have to change with it, but {protection}"
        lines, kept = sources.text(path).split("\n"), set(text.split("\n"))
        edited = [(number, line) for number, line in enumerate(lines, 1) if line not in kept]
        # The edited lines name the class, unless it came by an alias or a look-up. Then suspect more.
        uses = _mentions(converted, edited) or _mentions(converted, list(enumerate(lines, 1)))
        for class_id, number in (uses or dict.fromkeys(converted, edited[0][0] if edited else 1)).items():
            held_back[class_id] = Reason(path, number, "used-by-excluded-file", message)
    return held_back


def _mentions(classes: list[ClassId], lines: list[tuple[int, str]]) -> dict[ClassId, int]:
    first_lines = {word: number for number, line in reversed(lines) for word in re.findall(r"\w+", line)}
    return {class_id: first_lines[class_id.name] for class_id in classes if class_id.name in first_lines}


def _cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
