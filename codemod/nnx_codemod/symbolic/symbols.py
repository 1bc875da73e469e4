"""Symbolic expressions: Python that `__init__` could evaluate, or a note of why it could not."""

from __future__ import annotations

import builtins
import dataclasses
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from nnx_codemod.project.file import File


class Value:
    """What is known of a Python value."""

    @property
    def contents(self) -> tuple[Value, ...]:
        """The values that it holds, or may be."""
        return ()


class Sym(Value):
    is_never_none = False

    @property
    def parts(self) -> tuple[Sym, ...]:
        return ()

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        return self


@dataclass(frozen=True)
class Const(Sym):
    value: Any
    #: The author's spelling, such as `1e-5`.
    text: str = field(default="", compare=False)


NONE, TRUE, FALSE = Const(None), Const(True), Const(False)
ONE = Const(1)


@dataclass(eq=False)
class Unknown(Sym):
    """Not available in `__init__`. It equals itself, so an unknown batch size still cancels."""

    why: str = "its size cannot be worked out"


@dataclass(eq=False)
class SizeOrOne(Unknown):
    """The last size after a new axis that may or may not have become the last."""

    size: Sym | None = None


@dataclass(eq=False)
class Var(Sym):
    """One assignment to a variable of `__init__`."""

    name: str
    #: What it equals, where that is one expression.
    definition: Sym | None = None
    #: Set when the variable proves unnecessary, as for a size that a loop leaves unchanged.
    alias: Sym | None = None
    #: Whether the name is ours, so that it may be changed or the variable inlined.
    generated: bool = False

    def __repr__(self) -> str:
        return f"Var({self.name})"


@dataclass(frozen=True)
class Field(Sym):
    name: str
    is_integer: bool = field(default=False, compare=False)
    is_one_by_default: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Global(Sym):
    """A name from outside the class: of the file, of an enclosing function, or built in."""

    name: str
    file: File
    is_integer: bool = field(default=False, compare=False)

    @property
    def is_built_in(self) -> bool:
        return hasattr(builtins, self.name) and self.name not in self.file.scope.bindings


@dataclass(frozen=True)
class Library(Sym):
    """A dotted name such as `flax.nnx.relu`, imported on demand."""

    name: str
    is_never_none = True


#: In place of a method's name, marks the `Input` that stands for the result of calling a field.
FIELD_CALL = "<field>"


@dataclass(frozen=True)
class Input(Value):
    """An argument of a method, or a part of one: `path` holds `["key"]`, `[0]` and `.name` steps."""

    method: str
    name: str
    path: tuple[tuple[str, Any], ...] = ()

    def step(self, kind: str, key: Any) -> Input:
        return Input(self.method, self.name, (*self.path, (kind, key)))

    def __str__(self) -> str:
        return self.name + "".join(f".{key}" if kind == "." else f"[{key!r}]" for kind, key in self.path)


@dataclass(frozen=True)
class Query(Sym):
    """A fact about an input, which `__init__` can only get as a new argument."""

    source: Input
    #: `shape`, `given` (is not None), `value`, `len`, `dtype`, or `example` for the input itself.
    kind: str


class Compound(Sym):
    """A dataclass whose `Sym` fields are its parts."""

    @property
    def parts(self) -> tuple[Sym, ...]:
        return tuple(value for value in vars(self).values() if isinstance(value, Sym))

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        names = [name for name, value in vars(self).items() if isinstance(value, Sym)]
        return dataclasses.replace(self, **dict(zip(names, parts)))  # type: ignore[type-var]


@dataclass(frozen=True)
class Axis(Compound):
    """`base[index]`, where `base` is a shape."""

    base: Sym
    index: int


@dataclass(frozen=True)
class Span(Compound):
    """The shape `base` without its first `front` and last `back` axes. In a shape it stands for all those axes."""

    base: Sym
    front: int = 0
    back: int = 0


@dataclass(frozen=True)
class Resized(Compound):
    """A size or shape that equals `base` unless `when` holds, and is otherwise unknown. The rank is the same."""

    base: Sym
    when: Sym
    #: Tells the results of different operations apart.
    step: object = field(default_factory=object, repr=False)

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        return parts[0] if constant(parts[1]) == FALSE else Resized(parts[0], parts[1], self.step)


@dataclass(frozen=True)
class Broadcast(Compound):
    """One size, as arithmetic gives it and as a probe does."""

    preferred: Sym
    other: Sym


class Dependence(IntEnum):
    """How much of the example inputs decides a value."""

    NONE = 0
    #: Their shapes, dtypes and structure, which a model is built for.
    FORM = 1
    VALUE = 2


@dataclass(frozen=True)
class Example(Compound):
    """Code that the dry run computes from the example inputs. Nothing else is known of its value."""

    code: Sym
    level: Dependence


@dataclass(frozen=True)
class DuringInit(Sym):
    """A test that a call decides, with the answer that it had in Linen's `init`."""

    answer: bool
    #: Tells different tests apart.
    question: object = field(default_factory=object, repr=False)


@dataclass(frozen=True)
class Cond(Compound):
    test: Sym
    then: Sym
    otherwise: Sym

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        return cond(*parts)


@dataclass(frozen=True)
class Op(Sym):
    """A Python operator, or `[]`, `tuple`, `list`, `arguments`, `len`, `prod`, `sum`, `max` or `min`.

    Some more mark their argument. `maybe` is a test that holds whenever the real one does, and perhaps more often.
    `flag` is a test that only a call can decide. `weight` is a parameter's value, which training changes.
    `formatted` stands in an f-string with the given quote, and `operand` gets brackets if it needs them.
    `when` is a statement under a test. `needs` is not written, but its arguments must be computed first.
    """

    name: str
    args: tuple[Sym, ...]

    @property
    def parts(self) -> tuple[Sym, ...]:
        return self.args

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        return Op(self.name, parts)


#: Precedences that `Text` can have; operators have theirs in `rewrite.nodes`.
ATOM, LOOSE = 100, 0


@dataclass(frozen=True)
class Text(Sym):
    """Source text with symbolic holes."""

    pieces: tuple[str | Sym, ...]
    precedence: int = ATOM

    @property
    def parts(self) -> tuple[Sym, ...]:
        return tuple(piece for piece in self.pieces if isinstance(piece, Sym))

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        new = iter(parts)
        return Text(tuple(next(new) if isinstance(p, Sym) else p for p in self.pieces), self.precedence)


def text(*pieces: str | Sym) -> Text:
    return Text(pieces)


SELF = Text(("self",))
RNGS = Text(("rngs",))


def call(function: Sym | str, *args: Sym | str, **keywords: Sym) -> Text:
    pieces: list[str | Sym] = []
    for name, value in [*(("", arg) for arg in args), *((f"{key}=", v) for key, v in keywords.items())]:
        pieces += [", " + name if pieces else name, value]
    return Text((function, "(", *pieces, ")"))


def walk(sym: Sym) -> Iterator[Sym]:
    """`sym` and all that it is written with. Aliases are followed; definitions are not."""
    pending = [sym]
    while pending:
        sym = unalias(pending.pop())
        yield sym
        pending += sym.parts


def unalias(sym: Sym) -> Sym:
    while isinstance(sym, Var) and sym.alias is not None:
        sym = sym.alias
    return sym


def rewrite(sym: Sym, rule: Callable[[Sym], Sym | None]) -> Sym:
    """Replace the outermost parts for which `rule` has an answer."""
    sym = unalias(sym)
    if (new := rule(sym)) is not None:
        return new
    parts = sym.parts
    changed = tuple(rewrite(part, rule) for part in parts)
    return sym if all(a is b for a, b in zip(parts, changed)) else sym.rebuilt(changed)


def resolved(sym: Sym) -> Sym:
    return rewrite(sym, lambda _: None)


_EXPANSION_LIMIT = 60


def expanded(sym: Sym) -> Sym:
    """`sym` with variables replaced by their definitions, as far as a modest size allows."""
    budget = _EXPANSION_LIMIT

    def rule(part: Sym) -> Sym | None:
        nonlocal budget
        if isinstance(part, Var) and part.definition is not None and budget > 0:
            budget -= 1
            return rewrite(part.definition, rule)
        return None

    return rewrite(sym, rule)


def definition_of(sym: Sym) -> Sym:
    sym = unalias(sym)
    while isinstance(sym, Var) and sym.definition is not None:
        sym = unalias(sym.definition)
    return sym


_FOLDS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "neg": operator.neg,
    "not": operator.not_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, items: item in items,
    "not in": lambda item, items: item not in items,
    "is": operator.is_,
    "is not": operator.is_not,
    "[]": operator.getitem,
    "tuple": lambda *items: items,
    "len": len,
    "max": max,
    "min": min,
    "maybe": lambda test: test,
    "flag": lambda test: test,
}


def constant(value: Value | None, depth: int = 12) -> Const | None:
    """The constant that a value is known to be."""
    if not isinstance(value, Sym):
        return None
    sym = definition_of(value)
    if isinstance(sym, Const):
        return sym
    if not isinstance(sym, Op) or not depth:
        return None
    args = [constant(arg, depth - 1) for arg in sym.args]
    if sym.name in ("and", "or"):
        for arg in args:
            if arg is None or bool(arg.value) == (sym.name == "or"):
                return arg
        return args[-1]
    if sym.name in ("is", "is not") and args[1] == NONE and _is_never_none(definition_of(sym.args[0])):
        return Const(sym.name == "is not")
    values = [arg.value for arg in args if arg is not None]
    if sym.name not in _FOLDS or len(values) < len(args):
        return None
    if sym.name == "*" and not all(isinstance(v, int | float) for v in values):
        return None
    try:
        return Const(_FOLDS[sym.name](*values))
    except (TypeError, ValueError, LookupError, ArithmeticError):
        return None


def _is_never_none(sym: Sym) -> bool:
    return sym.is_never_none or (isinstance(sym, Op) and sym.name in ("+", "*", "//", "tuple", "list"))


def integer(value: Value | None) -> int | None:
    known = constant(value)
    return known.value if known and type(known.value) is int else None


def cond(test: Sym, then: Sym, otherwise: Sym) -> Sym:
    if known := constant(test):
        return then if known.value else otherwise
    if isinstance(then, Cond) and then.test == test:
        then = then.then
    if isinstance(otherwise, Cond) and otherwise.test == test:
        otherwise = otherwise.otherwise
    return then if then == otherwise else Cond(test, then, otherwise)


_OPPOSITES = {"is": "is not", "==": "!=", "in": "not in"}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}


def negated(test: Sym) -> Sym:
    if isinstance(test, Const):
        return Const(not test.value)
    if isinstance(test, Op) and test.name == "not":
        return test.args[0]
    if isinstance(test, Op) and test.name in _OPPOSITES:
        return Op(_OPPOSITES[test.name], test.args)
    return Op("not", (test,))


def any_of(*tests: Sym) -> Sym:
    return _junction("or", tests)


def all_of(*tests: Sym) -> Sym:
    return _junction("and", tests)


def _junction(name: str, tests: tuple[Sym, ...]) -> Sym:
    decisive = name == "or"
    kept: dict[Sym, None] = {}
    for test in tests:
        known = constant(test)
        if known and bool(known.value) == decisive:
            return Const(decisive)
        if not known:
            kept.update(dict.fromkeys(test.args if isinstance(test, Op) and test.name == name else [test]))
    return Op(name, tuple(kept)) if len(kept) > 1 else next(iter(kept), Const(not decisive))


def during_init(test: Sym) -> bool | None:
    """The result that a test had in Linen's `init`, if being in `init` settles it."""
    test = definition_of(test)
    if isinstance(test, DuringInit):
        return test.answer
    if not isinstance(test, Op) or test.name not in ("not", "and", "or", "flag"):
        return None
    answers, decisive = [during_init(arg) for arg in test.args], test.name == "or"
    if test.name in ("not", "flag"):
        return None if answers[0] is None else answers[0] != (test.name == "not")
    return decisive if decisive in answers else None if None in answers else not decisive


def needing(code: Sym, *earlier: Sym) -> Sym:
    """`code`, which reads these variables without naming them."""
    return Text((code, Op("needs", earlier))) if earlier else code


_STREAM_METHODS = frozenset(
    "normal uniform bits choice fork split items bernoulli gumbel beta gamma t".split()
)


def stream(name: str | Sym) -> Sym:
    """`rngs.name`, where that is not one of the methods of `Rngs`."""
    if isinstance(name, str) and name.isidentifier() and name not in _STREAM_METHODS:
        return text(RNGS, f".{name}")
    return Op("[]", (RNGS, Const(name) if isinstance(name, str) else name))


KEY = text("rngs.params()")
