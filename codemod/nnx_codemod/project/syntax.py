"""Parses source text within stated limits, including syntax newer than the running Python."""

from __future__ import annotations

import ast
import functools
import itertools
import sys
import warnings

from nnx_codemod.project.nodes import child_nodes
from nnx_codemod.project.sources import SourceError

MAX_DEPTH = 500
_TOO_DEEP = f"is nested too deeply: the limits are {MAX_DEPTH} levels of syntax, 200 of brackets and 100 of indentation"
_NEWER_SYNTAX_SECONDS = 120


class ParseError(SourceError):
    def __init__(self, line: int, cause: str):
        super().__init__(f"line {line}: {cause}")
        self.line = line
        self.cause = cause


def parse(text: str) -> ast.Module:
    """The tree of `text`, with positions that hold for `text`. Raises `SourceError`."""
    try:
        tree = _parse(text)
    except SyntaxError as error:
        tree = _parse_newer_syntax(text, error)
    _check_depth(tree, text)
    return tree


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (MemoryError, RecursionError):
        raise SourceError(_TOO_DEEP) from None
    except SyntaxError as error:
        if error.msg.startswith("too many"):
            raise SourceError(_TOO_DEEP) from None
        raise
    except ValueError as error:
        raise SourceError(str(error)) from None


def _parse_newer_syntax(text: str, error: SyntaxError) -> ast.Module:
    masked = _mask_newer_syntax(text)
    if masked is None or masked == text:
        raise ParseError(error.lineno or 1, f"syntax error: {error.msg}")
    try:
        return _parse(masked)
    except SyntaxError as remaining:
        version = "{}.{}".format(*sys.version_info)
        cause = f"syntax newer than Python {version}; run nnx-codemod with the Python that the project uses"
        raise ParseError(remaining.lineno or 1, cause) from None


@functools.lru_cache(maxsize=32)
def _mask_newer_syntax(text: str) -> str | None:
    """In a process of its own, because LibCST's parser crashes on deep input that `ast` has not vetted."""
    import subprocess

    command = [sys.executable, "-P", "-m", "nnx_codemod.project.newer_syntax"]
    try:
        result = subprocess.run(
            command, input=text.encode(), capture_output=True, timeout=_NEWER_SYNTAX_SECONDS
        )
    except subprocess.TimeoutExpired:
        return None
    return result.stdout.decode() if result.returncode == 0 else None


def _check_depth(tree: ast.Module, text: str) -> None:
    starts = [0, 0, *itertools.accumulate(len(line) + 1 for line in text.split("\n"))]

    def length(node: ast.AST) -> int:
        if not isinstance(node, ast.expr | ast.stmt) or getattr(node, "decorator_list", None):
            return len(text)
        return starts[(node.end_lineno or node.lineno) + 1] - starts[node.lineno]

    level: list[ast.AST] = [tree]
    for remaining in range(MAX_DEPTH, -1, -1):
        # Each level takes a character, so short nodes, which are nearly all, need no visit.
        level = [child for node in level if length(node) >= remaining for child in child_nodes(node)]
        if not level:
            return
    raise SourceError(_TOO_DEEP)
