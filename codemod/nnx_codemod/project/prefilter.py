"""Tells that a file cannot define a Linen class, without indexing the project, so that a commit hook ends early.

It follows each base class to its origin, reading only the outline of each file. Any doubt answers "may".
"""

from __future__ import annotations

import ast
import builtins
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

from nnx_codemod.project import syntax
from nnx_codemod.project.sources import SourceError, Sources

_BEYOND_AN_OUTLINE = re.compile(rb"flax\.|(?:import|from)\s+flax\b|nnx_runtime|\n[ \t\f]+class +\S+ *[(\[]")
_CLASS_WITH_BASES = re.compile(rb"^class\b[^:(\[]*[(\[]", re.MULTILINE)
_DEFINITION = re.compile(
    r"^(?:(?:async )?def (\w+)|(class \w+(?:\([^:]*\))?):).*\n(?:(?:[ \t#)].*)?\n)*", re.MULTILINE
)
_FOREIGN_PACKAGES = sys.stdlib_module_names | {"absl", "keras", "pydantic", "tensorflow", "torch"}


def may_define_linen(sources: Sources, path: Path) -> bool:
    raw = sources.raw(path)
    if _BEYOND_AN_OUTLINE.search(raw):
        return True
    if not _CLASS_WITH_BASES.search(raw):
        return False
    origins = _Origins(sources)
    try:
        nodes = [node for nodes in origins.bindings(path).values() for node in nodes]
        return not all(
            origins.has_plain_bases(path, node) for node in nodes if isinstance(node, ast.ClassDef)
        )
    except (SourceError, RecursionError):
        return True


class _Origins:
    def __init__(self, sources: Sources):
        self._sources = sources
        self._bindings: dict[Path, dict[str, list[ast.AST]]] = {}
        self._plain: dict[tuple[Path, str], bool] = {}

    def bindings(self, path: Path) -> dict[str, list[ast.AST]]:
        """Everything that binds each name of the module. An import is split into one for each name."""
        if path not in self._bindings:
            found = self._bindings[path] = defaultdict(list)
            for node in ast.walk(_outline(self._sources.text(path))):
                if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    found[node.name].append(node)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    found[node.id].append(node)
                elif isinstance(node, ast.Import):
                    for alias in node.names:
                        found[alias.asname or alias.name.partition(".")[0]].append(ast.Import([alias]))
                elif isinstance(node, ast.ImportFrom):
                    for alias in node.names:
                        found[alias.asname or alias.name].append(
                            ast.ImportFrom(node.module, [alias], node.level)
                        )
        return self._bindings[path]

    def has_plain_bases(self, path: Path, node: ast.ClassDef) -> bool:
        return all(self._is_plain_base(path, base) for base in node.bases)

    def _is_plain_base(self, path: Path, base: ast.expr) -> bool:
        if isinstance(base, ast.Subscript):
            base = base.value
        if isinstance(base, ast.Name):
            return self._is_plain_name(path, base.id)
        while isinstance(base, ast.Attribute):
            base = base.value
        nodes = self.bindings(path).get(base.id) if isinstance(base, ast.Name) else None
        return bool(nodes) and all(self._is_foreign(path, node) for node in nodes or ())

    def _is_plain_name(self, path: Path, name: str) -> bool:
        if (path, name) not in self._plain:
            self._plain[path, name] = False  # ends cycles
            bindings = self.bindings(path)
            is_bound = "*" not in bindings and (name in bindings or hasattr(builtins, name))
            self._plain[path, name] = is_bound and all(
                self._is_plain(path, node) for node in bindings.get(name, ())
            )
        return self._plain[path, name]

    def _is_plain(self, path: Path, node: ast.AST) -> bool:
        if isinstance(node, ast.ClassDef):
            return self.has_plain_bases(path, node)
        if self._is_foreign(path, node):
            return True
        if not isinstance(node, ast.ImportFrom):
            return False
        files = self._module_files(path, node.module or "", node.level)
        return bool(files) and all(self._is_plain_name(file, node.names[0].name) for file in files)

    def _is_foreign(self, path: Path, node: ast.AST) -> bool:
        if isinstance(node, ast.Import):
            module = node.names[0].name
        elif isinstance(node, ast.ImportFrom) and not node.level:
            module = node.module or ""
        else:
            return False
        return module.partition(".")[0] in _FOREIGN_PACKAGES and not self._module_files(path, module, 0)

    def _module_files(self, path: Path, module: str, level: int) -> list[Path]:
        root = self._sources.root
        homes = [*path.parents[level - 1 : level]] if level else [*path.parents, root / "src"]
        stems = [home.joinpath(*module.split(".")) for home in homes if home.is_relative_to(root)]
        return [
            file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()
        ]


def _outline(text: str) -> ast.Module:
    """The module without the bodies of its top-level definitions, which are nearly all of its text."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(_DEFINITION.sub(lambda match: f"{match[2] or f'def {match[1]}()'}: ...\n", text))
    except (SyntaxError, MemoryError):
        return syntax.parse(text)
