"""Wraps plain calls and displays as Black would, a hundred times faster. Anything harder is left to Black."""

from __future__ import annotations

import ast

from nnx_codemod.project.nodes import descendants

_HARD = (ast.Lambda, ast.IfExp, ast.GeneratorExp)


def wrapped(code: str, width: int) -> list[str] | None:
    """The lines of a statement that has one, continued at four spaces; `None` if it is not of a simple form."""
    if not code.isascii() or code.endswith(":"):
        return None
    try:
        statement = ast.parse(code).body[0]
    except SyntaxError:  # newer than this Python
        return None
    targets = [part for target in getattr(statement, "targets", ()) for part in descendants(target)]
    if isinstance(statement, ast.Assign | ast.Expr | ast.Return | ast.Raise) and not any(
        isinstance(t, ast.Call) for t in targets
    ):
        value = statement.exc if isinstance(statement, ast.Raise) else statement.value
        if value and value.end_col_offset == len(code):
            return _lines(code, 0, value, width, "")
    return None


def _lines(code: str, start: int, node: ast.expr, width: int, ending: str) -> list[str] | None:
    """For the code from `start` to the end of `node`."""
    own = code[start : node.end_col_offset]
    if len(own + ending) <= width:
        return [own + ending]
    items: list[tuple[int, ast.expr]]
    match node:
        case ast.Call() if not any(
            isinstance(part, ast.Call | ast.Lambda) for part in descendants(node.func)
        ):
            given: list[ast.expr | ast.keyword] = [*node.args, *node.keywords]
            given.sort(key=lambda each: each.col_offset)
            items = [
                (each.col_offset, each.value if isinstance(each, ast.keyword | ast.Starred) else each)
                for each in given
            ]
        case ast.Dict() if len(node.keys) > 1 and all(node.keys):
            items = [(key.col_offset, value) for key, value in zip(node.keys, node.values) if key]
        case ast.List() | ast.Tuple() if len(node.elts) > 1 and own[-1] in ")]":
            items = [(each.col_offset, each) for each in node.elts]
        case _:
            return None
    body = ", ".join(code[first : item.end_col_offset] for first, item in items)
    head = own.removesuffix(body + own[-1])  # it differs if an item has brackets of its own
    if (
        not items
        or head == own
        or head[-1] not in "([{"
        or len(head) > width
        or any(isinstance(item, _HARD) for _, item in items)
    ):
        return None
    if isinstance(node, ast.Call) and len(body) + 4 <= width:
        inner: list[list[str] | None] = [[body]]
    else:
        inner = [_lines(code, first, item, width - 4, "," * (len(items) > 1)) for first, item in items]
    if None in inner:
        return None
    return [head, *(f"    {line}" for lines in inner for line in lines or ()), own[-1] + ending]
