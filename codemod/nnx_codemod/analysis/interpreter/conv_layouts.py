"""Functions that give `lax.conv_general_dilated` its dimension numbers from a shape, as Flax's own layers have one."""

from __future__ import annotations

import ast

from nnx_codemod.analysis.flows import returned
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.program import With
from nnx_codemod.analysis.symbols import Unknown, Value, integer
from nnx_codemod.analysis.values import Arguments, Function, Opaque, Seq, code_of, with_code
from nnx_codemod.project.index import Definition
from nnx_codemod.rules.arrays.neural import CHANNELS_LAST


def as_layouts(m: Machine, node: ast.Call, value: Value) -> Value | None:
    """`CHANNELS_LAST`, if the call is of a function that puts the channels last for every usual rank."""
    target = m.index.resolve(node.func, m.file) if len(node.args) == 1 and not node.keywords else None
    if not isinstance(target, Definition) or not isinstance(target.node, ast.FunctionDef):
        return None
    results = [getattr(result, "func", result) for result in returned(target.node)]
    if [m.index.external_name(result, target.file) for result in results] != ["jax.lax.ConvDimensionNumbers"]:
        return None
    function = Function(target.node, target.file)
    for rank in (3, 4, 5):
        with m.inside(With(Unknown()).body):
            numbers = m.apply(function, Arguments.of([Seq((Opaque(),) * rank)]), node)
        specs = (getattr(spec, "items", ()) for _, spec in getattr(numbers, "entries", ()))
        starts = [tuple(map(integer, spec[:2])) for spec in specs]
        if starts != [(0, rank - 1), (rank - 1, rank - 2), (0, rank - 1)]:
            return None
    return with_code(CHANNELS_LAST, code_of(value))
