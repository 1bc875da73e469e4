"""Turns source code into an expression with holes, keeping the author's text."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from nnx_codemod.project.file import File
from nnx_codemod.project.style import dedented
from nnx_codemod.symbolic.symbols import ATOM, LOOSE, Sym, Text, text


def spliced(file: File, node: ast.AST, holes: Iterable[tuple[ast.AST, Sym]]) -> Text:
    """The text of `node` with some nodes inside it replaced."""
    position, end = file.span(node)
    if isinstance(node, ast.stmt):
        position = file.line_starts[file.first_line(node) - 1] + len(file.indent(node))
        position = position if hasattr(node, "body") else file.span(node)[0]
    pieces: list[str | Sym] = []
    for (start, stop), sym in sorted(
        ((file.span(hole), sym) for hole, sym in holes), key=lambda pair: pair[0]
    ):
        is_bracketed = (
            file.text[start] == "(" and stop == end and isinstance(node, ast.Call)
        )  # `f(a for a in b)`
        pieces += [file.text[position:start], text("(", sym, ")") if is_bracketed else sym]
        position = stop
    pieces.append(file.text[position:end])
    if isinstance(node, ast.stmt):
        return Text(_dedented(pieces, file.indent(node)))
    is_loose = isinstance(node, ast.Lambda | ast.BinOp | ast.IfExp | ast.Compare | ast.BoolOp | ast.UnaryOp)
    is_bare_tuple = isinstance(node, ast.Tuple) and file.text[file.span(node)[0]] != "("
    if isinstance(node, ast.Tuple | ast.Slice) and isinstance(file.parent(node), ast.Subscript):
        return Text(tuple(pieces))
    if is_bare_tuple or (node.lineno != node.end_lineno and breaks_outside_brackets(pieces)):  # type: ignore[attr-defined]
        return Text(("(", *pieces, ")"))
    return Text(tuple(piece for piece in pieces if piece != ""), LOOSE if is_loose else ATOM)


def _dedented(pieces: list[str | Sym], indent: str) -> tuple[str | Sym, ...]:
    texts = dedented("\0".join(p for p in pieces if isinstance(p, str)), indent).split("\0")
    return tuple(texts[i // 2] if isinstance(piece, str) else piece for i, piece in enumerate(pieces))


def breaks_outside_brackets(pieces: list[str | Sym]) -> bool:
    try:
        ast.parse("".join(piece if isinstance(piece, str) else "_" for piece in pieces), mode="eval")
    except SyntaxError:
        return True
    return False
