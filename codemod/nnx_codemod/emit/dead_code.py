"""Finds the statements of a method that only served to build layers."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from nnx_codemod.project.file import Binding, File
from nnx_codemod.project.nodes import child_nodes, descendants

_CHANGE_THINGS = ("pop", "popleft", "next", "send")


class Survivors:
    """What is left of some functions once expressions have been replaced."""

    def __init__(self, replaced: dict[ast.AST, list[ast.AST]], has_effects: set[ast.AST]):
        #: Each replaced node, with the nodes that its new text repeats.
        self.replaced = replaced
        #: Nodes whose statement has to stay, such as calls of layers.
        self.has_effects = has_effects
        self.removed: set[ast.stmt] = set()

    def walk(self, root: ast.AST) -> Iterator[ast.AST]:
        pending = [root]
        while pending:
            node = pending.pop()
            if node in self.removed:
                continue
            if node in self.replaced:
                pending += [kept for kept in self.replaced[node] if kept is not node]
                if node not in self.replaced[node]:
                    continue
            yield node
            pending += child_nodes(node)

    def reads(self, root: ast.AST) -> set[str]:
        names = {
            n.id for n in self.walk(root) if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Store)
        }
        return names | {
            n.target.id
            for n in self.walk(root)
            if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
        }

    def sweep(self, function: ast.FunctionDef, file: File) -> None:
        """Remove assignments to variables that were read before and no longer are."""
        read_before = {
            n.id for n in descendants(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
        }
        local = file.scope_in(function).bindings
        candidates: dict[str, list[ast.stmt]] = defaultdict(list)
        for statement in _statements(function.body):
            names = _defined(statement, local) if statement not in self.removed else []
            if names and set(names) & read_before and self._is_pure(statement):
                for name in names:
                    candidates[name].append(statement)
        hidden = {statement for statements in candidates.values() for statement in statements}
        self.removed |= hidden
        while True:
            emptied = self._emptied(function.body)
            self.removed |= emptied
            needed = {s for name in self.reads(function) for s in candidates.pop(name, [])} & self.removed
            self.removed -= emptied | needed
            if not needed:
                break
        self.removed |= self._emptied(function.body)

    def _emptied(self, block: list[ast.stmt]) -> set[ast.stmt]:
        """Branches and loops with nothing left in them."""
        found: set[ast.stmt] = set()
        for statement in block:
            if isinstance(statement, ast.If | ast.For | ast.With) and statement not in self.removed:
                inner = [*statement.body, *getattr(statement, "orelse", [])]
                found |= self._emptied(inner)
                gone = [s for s in inner if s in self.removed or s in found]
                headers = [c for c in child_nodes(statement) if not isinstance(c, ast.stmt)]
                is_empty = all(s in gone or isinstance(s, ast.Pass | ast.Continue) for s in inner)
                if (
                    gone
                    and is_empty
                    and all(map(self._is_pure, headers))
                    and not any(isinstance(s, ast.Continue) for s in inner if isinstance(statement, ast.If))
                ):
                    found.add(statement)
        return found

    def _is_pure(self, root: ast.AST) -> bool:
        if isinstance(root, ast.FunctionDef) or isinstance(getattr(root, "value", None), ast.Lambda):
            return True
        for node in self.walk(root):
            name = getattr(node, "attr", None) or getattr(node, "id", None)
            if node in self.has_effects or name in _CHANGE_THINGS or isinstance(node, ast.NamedExpr):
                return False
        return True


def _statements(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in block:
        yield statement
        if isinstance(statement, ast.If | ast.For | ast.With):
            yield from _statements([*statement.body, *getattr(statement, "orelse", [])])


def _defined(statement: ast.stmt, local: dict[str, list[Binding]]) -> list[str]:
    """The variables that a statement assigns or adds to, if that is all it does."""
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        if isinstance(statement, ast.Assign) and isinstance(targets[0], ast.Subscript) and len(targets) == 1:
            return _own_container(targets[0].value, local)
        parts = [node for target in targets for node in descendants(target) if isinstance(node, ast.expr)]
        is_plain = all(isinstance(part, ast.Name | ast.Tuple | ast.List | ast.Starred) for part in parts)
        names = [part.id for part in parts if isinstance(part, ast.Name)]
        is_callers = isinstance(statement, ast.AugAssign) and any(
            isinstance(b.node, ast.arg) for n in names for b in local.get(n, [])
        )
        return names if is_plain and not is_callers else []
    call = statement.value if isinstance(statement, ast.Expr) else None
    if (
        isinstance(call, ast.Call)
        and isinstance(call.func, ast.Attribute)
        and call.func.attr in ("append", "extend", "update")
    ):
        return _own_container(call.func.value, local)
    return []


def _own_container(node: ast.expr, local: dict[str, list[Binding]]) -> list[str]:
    bindings = local.get(node.id, []) if isinstance(node, ast.Name) else []
    values = [binding.value for binding in bindings]
    is_own = values and all(
        isinstance(v, ast.List | ast.Dict | ast.ListComp) or ast.unparse(getattr(v, "func", node)) == "dict"
        for v in values
    )
    return [node.id] if is_own and isinstance(node, ast.Name) else []
