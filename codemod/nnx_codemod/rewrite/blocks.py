"""Puts a block together again after statements have been taken out and put in, with its blank lines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import libcst as cst

from nnx_codemod.rewrite.statements import BLANK


class Block:
    def __init__(self) -> None:
        self.lines: list[Any] = []
        #: What waits for the next statement: the lines above those that went, and how many blank lines it needs.
        self.pending: list[cst.EmptyLine] = []
        self._gap = 0
        self._has_lost_its_start = False

    def add(self, line: Any) -> None:
        pending, own = self.pending, list(line.leading_lines)
        if _blanks(own):  # it has a gap of its own
            pending = pending[: len(pending) - _blanks(pending[::-1])]
        above = pending + own
        blanks = _blanks(above)
        if self.lines:
            above = [BLANK] * (self._gap - blanks) + above
        elif self._has_lost_its_start:
            above = above[blanks:]
        self.lines.append(line if above == own else line.with_changes(leading_lines=above))
        self.pending, self._gap = [], 0

    def skip(self, line: Any, *, keeps_comments: bool) -> None:
        self._has_lost_its_start |= not self.lines
        if keeps_comments:
            self.pending += line.leading_lines
        elif any(not each.comment for each in line.leading_lines):
            self._gap = max(self._gap, 1)

    def insert(self, new: list[Any], gap: int) -> None:
        self._gap = max(self._gap, gap)
        if new and self.lines and _is_import(self.lines[-1]) and isinstance(new[0], cst.SimpleStatementLine):
            # isort wants two blank lines only before a definition.
            self._gap, self.pending = min(self._gap, 1), self.pending[max(_blanks(self.pending) - 1, 0) :]
        self._has_lost_its_start |= not self.lines and bool(gap)
        for line in new:
            self.add(line)
        self._gap = gap if new else self._gap

    def take_lines_above(self, line: Any, *, with_comments: bool) -> Any:
        """For code that goes in between. Returns `line` without them."""
        own = list(line.leading_lines)
        count = len(own) if with_comments else _blanks(own)
        self.pending += own[:count]
        return line.with_changes(leading_lines=own[count:])


def _is_import(line: Any) -> bool:
    return isinstance(line, cst.SimpleStatementLine) and isinstance(line.body[0], cst.Import | cst.ImportFrom)


def _blanks(lines: Sequence[cst.EmptyLine]) -> int:
    return next((i for i, line in enumerate(lines) if line.comment), len(lines))
