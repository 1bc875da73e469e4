"""The branches of a file's classes, and markers that tell which of them ran."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

MARKER = "__nnx_codemod_reached__"


@dataclass(frozen=True)
class Arm:
    """A method's body, or one way through a statement or expression in it."""

    owner: str
    method: str
    node: ast.stmt | ast.expr | ast.ExceptHandler | ast.match_case
    part: str
    line: int
    description: str
    #: The number of the arm that holds this one.
    within: int | None


def classes(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.ClassDef]]:
    """Every class with its dotted name, outermost first."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield prefix + child.name, child
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from classes(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from classes(child, prefix)


def arms(tree: ast.Module) -> list[Arm]:
    """An arm's number is its index. Arms that only raise are left out, since no valid case takes them."""
    found: list[Arm] = []

    def visit(node: ast.AST, owner: str, method: str, within: int | None) -> None:
        labels = _labels(node, is_method=within is None)
        for part, content in ast.iter_fields(node):
            children = [
                c for c in (content if isinstance(content, list) else [content]) if isinstance(c, ast.AST)
            ]
            inner = within
            if part in labels and children and not _is_dead_end(children):
                inner = len(found)
                line = getattr(node if within is None else children[0], "lineno")  # noqa: B009
                found.append(Arm(owner, method, node, part, line, labels[part], within))  # type: ignore[arg-type]
            for child in children:
                if inner is not None and not isinstance(child, ast.ClassDef):
                    visit(child, owner, method, inner)

    for name, definition in classes(tree):
        for method in definition.body:
            if isinstance(method, ast.FunctionDef):
                visit(method, name, method.name, None)
    return found


def _labels(node: ast.AST, is_method: bool) -> dict[str, str]:
    if isinstance(node, ast.FunctionDef):
        return {"body": f"{'method' if is_method else 'function'} {node.name}"}
    if isinstance(node, ast.If | ast.IfExp):
        test = ast.unparse(node.test)
        is_elif = isinstance(node, ast.If) and [type(s) for s in node.orelse] == [ast.If]
        return {"body": f"if {test}"} | ({} if is_elif else {"orelse": f"else of if {test}"})
    if isinstance(node, ast.For):
        return {"body": f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}"}
    if isinstance(node, ast.While):
        return {"body": f"while {ast.unparse(node.test)}"}
    if isinstance(node, ast.match_case):
        return {"body": f"case {ast.unparse(node.pattern)}"}
    return {"body": "except"} if isinstance(node, ast.ExceptHandler) else {}


def _is_dead_end(block: list[ast.AST]) -> bool:
    if isinstance(block[-1], ast.Raise):
        return True
    return all(
        isinstance(s, ast.Pass) or isinstance(s, ast.Expr) and isinstance(s.value, ast.Constant)
        for s in block
    )


def add_markers(tree: ast.Module) -> None:
    """Make each arm call the global `MARKER` with its number. That must return a false value."""
    for number, arm in enumerate(arms(tree)):
        call = ast.Call(ast.Name(MARKER, ast.Load()), [ast.Constant(number)], [])
        content = getattr(arm.node, arm.part)
        if isinstance(content, list):
            has_docstring = isinstance(arm.node, ast.FunctionDef) and ast.get_docstring(arm.node) is not None
            content.insert(int(has_docstring), ast.copy_location(ast.Expr(call), content[0]))
        else:
            setattr(arm.node, arm.part, ast.copy_location(ast.BoolOp(ast.Or(), [call, content]), content))
    ast.fix_missing_locations(tree)
