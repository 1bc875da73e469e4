"""Spells library names as a file does, adds the imports that it lacks and drops those that it no longer uses."""

from __future__ import annotations

import ast
import sys
from typing import Any

import libcst as cst

from nnx_codemod.callers.program import is_within
from nnx_codemod.project.file import File
from nnx_codemod.project.index import External, Index
from nnx_codemod.project.names import free_name

#: The module that each of these is imported from.
_USUAL = {
    "flax.nnx": "flax",
    "flax.struct": "flax",
    "flax.core.meta": "flax.core",
    "functools.partial": "functools",
    "typing.Any": "typing",
    "flax.core.FrozenDict": "flax.core",
}
_LIBRARIES = ("flax", "jax", "numpy", "optax", "orbax", "nnx_runtime")


class Imports:
    def __init__(self, index: Index, file: File):
        self.index, self.file = index, file
        self.taken = {*file.scope.bindings, *(n for n, ms in file.mentions.items() if _has_name(ms))}
        #: The statement for each new name.
        self.added: dict[str, str] = {}
        #: Names to drop even if the file never used them.
        self.dropped: set[str] = set()
        #: Names whose old import goes, because a class or a new import takes the name over.
        self.shadowed: set[str] = set()
        self._spellings: dict[str, str] = {}
        for name, (binding, *others) in file.scope.bindings.items():
            target = index.resolve_name(name, file.scope)
            is_plain = (
                isinstance(binding.node, ast.alias) and file.statement_of(binding.node) in file.tree.body
            )
            is_hidden = others or any(not isinstance(n.ctx, ast.Load) for n in file.mentions.get(name, ()))
            if is_plain and not is_hidden and isinstance(target, External) and target.name != "flax":
                self._spellings[target.name] = name

    def spell(self, dotted: str) -> str:
        known = max((prefix for prefix in self._spellings if is_within(dotted, prefix)), key=len, default="")
        if not known:
            known = next((prefix for prefix in _USUAL if is_within(dotted, prefix)), dotted.partition(".")[0])
            self._spellings[known] = self.add(_USUAL.get(known), known.rpartition(".")[2])
        return self._spellings[known] + dotted.removeprefix(known)

    def add(self, module: str | None, name: str) -> str:
        """Returns the name that it gets here."""
        statement = f"from {module} import {name}" if module else f"import {name}"
        local = free_name(name, self.taken - self.added.keys() - self.shadowed)
        self.added[local] = statement if local == name else f"{statement} as {local}"
        self.taken.add(local)
        return local

    def settle(self, module: cst.Module) -> cst.Module:
        after = File(self.file.path, module.code, self.index.sources.parse(self.file.path, module.code))
        unused = {name for name in (*self.file.scope.bindings, *self.added) if not _is_used(after, name)}
        gone = {name for name in unused if _is_used(self.file, name) and not self.is_exported(name)}
        gone |= self.dropped & unused
        taken_over = {
            n for n in self.shadowed if n in self.added or len(self.file.scope.bindings.get(n, ())) > 1
        }
        body, new = list(module.body), []
        for name, statement in self.added.items():
            if name not in unused:
                new.append(_insert(body, statement))
        return module.with_changes(body=body).visit(_Dropping(gone | taken_over, new))

    def is_exported(self, name: str) -> bool:
        """Whether other code may reach the name through this file."""
        stem = self.file.path.stem
        for other in self.index.files(self.index.importers([stem]) - {self.file.path}):
            uses = [n for n in ast.walk(other.tree) if isinstance(n, ast.ImportFrom | ast.Attribute)]
            for use in uses:
                source = use.module if isinstance(use, ast.ImportFrom) else ast.unparse(use.value)
                names = [a.name for a in use.names] if isinstance(use, ast.ImportFrom) else [use.attr]
                if f".{source}".endswith(f".{stem}") and (
                    name in names or "*" in names and _is_used(other, name)
                ):
                    return True
        return stem == "__init__" and name != "NNXToLinen"


def _has_name(mentions: list[ast.Name | ast.Attribute]) -> bool:
    return any(isinstance(node, ast.Name) for node in mentions)


def _is_used(file: File, name: str) -> bool:
    """In a quoted annotation or in `__all__` too."""
    quoted = (f"{quote}{name}{end}" for quote in "\"'" for end in (quote, "."))
    return _has_name(file.mentions.get(name, [])) or name != "linen" and any(q in file.text for q in quoted)


def _module_of(line: Any) -> str | None:
    first = line.body[0] if isinstance(line, cst.SimpleStatementLine) else None
    if isinstance(first, cst.ImportFrom):
        return "." * len(first.relative) + (
            cst.Module([]).code_for_node(first.module) if first.module else ""
        )
    return first.names[0].evaluated_name if isinstance(first, cst.Import) else None


def _insert(body: list[Any], statement: str) -> cst.CSTNode:
    """A library goes in order among its kind. A module of the project goes last."""
    line: Any = cst.parse_statement(statement)
    new = _module_of(line) or ""
    end = next((i for i, s in enumerate(body) if isinstance(s, cst.ClassDef | cst.FunctionDef)), len(body))
    start = next((i for i in range(end) if _module_of(body[i])), None)
    if start is None:
        has_docstring = bool(body) and cst.Module(body[:1]).get_docstring() is not None
        body.insert(has_docstring, line.with_changes(leading_lines=[cst.EmptyLine()] * has_docstring))
        return line.body[0]
    early = {i: name for i in range(start, end) if (name := _module_of(body[i]))}
    top = new.partition(".")[0]
    if top in sys.stdlib_module_names:
        peers = [i for i, name in early.items() if name.partition(".")[0] in sys.stdlib_module_names]
    else:
        peers = [i for i, name in early.items() if is_within(name, top)]
    if not peers and top not in ("flax", "jax", *sys.stdlib_module_names):
        last = max(early)
        is_library = early[last].partition(".")[0] in {*_LIBRARIES, *sys.stdlib_module_names}
        body.insert(last + 1, line.with_changes(leading_lines=[cst.EmptyLine()] * is_library))
        return line.body[0]
    later = [i for i in peers if early[i] > new and early[i] != "__future__"]
    if later and top in ("flax", *sys.stdlib_module_names):
        line, body[later[0]] = (
            line.with_changes(leading_lines=body[later[0]].leading_lines),
            body[later[0]].with_changes(leading_lines=()),
        )
        body.insert(later[0], line)
    else:
        body.insert((peers or [start])[-1] + 1, line)
    return line.body[0]


class _Dropping(cst.CSTTransformer):
    def __init__(self, names: set[str], new: list[cst.CSTNode]):
        self.names, self.new = names, new

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if not isinstance(updated_node, cst.Module | cst.IndentedBlock):
            return updated_node
        body: list[Any] = []
        carried: list[cst.EmptyLine] = []
        for line in list[Any](updated_node.body):
            is_spaced = any(not empty.comment for empty in line.leading_lines)
            leading = [*(empty for empty in carried if empty.comment or not is_spaced), *line.leading_lines]
            kept = self._pruned(line)
            if kept is None and (comment := line.trailing_whitespace.comment):
                leading.append(cst.EmptyLine(comment=comment))
            body += [kept.with_changes(leading_lines=leading)] if kept else []
            carried = [] if kept else leading
        return updated_node.with_changes(body=body, footer=[*carried, *updated_node.footer])

    def _pruned(self, line: Any) -> Any:
        if _module_of(line) is None or len(line.body) > 1 or isinstance(line.body[0].names, cst.ImportStar):
            return line
        if any(line.body[0].deep_equals(new) for new in self.new):
            return line
        old = line.body[0].names
        names = [
            a for a in old if (a.evaluated_alias or a.evaluated_name.partition(".")[0]) not in self.names
        ]
        if names:
            names[-1] = names[-1].with_changes(comma=old[-1].comma)
        return line.with_changes(body=[line.body[0].with_changes(names=names)]) if names else None
