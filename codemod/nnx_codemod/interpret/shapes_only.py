"""Reads the shapes of a class that stays Linen. What would keep it from being converted is just an unknown value here."""

from __future__ import annotations

import ast

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.interpret.machine import FoundFactory
from nnx_codemod.interpret.run import Interpreter, run
from nnx_codemod.interpret.trace.trace import ClassTrace, Context, Environment
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.symbolic.symbols import Value
from nnx_codemod.symbolic.values import Map, Opaque, Seq, members

_KEEP_SHAPES = ("flax.linen.compact", "flax.linen.nowrap", "flax.linen.jit", "flax.linen.remat")


def read_shapes(cls: ModuleClass, context: Context) -> ClassTrace | None:
    """`None` if a transform on `__call__` may give it other shapes than its code shows."""
    found = cls.method("__call__")
    if found and not all(name in _KEEP_SHAPES for name in found[1].decorators(found[0])):
        return None
    try:
        return run(Environment(cls, context), ShapeReader).trace()
    except Unsupported:
        return None


class ShapeReader(Interpreter):
    def evaluate(self, node: ast.expr) -> Value:
        if not isinstance(node, ast.Call | ast.Attribute):
            return super().evaluate(node)
        if isinstance(node, ast.Call) and "parent=None" in map(ast.unparse, node.keywords):
            # A layer that is used through `apply` gives the same shapes as a child.
            keywords = [keyword for keyword in node.keywords if keyword.arg != "parent"]
            node = ast.copy_location(ast.Call(node.func, node.args, keywords), node)
        saved, block = self.at.saved(), self.program.block
        try:
            return super().evaluate(node)
        except (Unsupported, FoundFactory):
            self.at, self.program.block = saved, block
        self.effects += 1
        self.skipped.append(node)
        for frame, names in self.at.path.variables.items():  # the step may have changed any list or dict
            if frame is not self.root and isinstance(node, ast.Call):
                names.update({n: Opaque() for n, held in names.items() if n[0] != "<" and _is_mutable(held)})
        return Opaque()


def _is_mutable(value: Value) -> bool:
    return any(isinstance(part, Seq | Map) and part.kind in ("list", "dict") for part in members(value))
