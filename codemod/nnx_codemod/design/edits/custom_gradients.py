"""Writes `nnx.custom_vjp`, which gets its rules from a statement of its own."""

from __future__ import annotations

import ast

from nnx_codemod.design.edits.edits import Edits, Statement
from nnx_codemod.design.edits.lowering import Lowering
from nnx_codemod.interpret.trace.findings import CustomGradient
from nnx_codemod.interpret.trace.sites import Source
from nnx_codemod.project.names import free_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import FALSE, Library, call, text


def write_custom_gradient(custom: CustomGradient, edits: Edits, lower: Lowering) -> None:
    statement = custom.file.statement_of(custom.node)
    options = {"nondiff_argnums": Source(custom.nondiff_argnums)} if custom.nondiff_argnums else {}
    definition = call(Library("flax.nnx.custom_vjp"), Source(custom.function), **options, graph=FALSE)

    def rules_for(name: str) -> Statement:
        return lower.line(call(f"{name}.defvjp", *map(Source, custom.rules)))

    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=custom.node) if not _rules_read(custom, name):
            edits.replace(custom.node, lower(definition))
            edits.insert(statement, rules_for(name), where="after")
        case _:
            name = _local_name(custom)
            edits.insert(statement, lower.line(f"{name} = ", definition), rules_for(name))
            edits.replace(custom.node, text(name))


def _rules_read(custom: CustomGradient, name: str) -> bool:
    return any(getattr(node, "id", "") == name for rule in custom.rules for node in descendants(rule))


def _local_name(custom: CustomGradient) -> str:
    file = custom.file
    name = f"{custom.function.id}_with_vjp" if isinstance(custom.function, ast.Name) else "with_vjp"
    taken = {node.id for node in descendants(file.scope_of(custom.node).node) if isinstance(node, ast.Name)}
    return free_name(name, taken)
