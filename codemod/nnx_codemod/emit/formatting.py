"""Lays out generated statements in the style of the file they go into."""

from __future__ import annotations

import io
import re
import tokenize
from collections import Counter
from functools import cache, cached_property

from nnx_codemod.emit.wrapping import wrapped
from nnx_codemod.project.file import File
from nnx_codemod.project.sources import Style

_COMMON_LINE_LENGTHS = (80, 88, 100, 120)
_SIMPLE_STRING = re.compile(r"""(?<!["'])(["'])(?!\1)[\w ./-]*\1(?!["'])""")


class Formatter:
    def __init__(self, file: File, style: Style):
        self._file = file
        self._style = style
        self.statement = cache(self._statement)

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

    @cached_property
    def quote(self) -> str:
        if self._style.quote:
            return self._style.quote
        counts = Counter(_SIMPLE_STRING.findall(re.sub(r'(?s)""".*?"""|#[^\n]*', "", self._file.text)))
        return "'" if counts["'"] > counts['"'] else '"'

    def string(self, value: str) -> str:
        if value.isprintable() and "\\" not in value:
            for quote in (self.quote, '"', "'"):
                if quote not in value:
                    return quote + value + quote
        return repr(value)

    def indented(self, code: str, indent: str) -> str:
        """Indent each line of `code`, other than those inside a string."""
        if not indent:
            return code
        literal = _lines_inside_strings(code)
        lines = code.split("\n")
        return "\n".join(indent + line if line and i not in literal else line for i, line in enumerate(lines))

    @staticmethod
    def dedented(code: str, indent: str) -> str:
        """The inverse, for text cut from a statement: its first line has no indentation."""
        if "\n" not in code or not indent:
            return code
        literal = _lines_inside_strings(code)
        lines = code.split("\n")
        return "\n".join(line if i in literal else line.removeprefix(indent) for i, line in enumerate(lines))

    def fits(self, code: str, indent: str) -> bool:
        return all(len((indent + line).expandtabs(4)) <= self.line_length for line in code.split("\n"))

    def _statement(self, code: str, indent: str) -> str:
        """A statement or block header, without indentation, wrapped to fit at `indent`."""
        if "\n" not in code and self.fits(code, indent):
            return code
        width = max(self.line_length - len(indent.expandtabs(4)), 40)
        quick = None if "\n" in code else wrapped(code, width)
        text = "\n".join(quick) if quick else _by_black(code, width)
        if self.unit == "\t":
            literal = _lines_inside_strings(text)
            lines = [
                line if i in literal else re.sub(r"^(    )+", lambda m: "\t" * (len(m[0]) // 4), line)
                for i, line in enumerate(text.split("\n"))
            ]
            text = "\n".join(lines)
        return text

    def parameter(self, code: str, indent: str) -> str:
        """One parameter of a signature that has each on a line of its own."""
        if "\n" not in code and self.fits(f"{code},", indent):
            return code
        return self.statement(code, indent) if re.match(r"\w+: ", code) else code

    def rewrap(self, old: str, new: str, indent: str, comment: str = "") -> str:
        """The text for an edited statement. The author's layout stays where the edit did not disturb it."""
        old_lines, new_lines = (indent + old).split("\n"), (indent + new).split("\n")
        if new.startswith("if ") and not old.startswith("if "):  # black would indent the body by four
            header, _, body = new.partition("\n")
            inner = indent + self.unit
            return f"{header}\n{self.indented(self.statement(self.dedented(body.lstrip(), indent), inner), inner)}"
        if old_lines[0] != new_lines[0] and (line := _on_one_line(new)) and self.fits(line + comment, indent):
            return line
        limit = max(self.line_length, *map(len, old_lines))
        hanging = len(old_lines) > 1 and old_lines[0].rstrip()[-1] in "([{"
        same_layout = len(old_lines) == len(new_lines) and (len(new_lines) == 1 or hanging or old == new)
        if same_layout and all(len(line) <= limit for line in new_lines):
            return new
        return self.indented(self.statement(self.dedented(new, indent), indent), indent).removeprefix(indent)


def _on_one_line(code: str) -> str | None:
    """Unless a comment, a string or a trailing comma holds its lines apart."""
    if re.search(r"""#|\\\n|'''|\"\"\"|,\s*\n\s*[)\]}]|['"]\s*\n\s*\w?['"]|^[^(\[{]*= \(\n""", code):
        return None
    return re.sub(r"\s*\n\s*", " ", re.sub(r"(?<=[(\[{])\s*\n\s*|\s*\n\s*(?=[)\]}.])", "", code))


def _by_black(code: str, width: int) -> str:
    import black  # costs 0.2 s, which most files do not need

    ending = "\n    pass" if code.endswith(":") else ""
    prefix = "el" if code.startswith("elif ") else ""
    mode = black.Mode({black.TargetVersion.PY311}, width - len(prefix), string_normalization=False)
    try:
        return prefix + black.format_str(code.removeprefix(prefix) + ending, mode=mode).removesuffix(
            f"{ending}\n"
        )
    except black.InvalidInput:
        return code


def _lines_inside_strings(code: str) -> set[int]:
    if '"""' not in code and "'''" not in code and "\\\n" not in code:
        return set()
    inside: set[int] = set()
    opened = []
    try:
        # The brackets make the tokenizer ignore indentation.
        for token in tokenize.generate_tokens(io.StringIO(f"({code}\n)").readline):
            kind = tokenize.tok_name[token.type]
            if kind == "STRING":
                inside.update(range(token.start[0], token.end[0]))
            elif kind.endswith("STRING_START"):
                opened.append(token.start[0])
            elif kind.endswith("STRING_END"):
                inside.update(range(opened.pop(), token.end[0]))
    except (tokenize.TokenError, SyntaxError):
        pass
    return inside
