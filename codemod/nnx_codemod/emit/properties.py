"""Writes the properties that take the place of some attributes of `setup`."""

from __future__ import annotations

import ast
from collections.abc import Callable

from nnx_codemod.discover.attributes.derived_attributes import Derived, Properties
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.emit.output import FileOutput
from nnx_codemod.project.file import File
from nnx_codemod.project.names import free_name
from nnx_codemod.project.nodes import descendants

Change = tuple[int, int, str]
#: For an attribute of `self`: its new text, if it changes. For a parameter's call: what gives its value.
Reader = Callable[[ast.Attribute | ast.Call], str | None]


def write_properties(cls: ModuleClass, properties: Properties, output: FileOutput, read: Reader) -> None:
    setup, unit = cls.own_methods["setup"], output.formatter.unit
    for derived in properties.derived:
        body = _Body(derived, properties, output, read).text(setup.body)
        code = f"\n@property\ndef {derived.name}(self):\n{output.formatter.indented(body, unit)}"
        output.edits.insert_after(setup, code)


class _Body:
    """The statements of `setup` that one property needs, with the `if` statements round them."""

    def __init__(
        self,
        derived: Derived,
        properties: Properties,
        output: FileOutput,
        read: Reader,
    ):
        self.derived, self.properties, self.output, self.read = derived, properties, output, read
        self.kept = {node for s in derived.statements for node in (s, *output.file.ancestors(s))}
        self.changes: list[Change] = []

    def text(self, block: list[ast.stmt]) -> str:
        file, derived = self.output.file, self.derived
        roots = [*derived.statements, *(node.test for node in self.kept if isinstance(node, ast.If))]
        nodes = [node for root in roots for node in descendants(root)]
        attributes = [
            n for n in nodes if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self"
        ]
        own = {node for node in attributes if node.attr == derived.name}
        last = self._last_assignments(block)
        returns = {statement.targets[0] for statement in last} == own
        local = free_name(derived.name.strip("_"), {getattr(node, "id", "") for node in nodes})
        for node in attributes:
            code = local if node in own else "_" if isinstance(node.ctx, ast.Store) else self.read(node)
            self.changes += [(*file.span(node), code)] if code and not (returns and node in own) else []
        for statement in last if returns else ():
            start, end = file.span(statement.targets[0])
            self.changes.append((start, file.text.index("=", end) + 1, "return"))
        for call in derived.parameters:
            self.changes.append(
                (*file.span(call), f"self.{self.properties.attributes[call]}{self.read(call) or '[...]'}")
            )
        self.changes.sort()
        return "\n".join(self._block(block) + [f"return {local}"] * (not returns))

    def _last_assignments(self, block: list[ast.stmt]) -> list[ast.Assign]:
        """The plain assignments after which the property does nothing more."""
        last = next((statement for statement in reversed(block) if statement in self.kept), None)
        if isinstance(last, ast.If):
            return [*self._last_assignments(last.body), *self._last_assignments(last.orelse)]
        return [last] if isinstance(last, ast.Assign) and len(last.targets) == 1 else []

    def _block(self, block: list[ast.stmt]) -> list[str]:
        kept = (statement for statement in block if statement in self.kept)
        return [line for s in kept for line in (self._if(s) if isinstance(s, ast.If) else self._statement(s))]

    def _if(self, node: ast.If) -> list[str]:
        formatter = self.output.formatter
        if isinstance(node.body[-1], ast.Raise):  # `__init__` has ruled this arm out
            return self._block(node.orelse)
        test = _changed(self.output, node.test, self.changes)
        header = formatter.statement(
            f"if ({test}):" if "\n" in test else f"if {test}:", self.output.file.indent(node)
        )
        then, otherwise = self._block(node.body) or ["pass"], self._block(node.orelse)
        lines = [header, *(formatter.indented(line, formatter.unit) for line in then)]
        if otherwise and self._is_one_chain(otherwise):
            return [*lines, f"el{otherwise[0]}", *otherwise[1:]]
        return (
            lines
            + ["else:"] * bool(otherwise)
            + [formatter.indented(line, formatter.unit) for line in otherwise]
        )

    @staticmethod
    def _is_one_chain(lines: list[str]) -> bool:
        unindented = [line for line in lines if not line[0].isspace()]
        return unindented[0].startswith("if ") and all(
            line.startswith(("elif ", "else:")) for line in unindented[1:]
        )

    def _statement(self, statement: ast.stmt) -> list[str]:
        file, formatter = self.output.file, self.output.formatter
        indent, is_moved = file.indent(statement), statement in self.properties.moved
        code = formatter.dedented(_changed(self.output, statement, self.changes), indent)
        if not hasattr(statement, "body") and "#" not in code and code != file.source(statement):
            code = formatter.statement(code, indent)
        above = [line for line in file.lines_above(statement) if line and is_moved]
        return [*above, code + file.comment_after(statement) * is_moved]


def _changed(output: FileOutput, node: ast.AST, changes: list[Change]) -> str:
    (position, end), pieces = output.file.span(node), []
    for start, stop, code in changes:
        if position <= start and stop <= end:
            space = " " * (code == "return" and output.file.text[stop] != " ")
            pieces += [output.edits.text_between(position, start, edges=False), code + space]
            position = stop
    return "".join([*pieces, output.edits.text_between(position, end, edges=False)])


def comments_in(properties: Properties, file: File) -> set[str]:
    """Those that move with the statements."""
    spans = (
        (file.line_starts[s.lineno - 1 - len(file.lines_above(s))], file.line_starts[s.end_lineno or 0])
        for s in properties.moved
    )
    return {comment for span in spans for comment in file.comments_between(*span)}
