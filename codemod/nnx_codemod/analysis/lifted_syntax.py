"""Recognises calls of functions under Linen's lifted transforms."""

import ast

from nnx_codemod.project.file import File
from nnx_codemod.project.index import Index
from nnx_codemod.rules.linen_names import LIFTED_CONTROL_FLOW, LIFTS, linen_name


def is_lifted_call(call: ast.Call, file: File, index: Index) -> bool:
    """Whether it is `nn.cond(...)`, `nn.scan(f)(...)` or the like, which the interpreter will judge."""
    callee = call.func
    if linen_name(index.external_name(callee, file)) in LIFTED_CONTROL_FLOW:
        return True
    if isinstance(callee, ast.Name) and len(bindings := file.scope_of(callee).lookup(callee.id)) == 1:
        callee = bindings[0].value or callee
    return isinstance(callee, ast.Call) and linen_name(index.external_name(callee.func, file)) in LIFTS
