"""Wraps plain calls and dicts as Black would, a hundred times faster. Anything harder is left to Black."""

from __future__ import annotations

import re

_TOKENS = re.compile(r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|([()\[\]{},#])|\b(lambda|for|if)\b""")
_HEAD = re.compile(r"""(return |raise |[\w.\[\], ]+ = |\w+=|["'][^"']*["']: |\*{0,2})[\w.\[\]]*""")


def wrapped(code: str, width: int, ending: str = "") -> list[str] | None:
    """The lines of `code`, continued at four spaces; `None` if it is not of a simple form."""
    if len(code) + len(ending) <= width:
        return [code + ending]
    if not (split := _split(code)):
        return None
    head, items = split
    is_call = head[-1] == "(" and bool(re.search(r"[\w\]]\($", head))
    body = ", ".join(items)
    if len(head) > width or not (is_call or len(items) > 1):
        return None
    if is_call and len(body) + 4 <= width:
        inner: list[list[str] | None] = [[body]]
    else:
        inner = [wrapped(item, width - 4, "," * (len(items) > 1)) for item in items]
    if None in inner:
        return None
    return [head, *(f"    {line}" for lines in inner for line in lines or ()), code[-1] + ending]


def _split(code: str) -> tuple[str, list[str]] | None:
    """The text up to the bracket that ends the code, and the items in that bracket."""
    depth, start = 0, 0
    cuts: list[int] = []
    for token in _TOKENS.finditer(code):
        if token[2] == "#" or (token[3] and depth <= 1):
            return None
        if token[2] in ("(", "[", "{"):
            depth += 1
            if depth == 1:
                start, cuts = token.end(), []
        elif token[2] in (")", "]", "}"):
            depth -= 1
        elif token[2] == "," and depth == 1:
            cuts.append(token.start())
    if code[-1] not in ")]}" or not start or not _HEAD.fullmatch(code[: start - 1]):
        return None
    items = [code[a + 1 : b].strip() for a, b in zip([start - 1, *cuts], [*cuts, len(code) - 1])]
    is_subscript = code[start - 1] == "[" and re.search(r"[\w\]]$", code[: start - 1])
    return None if is_subscript or not all(items) else (code[:start], items)
