"""Tells from one file alone that it cannot define a Linen class, so that a commit hook can stop early."""

from __future__ import annotations

import ast
import builtins
import re
import sys
from pathlib import Path

from nnx_codemod.project.sources import SourceError, Sources

_CLASS_WITH_BASES = re.compile(rb"^[ \t\f]*class\b[^:(\[]*[(\[]", re.MULTILINE)
_FOREIGN_PACKAGES = frozenset({"torch", "tensorflow", "keras", "pydantic", "absl"})


def may_define_linen(sources: Sources, path: Path) -> bool:
    raw = sources.raw(path)
    if b"flax" in raw or b"linen" in raw or b"nnx_runtime" in raw:
        return True
    if not _CLASS_WITH_BASES.search(raw):
        return False
    try:
        nodes = list(ast.walk(sources.parse(path, sources.text(path))))
    except SourceError:
        return True
    classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
    harmless = {*vars(builtins), *(node.name for node in classes)}
    doubtful: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = alias.asname or alias.name.partition(".")[0]
                (harmless if _is_foreign(sources, path, node, alias) else doubtful).add(name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            doubtful.add(node.id)
        elif isinstance(node, ast.arg):
            doubtful.add(node.arg)
    bases = {_root_name(base) for node in classes for base in node.bases}
    return "*" in doubtful or not bases <= harmless - doubtful


def _is_foreign(sources: Sources, path: Path, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> bool:
    if alias.name == "*" or (isinstance(node, ast.ImportFrom) and node.level):
        return False
    package = (alias.name if isinstance(node, ast.Import) else node.module or "").partition(".")[0]
    if package not in sys.stdlib_module_names and package not in _FOREIGN_PACKAGES:
        return False
    folders = (path.parent, sources.root, sources.root / "src")
    return not any((folder / name).exists() for folder in folders for name in (package, f"{package}.py"))


def _root_name(base: ast.expr) -> str | None:
    while isinstance(base, ast.Attribute | ast.Subscript):
        base = base.value
    return base.id if isinstance(base, ast.Name) else None
