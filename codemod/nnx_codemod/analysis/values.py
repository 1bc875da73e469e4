"""What the analysis knows of values other than plain build-time expressions."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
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
    Var,
    definition_of,
)
from nnx_codemod.project.file import File

if TYPE_CHECKING:
    from nnx_codemod.analysis.classes import ModuleClass
    from nnx_codemod.analysis.program import Loop
    from nnx_codemod.analysis.sites import Site
    from nnx_codemod.analysis.state import Frame

#: Sizes, of which at most one is a `Span` and stands for any number of axes.
Shape = tuple[Sym, ...]


@dataclass(frozen=True)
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
class Rest(Value):
    """In a `Seq`: any number of unknown items."""


@dataclass(frozen=True)
class Each(Value):
    """In a `Seq`: one item for each iteration of a loop, or for those where `guard` holds."""

    loop: Loop
    item: Value
    guard: Sym | None = None


@dataclass(frozen=True)
class Seq(Coded):
    """A tuple or list. `Span`, `Each` and `Rest` stand for several items."""

    items: tuple[Value, ...]
    kind: str = "tuple"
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
class Partial(Coded):
    function: Value
    args: tuple[Argument, ...]
    keywords: dict[str, Argument]
    #: The variable that holds its NNX form, if it builds one of Flax's layers.
    native: Var | None = None


@dataclass(frozen=True, eq=False)
class Transformed(Coded):
    """A function or class under `jax.vmap`, `nn.scan` or the like."""

    transform: str
    target: Value
    options: dict[str, Argument]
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
            return Seq(sym.args, sym.name, code=value)
        if isinstance(sym, Const) and isinstance(sym.value, tuple):
            return Seq(tuple(map(Const, sym.value)), code=value)
        if isinstance(sym, Span):
            return Seq((sym,), code=value)
    return value


def options(value: Value) -> list[Value]:
    """Everything that `value` may be."""
    return [*options(value.then), *options(value.otherwise)] if isinstance(value, Choice) else [value]
