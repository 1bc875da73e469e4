"""Writes symbolic expressions as Python."""

from __future__ import annotations

import ast
import math
import re
from fractions import Fraction
from typing import TYPE_CHECKING

from nnx_codemod.design.layers.lifting import Rematerialised
from nnx_codemod.interpret.linen.module_api import INDENT
from nnx_codemod.interpret.trace.dependencies import settled
from nnx_codemod.interpret.trace.sites import ChildSize, ClassCode, Member, Source
from nnx_codemod.project.linen_names import stored_name
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.symbolic.arithmetic import Monomial, Poly, Widest
from nnx_codemod.symbolic.symbols import (
    ATOM,
    LOOSE,
    Axis,
    Cond,
    Const,
    DuringInit,
    Field,
    Global,
    Library,
    Op,
    Span,
    Sym,
    Text,
    any_of,
    constant,
)

if TYPE_CHECKING:
    from nnx_codemod.emit.output import FileOutput

_LEVELS = (
    "if",
    "or",
    "and",
    "not",
    "== != < <= > >= is in",
    "|",
    "^",
    "&",
    "<< >>",
    "+ -",
    "* / // % @",
    "neg pos ~",
    "**",
)
PRECEDENCE = {name: level for level, names in enumerate(_LEVELS, 1) for name in names.split()}
PRECEDENCE |= {"is not": PRECEDENCE["is"], "not in": PRECEDENCE["in"]}
_FUNCTIONS = {"prod": "math.prod"}
_PREFIXES = {"not": "not ", "neg": "-", "pos": "+", "~": "~"}
_OPENS = re.compile(r"([(\[{,:]|[^=!<>]=|^=|\breturn|\braise)(\s|#[^\n]*\n)*$")
_ADAPTS = re.compile(r"\bNNXToLinen(\.of)?\(\s*$")
_CLOSES = re.compile(r"\s*([)\]},#]|$|for\s)|[ \t]*\n|:")

_LOOSE_NODES = (ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.UnaryOp, ast.Lambda)

Rendered = tuple[str, int]


class Renderer:
    """Writes what means the same everywhere in a file. Subclasses add variables, and attributes of `self`."""

    def __init__(self, output: FileOutput, anchor: ast.stmt):
        self.output = output
        #: The class that the code goes into.
        self.anchor = anchor

    def __call__(self, sym: Sym, at_least: int = LOOSE) -> str:
        code, precedence = self.render(settled(sym))
        return code if precedence >= at_least else f"({code})"

    def name(self, spelling: str) -> str:
        """A name from outside the class."""
        return spelling

    def member(self, member: Member) -> str:
        raise NotImplementedError

    def render(self, sym: Sym) -> Rendered:
        if isinstance(sym, Const):
            return self._constant(sym)
        if isinstance(sym, Text):
            return self._text(sym)
        if isinstance(sym, Op):
            return self._operation(sym)
        if isinstance(sym, Poly):
            return self._polynomial(sym)
        if isinstance(sym, Cond):
            return self._conditional(sym)
        is_loose = isinstance(sym, Source) and isinstance(sym.node, _LOOSE_NODES)
        return self._atom(sym), LOOSE if is_loose else ATOM

    def _atom(self, sym: Sym) -> str:
        output = self.output
        if isinstance(sym, Field):
            return f"self.{stored_name(sym.name)}"
        if isinstance(sym, Global):
            return self.name(output.spell_global(sym, self.anchor))
        if isinstance(sym, Library):
            return self.name(output.spell(sym.name, self.anchor))
        if isinstance(sym, ClassCode):
            spelling = self(sym.spelling)
            return f"{output.adapter}.of({spelling})" if output.is_nnx(sym.cls) else spelling
        if isinstance(sym, Rematerialised):
            return output.helpers.rematerialised(sym, self.anchor)
        if isinstance(sym, Axis):
            return f"{self(sym.base, ATOM)}[{sym.index}]"
        if isinstance(sym, Span):
            return self(sym.base, ATOM) + (
                f"[{sym.front or ''}:{-sym.back or ''}]" if sym.front or sym.back else ""
            )
        if isinstance(sym, ChildSize):
            if any(other.attribute != sym.output_size.attribute for other in sym.others):
                message = f"the classes that `{sym.site.label}` may be keep their width under different names"
                raise Unsupported("name-clash", message, sym.site.at.anchor, sym.site.at.anchor_frame.file)
            return f"{self(sym.ref, ATOM)}.{sym.output_size.attribute}"
        if isinstance(sym, Source):
            code = output.edits.text_of(sym.node)
            code = output.formatter.dedented(code, output.file.indent(output.file.statement_of(sym.node)))
            is_bare = isinstance(sym.node, ast.Tuple | ast.GeneratorExp) and code[0] != "("
            return f"({code})" if is_bare else code
        if isinstance(sym, Widest):
            sizes = dict.fromkeys(map(self, self._widths(sym)))
            return f"max({', '.join(sizes)})" if len(sizes) > 1 else self(sym.left, ATOM)
        if isinstance(sym, DuringInit):
            return str(sym.answer)
        if isinstance(sym, Member):
            return f"self.{self.member(sym)}"
        raise ValueError(f"cannot write {sym}")

    def _widths(self, sym: Sym) -> list[Sym]:
        sym = self.in_place(sym)
        return [*self._widths(sym.left), *self._widths(sym.right)] if isinstance(sym, Widest) else [sym]

    def _constant(self, sym: Const) -> Rendered:
        if sym.text:
            code = sym.text
        elif isinstance(sym.value, str):
            code = self.output.formatter.string(sym.value)
        else:
            code = "..." if sym.value is ... else repr(sym.value)
        return code, (
            PRECEDENCE["neg"]
            if isinstance(sym.value, int | float) and not isinstance(sym.value, bool) and code[0] == "-"
            else ATOM
        )

    def _text(self, sym: Text) -> Rendered:
        pieces = [
            piece
            for piece in sym.pieces
            if piece != "" and not (isinstance(piece, Op) and piece.name == "needs")
        ]
        if len(pieces) == 1 and isinstance(pieces[0], Sym):
            return self.render(settled(pieces[0]))
        code = ""
        for position, piece in enumerate(pieces):
            if isinstance(piece, str):
                code += piece.replace(INDENT, self.output.formatter.unit)
                continue
            after = pieces[position + 1] if position + 1 < len(pieces) else ""
            if isinstance(cls := settled(piece), ClassCode) and isinstance(after, str):
                if after.startswith(".") or _ADAPTS.search(code[-200:]):
                    piece = cls.spelling
                elif after.startswith("(") and self.output.is_nnx(cls.cls):
                    code += f"{self.output.adapter}({self(cls.spelling)}"
                    is_empty = after[1:].lstrip().startswith(")") or (
                        after == "(" and pieces[position + 2] == ")"
                    )
                    pieces[position + 1] = after[1:] if is_empty else f", {after[1:]}"
                    continue
            is_free = (
                (not code or _OPENS.search(code[-200:]))
                and isinstance(after, str)
                and (_CLOSES.match(after) or after.startswith(" = "))
            )
            code += self(piece, LOOSE if is_free else ATOM)
        return code, sym.precedence

    def _conditional(self, sym: Cond) -> Rendered:
        if known := constant(sym.test):
            return self.render(settled(sym.then if known.value else sym.otherwise))
        level = PRECEDENCE["if"]
        then, otherwise = self(sym.then, level + 1), self(sym.otherwise, level)
        if then == otherwise:
            return self.render(settled(sym.then))
        tests, rest = [sym.test], self.in_place(sym.otherwise)
        while isinstance(rest, Cond) and self(rest.then, level + 1) == then:
            tests.append(rest.test)
            rest = self.in_place(rest.otherwise)
        if len(tests) > 1:
            return self._conditional(Cond(any_of(*tests), sym.then, rest))
        test = self(sym.test, level + 1)
        if otherwise == "None" and test == f"{then} is not None":
            return self.render(settled(sym.then))
        return f"{then} if {test} else {otherwise}", level

    def _items(self, items: tuple[Sym, ...]) -> str:
        return ", ".join(
            f"*{self(item)}" if isinstance(settled(item), Span) else self(item) for item in items
        )

    def _operation(self, sym: Op) -> Rendered:
        name, args = sym.name, sym.args
        if name in ("maybe", "flag"):
            return self.render(settled(args[0]))
        if name == "not" and isinstance(inner := self.inverse(settled(args[0])), Sym):
            return self.render(inner)
        if name in _PREFIXES:
            return _PREFIXES[name] + self(args[0], PRECEDENCE[name]), PRECEDENCE[name]
        if name in PRECEDENCE:
            level = PRECEDENCE[name]
            first = level + 1 if name == "**" or level == PRECEDENCE["=="] else level
            rest = PRECEDENCE["neg"] if name == "**" else level + 1
            return f" {name} ".join(self(arg, rest if i else first) for i, arg in enumerate(args)), level
        return self._bracketed(name, args), ATOM

    def in_place(self, sym: Sym) -> Sym:
        """What is written where `sym` stands."""
        return settled(sym)

    def inverse(self, test: Sym) -> Sym | None:
        """A better way to write `not test`, if there is one."""
        return None

    def _bracketed(self, name: str, args: tuple[Sym, ...]) -> str:
        if name == "[]":
            return f"{self(args[0], ATOM)}[{self(args[1])}]"
        if name == "operand":
            return self(args[0], ATOM)
        if name == "formatted":  # before Python 3.12, an f-string cannot hold its own quote
            code, quote = self(args[0], PRECEDENCE["or"]), getattr(args[1], "value", "")
            other = "'" if quote == '"' else '"'
            return code if other in code else code.replace(quote, other)
        if name == "tuple":
            return f"({self._items(args)}{',' * (len(args) == 1)})"
        if name in ("list", "arguments"):
            return f"[{self._items(args)}]" if name == "list" else ", ".join(map(self, args))
        if name in ("star", "needs"):
            return f"*{self(args[0], PRECEDENCE['|'])}" if name == "star" else ""
        function = self(Library(_FUNCTIONS[name])) if name in _FUNCTIONS else self.name(name)
        return f"{function}({', '.join(map(self, args))})"

    def _polynomial(self, poly: Poly) -> Rendered:
        """Over one denominator, since only the whole is known to divide exactly."""
        number = math.lcm(*(factor.denominator for _, factor in poly.terms))
        below: dict[Sym, int] = {}
        for monomial, _ in poly.terms:
            below |= {atom: max(-power, below.get(atom, 0)) for atom, power in monomial if power < 0}
        code, level = "", ATOM
        for monomial, factor in sorted(poly.terms, key=lambda term: (term[1] < 0, not term[0])):
            powers = dict(monomial)
            powers |= {atom: powers.get(atom, 0) + power for atom, power in below.items()}
            term, level = self._product(tuple(powers.items()), abs(factor * number))
            if code or factor < 0:
                sign = "-" if factor < 0 else "+"
                term = f"({term})" if level <= PRECEDENCE["+"] else term
                code, level = f"{code} {sign} {term}" if code else f"-{term}", PRECEDENCE["+"]
            else:
                code = term if level >= PRECEDENCE["+"] else f"({term})"
        if not below and number == 1:
            return code, level
        divisor, inner = self._product(tuple(below.items()), Fraction(number))
        code = code if level >= PRECEDENCE["*"] else f"({code})"
        return f"{code} // {divisor if inner > PRECEDENCE['*'] else f'({divisor})'}", PRECEDENCE["//"]

    def _product(self, monomial: Monomial, factor: Fraction) -> Rendered:
        atoms = [atom for atom, power in monomial for _ in range(power)]
        factors: list[Sym] = [Const(int(factor))] * (factor != 1 or not atoms) + atoms
        if len(factors) == 1:
            return self.render(settled(factors[0]))
        return " * ".join(self(atom, PRECEDENCE["*"] + 1) for atom in factors), PRECEDENCE["*"]
