"""Replaces syntax of Python 3.12 to 3.14 by older syntax of the same length, so that `ast` positions hold.

A filter from standard input to standard output, which fails if the text is not Python of any version.
"""

from __future__ import annotations

import itertools
import sys

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

_OTHER_QUOTE = {'"': "'", "'": '"'}


class _Masker(cst.CSTVisitor):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, text: str):
        super().__init__()
        self.text = text
        self.masked = list(text)
        self.line_starts = [0, 0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]

    def span(self, node: cst.CSTNode) -> tuple[int, int]:
        where = self.get_metadata(PositionProvider, node)
        return (
            self.line_starts[where.start.line] + where.start.column,
            self.line_starts[where.end.line] + where.end.column,
        )

    def blank(self, start: int, end: int) -> None:
        for index in range(start, end):
            if self.text[index] != "\n":
                # `ast` counts columns in UTF-8 bytes.
                self.masked[index] = " " * len(self.text[index].encode())

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        self.mask_type_parameters(node.type_parameters, parenthesis_follows=True)

    def visit_ClassDef(self, node: cst.ClassDef) -> None:
        self.mask_type_parameters(node.type_parameters, isinstance(node.lpar, cst.LeftParen))

    def mask_type_parameters(self, node: cst.TypeParameters | None, parenthesis_follows: bool) -> None:
        """`f[T](x)` becomes `f(   x)`, which stays valid if the brackets span lines."""
        if node is None:
            return
        start, end = self.span(node.lbracket)[0], self.span(node.rbracket)[1]
        self.blank(start, end)
        self.masked[start] = "("
        if parenthesis_follows:
            self.masked[self.text.index("(", end)] = " "
        else:
            self.masked[end - 1] = ")"

    def visit_TypeAlias(self, node: cst.TypeAlias) -> None:
        """`type A[T] = v` becomes `A     :( )= v`, an assignment to the same name."""
        start, end = self.span(node)[0], self.span(node.name)[1]
        self.blank(start, end)
        self.masked[start : start + len(node.name.value)] = node.name.value
        self.masked[start + len(node.name.value) : end] = " " * (end - start - len(node.name.value))
        if node.type_parameters:
            self.masked[end - 1] = ":"
            self.mask_type_parameters(node.type_parameters, parenthesis_follows=False)

    def visit_ExceptHandler(self, node: cst.ExceptHandler | cst.ExceptStarHandler) -> None:
        """`except A, B` becomes `except A| B`."""
        if isinstance(node.type, cst.Tuple) and not node.type.lpar:
            for element in node.type.elements[:-1]:
                self.masked[self.text.index(",", self.span(element.value)[1])] = "|"

    visit_ExceptStarHandler = visit_ExceptHandler

    def visit_FormattedString(self, node: cst.FormattedString | cst.TemplatedString) -> bool:
        """Quotes in a field become the other kind, where that changes no value."""
        start = self.text.index(node.start, self.span(node)[0])
        self.masked[start : start + len(node.start)] = node.start.replace("t", "f").replace("T", "F")
        quote = node.end
        for part in node.parts:
            expression = getattr(part, "expression", None)
            if expression is not None and quote in _OTHER_QUOTE:
                first, last = self.span(expression)
                if _OTHER_QUOTE[quote] not in self.text[first:last]:
                    self.masked[first:last] = self.text[first:last].replace(quote, _OTHER_QUOTE[quote])
        return False

    visit_TemplatedString = visit_FormattedString


def mask(text: str) -> str:
    masker = _Masker(text)
    MetadataWrapper(cst.parse_module(text), unsafe_skip_copy=True).visit(masker)
    return "".join(masker.masked)


if __name__ == "__main__":
    sys.stdout.buffer.write(mask(sys.stdin.buffer.read().decode()).encode())
