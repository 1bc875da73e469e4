"""The last check before a file's new text is accepted."""

from __future__ import annotations

import ast
import builtins

from nnx_codemod.project.file import File


def undefined_names(file: File) -> dict[str, int]:
    """Names that are read but bound nowhere, each with a line."""
    undefined = {}
    for name, nodes in file.mentions.items():
        if name not in file.scope.bindings and not hasattr(builtins, name):
            for node in nodes:
                if (
                    isinstance(node, ast.Name)
                    and isinstance(node.ctx, ast.Load)
                    and not file.scope_of(node).lookup(name)
                ):
                    undefined[name] = node.lineno
    return undefined
