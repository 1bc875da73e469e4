"""Turns source code into build-time expressions, keeping the author's text."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Mapping

from nnx_codemod.discover.effects import Change, root_name, variable_name
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python import mutation
from nnx_codemod.interpret.trace.frames import Argument
from nnx_codemod.project.file import SCOPES, File
from nnx_codemod.project.linen_names import stored_name
from nnx_codemod.project.nodes import child_nodes, descendants
from nnx_codemod.symbolic.availability import dependence
from nnx_codemod.symbolic.splicing import spliced
from nnx_codemod.symbolic.symbols import (
    SELF,
    Const,
    Dependence,
    Field,
    Op,
    Sym,
    Text,
    Value,
    call,
    rewrite,
    stream,
)
from nnx_codemod.symbolic.values import code_of


def literal(file: File, node: ast.Constant) -> Const:
    code = file.source(node)
    return Const(node.value, f"({code})" if "\n" in code else code)


def composed(m: Machine, node: ast.AST, parts: Iterable[tuple[ast.AST, Value]]) -> Sym | None:
    """`node` as a build-time expression, if all its parts are."""
    holes = []
    for part, value in parts:
        if (code := code_of(value)) is None:
            return None
        holes.append((part, code))
    return spliced(m.file, node, holes)


def quoted_code(m: Machine, node: ast.AST, stored: Mapping[str, Sym] | None = None) -> Sym | None:
    """Any code as it would stand in `__init__`, without interpreting it; `None` if it reads call-time values.

    `stored` gives the variables for names that the code assigns.
    """
    code = _quoted(m, node, stored)
    changes = [c for c in m.effects_of.within(node, m.file) if _is_unfollowed(m, c.target, stored or {})]
    # A variable that the code binds may be anything that it mentions, or a part of that.
    parts = [part for part in descendants(node) if isinstance(part, ast.Name)]
    bound = {part.id for part in parts if isinstance(part.ctx, ast.Store)}
    if any(
        c.is_seen and m.effects_of.shared_names(c.target, m.file) & bound
        for c in m.effects_of.within(node, m.file)
    ):
        changes += (Change(part) for part in parts if part.id not in bound)
    mutation.note_changes(m, node, changes, dependence(code) if m.is_dry else Dependence.NONE)
    return code


def _is_unfollowed(m: Machine, target: ast.expr, stored: Mapping[str, Sym]) -> bool:
    name = root_name(target)
    return name not in stored or mutation.is_shared(m, name or "")


def _quoted(m: Machine, node: ast.AST, stored: Mapping[str, Sym] | None) -> Sym | None:
    holes: list[tuple[ast.AST, Sym]] = []
    pending: list[ast.AST] = [node]
    inner = {
        getattr(n, "arg", None) or getattr(n, "id", None)
        for n in descendants(node)
        if isinstance(n, ast.arg) or isinstance(getattr(n, "ctx", None), ast.Store)
    }

    def unhide(part: Sym) -> Sym | None:
        return (
            Text((SELF, f".{stored_name(part.name)}"))
            if isinstance(part, Field) and part.name in inner
            else None
        )

    while pending:
        part = pending.pop()
        if key := key_for_initializer(m.file, part):
            holes.append((part, key))
            continue
        root = _root_of_reference(part)
        if root is None or _is_bound_within(m.file, root, node):
            skipped = (getattr(part, "annotation", None), getattr(part, "returns", None))
            pending += (child for child in child_nodes(part) if child not in skipped)
            continue
        assert isinstance(part, ast.expr)
        name = ast.unparse(part) if root.id == "self" else root.id
        if stored and name in stored:
            holes.append((part if root.id == "self" else root, stored[name]))
        elif (
            m.program.volatile
            and mutation.identity(m, root.id) in m.unmodelled
            and (code := code_of(m.evaluate(root)))
        ):
            holes.append((root, code))  # its parts are read when this code runs
        elif (code := code_of(m.evaluate(part))) is not None:
            holes.append((part, rewrite(code, unhide)))
        else:
            return None
    for position, (part, code) in enumerate(holes):
        ancestors = itertools.takewhile(
            lambda outer: isinstance(outer, ast.expr | ast.comprehension | ast.keyword),
            m.file.ancestors(part),
        )
        if strings := [outer for outer in ancestors if isinstance(outer, ast.JoinedStr)]:
            if not _is_where_ast_says(m.file, part):
                return None
            quote = m.file.source(strings[-1])[-1]
            parent = m.file.parent(part)
            is_operand = not isinstance(parent, ast.FormattedValue) and part not in getattr(
                parent, "args", ()
            )
            holes[position] = (
                part,
                Op("formatted", (Op("operand", (code,)) if is_operand else code, Const(quote))),
            )
    return spliced(m.file, node, holes)


def key_for_initializer(file: File, node: ast.AST) -> Sym | None:
    """How `__init__` draws the key, if `node` is `self.make_rng("name")` in a lambda given to `self.variable`."""
    if not isinstance(node, ast.Call) or variable_name(node.func) != "self.make_rng" or len(node.args) != 1:
        return None
    function = next((outer for outer in file.ancestors(node) if isinstance(outer, SCOPES)), None)
    user = file.parent(function) if isinstance(function, ast.Lambda) else None
    name = getattr(node.args[0], "value", None)
    is_initializer = isinstance(user, ast.Call) and variable_name(user.func) == "self.variable"
    return call(stream(name)) if is_initializer and isinstance(name, str) else None


def _is_where_ast_says(file: File, node: ast.AST) -> bool:
    """Before Python 3.12, positions inside an f-string of several lines can be wrong."""
    try:
        return ast.unparse(ast.parse(f"({file.source(node)})", mode="eval").body) == ast.unparse(node)
    except (SyntaxError, IndexError):
        return False


def _root_of_reference(node: ast.AST) -> ast.Name | None:
    """The name at the start of `a`, `a.b.c` or `a.shape[0]`."""
    if isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") == "shape":
        if not any(isinstance(part, ast.Name) for part in descendants(node.slice)):
            node = node.value
    while isinstance(node, ast.Attribute):
        node = node.value
    return node if isinstance(node, ast.Name) else None


def _is_bound_within(file: File, name: ast.Name, root: ast.AST) -> bool:
    bindings = file.scope_of(name).lookup(name.id)
    scope = bindings[0].scope.node if bindings else None
    return isinstance(scope, SCOPES) and (scope is root or root in file.ancestors(scope))


def argument(m: Machine, node: ast.expr, value: Value) -> Argument:
    """A value with what is needed to repeat its expression elsewhere in the method."""
    names = {part.id for part in descendants(node) if isinstance(part, ast.Name)} - {"self"}
    seen = tuple((name, held) for name in names if (held := m.lookup(name)) is not None)
    return Argument(value, node, m.at.frame, seen)


def in_reach(m: Machine, arguments: Mapping[str, Argument]) -> frozenset[str]:
    """The arguments whose source text would mean the same here."""
    return frozenset(
        name
        for name, given in arguments.items()
        if given.node and given.frame and given.frame.file is m.file
        if all(m.lookup(variable) is held for variable, held in given.seen)
    )
