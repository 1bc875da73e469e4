"""The entry point of `nnx-codemod finish`."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from nnx_codemod.callers.code import Library
from nnx_codemod.callers.lookup import Lookup
from nnx_codemod.callers.writer import Writer, look_at
from nnx_codemod.finish.needs import classes_with_data, data_of, find_needs, library_uses, linen_handlers
from nnx_codemod.project.file import File
from nnx_codemod.project.index import External
from nnx_codemod.project.linen_names import RENAMED, linen_name
from nnx_codemod.project.outcomes import FileError
from nnx_codemod.project.sources import Sources

_LIBRARIES = ("flax.linen", "nnx_runtime")


@dataclass(frozen=True, order=True)
class Tie:
    """Something that still needs Linen, `nnx_runtime` or migration data."""

    path: Path
    line: int
    name: str
    message: str


@dataclass
class Cleanup:
    texts: dict[Path, str]
    #: The classes that lose their migration data.
    cleaned: list[str]
    ends_linen_checkpoints: bool
    #: By their lines before the changes, and after.
    ties_before: list[Tie] = field(default_factory=list)
    ties_after: list[Tie] = field(default_factory=list)
    errors: list[FileError] = field(default_factory=list)


def finish(sources: Sources, may_change: Callable[[Path], bool] = lambda path: True) -> Cleanup:
    lookup = look_at(sources, {})
    writer = Writer(lookup)
    handlers = [node for node in linen_handlers(lookup) if may_change(lookup.file(node).path)]
    needs = find_needs(lookup, handlers)
    unneeded = [n for n in classes_with_data(lookup) if not needs.of(n) and may_change(lookup.file(n).path)]
    if lookup.index.errors:  # a file that cannot be read may hold an adapter
        handlers, unneeded = [], []
    for statement in (statement for node in unneeded for statement in data_of(node)):
        writer.remove(statement)
    for handler in handlers if not needs.has_adapter else ():
        _unwrap(writer, handler)
    texts = writer.texts()
    for step in (_respell, _remove_imports):
        writer = Writer(look_at(sources, texts))
        step(writer, may_change)
        texts |= writer.texts()

    after = _ties(look_at(sources, texts))
    remaining = {(tie.path, tie.name) for tie in after}
    before = [tie for tie in _ties(lookup) if (tie.path, tie.name) in remaining]
    cleaned = [lookup.file(node).qualname(node) for node in unneeded]
    ends_checkpoints = bool(unneeded or handlers and not needs.has_adapter)
    return Cleanup(texts, cleaned, ends_checkpoints, before, after, lookup.index.errors)


def _unwrap(writer: Writer, node: ast.Try) -> None:
    file, edits = writer.lookup.file(node), writer.edits(node)
    body = file.text[file.span(node.body[0])[0] : file.span(node.body[-1])[1]]
    code = edits.formatter.dedented(body, file.indent(node.body[0]))
    indent = file.indent(node)
    edits.replace_span(*file.span(node), edits.formatter.indented(code, indent).removeprefix(indent))


def _twin(name: str) -> str | None:
    head, dot, rest = linen_name(name).partition(".")
    return RENAMED[head] + dot + rest if head in RENAMED else None


def _respell(writer: Writer, may_change: Callable[[Path], bool]) -> None:
    """Gives Linen's functions their NNX names, in the files that this frees from Linen."""
    uses: dict[File, list[tuple[ast.expr, str]]] = defaultdict(list)
    for node, name in library_uses(writer.lookup, "linen"):
        if f"{name}.".startswith("flax.linen."):
            uses[writer.lookup.file(node)].append((node, name))
    for file, names in uses.items():
        if may_change(file.path) and all(_twin(name) for _, name in names):
            for node, name in names:
                writer.replace(node, Library(_twin(name) or name))


def _imports(lookup: Lookup) -> list[tuple[ast.alias, str]]:
    found = []
    for file in lookup.files_mentioning("linen", "nnx_runtime"):
        for node in ast.walk(file.tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = (
                    lookup.index.imported_module(node, file) if isinstance(node, ast.ImportFrom) else None
                )
                prefix = f"{module.name}." if isinstance(module, External) else None if module else ""
                found += [(alias, prefix + alias.name) for alias in node.names if prefix is not None]
    return [(alias, name) for alias, name in found if _is_tie(name)]


def _is_tie(name: str) -> bool:
    return any(f"{name}.".startswith(f"{library}.") for library in _LIBRARIES)


def _remove_imports(writer: Writer, may_change: Callable[[Path], bool]) -> None:
    lookup = writer.lookup
    unused = []
    for alias, _ in _imports(lookup):
        file, local = lookup.file(alias), alias.asname or alias.name.partition(".")[0]
        variable = (lookup.scope(alias), local)
        is_quoted = any(f"{quote}{local}{end}" in file.text for quote in "\"'" for end in (quote, "."))
        is_used = local == "*" or lookup.reads(variable) or lookup.foreign_uses(variable) or is_quoted
        # A package may export the name, and an import under `try` may be a test for the library.
        is_plain = file.path.name != "__init__.py" and not isinstance(
            file.parent(file.statement_of(alias)), ast.Try
        )
        if may_change(file.path) and is_plain and not is_used:
            unused.append(alias)
    writer.remove_imports(unused)


def _ties(lookup: Lookup) -> list[Tie]:
    first_uses: dict[tuple[Path, str], list[int]] = defaultdict(list)
    for node, name in library_uses(lookup, "linen", "nnx_runtime", "NNXToLinen", "LinenToNNX"):
        if _is_tie(name):
            first_uses[lookup.file(node).path, name].append(node.lineno)
    ties = [
        Tie(path, min(lines), name, f"uses `{name}`" + (f" {len(lines)} times" if len(lines) > 1 else ""))
        for (path, name), lines in first_uses.items()
    ]
    for alias, name in _imports(lookup):
        path = lookup.file(alias).path
        if not any(place == path and f"{used}.".startswith(f"{name}.") for place, used in first_uses):
            ties.append(Tie(path, alias.lineno, name, f"imports `{name}`"))
    needs = find_needs(lookup, [])
    for definition in classes_with_data(lookup):
        if user := needs.of(definition):
            file = lookup.file(definition)
            cause = f"{lookup.quote(user)} in {lookup.file(user).path.name}"
            message = f"`{definition.name}` keeps its migration data, for {cause}"
            ties.append(Tie(file.path, data_of(definition)[0].lineno, file.qualname(definition), message))
    return sorted(ties)
