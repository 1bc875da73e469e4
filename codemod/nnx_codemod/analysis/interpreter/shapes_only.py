"""Reads the shapes of a class that stays Linen. What would keep it from being converted is just an unknown value here."""

from __future__ import annotations

import ast

from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.interpreter.run import Interpreter, interpret
from nnx_codemod.analysis.interpreter.state import Context, FoundFactory
from nnx_codemod.analysis.problems import Unsupported
from nnx_codemod.analysis.symbols import Value
from nnx_codemod.analysis.values import Map, Opaque, Seq, members

_KEEP_SHAPES = ("flax.linen.compact", "flax.linen.nowrap", "flax.linen.jit", "flax.linen.remat")


def read_shapes(cls: ModuleClass, context: Context) -> ShapeReader | None:
    """`None` if a transform on `__call__` may give it other shapes than its code shows."""
    found = cls.method("__call__")
    if found and not all(name in _KEEP_SHAPES for name in found[1].decorators(found[0])):
        return None
    try:
        reader = interpret(cls, context, kind=ShapeReader)
    except Unsupported:
        return None
    assert isinstance(reader, ShapeReader)
    return reader


class ShapeReader(Interpreter):
    #: Whether some step was passed over.
    skipped = False

    def evaluate(self, node: ast.expr) -> Value:
        if not isinstance(node, ast.Call | ast.Attribute):
            return super().evaluate(node)
        if isinstance(node, ast.Call) and "parent=None" in map(ast.unparse, node.keywords):
            # A layer that is used through `apply` gives the same shapes as a child.
            keywords = [keyword for keyword in node.keywords if keyword.arg != "parent"]
            node = ast.copy_location(ast.Call(node.func, node.args, keywords), node)
        saved = (self.path.copy(), self.frame, self.block, self.levels, self.statement, self.is_dead)
        try:
            return super().evaluate(node)
        except (Unsupported, FoundFactory):
            self.path, self.frame, self.block, self.levels, self.statement, self.is_dead = saved
        self.effects, self.skipped = self.effects + 1, True
        for frame, names in self.path.variables.items():  # the step may have changed any list or dict
            if frame is not self.root and isinstance(node, ast.Call):
                names.update({n: Opaque() for n, held in names.items() if n[0] != "<" and _is_mutable(held)})
        return Opaque()


def _is_mutable(value: Value) -> bool:
    return any(isinstance(part, Seq | Map) and part.kind in ("list", "dict") for part in members(value))
