"""Branches on a rank that `__init__` cannot know."""

from __future__ import annotations

import ast

from nnx_codemod.analysis import arithmetic
from nnx_codemod.analysis.availability import is_unknown, leaves
from nnx_codemod.analysis.interpreter.state import Machine, Path
from nnx_codemod.analysis.symbols import Axis, Input, Op, Query, Sym, definition_of
from nnx_codemod.analysis.values import Array, Choice


def agree_on_widths(m: Machine, test: Sym, node: ast.AST | None, paths: list[Path]) -> None:
    """`if y.ndim == 4: y = y.reshape(b, h * w, c)`, where `c` is the width of another input, only merges axes."""
    if not isinstance(node, ast.If) or node.orelse or not _asks_unknown_rank(test):
        return
    name = _reshaped_name(node.body[-1])
    then, otherwise = (path.variables[m.frame].get(name) for path in paths)
    if not isinstance(then, Array) or not then.shape or not isinstance(otherwise, Array | Input | Choice):
        return
    given = definition_of(then.shape[-1])
    if isinstance(given, Axis) and given.index == -1 and isinstance(given.base, Query):
        kept = paths[1].geometry.dim(paths[1].geometry.of(otherwise), -1)
        if not is_unknown(kept) and not arithmetic.same(given, kept):
            m.note("keeps-width", f"reshaping `{name}` is taken to keep the size of its last axis", node)
            paths[0].variables[m.frame][name] = Array((*then.shape[:-1], kept))


def _asks_unknown_rank(test: Sym) -> bool:
    return any(isinstance(part, Op) and part.name == "len" and is_unknown(part) for part in leaves(test))


def _reshaped_name(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign(
            targets=[ast.Name(id=name)],
            value=ast.Call(func=ast.Attribute(attr="reshape") as function) as call,
        ) if name in map(ast.unparse, [function.value, *call.args[:1]]):
            return name
    return ""
