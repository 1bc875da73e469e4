"""Which names a computed string may be, and which classes and modules a namespace holds."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from nnx_codemod.discover.classes import Classes, ModuleClass
from nnx_codemod.project.file import Binding, File, Scope
from nnx_codemod.project.index import Definition, Package

#: Stands for an unknown part of a string. It is a word, so that code with it still parses.
HOLE = "_unknown_"
_STAR_IMPORTED = re.compile(rb"from [\w.]*?(\w*) import \*")

Member = tuple[str, ModuleClass | Scope]


class Namespaces:
    def __init__(self, classes: Classes):
        self.classes = classes
        self.index = classes.index
        self._held: dict[Scope, list[Member]] = {}

    def string(self, node: ast.expr, file: File, depth: int = 0) -> str:
        """The value of an expression, with `HOLE` for what is not known."""
        match node:
            case ast.Constant(value=str(value)):
                return value
            case ast.Name(id="__name__"):
                return _module_path(file.path).name
            case ast.JoinedStr(values=values):
                return "".join(self.string(part, file, depth) for part in values)
            case ast.FormattedValue(value=inner, conversion=-1, format_spec=None):
                return self.string(inner, file, depth)
            case ast.BinOp(op=ast.Add(), left=left, right=right):
                return self.string(left, file, depth) + self.string(right, file, depth)
            case ast.BinOp(op=ast.Mod(), left=ast.Constant(value=str(value))):
                return re.sub(r"%(\(\w+\))?[\d.]*\w", HOLE, value)
            case ast.Call(func=ast.Attribute(attr="format", value=ast.Constant(value=str(value)))):
                return re.sub(r"\{[^}]*\}", HOLE, value)
            case ast.Name(id=name) if depth < 4:
                target = self.index.resolve(node, file)
                if isinstance(target, Binding) and target.value and not self._may_change(name, target):
                    return self.string(target.value, target.scope.file, depth + 1)
        return HOLE

    @staticmethod
    def _may_change(name: str, binding: Binding) -> bool:
        """A global is often a setting, whose value the user edits."""
        return binding.scope.parent is None or f"nonlocal {name}" in binding.scope.file.text

    @cached_property
    def exporters(self) -> list[File]:
        """The files that have a Linen class among their globals."""
        found = dict.fromkeys(
            file for file in self.classes.files.values() if self.classes.names & file.scope.bindings.keys()
        )
        stars = {
            path: set(_STAR_IMPORTED.findall(self.index.sources.raw(path)))
            for path in self.index.paths_with(b" import *")
        }
        while stars:
            stems = {_module_path(file.path).name.encode() for file in found}
            if not (new := [path for path, modules in stars.items() if modules & stems]):
                break
            found |= dict.fromkeys(self.index.files(new))
            stars = {path: modules for path, modules in stars.items() if path not in new}
        return list(found)

    def packages_above(self, file: File) -> list[Path]:
        """Its own module, and the packages that it is in."""
        path, root = _module_path(file.path), self.index.sources.root
        return [path, *(parent for parent in path.parents if parent.is_relative_to(root))]

    def modules_named(self, name: str) -> frozenset[Scope]:
        """The exporters that a dotted name may stand for."""
        tail = re.compile(rf"(.*\.)?{_pattern(name.lstrip('.'))}")
        return frozenset(
            file.scope for file in self.exporters if tail.fullmatch(".".join(_module_path(file.path).parts))
        )

    def modules_below(self, path: Path) -> frozenset[Scope]:
        return frozenset(
            file.scope for file in self.exporters if _module_path(file.path).is_relative_to(path)
        )

    def members(self, scope: Scope, name: str = HOLE) -> list[ModuleClass | Scope]:
        """The module classes under this name, and the namespaces that may hold more."""
        if name.startswith("__"):
            return []
        pattern = re.compile(_pattern(name))
        return [held for key, held in self._named_members(scope) if pattern.fullmatch(key)]

    def _named_members(self, scope: Scope) -> list[Member]:
        if scope not in self._held:
            self._held[scope] = []  # what a cyclic import sees
            self._held[scope] = list(dict.fromkeys(self._members(scope)))
        return self._held[scope]

    def _members(self, scope: Scope) -> Iterator[Member]:
        file, module_words = scope.file, self._module_words(scope.file)
        for name, bindings in scope.bindings.items():
            for node in (binding.node for binding in bindings if isinstance(binding.node, ast.ClassDef)):
                cls = self.classes.get(node, file)
                yield name, cls if cls.framework else file.scope_in(node)
            # Other names are not resolved, which spares parsing all that the file imports.
            is_wanted = name in self.classes.names or name in module_words
            target = self.index.resolve_name(name, scope) if is_wanted else None
            if isinstance(target, Definition) and isinstance(target.node, ast.ClassDef):
                if (cls := self.classes.get(target.node, target.file)).framework:
                    yield name, cls
            elif isinstance(target, Package):
                yield from ((name, each) for each in self.modules_below(target.path))
        exporters = {Package(_module_path(each.path)): each for each in self.exporters}
        for star in scope.bindings.get("*", ()):
            statement = file.parent(star.node)
            assert isinstance(statement, ast.ImportFrom)
            if (
                isinstance(module := self.index.imported_module(statement, file), Package)
                and module in exporters
            ):
                yield from self._named_members(exporters[module].scope)
        if scope.parent is None and file.path.name == "__init__.py":
            for each in self.modules_below(file.path.parent) - {scope}:
                yield _module_path(each.file.path).relative_to(file.path.parent).parts[0], each

    @cached_property
    def words(self) -> set[str]:
        """Those in the dotted names of the exporters."""
        return {path.name for file in self.exporters for path in self.packages_above(file)}

    def _module_words(self, file: File) -> set[str]:
        return self.words | {
            name
            for name, bindings in file.scope.bindings.items()
            if isinstance(alias := bindings[0].node, ast.alias) and alias.asname
            if alias.name.rpartition(".")[2] in self.words
        }

    def classes_in(
        self, scopes: frozenset[Scope], name: str = HOLE, *, deep: bool = False
    ) -> set[ModuleClass]:
        held = [member for scope in scopes for member in self.members(scope, name)]
        seen = set(scopes)
        for member in held if deep else ():
            if isinstance(member, Scope) and member not in seen:
                seen.add(member)
                held += self.members(member)
        return {member for member in held if isinstance(member, ModuleClass)}


def _module_path(path: Path) -> Path:
    return path.parent if path.name == "__init__.py" else path.with_suffix("")


def _pattern(string: str) -> str:
    return ".*".join(map(re.escape, string.split(HOLE)))
