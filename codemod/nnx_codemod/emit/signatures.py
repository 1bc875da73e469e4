"""Adds keyword parameters to definitions, and keyword arguments to calls."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from nnx_codemod.emit.output import FileOutput
from nnx_codemod.project.file import defaults, parameters

_BRACKETS_AND_COMMENTS = re.compile(r"(\s*(#[^\n]*\n\s*)*\))*")


def add_arguments(output: FileOutput, call: ast.Call, arguments: list[str] | Callable[[], list[str]]) -> None:
    file, edits = output.file, output.edits

    def text() -> str:
        return ", ".join(arguments() if callable(arguments) else arguments)

    closing = file.span(call)[1] - 1
    given = [*call.args, *call.keywords]
    edits.touch(call)
    if not given:
        edits.replace_span(closing, closing, text)
        return
    last = max(given, key=file.span)
    start, end = file.span(last)
    if isinstance(last, ast.GeneratorExp) and end > closing:
        edits.replace(last, lambda: f"({edits.text_of(last)}, {text()})")
        return
    brackets = _BRACKETS_AND_COMMENTS.match(file.text, end, closing)
    end = brackets.end() if brackets else end
    line = file.text[file.text.rfind("\n", 0, start) + 1 : start]
    separator = f",\n{line}" if not line.strip() and len(given) > 1 and file.text[end] == "," else ", "
    # As a replacement of the next character, so that an edit of the last argument does not swallow it.
    edits.replace_span(end, end + 1, lambda: separator + text() + file.text[end])


def add_parameters(output: FileOutput, function: ast.FunctionDef | ast.Lambda, names: list[str]) -> None:
    """Keyword-only parameters, after those that it has."""
    file, spec = output.file, function.args
    names = ["*", *names] if not spec.kwonlyargs and not spec.vararg else names
    existing = [arg for arg in parameters(spec) if arg is not spec.kwarg]
    if isinstance(function, ast.FunctionDef):
        output.edits.touch(function)
    if spec.kwarg:
        start = file.text.rindex("**", 0, file.span(spec.kwarg)[0])
        output.edits.replace_span(start, start, ", ".join([*names, ""]))
    elif existing:
        end = max(file.span(node)[1] for node in (*existing, *defaults(spec).values()))
        tail = re.compile(r"\s*,\s*/").match(file.text, end)
        end = tail.end() if tail else end
        line = file.lines[existing[-1].lineno - 1]
        is_one_per_line = line.lstrip().startswith(existing[-1].arg) and file.text[end] == ","
        separator = f",\n{line[: len(line) - len(line.lstrip())]}" if is_one_per_line else ", "
        output.edits.replace_span(end, end, separator.join(["", *names]))
    else:
        opening = re.compile(r"lambda|\(").search(file.text, file.span(function)[0])
        assert opening is not None
        output.edits.replace_span(
            opening.end(), opening.end(), " " * isinstance(function, ast.Lambda) + ", ".join(names)
        )
