"""Changes to one file, kept as replacements of text spans so that all other bytes stay."""

from __future__ import annotations

import ast
import bisect
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from nnx_codemod.emit.formatting import Formatter
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import child_nodes, descendants

#: New text, or a function that makes it once the edits inside the span are known.
Text = str | Callable[[], str]

_UP_TO_COLON = re.compile(r"(?:[^:#]|#[^\n]*\n)*:")


@dataclass(order=True)
class _Edit:
    start: int
    #: Insertions come first, then the widest replacement, then those it contains.
    rank: tuple[bool, int, int]
    end: int = field(compare=False)
    text: Text = field(compare=False)


class Edits:
    """Edits may nest: the outer one wins, and can ask `text_of` for the edited text of its parts."""

    def __init__(self, file: File, formatter: Formatter):
        self.file = file
        self.formatter = formatter
        self._edits: list[_Edit] = []
        self._busy: set[int] = set()
        self._touched: set[ast.stmt] = set()

    def __bool__(self) -> bool:
        return bool(self._edits)

    def replace_span(self, start: int, end: int, text: Text, *, outermost: bool = False) -> None:
        order = -len(self._edits) - 1 if outermost else len(self._edits)
        bisect.insort(self._edits, _Edit(start, (end > start, -end, order), end, text))

    def replace(self, node: ast.AST, text: Text) -> None:
        """Replace a node. Its statement is wrapped again if the change makes that necessary."""
        self.replace_span(*self.file.span(node), text, outermost=True)
        self.touch(node)

    def touch(self, node: ast.AST) -> None:
        self._touched.add(self.file.statement_of(node))

    def insert_before(self, statement: ast.stmt, code: Text, *, above_comments: bool = False) -> None:
        """Add whole lines, given without indentation, before a statement."""
        line = self.file.first_line(statement)
        if above_comments:
            above = self.file.lines_above(statement)
            line -= len(above) - next((i for i, text in enumerate(above) if text), len(above))
        offset, indent = self.file.line_starts[line - 1], self.file.indent(statement)
        self.replace_span(offset, offset, lambda: self.formatter.indented(_force(code), indent) + "\n")

    def insert_after(self, statement: ast.stmt, code: Text) -> None:
        offset, indent = self.file.line_starts[statement.end_lineno or 0], self.file.indent(statement)
        self.replace_span(offset, offset, lambda: self.formatter.indented(_force(code), indent) + "\n")

    def remove(self, statement: ast.stmt, *, with_comments: bool = False, keep_blank: bool = False) -> None:
        """Delete a statement's lines. The caller sees to it that the block is not left empty."""
        if not self.file.owns_its_lines(statement):
            self.replace_span(*self.file.span(statement), "pass", outermost=True)
            return
        line = self.file.first_line(statement) - len(self.file.lines_above(statement)) * with_comments
        start, end = self.file.line_starts[line - 1], self.file.line_starts[statement.end_lineno or 0]
        self.replace_span(start, end, "\n" * keep_blank, outermost=True)

    def remove_blank_lines_above(self, statement: ast.stmt) -> None:
        above = self.file.lines_above(statement)
        first = self.file.first_line(statement) - len(above)
        count = next((i for i, line in enumerate(above) if line), len(above))
        self.replace_span(self.file.line_starts[first - 1], self.file.line_starts[first + count - 1], "")

    def text_of(self, node: ast.AST) -> str:
        return self.text_between(*self.file.span(node), edges=False)

    def text_between(self, start: int, end: int, *, edges: bool = True) -> str:
        pieces, position = [], start
        first = bisect.bisect_left(self._edits, start, key=lambda edit: edit.start)
        last = bisect.bisect_right(self._edits, end, key=lambda edit: edit.start)
        for edit in self._edits[first:last]:
            on_edge = edit.start == edit.end and edit.start in (start, end)
            if edit.start < position or edit.end > end or id(edit) in self._busy or (on_edge and not edges):
                continue
            self._busy.add(id(edit))
            pieces += [self.file.text[position : edit.start], _force(edit.text)]
            self._busy.remove(id(edit))
            position = edit.end
        return "".join([*pieces, self.file.text[position:end]])

    def result(self) -> str:
        for statement in sorted(self._touched, key=self.file.span):
            if isinstance(statement, ast.FunctionDef | ast.For | ast.If):
                self._rewrap(statement, self.file.span(statement)[0], self.end_of_header(statement))
            elif not hasattr(statement, "body") and self.file.owns_its_lines(statement):
                self._rewrap(statement, *self.file.span(statement))
        self._touched.clear()
        return self.text_between(0, len(self.file.text))

    def end_of_header(self, statement: ast.FunctionDef | ast.For | ast.If) -> int:
        parts = [c for c in child_nodes(statement) if not isinstance(c, ast.stmt)]
        ends = [
            self.file.span(n)[1]
            for part in parts
            for n in descendants(part)
            if isinstance(n, ast.expr | ast.arg)
        ]
        colon = _UP_TO_COLON.match(self.file.text, max([self.file.span(statement)[0], *ends]))
        assert colon is not None
        return colon.end()

    def _rewrap(self, statement: ast.stmt, start: int, end: int) -> None:
        def text() -> str:
            old, new = self.file.text[start:end], self.text_between(start, end, edges=False)
            comment = "" if hasattr(statement, "body") else self.file.comment_after(statement)
            return self.formatter.rewrap(old, new, self.file.indent(statement), comment)

        self.replace_span(start, end, text, outermost=True)


def _force(text: Text) -> str:
    return text if isinstance(text, str) else text()
