"""Writes a converted copy of a project into another folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from nnx_codemod.project.discovery import Walker
from nnx_codemod.project.disk import Change, DiskSources
from nnx_codemod.project.sources import ProjectError


def write_copy(sources: DiskSources, changes: Sequence[Change], out: Path) -> None:
    """Copies the named paths with `changes` applied; if files beyond them change, the folder that holds them all."""
    out = out.resolve()
    contents = {change.path: change.after for change in changes}
    base, files = _files_to_copy(sources, list(contents), out)
    copies = {out / path.relative_to(base): path for path in files}
    current = out
    try:
        for current, path in copies.items():
            if not current.resolve().is_relative_to(out):
                raise ProjectError(f"{current} is a link out of {out}; give --out an empty folder")
            if current.exists() and current.read_bytes() != (
                contents.get(path.resolve()) or path.read_bytes()
            ):
                raise ProjectError(f"{current} exists and would be overwritten; give --out an empty folder")
        out.mkdir(parents=True, exist_ok=True)
        for current, path in copies.items():
            if not current.exists():
                _copy(path, current, contents.get(path.resolve()))
    except OSError as error:
        raise ProjectError(f"{current} cannot be written: {error}") from None


def _files_to_copy(sources: DiskSources, changed: list[Path], out: Path) -> tuple[Path, set[Path]]:
    layout = sources.layout
    copied = list(layout.named)
    folders = [path if path.is_dir() else path.parent for path in (*copied, *changed)]
    base = Path(os.path.commonpath(folders))
    if not all(any(path.is_relative_to(named) for named in layout.named) for path in changed):
        copied += [base] if any(map(base.is_relative_to, layout.searched)) else layout.searched
    walker = Walker(layout, leave_out=out)
    files = {file for path in copied for file in (walker.files(path) if path.is_dir() else [path])}
    return base, {*files, *changed}


def _copy(source: Path, destination: Path, content: bytes | None) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary = destination.with_name(f".nnx-codemod-{os.getpid()}.tmp")
    try:
        if content is None:
            shutil.copyfile(source, temporary)
        else:
            temporary.write_bytes(content)
        shutil.copymode(source, temporary)
        os.replace(temporary, destination)
    finally:
        temporary.unlink(missing_ok=True)
