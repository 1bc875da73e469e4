"""Writes the properties that take the place of some attributes of `setup`."""

from __future__ import annotations

import ast
from collections.abc import Callable

from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.derived_attributes import Derived, Properties
from nnx_codemod.emit.output import FileOutput
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import descendants

Change = tuple[int, int, str]


def write_properties(
    cls: ModuleClass, properties: Properties, output: FileOutput, read: Callable[[ast.Attribute], str | None]
) -> None:
    """`read` gives the new text for an attribute of `self`, if it changes."""
    setup, unit = cls.own_methods["setup"], output.formatter.unit
    for derived in properties.derived:
        body = _body(derived, properties, output, read)
        code = f"\n@property\ndef {derived.name}(self):\n{output.formatter.indented(body, unit)}"
        output.edits.insert_after(setup, code)


def _body(
    derived: Derived, properties: Properties, output: FileOutput, read: Callable[[ast.Attribute], str | None]
) -> str:
    file, formatter = output.file, output.formatter
    nodes = [node for statement in derived.statements for node in descendants(statement)]
    attributes = [n for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self"]
    own = [node for node in attributes if node.attr == derived.name]
    last = _last_assignments(derived.statements[-1])
    returns = {s.targets[0] for s in last} == {*own}
    local = derived.name.strip("_")
    while local in {getattr(node, "id", "") for node in nodes}:
        local += "_"
    changes = [(*file.span(call), f"self.{properties.attributes[call]}[...]") for call in derived.parameters]
    changes += [(*file.span(node), code) for node in attributes if node not in own and (code := read(node))]
    if returns:
        changes += [
            (file.span(s)[0], file.text.index("=", file.span(s.targets[0])[1]) + 1, "return") for s in last
        ]
    else:
        changes += [(*file.span(node), local) for node in own]
    lines = []
    for statement in derived.statements:
        indent = file.indent(statement)
        code = formatter.dedented(_changed(output, statement, sorted(changes)), indent)
        if not hasattr(statement, "body") and "#" not in code and code != file.source(statement):
            code = formatter.statement(code, indent)
        lines += [line for line in file.lines_above(statement) if line and statement in properties.moved]
        lines.append(code + file.comment_after(statement) * (statement in properties.moved))
    return "\n".join(lines + [f"return {local}"] * (not returns))


def _changed(output: FileOutput, statement: ast.stmt, changes: list[Change]) -> str:
    (position, end), pieces = output.file.span(statement), []
    for start, stop, code in changes:
        if position <= start and stop <= end:
            space = " " * (code == "return" and output.file.text[stop] != " ")
            pieces += [output.edits.text_between(position, start, edges=False), code + space]
            position = stop
    return "".join([*pieces, output.edits.text_between(position, end, edges=False)])


def _last_assignments(statement: ast.stmt) -> list[ast.Assign]:
    """The plain assignments after which `statement` does nothing more."""
    if isinstance(statement, ast.If):
        return [
            s for block in (statement.body, statement.orelse) if block for s in _last_assignments(block[-1])
        ]
    return [statement] if isinstance(statement, ast.Assign) and len(statement.targets) == 1 else []


def comments_in(properties: Properties, file: File) -> set[str]:
    """Those that move with the statements."""
    spans = (
        (file.line_starts[s.lineno - 1 - len(file.lines_above(s))], file.line_starts[s.end_lineno or 0])
        for s in properties.moved
    )
    return {comment for span in spans for comment in file.comments_between(*span)}
