"""What the source of an installed package says of a name in it. Nothing is imported."""

from __future__ import annotations

import ast
import enum
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

from nnx_codemod.discover.classes import Classes
from nnx_codemod.discover.effects import PLAIN_LIBRARIES
from nnx_codemod.discover.flows import evaluated_names
from nnx_codemod.project.file import Binding, File
from nnx_codemod.project.index import Definition, External, Index, Package, Target
from nnx_codemod.project.installed import InstalledSources
from nnx_codemod.project.linen_names import RENAMED, linen_name


class Kind(enum.Enum):
    #: Nothing that it can reach uses a Linen scope.
    PLAIN = enum.auto()
    LINEN_CLASS = enum.auto()
    MAY_BUILD_LAYERS = enum.auto()
    NOT_INSTALLED = enum.auto()


class Libraries:
    def __init__(self, search_path: Iterable[Path]):
        self._search_path = tuple(search_path)
        self._package = functools.cache(self._open)
        self.kind = functools.cache(self._kind)

    def _open(self, name: str) -> Classes | None:
        sources = InstalledSources.find(name, self._search_path)
        return Classes(Index(sources)) if sources else None

    def _find(self, dotted: str) -> tuple[Classes, Target] | None:
        """What the name stands for or, if that is an attribute of something, that thing."""
        top, *rest = dotted.split(".")
        if (classes := self._package(top)) is None:
            return None
        target: Target = Package(classes.index.sources.root / top)
        for name in rest:
            if isinstance(target, Package | External):
                target = classes.index.member(target, name)
        return classes, target

    def _kind(self, dotted: str) -> Kind:
        if (found := self._find(dotted)) is None:
            return Kind.NOT_INSTALLED
        classes, target = found
        if isinstance(target, Definition) and isinstance(target.node, ast.ClassDef):
            is_named = dotted.endswith(f".{target.node.name}")
            if is_named and classes.get(target.node, target.file).framework == "linen":
                return Kind.LINEN_CLASS
        pending, seen = [found], {target}
        for classes, target in pending:
            if _needs_linen(classes, target):
                return Kind.MAY_BUILD_LAYERS
            for owner, used in self._used_by(classes, target):
                if used not in seen:
                    seen.add(used)
                    pending.append((owner, used))
        return Kind.PLAIN

    def _used_by(self, classes: Classes, target: Target) -> Iterator[tuple[Classes, Target]]:
        code: tuple[ast.AST, File]
        if isinstance(target, External):  # one that is not installed cannot be called either
            if "." in target.name and target.name.partition(".")[0] not in PLAIN_LIBRARIES:
                yield from filter(None, [self._find(target.name)])
            return
        if isinstance(target, Definition):
            code = target.node, target.file
        elif isinstance(target, Binding) and target.value:
            code = target.value, target.scope.file
        else:
            return
        for node in evaluated_names(code[0]):
            used = classes.index.resolve(node, code[1])
            is_prefix = isinstance(used, Package | External) and isinstance(
                code[1].parent(node), ast.Attribute
            )
            if used and not is_prefix:
                yield classes, used


def _needs_linen(classes: Classes, target: Target) -> bool:
    if isinstance(target, External):
        return (
            target.name.startswith("flax.linen") and linen_name(target.name).partition(".")[0] not in RENAMED
        )
    if target is None or isinstance(target, Package):  # it may be anything in the package
        return bool(classes.index.paths_with(b"flax"))
    return False
