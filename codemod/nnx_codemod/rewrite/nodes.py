"""Builds LibCST's nodes from lowered code. Text is parsed as a template, and its holes are filled with nodes."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

import libcst as cst

from nnx_codemod.design.edits.edits import in_f_string
from nnx_codemod.interpret.trace.sites import Source
from nnx_codemod.symbolic.symbols import ATOM, LOOSE, Cond, Const, Op, Sym, Text, text

_BINARY: dict[str, type[cst.BaseBinaryOp]] = {
    "|": cst.BitOr, "^": cst.BitXor, "&": cst.BitAnd, "<<": cst.LeftShift, ">>": cst.RightShift, "+": cst.Add,
    "-": cst.Subtract, "*": cst.Multiply, "/": cst.Divide, "//": cst.FloorDivide, "%": cst.Modulo,
    "@": cst.MatrixMultiply, "**": cst.Power,
}  # fmt: skip
_COMPARISONS: dict[str, type[cst.BaseCompOp]] = {
    "==": cst.Equal, "!=": cst.NotEqual, "<": cst.LessThan, "<=": cst.LessThanEqual, ">": cst.GreaterThan,
    ">=": cst.GreaterThanEqual, "is": cst.Is, "is not": cst.IsNot, "in": cst.In, "not in": cst.NotIn,
}  # fmt: skip
_UNARY: dict[str, type[cst.BaseUnaryOp]] = {
    "not": cst.Not,
    "neg": cst.Minus,
    "pos": cst.Plus,
    "~": cst.BitInvert,
}
#: From the loosest to the tightest.
_LEVELS: tuple[list[type], ...] = (
    [cst.Lambda], [cst.IfExp], [cst.Or], [cst.And], [cst.Not], [cst.Comparison], [cst.BitOr], [cst.BitXor],
    [cst.BitAnd], [cst.LeftShift, cst.RightShift], [cst.Add, cst.Subtract],
    [cst.Multiply, cst.Divide, cst.FloorDivide, cst.Modulo, cst.MatrixMultiply], [cst.Minus, cst.Plus, cst.BitInvert],
    [cst.Power],
)  # fmt: skip
PRECEDENCE: dict[type, int] = {kind: level for level, kinds in enumerate(_LEVELS) for kind in kinds}
#: The parents in which an expression needs no brackets.
_FREE = (
    cst.Arg, cst.Element, cst.DictElement, cst.Index, cst.Slice, cst.Param, cst.Annotation, cst.Lambda, cst.WithItem,
    cst.BaseComp, cst.BaseSmallStatement, cst.BaseCompoundStatement,
)  # fmt: skip
#: Nodes with no code inside them, which a transformer need not enter.
PUNCTUATION = (
    cst.Comma,
    cst.Dot,
    cst.AssignEqual,
    cst.BaseParenthesizableWhitespace,
    cst.TrailingWhitespace,
    cst.EmptyLine,
)
_NO_FILE = cst.Module([])


def code_for(node: cst.CSTNode) -> str:
    return _NO_FILE.code_for_node(node).removesuffix("\n")


def bracketed(node: cst.BaseExpression, level: int = ATOM) -> cst.BaseExpression:
    """`node`, in brackets if it binds less tightly than this."""
    kind = type(getattr(node, "operator", node))
    is_loose = not node.lpar and PRECEDENCE.get(kind, ATOM) < level
    return in_brackets(node) if is_loose else node


def in_brackets(node: cst.BaseExpression) -> cst.BaseExpression:
    return node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def without_brackets(node: cst.BaseExpression) -> cst.BaseExpression:
    """Unless they are part of it, as a tuple's are."""
    return (
        node.with_changes(lpar=(), rpar=()) if type(getattr(node, "operator", node)) in PRECEDENCE else node
    )


class NodeBuilder:
    def __init__(self, source: Callable[[ast.AST], cst.BaseExpression]):
        #: Gives an expression of the file, with its edits.
        self._source = source

    def expression(self, code: Sym, level: int = LOOSE) -> cst.BaseExpression:
        return bracketed(self._expression(code), level)

    def statement(self, code: Sym, *, is_header: bool = False) -> Any:
        return self._filled(text(code, "\n    pass" * is_header), _statement)

    def argument(self, code: Sym) -> cst.Arg:
        return cst.ensure_type(self._filled(text("f(", code, ")"), _expression), cst.Call).args[0]

    def parameter(self, code: Sym) -> cst.Parameters:
        return cst.ensure_type(
            self.statement(text("def f(", code, "):"), is_header=True), cst.FunctionDef
        ).params

    def _expression(self, code: Sym) -> cst.BaseExpression:
        if isinstance(code, Source):
            return self._source(code.node)
        if isinstance(code, Cond):
            test, then = (self.expression(part, PRECEDENCE[cst.Or]) for part in (code.test, code.then))
            return cst.IfExp(test, then, self.expression(code.otherwise, PRECEDENCE[cst.IfExp]))
        if isinstance(code, Op):
            return self._operation(code.name, code.args)
        assert isinstance(code, Text)
        return self._filled(Text(code.pieces), _expression)

    def _operation(self, name: str, args: tuple[Sym, ...]) -> cst.BaseExpression:
        if name == "operand":
            return self.expression(args[0], ATOM)
        if name in _UNARY:
            return cst.UnaryOperation(_UNARY[name](), self.expression(args[0], PRECEDENCE[_UNARY[name]]))
        if name in _COMPARISONS:
            left, right = (self.expression(arg, PRECEDENCE[cst.BitOr]) for arg in args)
            return cst.Comparison(left, [cst.ComparisonTarget(_COMPARISONS[name](), right)])
        operator: Any = {"and": cst.And, "or": cst.Or}.get(name) or _BINARY[name]
        kind, level = cst.BinaryOperation if name in _BINARY else cst.BooleanOperation, PRECEDENCE[operator]
        node = self.expression(args[0], level + (name == "**"))
        for arg in args[1:]:
            node = kind(
                node, operator(), self.expression(arg, PRECEDENCE[cst.Minus] if name == "**" else level + 1)
            )
        return node

    def _filled(self, code: Text, parse: Callable[[str], cst.CSTNode]) -> Any:
        holes: dict[str, cst.BaseExpression] = {}

        def template(piece: str | Sym) -> str:
            match piece:
                case str():
                    return piece
                case Text(pieces=pieces) if piece.precedence == ATOM:
                    return "".join(map(template, pieces))
                case Op(name="formatted", args=(value, Const(value=quote))):
                    return in_f_string(code_for(self.expression(value, PRECEDENCE[cst.Or])), quote)
            name = f"__hole{len(holes)}__"
            holes[name] = self._expression(piece)
            return name

        node = parse(template(code))
        return node.visit(_Filler(holes)) if holes else node


_expression = functools.lru_cache(4096)(cst.parse_expression)
_statement = functools.lru_cache(4096)(cst.parse_statement)


class _Filler(cst.CSTTransformer):
    def __init__(self, holes: dict[str, cst.BaseExpression]):
        self._holes = holes
        self._parents: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._parents.append(node)
        return not isinstance(node, (cst.Name, *PUNCTUATION))

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        self._parents.pop()
        if not isinstance(original_node, cst.Name) or original_node.value not in self._holes:
            return updated_node
        node, parent = self._holes[original_node.value], self._parents[-1] if self._parents else None
        if original_node.lpar:
            return node.with_changes(lpar=original_node.lpar, rpar=original_node.rpar)
        if isinstance(parent, cst.Arg | cst.Element) and not getattr(parent, "star", ""):
            return without_brackets(node)
        is_free = parent is None or isinstance(parent, _FREE) and not getattr(parent, "star", "")
        return node if is_free else bracketed(node)
