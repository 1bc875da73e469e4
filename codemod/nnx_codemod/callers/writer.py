"""Collects the edits of one pass over the project, and gives templates their text."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from nnx_codemod.callers import checkpoint_helpers
from nnx_codemod.callers.code import Arguments, Code, Helper, Holder, Library, String
from nnx_codemod.callers.lookup import Lookup
from nnx_codemod.emit.edits import Edits
from nnx_codemod.emit.formatting import Formatter
from nnx_codemod.emit.imports import Imports
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Index
from nnx_codemod.project.sources import Sources, Style

#: Imported by their own name from their own module, if the file has no other way to them.
_IMPORTED_SINGLY = ("flax.serialization", "nnx_runtime.checkpoint.load_train_state")


class Overlay:
    """A project as it will be once some files have new texts."""

    def __init__(self, sources: Sources, texts: Mapping[Path, str]):
        self._sources, self._texts = sources, dict(texts)
        self.root, self.paths, self.parse = sources.root, sources.paths, sources.parse

    def raw(self, path: Path) -> bytes:
        return self._texts[path].encode(errors="replace") if path in self._texts else self._sources.raw(path)

    def text(self, path: Path) -> str:
        return self._texts[path] if path in self._texts else self._sources.text(path)

    def style(self, path: Path) -> Style:
        return self._sources.style(path)


def look_at(sources: Sources, texts: Mapping[Path, str]) -> Lookup:
    return Lookup(Index(Overlay(sources, texts)))


class Writer:
    def __init__(self, lookup: Lookup, names: Mapping[Holder, str] | None = None):
        self.lookup = lookup
        self.names = names or {}
        self._files: dict[File, tuple[Edits, Imports]] = {}
        self._removed: dict[ast.stmt, bool] = {}
        self._filled: set[ast.stmt] = set()
        self._helpers: dict[tuple[File, str, str], str] = {}

    def _tools(self, node: ast.AST) -> tuple[Edits, Imports]:
        file = self.lookup.file(node)
        if file not in self._files:
            edits = Edits(file, Formatter(file, self.lookup.index.sources.style(file.path)))
            self._files[file] = (edits, Imports(self.lookup.index, edits))
        return self._files[file]

    def edits(self, node: ast.AST) -> Edits:
        return self._tools(node)[0]

    def imports(self, node: ast.AST) -> Imports:
        return self._tools(node)[1]

    def replace(self, node: ast.AST, code: Code) -> None:
        self.edits(node).replace(node, lambda: self.render(code, node))

    def insert_before(self, statement: ast.stmt, code: Code, *, above_comments: bool = False) -> None:
        self._filled.add(statement)
        self.edits(statement).insert_before(
            statement, lambda: self._statement(code, statement), above_comments=above_comments
        )

    def insert_after(self, statement: ast.stmt, code: Code) -> None:
        self.edits(statement).insert_after(statement, lambda: self._statement(code, statement))

    def _statement(self, code: Code, beside: ast.stmt) -> str:
        formatter, indent = self.edits(beside).formatter, self.lookup.file(beside).indent(beside)
        return formatter.statement(formatter.dedented(self.render(code, beside), indent), indent)

    def remove(self, statement: ast.stmt, *, keep_comments: bool = False) -> None:
        self._removed[statement] = keep_comments
        self._tools(statement)

    def remove_imports(self, aliases: Collection[ast.alias]) -> None:
        for alias in aliases:
            file = self.lookup.file(alias)
            statement = file.statement_of(alias)
            assert isinstance(statement, ast.Import | ast.ImportFrom)
            remaining = [other for other in statement.names if other not in aliases]
            start, end = file.span(alias)
            if not remaining:
                self.remove(statement, keep_comments=True)
            elif start < file.span(remaining[-1])[0]:
                following = statement.names[statement.names.index(alias) + 1]
                self.edits(alias).replace_span(start, file.span(following)[0], "")
            else:
                preceding = statement.names[statement.names.index(alias) - 1]
                self.edits(alias).replace_span(file.span(preceding)[1], end, "")

    def texts(self) -> dict[Path, str]:
        for statement in self._removed:
            self._remove_now(statement)
        texts = {file.path: imports.finish() for file, (_, imports) in self._files.items()}
        return {file.path: texts[file.path] for file in self._files if texts[file.path] != file.text}

    def _remove_now(self, statement: ast.stmt) -> None:
        file, edits = self.lookup.file(statement), self.edits(statement)
        block = file.block_of(statement)
        remaining = [other for other in block if other not in self._removed or other in self._filled]
        keeps_comments = self._removed[statement] or statement is file.tree.body[0]  # a licence, perhaps
        if not remaining and statement is block[-1]:
            edits.replace_span(*file.span(statement), "pass")
            return
        comment = file.comment_after(statement)
        if comment and keeps_comments and not isinstance(statement, ast.Import | ast.ImportFrom):
            start, end = file.span(statement)
            edits.replace_span(start, end + comment.index("#"), "")
            return
        # What stands above a removed statement goes with it, unless it also heads what follows directly.
        following = block[block.index(statement) + 1 :]
        while following and following[0] in self._removed and not file.lines_above(following[0]):
            following = following[1:]
        heads_more = following and not file.lines_above(following[0]) or statement in self._filled
        is_headed = keeps_comments and any(file.lines_above(statement))
        edits.remove(statement, with_comments=not heads_more and not is_headed)
        if (
            not (heads_more or is_headed)
            and following
            and not any(s in remaining for s in block[: block.index(statement)])
        ):
            self._close_gap(following[0])

    def _close_gap(self, statement: ast.stmt) -> None:
        """A block does not start with a blank line."""
        file = self.lookup.file(statement)
        above = file.lines_above(statement)
        first = file.first_line(statement) - len(above)
        blank = next((i for i, line in enumerate(above) if line), len(above))
        if blank and statement not in self._removed:
            self.edits(statement).replace_span(
                file.line_starts[first - 1], file.line_starts[first - 1 + blank], ""
            )

    def render(self, code: Code, place: ast.AST) -> str:
        match code:
            case str():
                return code
            case tuple():
                return "".join(self.render(piece, place) for piece in code)
            case Holder():
                return self.names[code]
            case Library(name):
                return self.spell(name, place)
            case String(value):
                return self.edits(place).formatter.string(value)
            case Helper(name, layout):
                return self._helpers[self.lookup.file(place), name, layout]
            case Arguments(items):
                return self._bracketed(items, place)
        text = self.edits(code).text_of(code)
        return f"({text})" if isinstance(code, ast.expr) and _needs_brackets(code, text) else text

    def spell(self, name: str, place: ast.AST) -> str:
        imports, file = self.imports(place), self.lookup.file(place)
        for prefix in (prefix for prefix in _IMPORTED_SINGLY if name.startswith(prefix)):
            module, _, member = prefix.rpartition(".")
            if module in file.scope.bindings:
                return name
            if not any(self.lookup.external(n) == prefix for n in file.mentions.get(member, ())):
                return imports.add(module, member, member) + name.removeprefix(prefix)
        return imports.spell(name)

    def _bracketed(self, items: Sequence[Code], place: ast.AST) -> str:
        texts = [self.render(item, place) for item in items]
        comments = [self._comments(item) for item in items]
        if not any(above or after for above, after in comments):
            return f"({', '.join(texts)})"
        lines = [
            line for text, (above, after) in zip(texts, comments) for line in (*above, f"{text},{after}")
        ]
        indent = self.lookup.file(place).indent(self.lookup.file(place).statement_of(place))
        return "(" + "".join(f"\n{indent}    {line}" for line in lines) + f"\n{indent})"

    def _comments(self, item: Code) -> tuple[list[str], str]:
        """The comments above and after an item of a bracketed list."""
        nodes = [p for p in (item if isinstance(item, tuple) else (item,)) if isinstance(p, ast.AST)]
        if not nodes or not isinstance(self.lookup.parent(nodes[0]), ast.Call | ast.arguments):
            return [], ""
        file = self.lookup.file(nodes[0])
        after = re.compile(r" *,? *(#.*)").match(file.text, file.span(nodes[-1])[1])
        line: int = nodes[0].lineno  # type: ignore[attr-defined]
        above: list[str] = []
        if not file.text[file.line_starts[line - 1] : file.span(nodes[0])[0]].strip():
            while file.lines[line - 2 - len(above)].lstrip().startswith("#"):
                above.insert(0, file.lines[line - 2 - len(above)].strip())
        return above, f"  {after[1]}" if after else ""

    def add_helpers(self, uses: Iterable[tuple[ast.AST, Helper]]) -> None:
        """Defines the helpers in each file, ahead of their first use."""
        groups: dict[tuple[File, str], list[tuple[ast.AST, Helper]]] = {}
        for node, helper in uses:
            groups.setdefault((self.lookup.file(node), helper.layout), []).append((node, helper))
        for (file, layout), group in groups.items():
            tree_name = self._helper_name(file, "checkpoint_tree", layout)
            functions = [checkpoint_helpers.tree_function(tree_name, layout)]
            if any(helper.name != "checkpoint_tree" for _, helper in group):
                name = self._helper_name(file, "load_checkpoint_tree", layout)
                readers = {helper.reader for _, helper in group if helper.reader}
                functions.append(checkpoint_helpers.load_function(name, tree_name, layout, readers))
            first = min((node for node, _ in group), key=file.span)
            top = next(s for s in (first, *file.ancestors(first)) if s in file.tree.body)
            assert isinstance(top, ast.stmt)
            blank = min(
                next((i for i, line in enumerate(file.lines_above(top)) if line), len(file.lines_above(top))),
                2,
            )
            text = "\n\n\n".join(self._function(lines, top) for lines in functions)
            self.edits(top).insert_before(top, "\n" * (2 - blank) + text + "\n\n", above_comments=True)

    def _helper_name(self, file: File, name: str, layout: str) -> str:
        unique = name
        while unique in file.mentions or unique in file.scope.bindings or self._is_helper(file, unique):
            unique += f"_of_{layout}"
        self._helpers[file, name, layout] = unique
        return unique

    def _is_helper(self, file: File, name: str) -> bool:
        return any(key[0] is file and taken == name for key, taken in self._helpers.items())

    def _function(self, lines: checkpoint_helpers.Lines, place: ast.AST) -> str:
        formatter = self.edits(place).formatter
        texts = []
        for depth, line in lines:
            indent = formatter.unit * depth
            line = checkpoint_helpers.spelled(line, lambda name: self.spell(name, place), formatter.string)
            is_simple = "#" not in line and not line.endswith(":")
            texts.append(formatter.indented(formatter.statement(line, indent) if is_simple else line, indent))
        return "\n".join(texts)


def _needs_brackets(node: ast.expr, text: str) -> bool:
    """An expression's span leaves out the brackets that let it run over several lines."""
    if isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom):
        return True
    if "\n" not in text or isinstance(node, ast.Starred):
        return False
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return True
    return False
