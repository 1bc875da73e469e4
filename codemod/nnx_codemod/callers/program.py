"""The files that run together, and what their names refer to."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, TypeGuard, TypeVar

from nnx_codemod.project.file import Binding, File, Scope
from nnx_codemod.project.index import Definition, External, Index, Package, Target

ADAPTER = "nnx_runtime.NNXToLinen"
#: These read the migration data of whatever model they are given.
READERS = ("nnx_runtime.load_linen_variables", "nnx_runtime.to_linen_variables", "nnx_runtime.checkpoint")
Node = TypeVar("Node", bound=ast.AST)
Found = TypeVar("Found")
Variable = tuple[Scope, str]


class Unfit(Exception):
    """A rung cannot take a use. Where it then stays on the adapter, the code is one of `codes.CODES`."""

    def __init__(self, node: ast.AST | None = None, message: str = "", code: str = ""):
        self.node, self.message, self.code = node, message, code


def need(found: Found | Literal[False] | None) -> Found:
    if not found:
        raise Unfit
    return found


def one(items: Collection[Found]) -> Found:
    return next(iter(need(len(items) == 1 and items)))


class Program:
    def __init__(self, index: Index, files: Iterable[File]):
        self.index = index
        self.files = sorted(files, key=lambda file: file.path)
        self._homes = {node: file for file in self.files for node in ast.walk(file.tree)}
        self._kinds: dict[type, list] = defaultdict(list)
        for node in self._homes:
            self._kinds[type(node)].append(node)
        self.methods: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        for method in (m for c in self.all(ast.ClassDef) for m in c.body if isinstance(m, ast.FunctionDef)):
            self.methods[method.name].append(method)
        self.library_bases = cache(self._library_bases)

    def all(self, kind: type[Node]) -> list[Node]:
        return self._kinds[kind]

    def file(self, node: ast.AST) -> File:
        return self._homes[node]

    def parent(self, node: ast.AST) -> ast.AST:
        return self.file(node).parent(node) or node

    def scope(self, node: ast.AST) -> Scope:
        return self.file(node).scope_of(node)

    def statement(self, node: ast.AST) -> ast.stmt:
        return self.file(node).statement_of(node)

    def enclosing(self, node: ast.AST, kind: type[Node]) -> Node | None:
        return next((outer for outer in self.file(node).ancestors(node) if isinstance(outer, kind)), None)

    def target(self, node: ast.AST) -> Target:
        if not isinstance(node, ast.Name | ast.Attribute) or node not in self._homes:
            return None
        cls, file = self.parent(node), self.file(node)
        if isinstance(cls, ast.ClassDef) and cls.name == ast.unparse(node):  # `class TrainState(TrainState)`
            alias = self.bindings(node)[0].node
            if isinstance(alias, ast.alias) and isinstance(statement := file.parent(alias), ast.ImportFrom):
                return self.index.member(self.index.imported_module(statement, file), alias.name)
        return self.index.resolve(node, file)

    def external(self, node: ast.AST) -> str:
        """The dotted name of something outside the project. Empty for anything else."""
        return target.name if isinstance(target := self.target(node), External) else ""

    def called(self, node: ast.AST | None) -> str:
        return self.external(node.func) if isinstance(node, ast.Call) else ""

    def definition(self, node: ast.AST) -> ast.ClassDef | ast.FunctionDef | None:
        target = self.target(node)
        return target.node if isinstance(target, Definition) and target.node in self._homes else None

    @cached_property
    def library_names(self) -> dict[ast.expr, str]:
        """Each whole dotted name that is read from outside the project."""
        reads = [node for node in (*self.all(ast.Name), *self.all(ast.Attribute)) if is_read(node)]
        whole = [node for node in reads if not isinstance(self.parent(node), ast.Attribute)]
        return {node: name for node in whole if (name := self.external(node))}

    def mentions(self, name: str, kind: type[Node]) -> list[Node]:
        return [node for file in self.files for node in file.mentions.get(name, ()) if isinstance(node, kind)]

    def bindings(self, node: ast.AST) -> list[Binding]:
        return self.scope(node).lookup(node.id) if isinstance(node, ast.Name) else []

    def only_value(self, node: ast.expr) -> ast.expr:
        """What a variable that is assigned once stands for. Any other expression stands for itself."""
        bindings = self.bindings(node)
        value = bindings[0].value if len(bindings) == 1 else None
        return value or node

    def reads(self, variable: Variable) -> list[ast.expr]:
        """Other files count too."""
        scope, name = variable
        found: list[ast.expr] = [node for node in scope.uses(name) if is_read(node)]
        if not isinstance(scope.node, ast.Module):
            return found
        own = self.index.resolve_name(name, scope)
        aliases = {name, *(alias.asname for alias in self.all(ast.alias) if alias.name == name)}
        others = (node for alias in sorted(filter(None, aliases)) for node in self.mentions(alias, ast.expr))
        return found + [n for n in others if own and self.file(n) is not scope.file and self.target(n) == own]

    def lineage(self, cls: ast.ClassDef) -> list[ast.ClassDef]:
        """The class and its bases in the project, nearest first."""
        bases = [
            self.definition(base.value if isinstance(base, ast.Subscript) else base) for base in cls.bases
        ]
        return [
            cls,
            *(
                c
                for base in bases
                if isinstance(base, ast.ClassDef) and base is not cls
                for c in self.lineage(base)
            ),
        ]

    def _library_bases(self, cls: ast.ClassDef) -> set[str]:
        return {self.external(base) for member in self.lineage(cls) for base in member.bases} - {""}

    def is_module_class(self, node: ast.AST | None) -> TypeGuard[ast.ClassDef]:
        """Of either framework."""
        bases = self.library_bases(node) if isinstance(node, ast.ClassDef) else ()
        return any(is_within(base, "flax.nnx", "flax.linen") and "State" not in base for base in bases)

    def is_linen_class(self, node: ast.AST | None) -> bool:
        return self.is_module_class(node) and any(
            is_within(b, "flax.linen") for b in self.library_bases(node)
        )

    def is_in_model(self, node: ast.AST) -> bool:
        return self.is_module_class(self.enclosing(node, ast.ClassDef))


def is_within(dotted: str, *packages: str) -> bool:
    return any(f"{dotted}.".startswith(f"{package}.") for package in packages)


def last_part(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def parts(node: ast.AST | None, kind: type[Node]) -> list[Node]:
    return [part for part in ast.walk(node) if isinstance(part, kind)] if node else []


def own_attributes(node: ast.AST | None) -> list[ast.Attribute]:
    return [part for part in parts(node, ast.Attribute) if getattr(part.value, "id", "") == "self"]


def is_read(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), ast.Load)


def keywords(call: ast.Call) -> dict[str, ast.expr]:
    return {keyword.arg or "**": keyword.value for keyword in call.keywords}


def is_spread(call: ast.Call) -> bool:
    return "**" in keywords(call) or any(isinstance(argument, ast.Starred) for argument in call.args)


def positional(function: ast.FunctionDef | ast.Lambda) -> list[str]:
    return [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)]


def imported_modules(index: Index, file: File) -> Iterator[tuple[ast.Import | ast.ImportFrom, str, Package]]:
    """Each module of the project that a file imports, with the statement and the module's name there."""
    for node in ast.walk(file.tree):
        if isinstance(node, ast.ImportFrom) and isinstance(
            base := index.imported_module(node, file), Package
        ):
            yield node, node.module or "", base
            for alias in node.names:
                if index.module_file(inner := Package(base.path / alias.name)):
                    yield node, f"{node.module}.{alias.name}", inner
        for alias in node.names if isinstance(node, ast.Import) else ():
            found = index.imported_module(ast.ImportFrom(alias.name, [], 0), file)
            if isinstance(found, Package):
                yield node, alias.name, found  # type: ignore[misc]


def programs(index: Index, *words: bytes) -> list[Program]:
    """The groups of files that import one another, of which some file holds one of the words."""

    def is_relevant(path: Path) -> bool:
        """A tree may hold a great deal of code for other frameworks."""
        raw = index.sources.raw(path)
        return any(word in raw for word in (b"jax", b"flax", b"nnx")) or b"import torch" not in raw

    seeds = index.files(sorted({path for word in words for path in index.paths_with(word)}))
    if index.paths_with(b"import_module(") or index.paths_with(b"__import__("):  # imports cannot be followed
        return [Program(index, index.files(filter(is_relevant, index.sources.paths)))] if seeds else []
    imports: dict[File, list[File | None]] = {}

    def imported(file: File) -> list[File | None]:
        if file not in imports:
            imports[file] = [index.module_file(module) for _, _, module in imported_modules(index, file)]
        return imports[file]

    found: list[Program] = []
    for seed in seeds:
        if any(seed in program.files for program in found):
            continue
        group = [seed]
        for file in group:
            name = file.path.parent.name if file.path.stem == "__init__" else file.path.stem
            importers = [
                other
                for other in index.files(filter(is_relevant, sorted(index.importers([name]))))
                if file in imported(other)
            ]
            group += [
                new
                for new in dict.fromkeys([*imported(file), *importers])
                if new and new not in group and is_relevant(new.path)
            ]
        found.append(Program(index, group))
    return found
