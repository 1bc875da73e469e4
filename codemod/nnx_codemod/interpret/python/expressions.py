"""Evaluates expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from nnx_codemod.interpret.linen import dry_run, probes
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python import access, calls, closures, loops, mutation, names
from nnx_codemod.interpret.python.assignment import assign
from nnx_codemod.interpret.python.branches import branch, given, narrowed, over, truth
from nnx_codemod.interpret.python.quoting import argument, composed, literal, quoted_code
from nnx_codemod.interpret.python.sequences import concatenated, spread
from nnx_codemod.interpret.trace.sites import Layer
from nnx_codemod.rules import arrays
from nnx_codemod.symbolic.geometry import is_integer
from nnx_codemod.symbolic.spans import rank_key, unknown_shape
from nnx_codemod.symbolic.symbols import (
    NONE,
    Const,
    Dependence,
    Input,
    Op,
    Query,
    Span,
    Sym,
    Unknown,
    Value,
    all_of,
    any_of,
    constant,
    negated,
    text,
)
from nnx_codemod.symbolic.values import (
    Array,
    Choice,
    Impossible,
    Map,
    Opaque,
    Outside,
    Seq,
    Shape,
    as_sequence,
    code_of,
    holds,
    with_code,
)

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.MatMult: "@", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in",
    ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "~",
}  # fmt: skip


def evaluate(m: Machine, node: ast.expr) -> Value:
    if m.unmodelled and isinstance(node, ast.Call):
        with mutation.changes_repeated(m):
            return _evaluate(m, node)
    return _evaluate(m, node)


def _evaluate(m: Machine, node: ast.expr) -> Value:
    value = _HANDLERS.get(type(node), _unusual)(m, node)
    while m.geometry.pooled:
        _note_pooled(m, node, *m.geometry.pooled.pop())
    if isinstance(node, ast.Attribute) and (changes := m.effects_of.of_reading(node, m.file)):
        mutation.note_changes(m, node, changes, Dependence.NONE)
    if m.is_dry:
        value = dry_run.as_code(m, node, value)
    value = mutation.after_reading(m, node, value)
    if m.probing:
        m.values[node] = value
        if isinstance(node, ast.Name):
            return probes.before_flattening(m, value, node)
    return value


def _note_pooled(m: Machine, node: ast.expr, shape: Shape, lowest: int) -> None:
    root, extra = rank_key(shape)
    if not m.is_dry:
        m.note("assumed-rank", f"what a module returned is taken to have at least {lowest} axes", node)
    if isinstance(root, Query):
        m.inputs.pooled[root.source] = lowest - extra


def test(m: Machine, node: ast.expr) -> Sym:
    """An expression whose truth is all that matters."""
    if isinstance(node, ast.BoolOp):
        tests = [test(m, node.values[0])]
        made = len(m.sites)
        tests += [test(m, value) for value in node.values[1:]]
        if len(m.sites) > made:
            m.refuse("unusual-code", "a layer is built inside a condition", node)
        return (all_of if isinstance(node.op, ast.And) else any_of)(*tests)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return negated(test(m, node.operand))
    return truth(m.evaluate(node))


def _unusual(m: Machine, node: ast.expr) -> Value:
    if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await):
        m.refuse("unusual-code", "the method is a generator or a coroutine", node)
    return quoted_code(m, node) or Opaque()


def _named(m: Machine, node: ast.NamedExpr) -> Value:
    value = m.evaluate(node.value)
    mutation.note_sharing(m, node.target, node.value)
    assign(m, node.target, value)
    return m.locals[node.target.id]


def _sequence(m: Machine, node: ast.Tuple | ast.List) -> Value:
    items: list[Value] = []
    codes: list[Sym | None] = []
    for element in node.elts:
        is_starred = isinstance(element, ast.Starred)
        value = m.evaluate(element.value if isinstance(element, ast.Starred) else element)
        items += spread(m, value) if is_starred else [_as_item(value)]
        code = code_of(value)
        codes.append(
            Op("star", (code,)) if code and is_starred else text(code) if isinstance(code, Span) else code
        )
    kind = "tuple" if isinstance(node, ast.Tuple) else "list"
    known = tuple(code for code in codes if code is not None)
    return Seq(tuple(items), kind, code=Op(kind, known) if len(known) == len(codes) else None)


def _as_item(value: Value) -> Value:
    """Inside a sequence a `Span` means its sizes, so one that is an item itself needs a cover."""
    return text(value) if isinstance(value, Span) else value


def _dict(m: Machine, node: ast.Dict) -> Value:
    entries: dict[Any, Value] = {}
    parts: list[tuple[ast.AST, Value]] = []
    is_open = False
    for key_node, value_node in zip(node.keys, node.values):
        key, value = m.evaluate(key_node) if key_node else None, m.evaluate(value_node)
        parts += [(key_node, key), (value_node, value)] if key_node and key else [(value_node, value)]
        if key is None and isinstance(value, Map):
            entries.update(value.entries)
            is_open |= value.is_open
        elif known := constant(key):
            entries[known.value] = value
            m.entries[id(value)] = argument(m, value_node, value)
        else:
            is_open = True
            m.escape(value)
    return Map(tuple(entries.items()), is_open=is_open, code=composed(m, node, parts))


def _unary(m: Machine, node: ast.UnaryOp) -> Value:
    if isinstance(node.op, ast.Not):
        return test(m, node)
    value = m.evaluate(node.operand)
    if isinstance(value, Const) and isinstance(node.op, ast.USub) and isinstance(value.value, int | float):
        return Const(-value.value, f"-{value.text}" if value.text else "")
    code = code_of(value)
    code = code and Op(OPERATORS[type(node.op)], (code,))
    return code if code and isinstance(value, Sym) else Array(m.geometry.of(value), code=code)


def binary(m: Machine, op: ast.operator | ast.cmpop, left: Value, right: Value) -> Value:
    first, second = code_of(left), code_of(right)
    code = Op(OPERATORS[type(op)], (first, second)) if first and second else None
    left, right = (
        as_sequence((side.code or side) if isinstance(side, Outside) else side) for side in (left, right)
    )
    if code and isinstance(left, Sym) and isinstance(right, Sym):
        return code
    if isinstance(left, Choice) and holds(left, Seq):
        return with_code(over(m, left, lambda option: binary(m, op, option, right)), code)
    if left == NONE or right == NONE or Impossible() in (left, right):
        return code or Impossible()
    if (isinstance(left, Seq) or isinstance(right, Seq)) and not any(
        isinstance(v, Array) for v in (left, right)
    ):
        return with_code(concatenated(m, op, left, right), code)
    if isinstance(left, Map) or isinstance(right, Map) or holds(left, Layer) or holds(right, Layer):
        m.escape(Seq((left, right)))
        return code or Opaque()
    return with_code(arrays.operator(m.geometry, op, left, right), code)


def _operation(m: Machine, node: ast.BinOp) -> Value:
    left, right = m.evaluate(node.left), m.evaluate(node.right)
    if not m.in_setup and any(holds(side, Layer) and side in m.attributes.values() for side in (left, right)):
        m.refuse("unusual-code", "it adds or multiplies lists of layers, which `nnx.List` cannot do", node)
    return binary(m, node.op, left, right)


def _compare(m: Machine, node: ast.Compare) -> Value:
    values = [m.evaluate(operand) for operand in (node.left, *node.comparators)]
    results = [_comparison(m, op, left, right) for op, left, right in zip(node.ops, values, values[1:])]
    return results[0] if len(results) == 1 else all_of(*map(truth, results))


def _comparison(m: Machine, op: ast.cmpop, left: Value, right: Value) -> Value:
    name = OPERATORS[type(op)]
    if name in ("is", "is not", "==", "!=") and right == NONE:
        result = given(m, left)
        return result if name in ("is not", "!=") else negated(result)
    m.escape(Seq(tuple(side for side in (left, right) if isinstance(side, Sym))))
    sides = [as_sequence(left), as_sequence(right)]
    if name in ("==", "!=") and all(isinstance(side, Seq) for side in sides) and not m.is_dry:
        if any(isinstance(side, Seq) and code_of(side) is not None and _is_shape(side) for side in sides):
            result = m.geometry.differs(*map(m.geometry.sizes, sides))
            if not (m.probing and isinstance(result, Unknown)):
                return result if name == "!=" else negated(result)
    if name in ("in", "not in") and isinstance(right, Map) and not right.is_open and (key := constant(left)):
        return Const((right.get(key.value) is not None) == (name == "in"))
    if (isinstance(left, Array) or isinstance(right, Array)) and name not in ("is", "is not", "in", "not in"):
        return binary(m, op, left, right)
    codes = [Query(side, "value") if isinstance(side, Input) else code_of(side) for side in (left, right)]
    if any(isinstance(side, Input) for side in (left, right)) and name in ("<", "<=", ">", ">="):
        return binary(m, op, left, right)
    if codes[0] is None or codes[1] is None:
        return Opaque()
    result = Op(name, (codes[0], codes[1]))
    if any(isinstance(side, Input) for side in (left, right)):
        # A flag, or an array compared elementwise.
        return Array(unknown_shape(), code=Op("flag", (result,)))
    return result


def _is_shape(value: Seq) -> bool:
    return not value.is_fixed or any(
        isinstance(i, Sym) and is_integer(i) and not constant(i) for i in value.items
    )


def _boolean(m: Machine, node: ast.BoolOp) -> Value:
    is_or = isinstance(node.op, ast.Or)

    def rest(position: int) -> Value:
        value = m.evaluate(node.values[position])
        if position == len(node.values) - 1:
            return value
        later: list[Value] = []

        def go_on() -> Value:
            later.append(rest(position + 1))
            return later[0]

        arms = (lambda: narrowed(m, value), go_on)
        result = branch(m, truth(value), *(arms if is_or else arms[::-1]), node)
        first, second = code_of(value), code_of(later[0]) if later else None
        if first is None or second is None or holds(later[0], Layer):
            return result
        return with_code(result, Op("or" if is_or else "and", (first, second)))

    return rest(0)


def _conditional(m: Machine, node: ast.IfExp) -> Value:
    condition = m.values[node.test] = test(m, node.test)
    return branch(m, condition, lambda: m.evaluate(node.body), lambda: m.evaluate(node.orelse), node)


def _lambda(m: Machine, node: ast.Lambda) -> Value:
    return closures.closure(m, node, quoted_code(m, node))


def _slice(m: Machine, node: ast.Slice) -> Value:
    return arrays.Slice(*(m.evaluate(part) if part else None for part in (node.lower, node.upper, node.step)))


_HANDLERS: dict[type[ast.expr], Callable[[Machine, Any], Value]] = {
    ast.Constant: lambda m, node: literal(m.file, node),
    ast.Name: names.name,
    ast.Attribute: access.attribute,
    ast.Subscript: access.subscript,
    ast.Call: calls.call,
    ast.Tuple: _sequence,
    ast.List: _sequence,
    ast.Dict: _dict,
    ast.UnaryOp: _unary,
    ast.BinOp: _operation,
    ast.Compare: _compare,
    ast.BoolOp: _boolean,
    ast.IfExp: _conditional,
    ast.Lambda: _lambda,
    ast.Slice: _slice,
    ast.NamedExpr: _named,
    ast.ListComp: loops.comprehension,
    ast.GeneratorExp: loops.comprehension,
    ast.DictComp: loops.comprehension,
}
