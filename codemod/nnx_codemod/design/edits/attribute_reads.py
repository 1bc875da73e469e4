"""How a method now reads a renamed field, or a parameter from `setup`."""

from __future__ import annotations

import ast

from nnx_codemod.design.edits.output import FileOutput
from nnx_codemod.design.plan import ClassPlan
from nnx_codemod.interpret.trace.sites import Weight
from nnx_codemod.project.linen_names import stored_name
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.symbolic.values import Each, Seq, holds, members, options


def new_read(node: ast.Attribute, related: list[ClassPlan], output: FileOutput) -> str | None:
    return renamed_read(node, related) or _weight_read(node, related, output)


def renamed_read(node: ast.Attribute, related: list[ClassPlan]) -> str | None:
    if stored_name(node.attr) != node.attr and any(node.attr in plan.cls.fields for plan in related):
        return f"self.{stored_name(node.attr)}"
    return None


def _weight_read(node: ast.Attribute, related: list[ClassPlan], output: FileOutput) -> str | None:
    """A parameter from `setup` is an `nnx.Param` now, which has to be unwrapped."""
    values = [
        value
        for plan in related
        if (value := plan.constructor.attributes.get(f"self.{node.attr}")) and holds(value, Weight)
    ]
    file = output.file
    parent, code = file.parent(node), f"self.{node.attr}"
    if not values or (isinstance(parent, ast.Compare) and isinstance(parent.ops[0], ast.Is | ast.IsNot)):
        return None
    seen = [value for plan in related for value in plan.methods.weight_reads.get(node, ())]
    kinds = [option for value in seen or values for option in options(value)]
    if len({type(kind) for kind in kinds if holds(kind, Weight)}) > 1:
        raise Unsupported("unusual-code", f"`{code}` may be one parameter or several", node, file)
    if not any(holds(kind, Weight) for kind in kinds):
        return None
    readers = (part.site.given.reader for kind in kinds for part in members(kind) if isinstance(part, Weight))
    reader = min(readers)  # `get_value` suits any value
    if any(isinstance(kind, Seq) and kind.kind != "dict" for kind in kinds):
        if not all(isinstance(m, Weight | Each) or m is kind for kind in kinds for m in members(kind)):
            raise Unsupported("unusual-code", f"`{code}` mixes parameters with other things", node, file)
        return f"[weight{reader} for weight in {code}]"
    if any(holds(kind, Weight) and not isinstance(kind, Weight) for kind in kinds):
        return f"{{name: weight{reader} for name, weight in {code}.items()}}"
    if isinstance(parent, ast.Subscript) and parent.value is node:
        return None
    return (
        code + reader
        if all(isinstance(kind, Weight) for kind in kinds)
        else f"({code}{reader} if isinstance({code}, {output.imports.spell('flax.nnx.Param')}) else {code})"
    )
