"""Keeps text that came from the user's files from acting as markup or as a command."""

from __future__ import annotations

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CODE_SPAN = re.compile(r"`([^`]+)`")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|~&$!]")
_REFERENCE = re.compile(r"([@#])(?=\w)")


def plain(text: str) -> str:
    """One line, with nothing that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def markdown(text: str) -> str:
    """Prose for a table cell or list item. Code in backticks stays code."""
    pieces = _CODE_SPAN.split(plain(text))
    return "".join(markdown_code(piece) if index % 2 else _prose(piece) for index, piece in enumerate(pieces))


def markdown_code(text: str) -> str:
    """A code span for a table cell."""
    text = plain(text).replace("|", "\\|")
    ticks = fence(text, 1)
    padding = " " if "`" in text else ""
    return f"{ticks}{padding}{text}{padding}{ticks}"


def fence(text: str, shortest: int = 3) -> str:
    """A run of backticks that nothing in `text` can close."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _prose(text: str) -> str:
    # The word joiner stops GitHub from notifying `@name` or linking `#1`.
    return _REFERENCE.sub(r"\1&#8288;", _MARKDOWN_SPECIAL.sub(r"\\\g<0>", text))
