"""Runs the compiler on a project, within what the user allows to be changed."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from nnx_codemod.cli.delivery import file_errors
from nnx_codemod.pipeline.convert import Options, convert
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.environment import search_path
from nnx_codemod.project.layout import STATE_FOLDER
from nnx_codemod.project.outcomes import Conversion


def project_options(
    sources: DiskSources, jobs: int | None, progress: Callable[[int, int], None], python: Path | None = None
) -> Options:
    options = Options(
        targets=sources.targets,
        search_path=search_path(sources.root, python),
        is_skipped=sources.is_skipped,
        jobs=jobs or _cpu_count(),
        progress=progress,
    )
    if (sources.root / STATE_FOLDER).is_dir():
        from nnx_codemod.verify import observed

        options = dataclasses.replace(options, observed=observed.load(sources.root))
    return options


def compile_project(sources: DiskSources, options: Options) -> Conversion:
    conversion = convert(sources, options)
    return dataclasses.replace(conversion, errors=file_errors(sources, conversion.errors))


def _cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
