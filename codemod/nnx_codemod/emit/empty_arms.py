"""Rewrites a branch of which only the `else` is left, so that it does not read `if kind == "a": pass`."""

from __future__ import annotations

import ast
import re

from nnx_codemod.emit.output import FileOutput

_ELSE = re.compile(r"(?m)^[ \t]*else *:[ \t]*$")


def skip_empty_arms(branch: ast.If, removed: set[ast.stmt], output: FileOutput) -> list[ast.stmt]:
    """Gives the `else` block the opposite test, and returns it. Returns nothing if the branch stays as it is."""
    file, arms = output.file, [branch]
    while len(rest := arms[-1].orelse) == 1 and isinstance(rest[0], ast.If) and _is_elif(rest[0], output):
        arms.append(rest[0])
    if not all(removed.issuperset(arm.body) for arm in arms) or removed.issuperset(rest):
        return []
    start, body_end = file.span(branch)[0], file.span(arms[-1].body[-1])[1]
    header = _ELSE.search(file.text, body_end, file.span(rest[0])[0])
    if header is None or file.comments_between(start, header.end()):
        return []
    if any(arm in removed or "\n" in file.source(arm.test) for arm in arms):
        return []
    keyword = "elif" if _is_elif(branch, output) else "if"

    def text() -> str:
        line = f"{keyword} {_none_of([arm.test for arm in arms], output)}:"
        indent, formatter = file.indent(branch), output.formatter
        return formatter.indented(formatter.statement(line, indent), indent).lstrip()

    output.edits.replace_span(start, header.end(), text, outermost=True)
    return rest


def _is_elif(branch: ast.If, output: FileOutput) -> bool:
    return output.file.text.startswith("elif", output.file.span(branch)[0])


def _none_of(tests: list[ast.expr], output: FileOutput) -> str:
    text_of = output.edits.text_of
    equalities = [
        t for t in tests if isinstance(t, ast.Compare) and re.fullmatch(r"[\w.]+ == '\w*'", ast.unparse(t))
    ]
    if len(equalities) == len(tests) and len({ast.dump(test.left) for test in equalities}) == 1:
        subject, values = text_of(equalities[0].left), [text_of(test.comparators[0]) for test in equalities]
        return f"{subject} != {values[0]}" if len(values) == 1 else f"{subject} not in ({', '.join(values)})"
    match tests:
        case [ast.UnaryOp(op=ast.Not(), operand=operand)]:
            return text_of(operand)
        case [ast.Name() | ast.Attribute() | ast.Call() as test]:
            return f"not {text_of(test)}"
    loose = (ast.IfExp, ast.NamedExpr, ast.Lambda)
    return f"not ({' or '.join(f'({text_of(t)})' if isinstance(t, loose) else text_of(t) for t in tests)})"
