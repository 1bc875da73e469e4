"""A `__post_init__` that changes fields stays a method, so that the adapter can run it too and show the same fields.

Linen runs it again for each copy of a module, so it has to give the same result when repeated.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.flows import Flows
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.linen_names import MODULE_API, stored_name

NAME = "__post_init__"


def keeps_post_init(cls: ModuleClass, flows: Flows) -> bool:
    """The same for all of a family, whose methods call each other."""
    family = flows.classes.family_of(cls)
    owners = {base for member in family for base in member.lineage if NAME in base.own_methods}
    return any(map(changed_fields, family)) and all(_is_plain(owner, flows) for owner in owners)


def changed_fields(cls: ModuleClass) -> set[str]:
    methods = (owner.own_methods[NAME] for owner in cls.lineage if NAME in owner.own_methods)
    return {name for method in methods for name, _ in _stores(method) if name in cls.fields}


def call_of_linens(cls: ModuleClass) -> list[ast.stmt]:
    """The statements of its own method that only call that of `linen.Module`."""
    method = cls.own_methods.get(NAME)
    if method is None or any(NAME in base.own_methods for base in cls.lineage[1:]):
        return []
    statements = (node for node in descendants(method) if isinstance(node, ast.Expr))
    return [node for node in statements if ast.unparse(node) == f"super().{NAME}()"]


def _stores(method: ast.FunctionDef) -> Iterator[tuple[str, ast.AST]]:
    """Each attribute that it sets, with the statement or call."""
    for node in descendants(method):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            for part in descendants(node):
                if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                    yield (part.attr if ast.unparse(part.value) == "self" else ""), node
        elif (
            isinstance(node, ast.Call)
            and ast.unparse(node.func).endswith("setattr__")
            and len(node.args) == 3
        ):
            yield str(getattr(node.args[1], "value", "")), node


def _is_plain(cls: ModuleClass, flows: Flows) -> bool:
    method = cls.own_methods[NAME]
    for name, node in _stores(method):
        steps = (part for part in descendants(node) if isinstance(part, ast.BinOp | ast.UnaryOp))
        is_repeatable = not isinstance(node, ast.AugAssign) and f"self.{name}" not in {
            ast.unparse(part) for step in steps for part in descendants(step)
        }
        if name not in cls.fields or stored_name(name) != name or not is_repeatable:
            return False
    for node in descendants(method):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            if node.attr not in cls.fields or node.attr in MODULE_API or stored_name(node.attr) != node.attr:
                return False
        elif isinstance(node, ast.Call) and cls.index.external_name(node.func, cls.file).startswith(
            ("jax.", "numpy.")
        ):
            return False  # NNX refuses an array in an attribute that first held none
    return not flows.builds_layers(method, cls.file) and "Module." not in ast.unparse(method)
