"""Which folder is the project, given the paths that the user named."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnx_codemod.project.sources import ProjectError

STATE_FOLDER = ".nnx-codemod"
INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


@dataclass(frozen=True)
class Layout:
    root: Path
    #: The files and folders that the user named, absolute.
    named: tuple[Path, ...]
    #: The folders that are searched for Python files: the root, unless it also holds unrelated things.
    searched: tuple[Path, ...]


def find_layout(paths: Sequence[str | os.PathLike[str]], root: Path | None = None) -> Layout:
    named = tuple(dict.fromkeys(_absolute(Path(path)) for path in paths))
    if root is not None:
        root = root.resolve()
        for path in named:
            if not path.is_relative_to(root):
                raise ProjectError(f"{path} is outside the root, {root}")
        return Layout(root, named, (root,))

    folders = list(dict.fromkeys(path if path.is_dir() else path.parent for path in named))
    marked = [_marked_root(folder) for folder in folders]
    roots = [found or _outside_packages(folder) for found, folder in zip(marked, folders)]
    common = Path(os.path.commonpath(roots))
    if common not in roots and any(marked):
        enclosing = _marked_root(common)
        if enclosing is None:
            listed = " and ".join(map(str, sorted(set(roots))))
            raise ProjectError(f"{listed} are separate projects; convert each by itself, or give --root")
        return Layout(enclosing, named, (enclosing,))
    searched = []
    for found, folder in zip(roots, folders):
        if found in named or not is_shared(found):
            searched.append(found)
        elif folder != found:
            searched.append(found / folder.relative_to(found).parts[0])
    return Layout(common, named, tuple(dict.fromkeys(searched)))


def repository_top(folder: Path) -> Path | None:
    return next((parent for parent in _upwards(folder) if (parent / ".git").exists()), None)


def is_shared(folder: Path) -> bool:
    """Whether the folder holds things that have nothing to do with each other."""
    general = (os.path.expanduser("~"), os.environ.get("TMPDIR", "/tmp"), "/tmp", "/var/tmp")
    return (
        folder == folder.parent
        or folder.name in INSTALL_FOLDERS
        or str(folder) in map(os.path.realpath, general)
    )


def _absolute(path: Path) -> Path:
    """A link to a file keeps its own name, which is the name that it is imported by."""
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _upwards(folder: Path) -> Iterator[Path]:
    for parent in (folder, *folder.parents):
        if is_shared(parent):
            return
        yield parent


def _marked_root(folder: Path) -> Path | None:
    for parent in _upwards(folder):
        # In a package, `setup.py` is an ordinary module.
        is_package = (parent / "__init__.py").exists()
        if any((parent / name).exists() for name in _MARKERS if not (is_package and name == "setup.py")):
            return parent
    return None


def _outside_packages(folder: Path) -> Path:
    while (folder / "__init__.py").exists() and not is_shared(folder):
        folder = folder.parent
    return folder
