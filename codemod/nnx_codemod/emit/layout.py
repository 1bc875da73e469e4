"""Statements of a generated method, between the analysis and the text."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field

from nnx_codemod.emit.formatting import Formatter


@dataclass
class Statement:
    #: Without indentation. That of a compound statement is its header.
    code: str
    #: Comment lines, and empty strings for blank ones.
    above: list[str] = field(default_factory=list)
    comment: str = ""
    body: list[Statement] | None = None
    is_verbatim: bool = False
    #: For a loop: whether it may be written as a comprehension.
    folds: bool = False


def flattened(statements: list[Statement]) -> list[str]:
    return [code for statement in statements for code in (statement.code, *flattened(statement.body or []))]


def unformatted(statements: list[Statement]) -> Iterator[str]:
    for statement in statements:
        yield from (*statement.above, statement.code, statement.comment, *unformatted(statement.body or []))


def lines_of(statements: list[Statement], formatter: Formatter, indent: str) -> list[str]:
    lines: list[str] = []
    for statement in statements:
        above = [
            line
            for i, line in enumerate(statement.above)
            if line or (i and statement.above[i - 1]) or (not i and lines and lines[-1])
        ]
        code = statement.code if statement.is_verbatim else formatter.statement(statement.code, indent)
        if statement.comment and ("\n" in code or not formatter.fits(code + statement.comment, indent)):
            above.append(statement.comment.strip())
        else:
            code += statement.comment
        lines += [indent + line if line else "" for line in above]
        lines.append(formatter.indented(code, indent))
        if statement.body is not None:
            lines += lines_of(statement.body or [Statement("pass")], formatter, indent + formatter.unit)
    return lines


def folded(statements: list[Statement]) -> list[Statement]:
    """Write loops that only fill a list or dict as comprehensions."""
    result: list[Statement] = []
    for position, statement in enumerate(statements):
        statement.body = statement.body and folded(statement.body)
        previous = result[-1] if result else None
        if previous and statement.folds and (code := _comprehension(previous.code, statement)):
            result[-1] = Statement(code, previous.above + statement.above, previous.comment, folds=True)
        elif (
            previous
            and previous.folds
            and previous.body is None
            and (code := _stored(previous.code, statement.code, statements[position + 1 :]))
        ):
            result[-1] = Statement(code, previous.above + statement.above, statement.comment)
        elif previous and not statement.above and (code := _first_item(previous.code, statement.code)):
            result[-1] = Statement(code, previous.above, previous.comment + statement.comment)
        elif previous and previous.body and (code := _under_same_test(previous, statement)):
            previous.body.append(Statement(code))
        else:
            result.append(statement)
    return result


def _first_item(first: str, second: str) -> str | None:
    """`xs = []` and then `xs.append(x)` as one statement."""
    name, _, value = first.partition(" = ")
    item = second.removeprefix(f"{name}.append(")
    is_plain = value == "[]" and item != second and re.fullmatch(r"[\w.]+\)", item) and name not in item
    return f"{name} = [{item[:-1]}]" if is_plain else None


def _under_same_test(branch: Statement, statement: Statement) -> str | None:
    """`n = a if test else n`, right after `if test:`, as that branch's last line."""
    if (
        not branch.code.startswith("if ")
        or statement.body is not None
        or statement.above
        or statement.comment
    ):
        return None
    test = branch.code[3:-1]
    match = re.fullmatch(rf"(\w+) = ((?:(?! if |lambda ).)+) if {re.escape(test)} else \1", statement.code)
    words = "|".join(re.findall(r"\w+", test)) or "$^"
    changes = (
        re.match(rf"(for )?[\w., ]*\b({words})\b[\w., ]*?( \S*= | in |\.\w+\()", code)
        for code in flattened(branch.body or [])
    )
    return f"{match[1]} = {match[2]}" if match and not any(changes) else None


def _comprehension(start: str, loop: Statement) -> str | None:
    name, _, empty = start.partition(" = ")
    clauses, inner = [], loop
    while inner.body is not None:
        if (
            len(inner.body) != 1
            or inner.body[0].above
            or inner.body[0].comment
            or not inner.code.startswith(("for ", "if "))
        ):
            return None
        if inner.code.count(" if ") and not inner.code.startswith("if "):
            return None
        clauses.append(inner.code.removesuffix(":"))
        inner = inner.body[0]
    if inner.code.startswith(f"{name}.append(") and (empty == "[]" or empty.endswith("List()")):
        items = f"[{inner.code[len(name) + 8 : -1]} {' '.join(clauses)}]"
        return f"{name} = {items if empty == '[]' else f'{empty[:-1]}{items})'}"
    entry = re.fullmatch(rf"(?s){re.escape(name)}\[([^\]=]*)\] = (.*)", inner.code)
    return f"{name} = {{{entry[1]}: {entry[2]} {' '.join(clauses)}}}" if entry and empty == "{}" else None


def _stored(first: str, second: str, rest: list[Statement]) -> str | None:
    """`xs = [...]` and then `self.xs = nnx.List(xs)` as one statement."""
    name, _, value = first.partition(" = ")
    match = re.fullmatch(rf"([\w.]+ = (?:[\w.]+\()?){re.escape(name)}(\)?)", second)
    is_read_later = any(re.search(rf"(?<![\w.]){re.escape(name)}\b", code) for code in flattened(rest))
    return f"{match[1]}{value}{match[2]}" if match and name.isidentifier() and not is_read_later else None


def without_comments(code: str) -> str:
    if "#" not in code:
        return code
    lines = code.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = token.line[: token.start[1]].rstrip() or "\0"
    return "\n".join(line for line in lines if line != "\0")
