"""Arithmetic on symbolic sizes, kept in a normal form so that equal sizes compare equal."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from nnx_codemod.symbolic.availability import is_unknown, leaves
from nnx_codemod.symbolic.symbols import (
    ONE,
    Broadcast,
    Compound,
    Const,
    Op,
    Sym,
    definition_of,
    expanded,
    integer,
    rewrite,
    unalias,
)


@dataclass(frozen=True)
class Widest(Compound):
    """The larger of two sizes that met in an elementwise operation."""

    left: Sym
    right: Sym

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        return broadcast(*parts)


Monomial = tuple[tuple[Sym, int], ...]


@dataclass(frozen=True, eq=False)
class Poly(Sym):
    """A sum of products of sizes. Negative powers are divisions that are known to be exact."""

    terms: tuple[tuple[Monomial, Fraction], ...]

    is_never_none = True

    def _key(self) -> frozenset[tuple[frozenset[tuple[Sym, int]], Fraction]]:
        return frozenset((frozenset(monomial), factor) for monomial, factor in self.terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @property
    def parts(self) -> tuple[Sym, ...]:
        return tuple(atom for monomial, _ in self.terms for atom, _ in monomial)

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        return _rebuilt_poly(self, parts)


_Terms = list[tuple[Monomial, Fraction]]


def _terms(sym: Sym) -> _Terms:
    sym = unalias(sym)
    if isinstance(sym, Poly):
        return list(sym.terms)
    if isinstance(sym, Const) and type(sym.value) is int:
        return [((), Fraction(sym.value))]
    if isinstance(sym, Op) and sym.name == "neg":
        return [(monomial, -factor) for monomial, factor in _terms(sym.args[0])]
    if isinstance(sym, Op) and sym.name in ("+", "-", "*") and not _holds_floats(sym):
        left, right = map(_terms, sym.args)
        if sym.name == "*":
            return _product(left, right)
        return left + [(monomial, factor if sym.name == "+" else -factor) for monomial, factor in right]
    if isinstance(sym, Op) and (value := integer(sym)) is not None:
        return [((), Fraction(value))]
    if isinstance(sym, Op) and sym.name == "//" and (divisor := integer(sym.args[1])):
        terms = _terms(sym.args[0])
        if all(factor % divisor == 0 and all(p > 0 for _, p in monomial) for monomial, factor in terms):
            return [(monomial, factor / divisor) for monomial, factor in terms]
    return [(((sym, 1),), Fraction(1))]


def _holds_floats(op: Op) -> bool:
    return any(isinstance(arg, Const) and type(arg.value) is not int for arg in op.args)


def _product(left: _Terms, right: _Terms) -> _Terms:
    terms = []
    for first, a in left:
        for second, b in right:
            powers = dict(first)
            for atom, power in second:
                powers[atom] = powers.get(atom, 0) + power
            terms.append((tuple((atom, power) for atom, power in powers.items() if power), a * b))
    return terms


def _normal(terms: _Terms) -> Sym:
    merged: dict[frozenset[tuple[Sym, int]], tuple[Monomial, Fraction]] = {}
    for monomial, factor in terms:
        first, total = merged.get(frozenset(monomial), (monomial, Fraction(0)))
        merged[frozenset(monomial)] = (first, total + factor)
    kept = [(monomial, factor) for monomial, factor in merged.values() if factor]
    if not kept:
        return Const(0)
    if len(kept) == 1:
        monomial, factor = kept[0]
        if not monomial and factor.denominator == 1:
            return Const(int(factor))
        if len(monomial) == 1 and monomial[0][1] == 1 and factor == 1:
            return monomial[0][0]
    return Poly(tuple(kept))


def add(*sizes: Sym) -> Sym:
    return _normal([term for size in sizes for term in _terms(size)])


def subtract(left: Sym, right: Sym) -> Sym:
    return add(left, multiply(Const(-1), right))


def multiply(*sizes: Sym) -> Sym:
    terms = _terms(ONE)
    for size in sizes:
        terms = _product(terms, _terms(size))
    return _normal(terms)


def divide_exactly(total: Sym, divisors: Iterable[Sym]) -> Sym:
    """`total` over the product of `divisors`, where JAX would raise if there were a remainder."""
    for divisor in divisors:
        terms = _terms(_normal(_terms(divisor)))
        if _normal(terms) == _normal(_terms(total)):
            total = ONE
            continue
        if len(terms) != 1 or not terms[0][1]:
            terms = [(((_normal(terms), 1),), Fraction(1))]
        monomial, factor = terms[0]
        total = _normal(_product(_terms(total), [(tuple((a, -p) for a, p in monomial), 1 / factor)]))
    return total


def floor_divide(total: Sym, divisor: Sym) -> Sym:
    return total if divisor == ONE else _normal(_terms(Op("//", (total, divisor))))


def at_most(small: Sym, large: Sym) -> bool:
    """Whether `small <= large` for certain, given that every symbol is at least one."""
    slack = Fraction(0)
    bounded: _Terms = []
    for monomial, factor in _terms(subtract(canonical(large), canonical(small))):
        term: _Terms = [((), factor)]
        for atom, power in monomial:
            is_quotient = isinstance(atom, Op) and atom.name == "//"
            if is_quotient and not at_most(Const(0), atom.parts[0]):
                return False
            if is_quotient and power == 1 and factor < 0:  # it is at most the exact one, or else the dividend
                exact = Fraction(1, max(integer(atom.parts[1]) or 1, 1))
                term = _product(term, [(m, f * exact) for m, f in _terms(atom.parts[0])])
            else:
                term = _product(term, [(((atom, power),), Fraction(1))])
        bounded += term
    for monomial, factor in _terms(_normal(bounded)):
        if monomial and factor < 0:
            return False
        if all(power > 0 and not isinstance(atom, Op) for atom, power in monomial):
            slack += factor
    return slack >= 0


def smaller(left: Sym, right: Sym) -> Sym:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else Op("min", (left, right))


def is_negative(size: Sym) -> bool:
    """Whether `size` is written as a negative number, such as `-width` or `-width // 2`."""

    def sign(atom: Sym) -> int:
        return -1 if isinstance(atom, Op) and atom.name == "//" and is_negative(atom.args[0]) else 1

    return all(
        factor * math.prod(sign(a) for a, _ in monomial) < 0 for monomial, factor in _terms(canonical(size))
    )


def has_mixed_signs(size: Sym) -> bool:
    return len({factor < 0 for _, factor in _terms(canonical(size))}) > 1


def nonempty(size: Sym) -> Sym:
    """`n - k` for `n - min(k, n)`, where the size is known not to be zero."""
    for atom in size.parts if isinstance(size, Poly) else ():
        if isinstance(atom, Op) and atom.name == "min" and len(atom.args) == 2:
            bound, total = atom.args
            if size == subtract(total, atom):
                return subtract(total, bound)
    return size


def _rebuilt_poly(poly: Poly, parts: tuple[Sym, ...]) -> Sym:
    atoms = iter(parts)
    terms: _Terms = []
    for monomial, factor in poly.terms:
        powers = [(next(atoms), power) for _, power in monomial]
        term = multiply(*(atom for atom, power in powers for _ in range(power)))
        term = divide_exactly(term, (atom for atom, power in powers for _ in range(-power)))
        terms += [(m, f * factor) for m, f in _terms(term)]
    return _normal(terms)


def canonical(size: Sym) -> Sym:
    """A form for comparing, not for writing: variables are expanded."""

    def plain(part: Sym) -> Sym | None:
        return rewrite(part.preferred, plain) if isinstance(part, Broadcast) else None

    return _normal(_terms(rewrite(expanded(size), plain)))


def simplest(size: Sym) -> Sym:
    """`size`, or its expansion if things cancel there."""
    if not isinstance(size, Poly):
        return size
    other = canonical(size)
    return other if sum(1 for _ in leaves(other)) < len(size.parts) + 1 or is_unknown(size) else size


def same(left: Sym, right: Sym) -> bool:
    return left == right or canonical(left) == canonical(right)


def alternatives(size: Sym) -> list[Sym]:
    size = unalias(size)
    return (
        [*alternatives(size.preferred), *alternatives(size.other)] if isinstance(size, Broadcast) else [size]
    )


def exceeds_one(size: Sym) -> bool:
    return not is_unknown(size) and at_most(Const(2), size)


def broadcast(left: Sym, right: Sym) -> Sym:
    """The size of an axis of an elementwise result. Either side may be one, unless it is seen not to be."""
    if integer(left) == 1 or integer(right) == 1:
        return right if integer(left) == 1 else left
    for first, second in ((left, right), (right, left)):
        if all(any(_may_stand_for(a, b) for a in _candidates(first)) for b in _candidates(second)):
            return first
    return next(filter(exceeds_one, (left, right)), None) or Widest(left, right)


def _may_stand_for(first: Sym, second: Sym) -> bool:
    return any(same(a, b) for a in alternatives(first) for b in alternatives(second))


def _candidates(size: Sym) -> list[Sym]:
    held = definition_of(size)
    return [*_candidates(held.left), *_candidates(held.right)] if isinstance(held, Widest) else [size]
