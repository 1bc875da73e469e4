"""How a file is laid out, so that new code can look the same."""

from __future__ import annotations

import tokenize
from collections import Counter
from functools import cached_property

from nnx_codemod.project.file import File, tokens
from nnx_codemod.project.sources import Style

_COMMON_LINE_LENGTHS = (80, 88, 100, 120)


class FileStyle:
    def __init__(self, file: File, style: Style):
        self._file = file
        self._style = style

    @cached_property
    def unit(self) -> str:
        """One level of indentation."""
        for node in [*self._file.classes, *self._file.tree.body]:
            body = getattr(node, "body", None)
            if isinstance(body, list) and body[0].lineno > node.lineno:
                outer, inner = self._file.indent(node), self._file.indent(body[0])
                if len(inner) > len(outer):
                    return inner[len(outer) :]
        return "    "

    @cached_property
    def line_length(self) -> int:
        if self._style.line_length:
            return self._style.line_length
        lengths = sorted(len(line) for line in self._file.lines if "://" not in line)
        usual = lengths[-1 - len(lengths) // 100]  # a few overlong lines are not the style
        # Four-space code that happens to be narrow is most likely Black's; two-space code is Google's.
        limits = _COMMON_LINE_LENGTHS if len(self.unit) == 2 else _COMMON_LINE_LENGTHS[1:]
        return next((limit for limit in limits if usual <= limit), limits[-1])

    def string(self, value: str) -> str:
        if value.isprintable() and "\\" not in value:
            for quote in (self.quote, '"', "'"):
                if quote not in value:
                    return quote + value + quote
        return repr(value)

    @cached_property
    def quote(self) -> str:
        if self._style.quote:
            return self._style.quote
        ends = (self._file.source(node)[-3:] for node in self._file.strings if node.lineno == node.end_lineno)
        counts = Counter(end[-1] for end in ends if len(set(end)) > 1)
        return "'" if counts["'"] > counts['"'] else '"'


def is_pragma(comment: str) -> bool:
    """Whether a comment speaks to a checker, and so has to stay on its line."""
    return comment.lstrip(" #").startswith(("noqa", "pylint:", "pytype:", "pyright:", "pyrefly:", "type:"))


def indented(code: str, indent: str) -> str:
    """Indent each line of `code`, other than those inside a string."""
    literal = _lines_inside_strings(code)
    return "\n".join(
        indent + line if line and i not in literal else line for i, line in enumerate(code.split("\n"))
    )


def dedented(code: str, indent: str) -> str:
    """The inverse, for text cut from a statement: its first line has no indentation."""
    literal = _lines_inside_strings(code)
    return "\n".join(
        line if i in literal else line.removeprefix(indent) for i, line in enumerate(code.split("\n"))
    )


def _lines_inside_strings(code: str) -> set[int]:
    if '"""' not in code and "'''" not in code and "\\\n" not in code:
        return set()
    inside: set[int] = set()
    opened = []
    for token in tokens(code):
        kind = tokenize.tok_name[token.type]
        if kind == "STRING":
            inside.update(range(token.start[0], token.end[0]))
        elif kind.endswith("STRING_START"):
            opened.append(token.start[0])
        elif kind.endswith("STRING_END"):
            inside.update(range(opened.pop(), token.end[0]))
    return inside
