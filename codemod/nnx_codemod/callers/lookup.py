"""Questions about the project's code that need no tracing: who refers to a name, what an expression may touch."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from nnx_codemod.project.file import Binding, File, Scope
from nnx_codemod.project.index import Definition, External, Index, Package, Target

Variable = tuple[Scope, str]

_MEMBER_ASSIGNMENT = re.compile(rb"""(?:\.(\w+)|\[['"](\w+)['"]\]) *[-+*/]*=(?!=)""")
_EFFECTS = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)
_PURE_PREFIXES = ("jax.numpy.", "jax.random.", "math.", "optax.")
_PURE_FUNCTIONS = frozenset(
    [
        "bool",
        "dict",
        "float",
        "int",
        "len",
        "list",
        "max",
        "min",
        "range",
        "str",
        "tuple",
        "functools.partial",
        "jax.ShapeDtypeStruct",
        "numpy.array",
        "numpy.asarray",
        "numpy.empty",
        "numpy.full",
        "numpy.ones",
        "numpy.prod",
        "numpy.zeros",
    ]
)


class Lookup:
    """An `Index` that also knows which file each node is from."""

    def __init__(self, index: Index):
        self.index = index
        self._files: dict[ast.AST, File] = {}
        self._variables: dict[ast.Name, Variable | None] = {}
        self._set_elsewhere: dict[Variable, bool] = {}

    def files_mentioning(self, *names: str) -> list[File]:
        return [self.adopt(file) for file in self.index.files(self.index.paths_mentioning(names))]

    def adopt(self, file: File) -> File:
        if file.tree not in self._files:
            self._files.update(dict.fromkeys(ast.walk(file.tree), file))
        return file

    def file(self, node: ast.AST) -> File:
        return self._files[node]

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self.file(node).parent(node)

    def scope(self, node: ast.AST) -> Scope:
        return self.file(node).scope_of(node)

    def quote(self, node: ast.AST) -> str:
        """The node's code, shortened for a message."""
        text = " ".join(self.file(node).source(node).split())
        return f"`{text if len(text) <= 60 else text[:57] + '...'}`"

    def resolve(self, node: ast.expr) -> Target:
        target = self.index.resolve(node, self.file(node))
        if isinstance(target, Definition | Binding):
            self.adopt(target.file if isinstance(target, Definition) else target.scope.file)
        return target

    def external(self, node: ast.expr) -> str:
        target = self.resolve(node)
        return target.name if isinstance(target, External) else ""

    def called(self, node: ast.AST | None) -> str:
        """The dotted name of the library function that `node` calls, if it is such a call."""
        return self.external(node.func) if isinstance(node, ast.Call) else ""

    def definition(self, node: ast.expr) -> ast.ClassDef | ast.FunctionDef | None:
        target = self.resolve(node)
        return target.node if isinstance(target, Definition) else None

    def variable(self, name: ast.Name) -> Variable | None:
        if name not in self._variables:
            bindings = self.scope(name).lookup(name.id)
            self._variables[name] = (bindings[0].scope, name.id) if bindings else None
        return self._variables[name]

    def names_of(self, variable: Variable) -> list[ast.Name]:
        """Every mention of a variable in its own file."""
        scope, name = variable
        mentions = scope.file.mentions.get(name, ())
        return [node for node in mentions if isinstance(node, ast.Name) and self.variable(node) == variable]

    def reads(self, variable: Variable) -> list[ast.Name]:
        return [node for node in self.names_of(variable) if not isinstance(node.ctx, ast.Store)]

    def is_set_elsewhere(self, variable: Variable) -> bool:
        """Whether an inner function assigns it, by `global` or `nonlocal`."""
        if variable not in self._set_elsewhere:
            stores = (node for node in self.names_of(variable) if isinstance(node.ctx, ast.Store))
            self._set_elsewhere[variable] = any(self.scope(node) is not variable[0] for node in stores)
        return self._set_elsewhere[variable]

    def foreign_uses(self, variable: Variable) -> list[ast.AST]:
        """The imports and uses of a module-level name in other files, through any re-export."""
        scope, name = variable
        if scope.parent:
            return []
        found: dict[ast.AST, None] = {}
        exports = [(scope.file, name)]
        for source, exported in exports:
            for file in self.files_mentioning(exported):
                for node, local in self._arrivals(file, source, exported):
                    found[node] = None
                    if local:
                        found.update(dict.fromkeys(self._uses_of_import(file, node, local)))
                        if (file, local) not in exports:
                            exports.append((file, local))
        return list(found)

    def _arrivals(self, file: File, source: File, name: str) -> Iterator[tuple[ast.AST, str | None]]:
        """Where `file` gets `name` from `source`, with the local name that this gives it, if any."""
        for node in ast.walk(file.tree) if file is not source else ():
            if isinstance(node, ast.Attribute) and node.attr == name:
                if self._is_module(self.resolve(node.value), source):
                    yield node, None
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    is_starred = (
                        alias.name == "*" and name not in file.scope.bindings and name in file.mentions
                    )
                    if (alias.name == name or is_starred) and self._is_module(
                        self.index.imported_module(node, file), source
                    ):
                        yield alias, alias.asname or name

    def _uses_of_import(self, file: File, alias: ast.AST, local: str) -> list[ast.Name]:
        meant = (self.scope(alias), local) if getattr(alias, "name", "") != "*" else None
        names = file.mentions.get(local, ())
        return [node for node in names if isinstance(node, ast.Name) and self.variable(node) == meant]

    def _is_module(self, target: Target, file: File) -> bool:
        return isinstance(target, Package) and self.index.module_file(target) is file

    def references(self, variable: Variable) -> list[ast.expr]:
        return [*self.reads(variable), *(n for n in self.foreign_uses(variable) if isinstance(n, ast.expr))]

    def is_assigned_anywhere(self, member: str) -> bool:
        """Whether any file sets an attribute or item of this name, by a search of the text."""
        return member.encode(errors="replace") in self._assigned_members

    @cached_property
    def _assigned_members(self) -> set[bytes]:
        sources = self.index.sources
        return {a or b for path in sources.paths for a, b in _MEMBER_ASSIGNMENT.findall(sources.raw(path))}

    def is_pure(self, node: ast.AST) -> bool:
        """Whether evaluating it later, twice or not at all makes no difference."""
        return all(
            self.is_pure_call(part) if isinstance(part, ast.Call) else not isinstance(part, _EFFECTS)
            for part in ast.walk(node)
        )

    def is_pure_call(self, call: ast.Call) -> bool:
        name = self.called(call)
        return name in _PURE_FUNCTIONS or name.startswith(_PURE_PREFIXES)

    def reach(self, roots: Iterable[ast.AST]) -> list[ast.AST]:
        """Every node of the roots, and of the classes, functions and assigned values that they lead to."""
        pending = dict.fromkeys(roots)
        queue, found = list(pending), []
        for root in queue:
            for node in ast.walk(root):
                found.append(node)
                for part in self._meanings(node):
                    if part not in pending:
                        pending[part] = None
                        queue.append(part)
        return found

    def _meanings(self, node: ast.AST) -> list[ast.AST]:
        if not isinstance(node, ast.Name | ast.Attribute) or not isinstance(node.ctx, ast.Load):
            return []
        target = self.resolve(node)
        if isinstance(target, Definition):
            return [target.node]
        bindings = [target] if isinstance(target, Binding) else []
        if not target and isinstance(node, ast.Name):
            bindings = self.scope(node).lookup(node.id)
        definitions = [b.node for b in bindings if isinstance(b.node, ast.ClassDef | ast.FunctionDef)]
        return [*definitions, *(binding.value for binding in bindings if binding.value)]


def own_nodes(function: ast.AST) -> Iterator[ast.AST]:
    """The nodes of a function or module, without those of the functions and classes inside it."""
    pending = list(ast.iter_child_nodes(function))
    for node in pending:
        yield node
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef):
            pending.extend(ast.iter_child_nodes(node))


def keywords(call: ast.Call) -> dict[str | None, ast.expr]:
    return {keyword.arg: keyword.value for keyword in call.keywords}


def is_spread(call: ast.Call) -> bool:
    return None in keywords(call) or any(isinstance(argument, ast.Starred) for argument in call.args)


def named_arguments(call: ast.Call, *names: str) -> dict[str, ast.expr] | None:
    """The arguments of a library call by name, given the names of its positional parameters."""
    if is_spread(call) or len(call.args) > len(names):
        return None
    return dict(zip(names, call.args)) | {k.arg: k.value for k in call.keywords if k.arg}


def literal(node: ast.expr | None, otherwise: object = ...) -> object:
    try:
        return ast.literal_eval(node) if node else otherwise
    except (ValueError, TypeError):
        return otherwise
