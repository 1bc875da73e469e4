"""What the analysis knows of values other than plain build-time expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from nnx_codemod.analysis.symbols import (
    Const,
    Input,
    Op,
    Query,
    Span,
    Sym,
    Unknown,
    Value,
    definition_of,
    rewrite,
)
from nnx_codemod.project.file import File

if TYPE_CHECKING:
    from nnx_codemod.analysis.classes import ModuleClass
    from nnx_codemod.analysis.interpreter.state import Frame
    from nnx_codemod.analysis.program import Assign, Loop
    from nnx_codemod.analysis.site import Site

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
class Weight(Array):
    """The result of `self.param(...)`."""

    site: Site


@dataclass(frozen=True)
class Missing(Value):
    """What a registry gives for a key that it lacks."""

    key: Sym


@dataclass(frozen=True)
class Iteration(Coded):
    """`range`, `enumerate` or `zip` of some values."""

    kind: str
    sources: tuple[Value, ...]


@dataclass(frozen=True)
class Rest(Value):
    """In a `Seq`: any number of unknown items."""


@dataclass(frozen=True)
class Each(Value):
    """In a `Seq`: one item for each iteration of a loop (or just one, without a loop), where `guard` holds."""

    loop: Loop | None
    item: Value
    guard: Sym | None = None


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


@dataclass(frozen=True)
class Map(Coded):
    """A dict with constant keys, or, if `kind` is `record`, a dataclass or named tuple."""

    entries: tuple[tuple[Any, Value], ...]
    kind: str = "dict"
    #: Whether it may have other entries too.
    is_open: bool = False

    def get(self, key: Any) -> Value | None:
        return next((value for name, value in self.entries if name == key), None)


@dataclass(frozen=True)
class Choice(Coded):
    test: Sym
    then: Value
    otherwise: Value


@dataclass(frozen=True)
class Outside(Coded):
    """A library's function, class or module, by its canonical name."""

    name: str


@dataclass(frozen=True)
class Function(Coded):
    """A function of the project. A method has its `owner`; a closure has the `frame` it was made in."""

    node: ast.FunctionDef | ast.Lambda
    file: File
    frame: Frame | None = None
    owner: ModuleClass | None = None
    #: The values that the variables which it closes over had when it was made.
    seen: tuple[tuple[str, Value], ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class ProjectClass(Coded):
    node: ast.ClassDef
    file: File


@dataclass(frozen=True)
class Argument:
    """An argument of a call, with the expression that gave it and the frame that evaluated it."""

    value: Value
    node: ast.expr | None = None
    frame: Frame | None = None
    #: The values that the names in `node` had then.
    seen: tuple[tuple[str, Value], ...] = ()


@dataclass(frozen=True, eq=False)
class Arguments:
    positional: tuple[Argument, ...] = ()
    keywords: dict[str, Argument] = field(default_factory=dict)
    #: `*args` of unknown length, and whatever follows them.
    starred: tuple[Argument, ...] = ()
    #: `**kwargs` with unknown keys.
    double_starred: tuple[Argument, ...] = ()

    @staticmethod
    def of(values: Sequence[Value], **keywords: Value) -> Arguments:
        return Arguments(tuple(map(Argument, values)), {name: Argument(v) for name, v in keywords.items()})

    @property
    def values(self) -> list[Value]:
        every = [*self.positional, *self.keywords.values(), *self.starred, *self.double_starred]
        return [argument.value for argument in every]

    @property
    def is_open(self) -> bool:
        return bool(self.starred or self.double_starred)

    def followed_by(self, more: Arguments) -> Arguments:
        return Arguments(
            self.positional + (() if self.starred else more.positional),
            self.keywords | more.keywords,
            self.starred + (more.positional if self.starred else ()) + more.starred,
            self.double_starred + more.double_starred,
        )

    def bound(self, names: Sequence[str]) -> dict[str, Argument]:
        """By name, given the names of the positional parameters."""
        return dict(zip(names, self.positional)) | self.keywords


@dataclass(frozen=True)
class Partial(Coded):
    function: Value
    arguments: Arguments
    #: The assignment that would hold its NNX form, if it builds a layer.
    native: Assign | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Transformed(Coded):
    """A function or class under `jax.vmap`, `nn.scan` or the like."""

    transform: str
    target: Value
    options: dict[str, Argument] = field(hash=False)
    node: ast.Call


@dataclass(frozen=True)
class Layer(Coded):
    """A module instance: a child of the class under analysis, or something that a child holds."""

    site: Site
    #: Attribute names from the site's module to this one.
    path: tuple[str, ...] = ()


@dataclass(frozen=True)
class Method(Coded):
    """An attribute of a value, about to be called."""

    owner: Value
    name: str


@dataclass(frozen=True)
class Self(Coded):
    #: Set for `super()`: the class after which methods are looked up.
    after: ModuleClass | None = None


@dataclass(frozen=True)
class Variable(Coded):
    """The result of `self.variable(...)`."""

    site: Site
    content: Value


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
    if isinstance(value, Choice):
        inner = [value.then, value.otherwise]
    elif isinstance(value, Seq):
        inner = list(value.items)
    elif isinstance(value, Map):
        inner = [entry for _, entry in value.entries]
    elif isinstance(value, Iteration):
        inner = list(value.sources)
    elif isinstance(value, Partial):
        inner = [value.function, *value.arguments.values]
    elif isinstance(value, Each | Transformed | Method):
        inner = [
            (
                value.item
                if isinstance(value, Each)
                else value.target if isinstance(value, Transformed) else value.owner
            )
        ]
    else:
        return
    for part in inner:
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


def is_structural(value: Value) -> bool:
    """Whether it holds anything that the interpreter has to keep following: layers, and what builds or calls them."""
    return holds(
        value, Layer, Variable, Weight, Self, Function, Partial, Transformed, ProjectClass, Outside, Method
    )


def stored_code(value: Value) -> Sym | None:
    """The code for storing a value: parameters are stored as they are, not by their value."""
    code = code_of(value)
    if code is None or not holds(value, Weight):
        return code
    return rewrite(
        code, lambda part: part.args[0] if isinstance(part, Op) and part.name == "weight" else None
    )
