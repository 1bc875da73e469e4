"""Reads the migration data that an earlier run left in a class."""

from __future__ import annotations

import ast

from nnx_codemod.discover.classes import ModuleClass


def declared(cls: ModuleClass, name: str) -> ast.expr | None:
    found = cls.method("__init__")
    return found[1].own_constants.get(name) if found else None


def table(cls: ModuleClass, name: str) -> dict[str, object]:
    """The entries of one of the dicts, other than those that are functions."""
    node = declared(cls, name)
    pairs = zip(node.keys, node.values) if isinstance(node, ast.Dict) else ()
    return {
        str(key.value): ast.literal_eval(value)
        for key, value in pairs
        if isinstance(key, ast.Constant) and isinstance(value, ast.Constant | ast.Tuple)
    }


def is_by_example(cls: ModuleClass) -> bool:
    return declared(cls, "linen_examples") is not None
