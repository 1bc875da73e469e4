"""Turns templates of new code into the `Edits` that `rewrite/` applies to a file's LibCST tree.

`editor[node]` is a hole in a template, which takes that node of the file with its own edits.
"""

from __future__ import annotations

import ast
import copy
import textwrap
from collections.abc import Iterator

from nnx_codemod.callers.program import Program, parts
from nnx_codemod.design.edits.edits import Edits, Statement
from nnx_codemod.design.edits.imports import Imports
from nnx_codemod.interpret.trace.sites import Source
from nnx_codemod.project.file import File, Scope
from nnx_codemod.project.index import Index
from nnx_codemod.project.names import free_name
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.project.sources import ProjectError
from nnx_codemod.project.style import FileStyle
from nnx_codemod.rewrite.rewrite import rewritten
from nnx_codemod.symbolic.symbols import Sym, text

#: Stands on either side of a hole's number. No source file holds it.
_MARK = "\0"


class Editor:
    def __init__(self, index: Index, file: File):
        self.index, self.file = index, file
        self.edits = Edits(file, FileStyle(file, index.sources.style(file.path)))
        self.imports, self.string = Imports(index, self.edits), self.edits.style.string
        #: By scope: the names that are taken, and those that edits have freed.
        self.variables: dict[ast.AST, set[str]] = {}
        self.freed: dict[ast.AST, set[str]] = {}
        #: The names of what has been written once, and is used again.
        self.helpers: dict[object, str] = {}
        self.dropped_imports: set[ast.alias] = set()
        self._holes: list[ast.AST] = []

    def __getitem__(self, node: ast.AST) -> str:
        if isinstance(node, ast.keyword | ast.Starred):
            prefix = "*" if isinstance(node, ast.Starred) else f"{node.arg}=" if node.arg else "**"
            return prefix + self[node.value]
        self._holes.append(node)
        return f"{_MARK}{len(self._holes) - 1}{_MARK}"

    def spell(self, dotted: str) -> str:
        """A library's name, as the file can write it."""
        module = next((module for module in ("flax.core", "typing") if dotted.startswith(f"{module}.")), None)
        if not module or self.imports.existing(dotted):
            return self.imports.spell(dotted)
        name, dot, rest = dotted.removeprefix(f"{module}.").partition(".")
        return self.imports.add(module, name, name) + dot + rest

    def call(self, function: str, *arguments: ast.AST | str) -> str:
        return f"{function}({', '.join(a if isinstance(a, str) else self[a] for a in arguments)})"

    def replace(self, node: ast.AST, code: str, gap: int = 0) -> None:
        """A statement may become several, or none."""
        if isinstance(node, ast.stmt):
            self.edits.removed[node] = True
            self.insert(node, code, gap=gap)
        else:
            self.edits.replace(node, self.code(code))

    def insert(self, statement: ast.stmt, code: str, where: str = "before", gap: int = 0) -> None:
        if code:
            self.edits.insert(statement, *self._statements(code), where=where, gap=gap)

    def code(self, template: str) -> Sym:
        pieces = template.split(_MARK)
        return text(*(Source(self._holes[int(piece)]) if i % 2 else piece for i, piece in enumerate(pieces)))

    def _statements(self, code: str) -> Iterator[Statement]:
        lines = code.split("\n")
        while lines:
            header, body = lines.pop(0), []
            header += f"\n{lines.pop(0)}" if header.startswith("@") else ""
            while lines and lines[0].startswith(" "):
                body.append(lines.pop(0))
            inner = (*self._statements(textwrap.dedent("\n".join(body))),) if body else None
            yield Statement(self.code(header), body=inner)

    def new_name(self, near: ast.AST, wish: str, scope: Scope | None = None) -> str:
        """For a variable beside `near`, which hides no other. An inner function's own are no obstacle."""
        file, scope = self.file, scope or self.file.scope_of(near)
        taken = self.variables.setdefault(scope.node, set(scope.bindings))
        for node in parts(scope.node, ast.Name):
            homes = [binding.scope.node for binding in file.scope_of(node).lookup(node.id)]
            taken |= set() if any(scope.node in file.ancestors(home) for home in homes) else {node.id}
        name = free_name(wish, taken - self.freed.get(scope.node, set()))
        taken.add(name)
        self.freed.get(scope.node, set()).discard(name)
        return name

    def result(self) -> str:
        for statement in dict.fromkeys(map(self.file.statement_of, self.dropped_imports)):
            assert isinstance(statement, ast.Import | ast.ImportFrom)
            rest = copy.copy(statement)
            rest.names = [alias for alias in statement.names if alias not in self.dropped_imports]
            self.replace(statement, ast.unparse(rest) if rest.names else "")
        try:
            return rewritten(self.edits, self.index) if self.edits.nodes else self.file.text
        except Unsupported as error:
            raise ProjectError(f"{self.file.path}: {error}. Nothing was written.") from None


class Editors(dict[File, Editor]):
    def __init__(self, program: Program):
        self.program = program

    def __missing__(self, file: File) -> Editor:
        return self.setdefault(file, Editor(self.program.index, file))

    def of(self, node: ast.AST) -> Editor:
        return self[self.program.file(node)]
