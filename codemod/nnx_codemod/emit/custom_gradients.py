"""Writes `nnx.custom_vjp`, which gets its rules from a statement of its own."""

from __future__ import annotations

import ast

from nnx_codemod.emit.code import Renderer
from nnx_codemod.emit.output import FileOutput
from nnx_codemod.interpret.trace.findings import CustomGradient
from nnx_codemod.interpret.trace.sites import Source
from nnx_codemod.project.names import free_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import FALSE, Library, Sym, call, text


def write_custom_gradient(custom: CustomGradient, output: FileOutput, render: Renderer) -> None:
    file, edits = custom.file, output.edits
    statement = file.statement_of(custom.node)
    indent = file.indent(statement)
    options = {"nondiff_argnums": Source(custom.nondiff_argnums)} if custom.nondiff_argnums else {}
    definition = call(Library("flax.nnx.custom_vjp"), Source(custom.function), **options, graph=FALSE)

    def line(code: Sym) -> str:
        return output.formatter.statement(render(code), indent)

    def rules_for(name: str) -> Sym:
        return call(f"{name}.defvjp", *map(Source, custom.rules))

    match statement:
        case ast.Assign(targets=[ast.Name(id=name)], value=custom.node) if not _rules_read(custom, name):
            edits.replace(
                custom.node,
                lambda: output.formatter.indented(render(definition), indent).removeprefix(indent),
            )
            edits.insert_after(statement, lambda: line(rules_for(name)))
        case _:
            name = _local_name(custom)
            edits.insert_before(statement, lambda: line(text(f"{name} = ", definition)))
            edits.insert_before(statement, lambda: line(rules_for(name)))
            edits.replace(custom.node, name)


def _rules_read(custom: CustomGradient, name: str) -> bool:
    return any(getattr(node, "id", "") == name for rule in custom.rules for node in descendants(rule))


def _local_name(custom: CustomGradient) -> str:
    file = custom.file
    name = f"{custom.function.id}_with_vjp" if isinstance(custom.function, ast.Name) else "with_vjp"
    taken = {node.id for node in descendants(file.scope_of(custom.node).node) if isinstance(node, ast.Name)}
    return free_name(name, taken)
