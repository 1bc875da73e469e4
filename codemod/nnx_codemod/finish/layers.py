"""Copies the exact layers that a project uses out of `nnx_runtime`, into a module of its own.

`stand_ins.py.txt` adds Linen's functions that NNX lacks, and replaces the parts that serve the adapter.
"""

from __future__ import annotations

import ast
import importlib.util
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import libcst as cst

from nnx_codemod.finish.shelf import DATA, data_source

STEM = "exact_layers"
_OWN = (
    "BatchNorm",
    "GRUCell",
    "GroupNorm",
    "LinenAttention",
    "RNN",
    "SpectralNorm",
    "WeightNorm",
    "normalize",
)
COPIED = {
    *(f"nnx_runtime.{name}" for name in _OWN),
    "flax.linen.merge_param",
    "flax.linen.dot_product_attention",
}


@cache
def _definitions() -> tuple[dict[str, str], dict[str, str]]:
    """The source of each top-level name: the imports, and the rest in order."""
    spec = importlib.util.find_spec("nnx_runtime")  # which does not import it, nor JAX
    assert spec and spec.origin
    paths = [
        *sorted(Path(spec.origin).with_name("layers").glob("*.py")),
        Path(__file__).with_name("stand_ins.py.txt"),
    ]
    imports, definitions = dict[str, str](), dict[str, str]()
    for text in (path.read_text("utf-8") for path in paths):
        for node in ast.parse(text).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
                imports |= {
                    alias.asname or alias.name: f"{origin}import {ast.unparse(alias)}" for alias in node.names
                }
            elif isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Assign):
                name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
                first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
                definitions[name] = "\n".join(text.split("\n")[first - 1 : node.end_lineno])
    return imports, definitions


def layers_module(names: Iterable[str]) -> tuple[cst.Module, dict[str, str]]:
    """The module with these layers and all that they need, and the migration data of its classes."""
    imports, definitions = _definitions()
    needed, data = list(names), {}
    for name in needed:
        tree = ast.parse(definitions.get(name, ""))
        needed += {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - {*needed}
        if tree.body and isinstance(cls := tree.body[0], ast.ClassDef) and (source := data_source(cls)):
            data[name] = source
    lines = sorted(
        {imports[name] for name in needed if name in imports},
        key=lambda s: ("jax" in s or "flax" in s, s[0] == "f", s),
    )
    parts = ['"""Layers and functions that NNX lacks, or computes differently."""', "\n".join(lines)]
    code = "\n\n".join([*parts, *(source for name, source in definitions.items() if name in needed)])
    return cst.parse_module(code).visit(_WithoutData()), data


class _WithoutData(cst.CSTTransformer):
    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef | cst.RemovalSentinel:
        return cst.RemoveFromParent() if updated_node.name.value in DATA else updated_node

    def leave_Assign(
        self, original_node: cst.Assign, updated_node: cst.Assign
    ) -> cst.Assign | cst.RemovalSentinel:
        return (
            cst.RemoveFromParent()
            if getattr(updated_node.targets[0].target, "value", "") in DATA
            else updated_node
        )
