"""Takes definitions from a script without running the script."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from types import ModuleType

#: Calls that configure the process, and that definitions may silently rely on.
_SETTINGS = ("jax.config.", "jax.tree_util.register", "flax.config.", "sys.path.")


class Script:
    """A module whose top-level statements run only when a name that they define is needed."""

    def __init__(self, module: ModuleType, tree: ast.Module) -> None:
        self.module = module
        self._pending = [(s, set(_defined(s)), _used(s)) for s in tree.body if not _is_main_guard(s)]
        self._future = [s for s in tree.body if isinstance(s, ast.ImportFrom) and s.module == "__future__"]
        self._run([s for s, defined, _ in self._pending if "*" in defined or _is_setting(s)])

    def need(self, names: Iterable[str]) -> None:
        wanted = set(names)
        self._run([statement for statement, defined, _ in self._pending if defined & wanted])

    def _run(self, statements: list[ast.stmt]) -> None:
        chosen = set(statements)
        while True:
            used = {name for statement, _, names in self._pending if statement in chosen for name in names}
            more = {statement for statement, defined, _ in self._pending if defined & used} - chosen
            if not more:
                break
            chosen |= more
        body = [statement for statement, _, _ in self._pending if statement in chosen]
        if any(map(_runs_a_model, body)):
            raise ImportError(f"{self.module.__file__} cannot define the class without running a model")
        if body:
            code = compile(
                ast.Module([*self._future, *body], []), str(self.module.__file__), "exec", dont_inherit=True
            )
            exec(code, vars(self.module))
            self._pending = [entry for entry in self._pending if entry[0] not in chosen]


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in _used(statement.test)


def _is_setting(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith(_SETTINGS)


def _at_top_level(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _at_top_level(child)


def _runs_a_model(statement: ast.stmt) -> bool:
    calls = (node.func for node in _at_top_level(statement) if isinstance(node, ast.Call))
    return any(
        isinstance(function, ast.Attribute) and function.attr in ("init", "apply") for function in calls
    )


def _defined(statement: ast.stmt) -> Iterator[str]:
    """The names that a statement binds or changes. A loop at the top level is the script's work, and counts for none."""
    if isinstance(statement, ast.For | ast.While):
        return
    for node in _at_top_level(statement):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Attribute | ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id


def _used(node: ast.AST) -> set[str]:
    """The global names that a node may read, now or when its functions are called."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    used = {name for child in ast.iter_child_nodes(node) for name in _used(child)}
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        body = node.body if isinstance(node.body, list) else [node.body]
        inner = [n for statement in body for n in _at_top_level(statement)]
        local = {n.id for n in inner if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        local |= {n.arg for n in ast.iter_child_nodes(node.args) if isinstance(n, ast.arg)}
        local -= {name for n in inner if isinstance(n, ast.Global) for name in n.names}
        used -= local - _used(node.args)
    elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp):
        targets = {n.id for g in node.generators for n in ast.walk(g.target) if isinstance(n, ast.Name)}
        used -= targets - _used(node.generators[0].iter)
    return used
