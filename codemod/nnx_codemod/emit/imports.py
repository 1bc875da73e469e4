"""Spells library names the way a file does, adds the imports that are missing and drops those left unused."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterable
from functools import cached_property

from nnx_codemod.emit.edits import Edits
from nnx_codemod.project.file import File, is_docstring
from nnx_codemod.project.index import External, Index

#: How a library is imported when the file does not have it: module, imported name, local name.
_USUAL = {
    "flax.nnx": ("flax", "nnx", "nnx"),
    "flax.linen": ("flax", "linen", "nn"),
    "jax.numpy": (None, "jax.numpy", "jnp"),
    "functools.partial": ("functools", "partial", "partial"),
}
_Import = tuple[str | None, str, str]


class Imports:
    def __init__(self, index: Index, edits: Edits):
        self._index = index
        self._edits = edits
        self._file = edits.file
        self._wanted: dict[_Import, None] = {}
        self._spellings: dict[str, str] = {}

    def spell(self, dotted: str) -> str:
        """An expression for a library name such as `flax.nnx.Linear`, valid anywhere in the file."""
        if dotted not in self._spellings:
            self._spellings[dotted] = self.existing(dotted) or self._new(dotted)
        return self._spellings[dotted]

    def existing(self, dotted: str) -> str | None:
        matches = (pair for pair in self._libraries if f"{dotted}.".startswith(f"{pair[1]}."))
        best = max(matches, key=lambda pair: len(pair[1]), default=None)
        if best and (best[1] != "jax" or not dotted.startswith("jax.numpy")):
            return best[0] + dotted.removeprefix(best[1])
        return None

    @cached_property
    def _libraries(self) -> list[tuple[str, str]]:
        """The file's names for things outside the project, each with its dotted name."""
        found = []
        for name, bindings in self._file.scope.bindings.items():
            if isinstance(bindings[0].node, ast.alias) and self._is_reliable(name, bindings[0].node):
                target = self._index.resolve_name(name, self._file.scope)
                if isinstance(target, External) and target.name != "flax":  # which does not load `flax.nnx`
                    found.append((name, target.name))
        return found

    def _is_reliable(self, name: str, alias: ast.alias) -> bool:
        tests = [ast.unparse(node.test) for node in self._file.ancestors(alias) if isinstance(node, ast.If)]
        is_rebound = any(
            isinstance(node, ast.Name)
            and isinstance(node.ctx, ast.Store)
            and self._file.scope_of(node).parent
            for node in self._file.mentions.get(name, ())
        )
        return name != "*" and not is_rebound and not any("TYPE_CHECKING" in test for test in tests)

    def _new(self, dotted: str) -> str:
        top, _, rest = dotted.partition(".")
        for prefix, (module, name, local) in _USUAL.items():
            if f"{dotted}.".startswith(f"{prefix}."):
                return self.add(module, name, local) + dotted.removeprefix(prefix)
        if top == "nnx_runtime":
            name, dot, member = rest.partition(".")
            return self.add(top, name, name) + dot + member
        return f"{self.add(None, top, top)}.{rest}" if rest else dotted

    def add(self, module: str | None, name: str, local: str) -> str:
        """Import `name`, from `module` if one is given. Returns the name it gets, which avoids clashes."""
        for wanted in self._wanted:
            if wanted[:2] == (module, name):
                return wanted[2]
        while self._is_taken(local):
            local += "_"
        self._wanted[module, name, local] = None
        return local

    def _is_taken(self, name: str) -> bool:
        mentioned = any(isinstance(node, ast.Name) for node in self._file.mentions.get(name, ()))
        return mentioned or name in self._file.scope.bindings or any(name == w[2] for w in self._wanted)

    @property
    def new_names(self) -> set[str]:
        return {local.partition(".")[0] for _, _, local in self._wanted}

    def finish(self, edited: File | None = None) -> str:
        """The file's new text, with its imports put right. `edited` spares parsing the edited text again."""
        text = edited.text if edited else self._edits.result()
        if text == self._file.text:
            return text
        edited = edited or File(self._file.path, text, self._index.sources.parse(self._file.path, text))
        return _Tidier(self._index, self._file, Edits(edited, self._edits.formatter)).run(self._wanted)


class _Tidier:
    def __init__(self, index: Index, before: File, edits: Edits):
        self.index = index
        self.before = before
        self.edits = edits
        self.file = edits.file
        aliases = (b.node for bindings in self.file.scope.bindings.values() for b in bindings)
        parents = {self.file.parent(alias) for alias in aliases if isinstance(alias, ast.alias)}
        statements = [node for node in parents if isinstance(node, ast.Import | ast.ImportFrom)]
        self.statements = sorted(statements, key=self.file.span)

    def run(self, wanted: Iterable[_Import]) -> str:
        added: dict[ast.stmt, list[str]] = {}
        new: dict[str | None, list[str]] = {}
        for module, name, local in wanted:
            if _is_used(self.file, local):
                alias = name if name == local else f"{name} as {local}"
                host = next((s for s in self.statements if self._can_join(s, module)), None)
                (added.setdefault(host, []) if host else new.setdefault(module, [])).append(alias)
        lines = [f"import {name}" for name in new.pop(None, [])]
        lines += [f"from {module} import {', '.join(sorted(names))}" for module, names in new.items()]
        hosts = {self._insert(line) for line in sorted(lines, key=_sort_key)}
        gone: list[ast.stmt] = []
        for statement in self.statements:
            unused = [alias for alias in statement.names if self._became_unused(alias)]
            if unused or statement in added:
                self._rewrite(statement, unused, added.get(statement, []), hosts)
            if len(unused) == len(statement.names) and statement not in added and statement not in hosts:
                gone.append(statement)
        self._close_gaps(gone)
        return self.edits.result()

    def _close_gaps(self, gone: list[ast.stmt]) -> None:
        """A paragraph of imports that is removed takes the blank line above it along."""
        lines, starts = self.file.lines, self.file.line_starts
        for statement in gone:
            paragraph = _paragraph(self.statements, statement)
            above, below = statement.lineno - 2, paragraph[-1].end_lineno or 0
            is_whole = statement is paragraph[0] and all(other in gone for other in paragraph)
            if is_whole and statement in self.file.tree.body and not lines[below].strip():
                if (blank := above if above >= 0 else below) < len(lines) - 1 and not lines[blank].strip():
                    self.edits.replace_span(starts[blank], starts[blank + 1], "")

    def _can_join(self, statement: ast.stmt, module: str | None) -> bool:
        if not isinstance(statement, ast.ImportFrom) or self.file.parent(statement) is not self.file.tree:
            return False
        # Where `from flax import linen as nn` stays, `nnx` gets a line of its own, as isort and Google's style ask.
        is_open = module != "flax" and statement.names[0].name != "*"
        return (
            is_open
            and "." * statement.level + (statement.module or "") == module
            and self._is_early(statement)
        )

    def _is_early(self, statement: ast.stmt) -> bool:
        first = next((s for s in self.file.tree.body if isinstance(s, ast.ClassDef | ast.FunctionDef)), None)
        return first is None or statement.lineno < first.lineno

    def _became_unused(self, alias: ast.alias) -> bool:
        name = alias.asname or alias.name.partition(".")[0]
        if name == "*" or _is_used(self.file, name) or not _is_used(self.before, name):
            return False
        if re.search(rf"""["']{name}["'.\[]""", self.file.text) or self.file.path.name == "__init__.py":
            return False
        target = self.index.resolve_name(name, self.before.scope)
        return isinstance(target, External) and not self._is_imported_elsewhere(name)

    def _is_imported_elsewhere(self, name: str) -> bool:
        """Whether another file may get `name` through this one."""
        stem = re.escape(self.file.path.stem)
        # It starts with a literal, which `re` finds many times faster than a word boundary.
        uses = rf"\.{name}\b| import (\*|\([^)]*\b{name}\b|[^\n]*\b{name}\b)"
        route = re.compile(rf"{stem}(?<!\w{stem})({uses})".encode())
        needle, sources = self.file.path.stem.encode(), self.index.sources
        others = (sources.raw(path) for path in self.index.paths_with(needle) if path != self.file.path)
        return any(route.search(raw) and re.search(rf"\b{name}\b".encode(), raw) for raw in others)

    def _rewrite(
        self,
        statement: ast.Import | ast.ImportFrom,
        unused: list[ast.alias],
        added: list[str],
        hosts: set[ast.stmt | None],
    ) -> None:
        if len(unused) == len(statement.names) and not added:
            block = self.file.block_of(statement)
            if len(block) > 1 or statement in hosts or block is self.file.tree.body:
                self.edits.remove(statement)
        else:
            self.edits.replace(statement, _with_names(self.file.source(statement), unused, added))

    def _insert(self, line: str) -> ast.stmt | None:
        """Put a new import among its kind, or beside the Flax import if that one is guarded."""
        is_standard = _sort_key(line)[0]
        flax = next((s for s in self.statements if _top_module(s) == "flax"), None)
        if flax and not is_standard and not self._is_type_only(flax):
            block = self.file.block_of(flax)
        else:
            block = self.file.tree.body
        early = [s for s in self.statements if s in block and (self._is_early(s) or s is flax)]
        early = [s for s in early if self.edits.file.owns_its_lines(s)]
        peers = [
            s for s in early if (_top_module(s) in sys.stdlib_module_names) == is_standard and _top_module(s)
        ]
        peers = [s for s in peers if _top_module(s) != "__future__"]
        if flax in peers:
            peers = _paragraph(peers, flax)
        if peers:
            peers = _paragraph(peers, peers[0])
            kinds = [isinstance(s, ast.ImportFrom) for s in peers]
            by_kind = kinds == sorted(kinds) and not all(kinds)  # isort's order; Google's ignores the kind
            key = _sort_key(line)[1 if by_kind else 2 :]
            later = [s for s in peers if _sort_key(self.file.source(s))[1 if by_kind else 2 :] > key]
            if later:
                self.edits.insert_before(later[0], line)
                return later[0]
            self.edits.insert_after(peers[-1], line)
            return peers[-1]
        if early and not is_standard:
            self.edits.insert_after(early[-1], line)
            return early[-1]
        body = self.file.tree.body
        first = next(s for s in body if not is_docstring(s) and _top_module(s) != "__future__")
        is_import = isinstance(first, ast.Import | ast.ImportFrom)
        self.edits.insert_before(first, line + ("\n" if is_import else "\n\n"))
        return None

    def _is_type_only(self, statement: ast.stmt) -> bool:
        parent = self.file.parent(statement)
        return isinstance(parent, ast.If) and "TYPE_CHECKING" in ast.unparse(parent.test)


def _is_used(file: File, name: str) -> bool:
    return any(isinstance(node, ast.Name) for node in file.mentions.get(name, ()))


def _top_module(statement: ast.stmt) -> str:
    if isinstance(statement, ast.ImportFrom):
        return "" if statement.level else (statement.module or "").partition(".")[0]
    return statement.names[0].name.partition(".")[0] if isinstance(statement, ast.Import) else ""


def _sort_key(line: str) -> tuple[bool, bool, str]:
    words = line.replace("(", " ").split()
    is_from = words[0] == "from"
    name = f"{words[1]}.{words[-1] if len(words) < 4 else words[3]}" if is_from else words[1]
    return name.partition(".")[0] in sys.stdlib_module_names, is_from, name.lower()


def _paragraph(
    statements: list[ast.Import | ast.ImportFrom], member: ast.stmt
) -> list[ast.Import | ast.ImportFrom]:
    groups = [[statements[0]]]
    for previous, statement in zip(statements, statements[1:]):
        if statement.lineno > (previous.end_lineno or 0) + 1:
            groups.append([])
        groups[-1].append(statement)
    return next(group for group in groups if member in group)


def _with_names(code: str, unused: list[ast.alias], added: list[str]) -> str:
    """An import statement with some names dropped and some added; comments between the rest stay."""
    import libcst as cst

    line = cst.parse_statement(code)
    assert isinstance(line, cst.SimpleStatementLine)
    statement = line.body[0]
    assert isinstance(statement, cst.Import | cst.ImportFrom) and not isinstance(
        statement.names, cst.ImportStar
    )
    gone = {(alias.name, alias.asname) for alias in unused}
    names = [alias for alias in statement.names if (alias.evaluated_name, alias.evaluated_alias) not in gone]
    comma = statement.names[0].comma if len(statement.names) > 1 else cst.MaybeSentinel.DEFAULT
    for text in added:
        name, _, local = text.partition(" as ")
        position = sum(alias.evaluated_name < name for alias in names)
        names.insert(
            position, cst.ImportAlias(cst.Name(name), cst.AsName(cst.Name(local)) if local else None, comma)
        )
    names = [a.with_changes(comma=comma) if a is statement.names[-1] else a for a in names]
    names[-1] = names[-1].with_changes(comma=statement.names[-1].comma)
    return cst.Module([]).code_for_node(statement.with_changes(names=names))
