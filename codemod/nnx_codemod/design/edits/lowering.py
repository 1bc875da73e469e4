"""Lowers symbolic expressions to what they look like in one file: text, operators and `Source`."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterable, Mapping
from typing import Any

from nnx_codemod.design.edits.edits import PREFIXES, Statement, sketch
from nnx_codemod.design.edits.output import FileOutput
from nnx_codemod.design.layers.lifting import Rematerialised
from nnx_codemod.interpret.trace.dependencies import settled
from nnx_codemod.interpret.trace.sites import ChildSize, ClassCode, Member, Source
from nnx_codemod.project.linen_names import stored_name
from nnx_codemod.rules.nnx_names import MODES
from nnx_codemod.symbolic.arithmetic import Poly, Widest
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
    text,
)

_ADAPTING = ("NNXToLinen(", "NNXToLinen.of(")
#: The `Op`s that the rewriter knows.
_OPERATORS = {
    *PREFIXES,
    "operand",
    "is not",
    "not in",
    *"or and == != < <= > >= is in | ^ & << >> + - * / // % @ **".split(),
}


def joined(*pieces: str | Sym, precedence: int = ATOM) -> Sym:
    """Lowered pieces as one, in a form in which equal code is equal."""
    flat: list[str | Sym] = []
    for piece in pieces:
        is_plain = isinstance(piece, Text) and piece.precedence == ATOM
        for part in piece.pieces if isinstance(piece, Text) and is_plain else [piece]:
            if isinstance(part, str) and flat and isinstance(flat[-1], str):
                flat[-1] += part
            elif part != "":
                flat.append(part)
    return flat[0] if len(flat) == 1 and isinstance(flat[0], Sym) else Text(tuple(flat), precedence)


def listed(items: Iterable[str | Sym]) -> Sym:
    return joined(*[piece for item in items for piece in (", ", item)][1:])


class Lowering:
    """For what means the same everywhere in a file. Subclasses add variables, and attributes of `self`."""

    def __init__(self, output: FileOutput, anchor: ast.stmt, members: Mapping[Member, str] | None = None):
        self.output = output
        #: The class or statement that the code goes into.
        self.anchor = anchor
        self.members = members or {}

    def line(self, *pieces: str | Sym, **options: Any) -> Statement:
        return Statement(self(Text(pieces)), **options)

    def name(self, spelling: str) -> Sym:
        """A name from outside the class."""
        return text(spelling)

    def in_place(self, sym: Sym) -> Sym:
        """What is written where `sym` stands."""
        return settled(sym)

    def inverse(self, test: Sym) -> Sym | None:
        """A better way to write `not test`, if there is one."""
        return text(f"self.{self.members[test]}") if isinstance(test, Member) and self.is_mode(test) else None

    def is_mode(self, sym: Member) -> bool:
        """Whether it is a flag that is stored as its opposite, under the name that `eval()` sets."""
        return sym.kind == "flag" and self.members[sym] in MODES

    def __call__(self, sym: Sym) -> Sym:
        output = self.output
        match sym := settled(sym):
            case Const(value=value):
                code = sym.text or (output.style.string(value) if isinstance(value, str) else repr(value))
                return Text(("..." if value is ... else code,), LOOSE if code[0] == "-" else ATOM)
            case Text():
                return self._text(sym)
            case Op():
                return self._operation(sym)
            case Poly():
                return self._polynomial(sym)
            case Cond():
                return self._conditional(sym)
            case Field():
                return text(f"self.{stored_name(sym.name)}")
            case Member():
                attribute = text(f"self.{self.members[sym]}")
                return Op("not", (attribute,)) if self.is_mode(sym) else attribute
            case Global():
                return self.name(output.spell_global(sym, self.anchor))
            case Library():
                return self.name(output.spell(sym.name, self.anchor))
            case ClassCode():
                spelling = self(sym.spelling)
                return joined(f"{output.adapter}.of(", spelling, ")") if output.is_nnx(sym.cls) else spelling
            case Rematerialised():
                options = [(name, self(code)) for name, code in sym.options]
                return text(output.helpers.rematerialised(sym.cls, self(sym.base), options, self.anchor))
            case Axis():
                return joined(self(sym.base), f"[{sym.index}]")
            case Span():
                return joined(
                    self(sym.base), f"[{sym.front or ''}:{-sym.back or ''}]" * bool(sym.front or sym.back)
                )
            case ChildSize():
                names = set(map(output.attribute_for, (sym.output_size, *sym.others)))
                if len(names) > 1:
                    message = (
                        f"the classes that `{sym.site.label}` may be keep their width under different names"
                    )
                    raise sym.site.problem("name-clash", message)
                return joined(self(sym.ref), f".{names.pop()}")
            case Widest():
                sizes = list(dict.fromkeys(map(self, self._widths(sym))))
                return joined("max(", listed(sizes), ")") if len(sizes) > 1 else sizes[0]
            case DuringInit():
                return text(str(sym.answer))
            case Source(node=ast.Starred(value=inner)):
                return joined("*", Source(inner))
            case Source(node=ast.keyword(arg=keyword, value=inner)):
                return joined(f"{keyword}=" if keyword else "**", Source(inner))
            case Source():
                return sym
        raise ValueError(f"cannot write {sym}")

    def _widths(self, sym: Sym) -> list[Sym]:
        sym = self.in_place(sym)
        return [*self._widths(sym.left), *self._widths(sym.right)] if isinstance(sym, Widest) else [sym]

    def _text(self, sym: Text) -> Sym:
        pieces = [p for p in sym.pieces if p != "" and not (isinstance(p, Op) and p.name == "needs")]
        for position, piece in enumerate(pieces):
            if isinstance(piece, str):
                continue
            after, *later = [*pieces[position + 1 :], "", ""]
            before = pieces[max(position - 2, 0) : position]
            if not isinstance(cls := settled(piece), ClassCode) or not isinstance(after, str):
                pieces[position] = self(piece)
            elif after.startswith(".") or "".join(map(sketch, before)).rstrip().endswith(_ADAPTING):
                pieces[position] = self(cls.spelling)
            elif after.startswith("(") and self.output.is_nnx(cls.cls):
                is_empty = after[1:].lstrip().startswith(")") or (after == "(" and later[0] == ")")
                pieces[position] = joined(f"{self.output.adapter}(", self(cls.spelling))
                pieces[position + 1] = after[1:] if is_empty else f", {after[1:]}"
            else:
                pieces[position] = self(piece)
        return (
            pieces[0]
            if len(pieces) == 1 and isinstance(pieces[0], Sym)
            else joined(*pieces, precedence=sym.precedence)
        )

    def _conditional(self, sym: Cond) -> Sym:
        if known := constant(sym.test):
            return self(sym.then if known.value else sym.otherwise)
        then, otherwise = self(sym.then), self(sym.otherwise)
        if then == otherwise:
            return then
        tests, rest = [sym.test], self.in_place(sym.otherwise)
        while isinstance(rest, Cond) and self(rest.then) == then:
            tests.append(rest.test)
            rest = self.in_place(rest.otherwise)
        if len(tests) > 1:
            return self._conditional(Cond(any_of(*tests), sym.then, rest))
        test = self(sym.test)
        is_idle = otherwise == text("None") and test == Op("is not", (then, otherwise))
        return then if is_idle else Cond(test, then, otherwise)

    def _operation(self, sym: Op) -> Sym:
        name, args = sym.name, sym.args
        if name in ("maybe", "flag"):
            return self(args[0])
        if name == "not" and (inverse := self.inverse(settled(args[0]))):
            return self(inverse)
        if name == "formatted":
            return Op(name, (self(args[0]), args[1]))
        if name == "needs":
            return text()
        if name in ("tuple", "list"):
            items = listed(joined("*" * isinstance(settled(item), Span), self(item)) for item in args)
            return (
                joined("[", items, "]") if name == "list" else joined("(", items, "," * (len(args) == 1), ")")
            )
        parts = tuple(map(self, args))
        if name in _OPERATORS:
            return Op(name, parts)
        if name == "[]":
            return joined(parts[0], "[", parts[1], "]")
        if name in ("star", "arguments"):
            return joined("*" * (name == "star"), listed(parts))
        return joined(
            self(Library("math.prod")) if name == "prod" else self.name(name), "(", listed(parts), ")"
        )

    def _polynomial(self, poly: Poly) -> Sym:
        """Over one denominator, since only the whole is known to divide exactly."""
        number = math.lcm(*(factor.denominator for _, factor in poly.terms))
        below: dict[Sym, int] = {}
        for monomial, _ in poly.terms:
            below |= {atom: max(-power, below.get(atom, 0)) for atom, power in monomial if power < 0}
        total: Sym | None = None
        for monomial, factor in sorted(poly.terms, key=lambda term: (term[1] < 0, not term[0])):
            powers = dict(monomial)
            powers |= {atom: powers.get(atom, 0) + power for atom, power in below.items()}
            term = self._product(powers, int(abs(factor * number)))
            if total is None:
                total = Op("neg", (term,)) if factor < 0 else term
            else:
                total = Op("-" if factor < 0 else "+", (total, term))
        assert total is not None
        return Op("//", (total, self._product(below, number))) if below or number != 1 else total

    def _product(self, powers: dict[Sym, int], factor: int) -> Sym:
        atoms = [self(atom) for atom, power in powers.items() for _ in range(power)]
        factors = [text(str(factor))] * (factor != 1 or not atoms) + atoms
        return Op("*", tuple(Op("operand", (each,)) for each in factors)) if len(factors) > 1 else factors[0]
