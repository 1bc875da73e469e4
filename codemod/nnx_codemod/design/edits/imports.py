"""Spells library names the way a file does, and notes the imports that it lacks."""

from __future__ import annotations

import ast
from functools import cached_property

from nnx_codemod.design.edits.edits import Edits
from nnx_codemod.project.index import External, Index

#: How a library is imported when the file does not have it: module, imported name, local name.
_USUAL = {
    "flax.nnx": ("flax", "nnx", "nnx"),
    "flax.linen": ("flax", "linen", "nn"),
    "jax.numpy": (None, "jax.numpy", "jnp"),
    "functools.partial": ("functools", "partial", "partial"),
}


class Imports:
    def __init__(self, index: Index, edits: Edits):
        self._index = index
        self._file = edits.file
        self._wanted = edits.imports
        self._spellings: dict[str, str] = {}

    def spell(self, dotted: str) -> str:
        """An expression for a library name such as `flax.nnx.Linear`, valid anywhere in the file."""
        if dotted not in self._spellings:
            self._spellings[dotted] = self.existing(dotted) or self._new(dotted)
        return self._spellings[dotted]

    def existing(self, dotted: str) -> str | None:
        matches = (pair for pair in self._libraries if f"{dotted}.".startswith(f"{pair[1]}."))
        best = max(matches, key=lambda pair: len(pair[1]), default=None)
        if best and (best[1] != "jax" or not dotted.startswith("jax.numpy")):
            return best[0] + dotted.removeprefix(best[1])
        return None

    @cached_property
    def _libraries(self) -> list[tuple[str, str]]:
        """The file's names for things outside the project, each with its dotted name."""
        found = []
        for name, bindings in self._file.scope.bindings.items():
            if isinstance(bindings[0].node, ast.alias) and self._is_reliable(name, bindings[0].node):
                target = self._index.resolve_name(name, self._file.scope)
                if isinstance(target, External) and target.name != "flax":  # which does not load `flax.nnx`
                    found.append((name, target.name))
        return found

    def _is_reliable(self, name: str, alias: ast.alias) -> bool:
        tests = [ast.unparse(node.test) for node in self._file.ancestors(alias) if isinstance(node, ast.If)]
        is_rebound = any(
            isinstance(node, ast.Name)
            and isinstance(node.ctx, ast.Store)
            and self._file.scope_of(node).parent
            for node in self._file.mentions.get(name, ())
        )
        return name != "*" and not is_rebound and not any("TYPE_CHECKING" in test for test in tests)

    def _new(self, dotted: str) -> str:
        top, _, rest = dotted.partition(".")
        for prefix, (module, name, local) in _USUAL.items():
            if f"{dotted}.".startswith(f"{prefix}."):
                return self.add(module, name, local) + dotted.removeprefix(prefix)
        if top == "nnx_runtime":
            name, dot, member = rest.partition(".")
            return self.add(top, name, name) + dot + member
        return f"{self.add(None, top, top)}.{rest}" if rest else dotted

    def add(self, module: str | None, name: str, local: str) -> str:
        """Import `name`, from `module` if one is given. Returns the name it gets, which avoids clashes."""
        for wanted in self._wanted:
            if wanted[:2] == (module, name):
                return wanted[2]
        while self._is_taken(local):
            local += "_"
        self._wanted[module, name, local] = None
        return local

    def _is_taken(self, name: str) -> bool:
        mentioned = any(isinstance(node, ast.Name) for node in self._file.mentions.get(name, ()))
        return mentioned or name in self._file.scope.bindings or any(name == w[2] for w in self._wanted)
