"""Lists a project's files, leaving out environments, build output and what git ignores."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nnx_codemod.project.layout import INSTALL_FOLDERS, STATE_FOLDER, Layout, is_shared, repository_top

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

#: Each `.gitignore` in force, outermost first, with its folder.
_Ignores = tuple[tuple[Path, "GitIgnoreSpec"], ...]

_SUFFIXES = (".py", ".ipynb")
_NEVER_SOURCE = INSTALL_FOLDERS | {
    STATE_FOLDER,
    *(".git", ".hg", ".svn", ".direnv", ".eggs", ".nox", ".tox", ".venv", ".ipynb_checkpoints"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", "__pycache__", "__pypackages__", "node_modules"),
}
_BUILD_OUTPUT = frozenset({"build", "_build", "dist"})


class Walker:
    def __init__(self, layout: Layout, leave_out: Path | None = None):
        self._layout = layout
        self._leave_out = leave_out
        self._anything_ignored = False
        #: Folders that could not be listed, each with the cause.
        self.unreadable: dict[Path, str] = {}

    def python_files(self) -> list[Path]:
        """What the user named always counts, even if git ignores it."""
        layout = self._layout
        found = {path for folder in layout.searched for path in self.files(folder, _SUFFIXES)}
        for path in layout.named:
            if not path.is_dir():
                found.add(path)
                if is_shared(path.parent) and path.parent.name not in INSTALL_FOLDERS:
                    found.update(filter(Path.is_file, path.parent.glob("*.py")))
            elif path not in layout.searched:
                found.update(self.files(path, _SUFFIXES))
        return sorted(found)

    def files(self, folder: Path, suffixes: tuple[str, ...] = ("",)) -> list[Path]:
        self._anything_ignored = False
        found = list(self._walk(folder, suffixes, self._inherited_ignores(folder), (folder,)))
        if self._anything_ignored:
            found += [path for path in self._tracked_but_ignored(folder) if path.name.endswith(suffixes)]
        return found

    def _inherited_ignores(self, folder: Path) -> _Ignores:
        top = repository_top(self._layout.root) or self._layout.root
        ignores: _Ignores = ()
        for name in folder.relative_to(top).parts:
            ignores += _read_ignores(top)
            top /= name
            if _is_ignored(top, True, ignores):
                ignores = ()
        return ignores

    def _walk(
        self, folder: Path, suffixes: tuple[str, ...], ignores: _Ignores, real_parents: tuple[Path, ...]
    ) -> Iterator[Path]:
        try:
            entries = list(os.scandir(folder))
        except OSError as error:
            self.unreadable[folder] = f"cannot be listed: {error.strerror}"
            return
        names = {entry.name for entry in entries}
        if len(real_parents) > 1 and names & {"pyvenv.cfg", "conda-meta"}:
            return
        if ".gitignore" in names:
            ignores += _read_ignores(folder)
        for entry in entries:
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if not is_folder and not (entry.name.endswith(suffixes) and os.path.isfile(entry)):
                continue
            path = folder / entry.name
            if is_folder and self._holds_no_source(path):
                continue
            if _is_ignored(path, is_folder, ignores):
                self._anything_ignored = True
            elif not is_folder:
                yield path
            else:
                real = path.resolve() if entry.is_symlink() else real_parents[-1] / entry.name
                if not entry.is_symlink() or self._may_follow(real, real_parents):
                    yield from self._walk(path, suffixes, ignores, (*real_parents, real))

    def _holds_no_source(self, folder: Path) -> bool:
        if folder.name in _BUILD_OUTPUT:
            packaged = any((folder.parent / name).exists() for name in ("pyproject.toml", "setup.py"))
            return packaged and not (folder / "__init__.py").exists()
        return folder.name in _NEVER_SOURCE or folder == self._leave_out

    def _may_follow(self, real: Path, real_parents: tuple[Path, ...]) -> bool:
        """Not round a loop, and out of the project only to a package: such links mostly lead to data."""
        if any(parent.is_relative_to(real) for parent in real_parents):
            return False
        return real.is_relative_to(self._layout.root) or os.path.exists(real / "__init__.py")

    def _tracked_but_ignored(self, folder: Path) -> list[Path]:
        """A committed file is part of the program, whatever pattern it matches."""
        if repository_top(folder) is None:
            return []
        command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "-ci", "--exclude-standard"]
        try:
            listing = subprocess.run(command, cwd=folder, capture_output=True).stdout
        except OSError:
            return []
        names = [Path(os.fsdecode(name)) for name in listing.split(b"\0") if name]
        return [
            folder / name
            for name in names
            if _NEVER_SOURCE.isdisjoint(name.parts) and (folder / name).is_file()
        ]


def _read_ignores(folder: Path) -> _Ignores:
    try:
        lines = (folder / ".gitignore").read_text("utf-8-sig", "surrogateescape").splitlines()
    except OSError:
        return ()
    from pathspec import GitIgnoreSpec

    patterns: list = []
    for line in lines:
        try:
            patterns += GitIgnoreSpec.from_lines([line]).patterns
        except ValueError:
            continue  # git lets a malformed pattern match nothing
    return ((folder, GitIgnoreSpec(patterns)),)


def _is_ignored(path: Path, is_folder: bool, ignores: _Ignores) -> bool:
    for folder, spec in reversed(ignores):
        relative = path.as_posix()[len(folder.as_posix()) :].lstrip("/")
        verdict = spec.check_file(relative + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False
