"""How the analysis gives up."""

from __future__ import annotations

import ast
import traceback

from nnx_codemod.project.file import File
from nnx_codemod.project.outcomes import Reason


def reason(code: str, message: str, node: ast.AST, file: File) -> Reason:
    return Reason(file.path, getattr(node, "lineno", 1), code, message)


def quoted(node: ast.AST) -> str:
    """Code for a message: on one line, and short."""
    code = " ".join(ast.unparse(node).split())
    return f"`{code if len(code) <= 60 else code[:57] + '...'}`"


class Unsupported(Exception):
    """The class has to stay Linen."""

    def __init__(self, code: str, message: str, node: ast.AST, file: File):
        super().__init__(message)
        self.reason = reason(code, message, node, file)


def internal_error(error: Exception, node: ast.AST, file: File) -> Reason:
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = f"{type(error).__name__}: {error} (in {place.name}, line {place.lineno})"
    return reason("internal-error", message, node, file)
