"""Calls like `Other.method(self, x)`, where `Other` is no base. Both classes then run one piece of code."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.linen_names import MODULE_API

if TYPE_CHECKING:
    from nnx_codemod.analysis.classes import Classes, ModuleClass


def find_lenders(cls: ModuleClass, classes: Classes) -> dict[ast.Call, ModuleClass]:
    """Each such call, with the class that defines the method. Empty unless they can all be converted."""
    found: dict[ast.Call, tuple[ast.FunctionDef, ModuleClass]] = {}
    for node in descendants(cls.node):
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr=name), args=[ast.Name(id="self"), *_]):
                other = classes.of(owner, cls.file)
                lent = other.method(name) if other and other not in cls.mro else None
                if lent and not lent[1].reads_only_fields(lent[0]):
                    found[node] = lent
    setups = [method for method, _ in found.values() if method.name == "setup"]
    for call, (method, lender) in found.items():
        is_in_setup = any(node is cls.own_methods.get("setup") for node in cls.file.ancestors(call))
        if (
            lender not in classes.registered
            or is_in_setup != (method.name == "setup")
            or not _means_the_same(method, lender, cls, setups)
        ):
            return {}
    return {call: lender for call, (_, lender) in found.items()}


def _means_the_same(
    method: ast.FunctionDef, lender: ModuleClass, cls: ModuleClass, setups: list[ast.FunctionDef]
) -> bool:
    """Whether it only uses fields of both classes, and what a borrowed `setup` alone assigns."""
    if set(lender.decorators(method)) - {"flax.linen.compact"} or method.name == "__post_init__":
        return False
    own = set().union(*(_assigned(member.node) for member in cls.mro))
    lent = _assigned(setup) - own if (setup := lender.own_methods.get("setup")) in setups and setup else set()
    allowed = (cls.fields.keys() & lender.fields.keys()) | lent | MODULE_API
    uses = (lender.file.parent(n) for n in descendants(method) if getattr(n, "id", "") in ("self", "super"))
    return all(isinstance(use, ast.Attribute) and use.attr in allowed for use in uses)


def _assigned(root: ast.AST) -> set[str]:
    attributes = (node for node in descendants(root) if isinstance(node, ast.Attribute))
    return {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
