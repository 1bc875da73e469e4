"""An installed package, as `Sources` that are only read."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from pathlib import Path

from nnx_codemod.project import syntax
from nnx_codemod.project.encoding import ScriptFile
from nnx_codemod.project.sources import SourceError, Style


class InstalledSources:
    def __init__(self, root: Path, paths: Iterable[Path]):
        self.root, self.paths = root, sorted(paths)

    @classmethod
    def find(cls, name: str, search_path: Iterable[Path]) -> InstalledSources | None:
        """The top-level package or module of this name."""
        for folder in search_path:
            if paths := [*(folder / name).rglob("*.py"), *folder.glob(f"{name}.py")]:
                return cls(folder, paths)
        return None

    def raw(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise SourceError(f"cannot be read: {error.strerror}") from None

    def text(self, path: Path) -> str:
        return ScriptFile(self.raw(path)).text

    def parse(self, path: Path, text: str) -> ast.Module:
        return syntax.parse(text)

    def protection(self, path: Path) -> str | None:
        return "belongs to an installed package"

    def style(self, path: Path) -> Style:
        return Style()
