"""Finds the `# nnx-codemod: skip` comments of a file."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

_MARKER = re.compile(r"#\s*nnx-codemod:\s*skip\b")


@dataclass(frozen=True)
class Skips:
    whole_file: bool = False
    #: Qualified names, as in `ClassId`.
    classes: frozenset[str] = frozenset()


def may_have_skips(data: bytes) -> bool:
    return b"nnx-codemod:" in data


def find_skips(text: str, tree: ast.Module) -> Skips:
    """A marker belongs to the class that it stands in or directly above, and else to the file."""
    lines = text.split("\n")
    strings = [node for node in ast.walk(tree) if _is_string(node)]
    spans = {node: (_first_line(node, lines), node.end_lineno or 0) for _, node in named_classes(tree)}
    names = {node: name for name, node in named_classes(tree)}
    whole_file, classes = False, set()
    for number, line in enumerate(lines, 1):
        columns = (len(line[: marker.start()].encode()) for marker in _MARKER.finditer(line))
        if any(not _is_inside(strings, number, column) for column in columns):
            owners = [node for node, (first, last) in spans.items() if first <= number <= last]
            if owners:
                classes.add(names[owners[-1]])
            else:
                whole_file = True
    return Skips(whole_file, frozenset(classes))


def named_classes(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.ClassDef]]:
    """Each class with its qualified name, outer ones first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield prefix + child.name, child
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from named_classes(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from named_classes(child, prefix)


def _first_line(node: ast.ClassDef, lines: list[str]) -> int:
    first = (node.decorator_list[0] if node.decorator_list else node).lineno
    while first > 1 and lines[first - 2].lstrip().startswith("#"):
        first -= 1
    return first


def _is_string(node: ast.AST) -> bool:
    return isinstance(node, ast.JoinedStr) or (
        isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    )


def _is_inside(strings: list, line: int, column: int) -> bool:
    return any(
        (node.lineno, node.col_offset) <= (line, column) < (node.end_lineno, node.end_col_offset)
        for node in strings
    )
