"""What a function in a field returns for several arguments, judged by those that the project puts there."""

from __future__ import annotations

import ast

from nnx_codemod.analysis import arithmetic
from nnx_codemod.analysis.availability import is_unknown
from nnx_codemod.analysis.flows import UNKNOWN, Held
from nnx_codemod.analysis.geometry import unknown_shape
from nnx_codemod.analysis.interpreter import callables
from nnx_codemod.analysis.interpreter.functions import is_wrapped
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.program import With
from nnx_codemod.analysis.symbols import Input, Unknown, Value
from nnx_codemod.analysis.values import Array, Function, Layer, Opaque, Outside, Seq, Shape, holds
from nnx_codemod.rules import arrays


def result_of_last_call(m: Machine, node: ast.Call) -> Value | None:
    """Each result that all those functions make as wide as one of the arguments."""
    call = m.found.field_calls[-1]
    given = Seq(tuple(call.arguments.values))
    if callables.holds_modules(m, call.field) or call.arguments.is_open or holds(given, Layer, Function):
        return None
    functions = [_function(m, held) for held in callables.field_flow(m, call.field)]
    known = [function for function in functions if function]
    if not known or len(known) < len(functions):
        return None
    probed = Opaque() if m.probing and UNKNOWN not in callables.field_flow(m, call.field) else None
    path, m.path = m.path, m.path.copy()  # what one function shows of ranks need not hold for another
    with m.inside(With(Unknown()).body):
        results = [m.apply(function, call.arguments, node) for function in known]
    m.path = path
    arguments = [a for a in given.items if isinstance(a, Array) or a in m.geometry.arrays]
    result = _common(m, results, [m.geometry.of(argument) for argument in arguments])
    if not holds(result, Array):
        return probed
    m.note(
        "keeps-width",
        f"`self.{call.field}` is taken to keep the sizes that the project's functions keep",
        node,
    )
    return result


def _function(m: Machine, held: Held) -> Value | None:
    if held.kind == "library" and not held.partials and arrays.function_rule(held.name):
        return Outside(held.name)
    if held.kind == "function" and isinstance(held.node, ast.FunctionDef | ast.Lambda) and held.file:
        return (
            None if held.partials or is_wrapped(m, held.node, held.file) else Function(held.node, held.file)
        )
    return None


def _common(m: Machine, results: list[Value], arguments: list[Shape]) -> Value:
    rows = [result.items for result in results if isinstance(result, Seq) and result.is_fixed]
    if len(rows) == len(results) and len(set(map(len, rows))) == 1:
        return Seq(tuple(_common(m, list(column), arguments) for column in zip(*rows)))
    if not all(isinstance(result, Array | Input) for result in results):
        return Opaque()
    shapes = [m.geometry.of(r) if isinstance(r, Array) or r in m.geometry.arrays else () for r in results]
    if all(shape == shapes[0] for shape in shapes) and shapes[0] in arguments:
        return Array(shapes[0])
    for width in (m.geometry.dim(shape, -1) for shape in arguments if shape):
        if not is_unknown(width) and all(arithmetic.same(m.geometry.dim(s, -1), width) for s in shapes):
            return Array((*unknown_shape(), width))
    return Opaque()
