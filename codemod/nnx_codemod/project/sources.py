"""The Python files of a project, as text and as syntax trees."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class SourceError(Exception):
    """A file cannot be read or parsed. The message gives the cause."""


class ProjectError(Exception):
    """The run cannot go on. The message names the file and the cause."""


@dataclass(frozen=True)
class Style:
    """What the project's formatter is set to. `None` means: follow the file."""

    line_length: int | None = None
    quote: str | None = None


class Sources(Protocol):
    """All that the compiler knows of the file system."""

    @property
    def root(self) -> Path: ...

    @property
    def paths(self) -> Sequence[Path]:
        """Every Python file and notebook of the project, absolute and sorted."""

    def raw(self, path: Path) -> bytes:
        """The undecoded content, for a quick search. Empty if the file cannot be read."""

    def text(self, path: Path) -> str:
        """The decoded content with `\\n` newlines, ending in one. Raises `SourceError`."""

    def parse(self, path: Path, text: str) -> ast.Module:
        """The tree of `text`, which is the file's text or a rewrite of it. Raises `SourceError`."""

    def protection(self, path: Path) -> str | None:
        """Why the file must not be changed, if it must not."""

    def style(self, path: Path) -> Style: ...
