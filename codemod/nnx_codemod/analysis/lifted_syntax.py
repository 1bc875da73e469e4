"""Recognises calls of functions under Linen's lifted transforms."""

import ast

from nnx_codemod.project.file import File
from nnx_codemod.project.index import Index
from nnx_codemod.rules.linen_names import LIFTED_CONTROL_FLOW, LIFTED_GRADIENTS, LIFTS, linen_name


def is_lifted_call(call: ast.Call, file: File, index: Index) -> bool:
    """Whether it is `nn.cond(...)`, `nn.scan(f)(...)` or the like, which the interpreter will judge."""
    callee = call.func
    if linen_name(index.external_name(callee, file)) in LIFTED_CONTROL_FLOW | LIFTED_GRADIENTS:
        return True
    if isinstance(callee, ast.Name) and len(bindings := file.scope_of(callee).lookup(callee.id)) == 1:
        callee = bindings[0].value or callee
    transform = index.external_name(callee.func, file) if isinstance(callee, ast.Call) else ""
    return linen_name(transform) in LIFTS | LIFTED_GRADIENTS
