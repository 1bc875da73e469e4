"""Writes the functions that `setup` stored as methods."""

from __future__ import annotations

import ast
import re

from nnx_codemod.design.plan import ClassPlan
from nnx_codemod.emit.code import Renderer
from nnx_codemod.emit.output import FileOutput


def write_as_methods(plan: ClassPlan, output: FileOutput) -> None:
    for name, code in plan.constructor.stored_functions.methods.items():
        method = _method(name.removeprefix("self."), Renderer(output, plan.cls.node)(code), output)
        output.edits.insert_after(plan.cls.own_methods["setup"], "\n" + method)


def _method(name: str, code: str, output: FileOutput) -> str:
    unit = output.formatter.unit
    if code.startswith("def "):
        return re.sub(r"def \w+\((\s*)", rf"def {name}(\1self, ", code, count=1).replace("self, )", "self)")
    header = f"@property\ndef {name}(self):"
    if isinstance(function := ast.parse(f"({code})", mode="eval").body, ast.Lambda):
        header = f"def {name}({', '.join(filter(None, ['self', ast.unparse(function.args)]))}):"
        code = f"({ast.get_source_segment(f'({code})', function.body)})"
        code = code if "\n" in code else code[1:-1]
    return (
        f"{header}\n{output.formatter.indented(output.formatter.statement(f'return {code}', unit * 2), unit)}"
    )
