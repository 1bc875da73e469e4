"""What the analysis knows of values other than plain build-time expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from nnx_codemod.symbolic.program import Loop
from nnx_codemod.symbolic.symbols import Const, Input, Op, Query, Span, Sym, Unknown, Value, definition_of

#: Sizes, of which at most one is a `Span` and stands for any number of axes.
Shape = tuple[Sym, ...]


@dataclass(frozen=True, eq=False)
class Coded(Value):
    #: An expression that gives this value in `__init__`, if there is one.
    code: Sym | None = field(default=None, kw_only=True, compare=False)


@dataclass(frozen=True, eq=False)
class Opaque(Value):
    """A call-time value of which nothing is known."""

    #: Shared by every look at it as an array, so that its unknown sizes equal themselves.
    shape: Unknown = field(default_factory=Unknown)


@dataclass(frozen=True)
class Impossible(Value):
    """The result of something that would raise, such as an index into `None`. It gives way in a join."""


@dataclass(frozen=True)
class Array(Coded):
    shape: Shape


@dataclass(frozen=True)
class Missing(Value):
    """What a registry gives for a key that it lacks."""

    key: Sym


@dataclass(frozen=True)
class Iteration(Coded):
    """`range`, `enumerate` or `zip` of some values."""

    kind: str
    sources: tuple[Value, ...]

    @property
    def contents(self) -> tuple[Value, ...]:
        return self.sources


@dataclass(frozen=True)
class Rest(Value):
    """In a `Seq`: any number of unknown items."""


@dataclass(frozen=True)
class Each(Value):
    """In a `Seq`: one item for each iteration of a loop (or just one, without a loop), where `guard` holds."""

    loop: Loop | None
    item: Value
    guard: Sym | None = None

    @property
    def contents(self) -> tuple[Value, ...]:
        return (self.item,)


@dataclass(frozen=True)
class Seq(Coded):
    """A tuple or list. `Span`, `Each` and `Rest` stand for several items."""

    items: tuple[Value, ...]
    kind: str = "tuple"
    # `kind` is `dict` for the values of a dict whose keys are not constant.
    #: For arrays gathered in a loop: a build-time list of their last sizes.
    widths: Sym | None = None

    @property
    def is_fixed(self) -> bool:
        return not any(isinstance(item, Span | Each | Rest) for item in self.items)

    @property
    def contents(self) -> tuple[Value, ...]:
        return self.items


@dataclass(frozen=True)
class Map(Coded):
    """A dict with constant keys, or, if `kind` is `record`, a dataclass or named tuple."""

    entries: tuple[tuple[Any, Value], ...]
    kind: str = "dict"
    #: Whether it may have other entries too.
    is_open: bool = False

    def get(self, key: Any) -> Value | None:
        return next((value for name, value in self.entries if name == key), None)

    @property
    def contents(self) -> tuple[Value, ...]:
        return tuple(value for _, value in self.entries)


@dataclass(frozen=True)
class Choice(Coded):
    test: Sym
    then: Value
    otherwise: Value

    @property
    def contents(self) -> tuple[Value, ...]:
        return (self.then, self.otherwise)


@dataclass(frozen=True)
class Outside(Coded):
    """A library's function, class or module, by its canonical name."""

    name: str


@dataclass(frozen=True)
class Method(Coded):
    """An attribute of a value, about to be called."""

    owner: Value
    name: str

    @property
    def contents(self) -> tuple[Value, ...]:
        return (self.owner,)


def code_of(value: Value) -> Sym | None:
    """How `__init__` would write `value`."""
    if isinstance(value, Sym):
        return value
    if isinstance(value, Coded) and value.code is not None:
        return value.code
    if isinstance(value, Seq) and not any(isinstance(item, Each | Rest) for item in value.items):
        if len(value.items) == 1 and isinstance(value.items[0], Span):
            return value.items[0]
        codes = tuple(code for item in value.items if (code := code_of(item)) is not None)
        return Op(value.kind, codes) if len(codes) == len(value.items) else None
    return None


def as_size(value: Value | None) -> Sym:
    """A value that is used as an integer."""
    if isinstance(value, Input):
        return Query(value, "value")
    return (None if value is None else code_of(value)) or Unknown()


def as_sequence(value: Value) -> Value:
    """`value` as a `Seq`, if it is a build-time expression that is known to be one."""
    if isinstance(value, Sym):
        sym = definition_of(value)
        if isinstance(sym, Op) and sym.name in ("tuple", "list"):
            items = tuple(Span(a.args[0]) if isinstance(a, Op) and a.name == "star" else a for a in sym.args)
            return Seq(items, sym.name, code=value)
        if isinstance(sym, Const) and isinstance(sym.value, tuple):
            return Seq(tuple(map(Const, sym.value)), code=value)
        if isinstance(sym, Span):
            return Seq((sym,), code=value)
    return value


def options(value: Value) -> list[Value]:
    """Everything that `value` may be."""
    return [*options(value.then), *options(value.otherwise)] if isinstance(value, Choice) else [value]


def members(value: Value) -> Iterator[Value]:
    """`value` and all that it contains."""
    yield value
    for part in value.contents:
        yield from members(part)


def with_code(value: Value, code: Sym | None) -> Value:
    if isinstance(value, Coded):
        return replace(value, code=code)
    return code if code is not None and isinstance(value, Sym | Opaque) else value


def map_sizes(value: Value, change: Callable[[Sym], Sym]) -> Value:
    """`value` with each size, test and expression in it changed. Its own code is dropped."""
    if isinstance(value, Sym):
        return change(value)
    if isinstance(value, Array):
        return replace(value, shape=tuple(map(change, value.shape)), code=None)
    if isinstance(value, Seq):
        items = tuple(map_sizes(item, change) for item in value.items)
        return Seq(items, value.kind, value.widths and change(value.widths))
    if isinstance(value, Map):
        return Map(
            tuple((key, map_sizes(entry, change)) for key, entry in value.entries), value.kind, value.is_open
        )
    if isinstance(value, Choice):
        return Choice(change(value.test), map_sizes(value.then, change), map_sizes(value.otherwise, change))
    return with_code(value, None)


def holds(value: Value, *kinds: type) -> bool:
    return any(isinstance(member, kinds) for member in members(value))
