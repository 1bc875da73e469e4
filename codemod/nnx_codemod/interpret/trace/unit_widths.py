"""Whether a width that comes from the configuration may be 1, so that it would give way in a broadcast."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from nnx_codemod.discover.classes import Classes, ModuleClass
from nnx_codemod.discover.effects import variable_name
from nnx_codemod.interpret.trace.sites import ChildSize
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.arithmetic import Poly, Widest
from nnx_codemod.symbolic.symbols import Cond, Field, Op, Sym, Text, definition_of, integer


class UnitWidths:
    """Goes by all that the project gives a field, and for an entry of a configuration by all that it gives that name."""

    def __init__(self, classes: Classes):
        self._classes = classes
        self._fields: dict[tuple[ModuleClass, str], bool] = {}

    def of_size(self, size: Sym, cls: ModuleClass) -> bool:
        size = definition_of(size)
        if isinstance(size, Poly) or (isinstance(size, Op) and size.name in ("*", "+")):
            is_growing = not isinstance(size, Poly) or all(
                factor >= 1 and all(power > 0 for _, power in monomial) for monomial, factor in size.terms
            )
            return not is_growing or all(self.of_size(part, cls) for part in size.parts)
        if isinstance(size, ChildSize):
            return self.of_size(size.fallback, cls)
        if isinstance(size, Widest):
            return all(self.of_size(part, cls) for part in size.parts)
        if isinstance(size, Cond):
            return self.of_size(size.then, cls) or self.of_size(size.otherwise, cls)
        if isinstance(size, Op) and size.name in ("or", "[]"):
            return any(self.of_size(part, cls) for part in size.args[: 1 if size.name == "[]" else None])
        if isinstance(size, Field) and size.name in cls.fields:
            return self._of_field(cls, size.name)
        if isinstance(size, Text) and (entry := re.fullmatch(r"\.(\w+)", str(size.pieces[-1]))):
            return entry[1] in self._set_to_one
        return (integer(size) or 1) == 1

    def _of_field(self, cls: ModuleClass, name: str) -> bool:
        if (cls, name) not in self._fields:
            self._fields[cls, name] = False
            given = (each for member in self._classes.family_of(cls) for each in self._given(member, name))
            self._fields[cls, name] = name in self._set_to_one or any(self._of_code(*each) for each in given)
        return self._fields[cls, name]

    def _given(self, cls: ModuleClass, name: str) -> Iterator[tuple[ast.expr, File]]:
        for file in self._classes.files.values():
            for mention in file.mentions.get(cls.name, ()):
                call = file.parent(mention)
                if isinstance(call, ast.Call) and self._classes.of(mention, file) is cls:
                    positional = call.args if call.func is mention else call.args[1:]  # or it is a `partial`
                    bound = [
                        *zip(cls.positional_fields, positional),
                        *((k.arg, k.value) for k in call.keywords),
                    ]
                    yield from ((node, file) for key, node in bound if key == name)

    def _of_code(self, node: ast.expr, file: File) -> bool:
        if isinstance(node, ast.Constant):
            return node.value == 1
        if isinstance(node, ast.IfExp):
            return self._of_code(node.body, file) or self._of_code(node.orelse, file)
        if isinstance(node, ast.Tuple | ast.List):
            return any(self._of_code(item, file) for item in node.elts)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Add):
            return self._of_code(node.left, file) and self._of_code(node.right, file)
        if isinstance(node, ast.Subscript) and getattr(node.value, "attr", "") != "shape":
            return getattr(node.slice, "value", None) in self._set_to_one or self._of_code(node.value, file)
        owner = next((outer for outer in file.ancestors(node) if isinstance(outer, ast.ClassDef)), None)
        if isinstance(node, ast.Attribute):
            cls = self._classes.get(owner, file) if owner and variable_name(node) else None
            return (
                self._of_field(cls, node.attr)
                if cls and node.attr in cls.fields
                else node.attr in self._set_to_one
            )
        if isinstance(node, ast.Name):
            values = (binding.value for binding in file.scope_of(node).lookup(node.id))
            written = (value for value in values if value and node not in descendants(value))
            return node.id in self._set_to_one or any(
                isinstance(value, ast.Name) or self._of_code(value, file) for value in written
            )
        return True

    @cached_property
    def _set_to_one(self) -> frozenset[str]:
        """The names that the project's code gives a 1 or a list with one, in a string too."""
        sources = self._classes.index.sources
        found = (name for path in self._classes.files for name in _ONE.findall(sources.raw(path)))
        return frozenset(name.decode(errors="replace") for name in found)


_ONE = re.compile(rb"""\b(\w+)["']?(?:: *[\w.\[\], |]+?)? *[=:] *(?:[(\[][\d, ]*?\b)?1\b(?![.\d])""")
