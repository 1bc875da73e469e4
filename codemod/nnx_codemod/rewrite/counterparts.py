"""Finds LibCST's node for a node of `ast`, by their places in the two trees.

LibCST's own positions would cost more than the rest of a conversion.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import libcst as cst

from nnx_codemod.project.file import File, defaults, parameters

#: LibCST's names for the fields of `ast`, where they differ.
_RENAMED = {
    "operand": "expression",
    "elts": "elements",
    "decorator_list": "decorators",
    "context_expr": "item",
    "optional_vars": "asname",
    "generators": "for_in",
    "comparators": "comparisons",
}
#: The nodes that `ast` does without, each with the field that leads on.
_WRAPPERS: dict[type, str] = {
    **dict.fromkeys(
        (cst.IndentedBlock, cst.SimpleStatementSuite, cst.SimpleStatementLine, cst.Else, cst.Finally), "body"
    ),
    cst.Element: "value",
    cst.AssignTarget: "target",
    cst.Annotation: "annotation",
    cst.Decorator: "decorator",
    cst.CompIf: "test",
    cst.From: "item",
    cst.AsName: "name",
    cst.SubscriptElement: "slice",
    cst.ComparisonTarget: "comparator",
}


class Counterparts:
    def __init__(self, file: File, module: cst.Module):
        self._file = file
        self._found: dict[ast.AST, Any] = {file.tree: module}
        self._opened: set[ast.AST] = set()
        #: The other way round, for all that has been found so far.
        self.origins: dict[cst.CSTNode, ast.AST] = {module: file.tree}

    def of(self, node: ast.AST) -> Any:
        if node not in self._found:
            for outer in reversed(list(self._file.ancestors(node))):
                self.open(outer)
        return self._found[node]

    def open(self, node: ast.AST) -> None:
        """Find those of its children."""
        if node not in self._opened:
            self._opened.add(node)
            for child, counterpart in _pairs(node, self.of(node)):
                self._found[child] = counterpart
                if isinstance(counterpart, cst.CSTNode):
                    self.origins[counterpart] = child


def _pairs(node: ast.AST, other: Any) -> Iterable[tuple[ast.AST, Any]]:
    match node:
        case ast.Call():
            named = [arg for arg in other.args if arg.keyword or arg.star == "**"]
            given = _flat([arg for arg in other.args if arg not in named])
            return [(node.func, other.func), *zip(node.args, given), *zip(node.keywords, named)]
        case ast.BoolOp():
            operands: list[cst.CSTNode] = []
            for _ in node.values[1:]:
                other, operands = other.left, [other.right, *operands]
            return zip(node.values, [other, *operands])
        case ast.Dict():
            keys = [(key, entry.key) for key, entry in zip(node.keys, other.elements) if key]
            return [*keys, *zip(node.values, (entry.value for entry in other.elements))]
        case ast.Subscript(slice=ast.Tuple()) if len(other.slice) > 1 or isinstance(
            other.slice[0].comma, cst.Comma
        ):
            return [(node.value, other.value), (node.slice, SimpleNamespace(elements=other.slice))]
        case ast.JoinedStr():
            holes = [part for part in node.values if isinstance(part, ast.FormattedValue)]
            return zip(holes, _holes(other))
        case ast.FormattedValue():
            return [
                (node.value, other.expression),
                *([(node.format_spec, other.format_spec)] if node.format_spec else ()),
            ]
        case ast.Await():
            return [(node.value, other.expression)]
        case ast.Delete():
            return zip(node.targets, _flat(other.target.elements if len(node.targets) > 1 else other.target))
        case ast.arguments():
            every = (
                *other.posonly_params,
                *other.params,
                other.star_arg,
                *other.kwonly_params,
                other.star_kwarg,
            )
            by_name = {each.name.value: each for each in every if isinstance(each, cst.Param)}
            given = [(default, by_name[name].default) for name, default in defaults(node).items()]
            return [*((arg, by_name[arg.arg]) for arg in parameters(node)), *given]
    pairs: list[tuple[ast.AST, Any]] = []
    for name, value in ast.iter_fields(node):
        children = [
            each for each in (value if isinstance(value, list) else [value]) if isinstance(each, ast.AST)
        ]
        counterparts = getattr(other, "params" if name == "args" else _RENAMED.get(name, name), None)
        pairs += zip(children, _flat(counterparts)) if name not in ("ctx", "op", "ops") else ()
    return pairs


def _flat(node: Any) -> list[Any]:
    if isinstance(node, list | tuple):
        return [part for item in node for part in _flat(item)]
    if isinstance(node, cst.Arg | cst.Index) and not node.star and not getattr(node, "keyword", None):
        return [node.value]
    if isinstance(node, cst.CompFor):
        return [node, *_flat(node.inner_for_in)]
    if field := _WRAPPERS.get(type(node)):
        return _flat(getattr(node, field))
    return [node] if isinstance(node, cst.CSTNode) else []


def _holes(string: Any) -> list[cst.CSTNode]:
    if isinstance(string, cst.ConcatenatedString):
        return [*_holes(string.left), *_holes(string.right)]
    return [
        part
        for part in getattr(string, "parts", string if isinstance(string, list | tuple) else ())
        if hasattr(part, "expression")
    ]
