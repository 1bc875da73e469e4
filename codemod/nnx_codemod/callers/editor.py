"""Edits that are decided on a file's `ast`, and made on its LibCST tree.

New code is a template. `editor[node]` is a hole in it, which takes that node of the file with its own edits,
and `editor.spell(dotted)` is a library's name as the file can write it.
"""

from __future__ import annotations

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from nnx_codemod.callers.imports import Imports
from nnx_codemod.callers.program import Program, parts
from nnx_codemod.emit.formatting import Formatter
from nnx_codemod.project.file import File, Scope
from nnx_codemod.project.index import Index
from nnx_codemod.project.names import free_name

_HOLE = "__hole_"
_ATOMS = (cst.Name, cst.Attribute, cst.Subscript, cst.Call, cst.List, cst.Dict, cst.BaseString, cst.BaseComp)
_OPERANDS = {"Attribute": "value", "Subscript": "value", "Call": "func", "Comparison": "left"}
_STATEMENTS = (cst.SimpleStatementLine, cst.BaseCompoundStatement)


class Editor:
    def __init__(self, index: Index, file: File):
        self.file = file
        self.formatter = Formatter(file, index.sources.style(file.path))
        self.imports = Imports(index, file)
        self.spell, self.string = self.imports.spell, self.formatter.string
        self.holes: list[ast.AST] = []
        self.replaced: dict[ast.AST, str] = {}
        self.above: dict[ast.AST, list[str]] = defaultdict(list)
        self.below: dict[ast.AST, list[str]] = defaultdict(list)
        self.undecorated: set[ast.AST] = set()
        #: By scope: the names that are taken, and those that edits have freed.
        self.variables: dict[ast.AST, set[str]] = {}
        self.freed: dict[ast.AST, set[str]] = {}
        #: The names of what has been written once, and is used again.
        self.helpers: dict[object, str] = {}

    @property
    def has_edits(self) -> bool:
        return bool(self.replaced or self.above or self.below or self.imports.dropped)

    def __getitem__(self, node: ast.AST) -> str:
        self.holes.append(node)
        hole = f"{_HOLE}{len(self.holes) - 1}"
        if isinstance(node, ast.keyword):
            self.holes[-1] = node.value
            return f"{node.arg}={hole}" if node.arg else f"**{hole}"
        if isinstance(node, ast.Starred):
            self.holes[-1] = node.value
            return f"*{hole}"
        return hole

    def call(self, function: str, *arguments: ast.AST | str) -> str:
        return f"{function}({', '.join(a if isinstance(a, str) else self[a] for a in arguments)})"

    def replace(self, node: ast.AST, code: str) -> None:
        """An argument, a parameter or a statement may become several. Empty code removes it."""
        self.replaced[node] = code

    def new_name(self, near: ast.AST, wish: str, scope: Scope | None = None) -> str:
        """For a variable beside `near`, which hides no other. An inner function's own are no obstacle."""
        file, scope = self.file, scope or self.file.scope_of(near)
        taken = self.variables.setdefault(scope.node, set(scope.bindings))
        for node in parts(scope.node, ast.Name):
            if not any(
                scope.node in file.ancestors(b.scope.node) for b in file.scope_of(node).lookup(node.id)
            ):
                taken.add(node.id)
        name = free_name(wish, taken - self.freed.get(scope.node, set()))
        taken.add(name)
        self.freed.get(scope.node, set()).discard(name)
        return name

    def result(self) -> str:
        if not self.has_edits:
            return self.file.text
        wrapper = MetadataWrapper(cst.parse_module(self.file.text), unsafe_skip_copy=True)
        return self.imports.settle(wrapper.module.visit(_Editing(self, wrapper))).code


class Editors(dict[File, Editor]):
    def __init__(self, program: Program):
        self.program = program

    def __missing__(self, file: File) -> Editor:
        return self.setdefault(file, Editor(self.program.index, file))

    def of(self, node: ast.AST) -> Editor:
        return self[self.program.file(node)]


class _Editing(cst.CSTTransformer):
    def __init__(self, editor: Editor, wrapper: MetadataWrapper):
        self.editor, self.module = editor, wrapper.module
        self.twins = _twins(
            editor.file,
            wrapper,
            [*editor.holes, *editor.replaced, *editor.above, *editor.below, *editor.undecorated],
        )
        self.edited = {twin: node for node, twin in self.twins.items()}
        self.removed: dict[cst.CSTNode, list[cst.EmptyLine]] = {}
        self.open: list[ast.AST] = []
        self.indents: list[str] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.IndentedBlock):
            self.indents.append(self.module.default_indent if node.indent is None else node.indent)
        return True

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(updated_node, cst.IndentedBlock | cst.Module):
            del self.indents[-1:]
            return self._without_removed(updated_node)
        if isinstance(updated_node, _STATEMENTS):
            return self._statement(original_node, updated_node)
        node = self.edited.get(original_node)
        if node is None or node not in self.editor.replaced or node in self.open:
            return updated_node
        code = self.editor.replaced[node]
        if isinstance(updated_node, cst.Arg | cst.Param):
            return self._list_items(updated_node, code, node)
        new = self._filled(cst.parse_expression(code), node)
        is_enclosed = updated_node.lpar and not isinstance(updated_node, cst.Tuple)
        return new.with_changes(lpar=updated_node.lpar, rpar=updated_node.rpar) if is_enclosed else new

    def _list_items(self, old: Any, code: str, node: ast.AST) -> Any:
        is_argument = isinstance(old, cst.Arg)
        parsed = self._filled(
            cst.parse_expression(f"f({code})" if is_argument else f"lambda {code}: 0"), node
        )
        items = parsed.args if is_argument else parsed.params.params
        space = "whitespace_after_arg" if is_argument else "whitespace_after_param"
        last = [item.with_changes(comma=old.comma, **{space: getattr(old, space)}) for item in items[-1:]]
        return cst.FlattenSentinel([*items[:-1], *last])

    def _filled(self, template: cst.CSTNode, around: ast.AST | None = None) -> Any:
        """A hole for the node that is being replaced takes it as it was."""
        self.open += filter(None, [around])
        filled = template.visit(_Holes(self))
        del self.open[len(self.open) - bool(around) :]
        return filled

    def content(self, number: int) -> Any:
        twin = self.twins[self.editor.holes[number]]
        return twin.visit(self)

    def _statement(self, original: Any, updated: Any) -> Any:
        node, editor = self.edited.get(original), self.editor
        is_simple = isinstance(updated, cst.SimpleStatementLine)
        if node is None and (not is_simple or updated.deep_equals(original)):
            return updated
        if node in editor.undecorated:
            comments = [cst.EmptyLine(comment=cst.Comment(text)) for text in _comments(updated.decorators)]
            updated = updated.with_changes(decorators=(), leading_lines=[*updated.leading_lines, *comments])
        if node in editor.replaced:
            own = self._parsed([editor.replaced[node]])
            if own and is_simple and isinstance(own[-1], cst.SimpleStatementLine):
                own[-1] = own[-1].with_changes(trailing_whitespace=updated.trailing_whitespace)
        elif is_simple and not updated.deep_equals(original):
            own = [self._laid_out(updated.with_changes(leading_lines=()), original)]
        else:
            own = [updated.with_changes(leading_lines=())]
        above, below = (self._parsed(side.get(node, ())) for side in (editor.above, editor.below))  # type: ignore[arg-type]
        lines = [*above, *own, *below]
        lost = _comments([original.with_changes(leading_lines=())]) - _comments(lines)
        leading = [*updated.leading_lines]
        if is_simple or not lines:
            leading += [cst.EmptyLine(comment=cst.Comment(comment)) for comment in lost.elements()]
        if not lines:
            marker = cst.SimpleStatementLine([cst.Pass()], leading_lines=leading)
            self.removed[marker] = leading
            return marker
        lines[0] = lines[0].with_changes(leading_lines=[*leading, *lines[0].leading_lines])
        return cst.FlattenSentinel(lines)

    def _parsed(self, codes: Iterable[str]) -> list[Any]:
        lines = []
        for code in codes:
            module = cst.parse_module(f"pass\n{code}\n")  # so that blank lines above the code belong to it
            lines += [self._filled(statement).visit(_Layout(self)) for statement in module.body[1:]]
        return lines

    def _laid_out(self, line: Any, original: Any = None, depth: int = 0) -> Any:
        """The author's line breaks stay, where the edit has left them sound."""
        bare = {"leading_lines": (), "trailing_whitespace": cst.TrailingWhitespace()}
        old, new = (
            self.module.code_for_node(n.with_changes(**bare)).rstrip() for n in (original or line, line)
        )
        formatter, indent = self.editor.formatter, "".join(self.indents) + depth * self.module.default_indent
        is_hanging = "\n" in old and old.split("\n")[0].rstrip()[-1] in "([{"
        if original and is_hanging and old.count("\n") == new.count("\n") and formatter.fits(new, indent):
            return line
        return line.with_changes(body=cst.parse_statement(formatter.statement(new, indent)).body)

    def _without_removed(self, block: Any) -> Any:
        """The comments above a statement that is removed go to the next."""
        body: list[Any] = []
        carried: list[cst.EmptyLine] = []
        for statement in block.body:
            is_spaced = any(not line.comment for line in statement.leading_lines)
            kept = carried if any(line.comment for line in carried) or not is_spaced else []
            if statement in self.removed:
                carried = [*kept, *self.removed[statement]]
            else:
                body.append(statement.with_changes(leading_lines=[*kept, *statement.leading_lines]))
                carried = []
        comments = [line for line in carried if line.comment]
        return block.with_changes(body=body, footer=[*comments, *block.footer])


class _Holes(cst.CSTTransformer):
    def __init__(self, editing: _Editing):
        self.editing = editing

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(updated_node, cst.Name) and updated_node.value.startswith(_HOLE):
            return self.editing.content(int(updated_node.value.removeprefix(_HOLE)))
        if (field := _OPERANDS.get(type(updated_node).__name__)) and isinstance(
            getattr(original_node, field), cst.Name
        ):
            inner = getattr(updated_node, field)
            if not isinstance(inner, _ATOMS) and not inner.lpar:
                enclosed = inner.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
                return updated_node.with_changes(**{field: enclosed})
        return updated_node


class _Layout(cst.CSTTransformer):
    """Fits new statements to the file's indentation and line length."""

    def __init__(self, editing: _Editing):
        self.editing, self.depth = editing, 0

    def visit_IndentedBlock(self, node: cst.IndentedBlock) -> None:
        self.depth += 1

    def leave_IndentedBlock(self, original_node: Any, updated_node: Any) -> Any:
        self.depth -= 1
        return updated_node.with_changes(indent=None)

    def leave_EmptyLine(self, original_node: Any, updated_node: Any) -> Any:
        return updated_node.with_changes(indent=bool(updated_node.comment))

    def leave_SimpleStatementLine(self, original_node: Any, updated_node: Any) -> Any:
        is_docstring = isinstance(getattr(updated_node.body[0], "value", None), cst.SimpleString)
        return updated_node if is_docstring else self.editing._laid_out(updated_node, depth=self.depth)


def _comments(nodes: Iterable[cst.CSTNode]) -> Counter[str]:
    found: Counter[str] = Counter()
    for node in nodes:
        found += Counter([node.value]) if isinstance(node, cst.Comment) else _comments(node.children)
    return found


def _twins(file: File, wrapper: MetadataWrapper, nodes: Sequence[Any]) -> dict[ast.AST, cst.CSTNode]:
    """The LibCST node for each `ast` node, found by where both start and end."""
    positions = wrapper.resolve(PositionProvider)
    by_place: dict[tuple[object, ...], cst.CSTNode] = {}
    for node, place in positions.items():
        start, end = (file.line_starts[p.line - 1] + p.column for p in (place.start, place.end))
        if isinstance(node, (*_STATEMENTS, cst.Arg, cst.Param)):
            by_place["statement" if isinstance(node, _STATEMENTS) else "item", start] = node
        elif isinstance(node, cst.BaseExpression):
            by_place[start, end] = node
            if isinstance(node, cst.Tuple | cst.GeneratorExp) and node.lpar:  # `ast` counts their brackets
                first, last = positions[node.lpar[-1]].start, positions[node.rpar[0]].end
                by_place[tuple(file.line_starts[p.line - 1] + p.column for p in (first, last))] = node
    twins = {}
    for node in nodes:
        start, end = file.span(node)
        kind = "statement" if isinstance(node, ast.stmt) else "item"
        key = (kind, start) if isinstance(node, ast.stmt | ast.keyword | ast.arg) else (start, end)
        twins[node] = by_place[key]
    return twins
