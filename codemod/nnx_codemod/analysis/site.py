"""A place where Linen code makes a layer, a parameter or a variable, and what is done with the result."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.problems import Unsupported, reason
from nnx_codemod.analysis.program import Assign, Guard, Loop
from nnx_codemod.analysis.summary import FLAG
from nnx_codemod.analysis.symbols import FALSE, Input, Sym, Value, Var, constant
from nnx_codemod.analysis.values import Argument, Arguments, Layer, Partial, Transformed, members
from nnx_codemod.report.model import Reason
from nnx_codemod.rules.layers.rule import LayerRule

if TYPE_CHECKING:
    from nnx_codemod.analysis.interpreter.state import Frame
    from nnx_codemod.analysis.summary import Factory, Outlet, Summary


@dataclass(frozen=True, eq=False)
class Level:
    """One loop round the code being interpreted."""

    #: `None` for a loop that is being unrolled.
    loop: Loop | None
    index: Sym
    node: ast.AST
    frame: Frame
    #: How many guards held on entry.
    depth: int
    #: Whether iteration `n` of the method's loop is iteration `n` of `loop`, and all of them run.
    is_regular: bool = True


@dataclass(frozen=True)
class DryCall:
    """The step of a dry run that makes one call of a layer. Its code waits for the decision on that layer."""

    step: Assign
    layer: Var
    arguments: Arguments


@dataclass(eq=False)
class Use:
    """One call of a layer."""

    entry: str
    method: str
    guards: tuple[Guard, ...]
    levels: tuple[Level, ...]
    frame: Frame
    #: The call, where it is written out in code that can be edited.
    node: ast.Call | None
    arguments: Arguments
    sizes: dict[str, Sym] = field(default_factory=dict)
    #: The constructor's arguments whose source text means the same here.
    in_reach: frozenset[str] = frozenset()
    #: Whether it is made by a function whose transform gives each step a layer of its own.
    is_stacked: bool = False
    dry_call: DryCall | None = None


@dataclass(eq=False)
class Site:
    #: `layer`, `param` or `variable`.
    kind: str
    node: ast.Call
    frame: Frame
    step: Assign
    guards: tuple[Guard, ...]
    levels: tuple[Level, ...]
    in_setup: bool
    entry: str
    #: The expression that the look-up replaces: `node`, or a call of a function that only builds the layer.
    anchor: ast.Call
    anchor_frame: Frame
    name: Argument | None = None
    #: The number in Linen's automatic name, where counting the attributes would not give it.
    number: int | None = None
    #: What is built: one of Flax's layers, a class of the project or, with neither, whatever `callee` gives.
    rule: LayerRule | None = None
    child: ModuleClass | None = None
    summary: Summary | None = None
    #: With a `rule`: the class of the project that extends that layer, and the defaults that it changes.
    subclass: ModuleClass | None = None
    defaults: dict[str, Value] = field(default_factory=dict)
    #: Set if a field builds it, which may hold more than one class.
    factory: Factory | None = None
    #: The flag in a `partial` that it is given, or that this class was given. It goes with each call.
    flag: Argument | None = None
    forwards_flag: bool = False
    #: The class as Linen code would write it, lifts included.
    callee: Sym | None = None
    #: The same without the lifts.
    plain_callee: Sym | None = None
    #: Innermost first.
    lifts: tuple[Transformed, ...] = ()
    #: A transform that is handed it with a function, and gives each step a layer of its own.
    stacked_by: Transformed | None = None
    arguments: Arguments = field(default_factory=Arguments)
    fields: dict[str, Argument] = field(default_factory=dict)
    partial: Partial | None = None
    #: The fields whose source text means the same at `anchor`.
    in_reach: frozenset[str] = frozenset()
    collection: str = "params"
    #: The initial value of a parameter or variable.
    initial: Sym | None = None
    #: What gives a parameter's value. `[...]` would fail on a Python number.
    reader: str = "[...]"
    uses: list[Use] = field(default_factory=list)
    #: The same construction, seen first from another method.
    twin: Site | None = None
    #: In a branch that this call of a helper never takes.
    is_dead: bool = False
    #: Whether it got into code that could not be followed.
    escaped: bool = False
    #: Why it cannot be wrapped.
    must_be_native: tuple[str, ast.AST] | None = None
    #: Whether it may turn out to be no module at all.
    is_uncertain: bool = False
    #: The call of a compact method that it belongs to.
    activation: Frame | None = None
    is_stored: bool = False
    holder: Site | None = None
    shares_scope: bool = False
    #: The local variable that it was assigned to.
    variable: str = ""
    #: In a dry run: the call that `step` was moved to, or else the steps that build it just before a call.
    sized_by: Use | None = None
    builds: dict[Assign, Use] = field(default_factory=dict)
    #: Whether its attribute holds `None` if no such call is reached.
    may_be_unbuilt: bool = False

    # Decided after interpretation.
    #: Why it is held in `LinenToNNX`.
    lazy: Reason | None = None
    sizes: dict[str, Sym] = field(default_factory=dict)
    #: When to build it, if it is not always possible.
    condition: Sym | None = None
    #: Fields that are passed with each call instead.
    call_fields: tuple[str, ...] = ()
    #: For a variable: whether a method allocates it.
    is_late: bool = False
    #: Whether its training flag has to stay with the constructor.
    keeps_flag: bool = False
    #: Whether it stays Linen, inside a wrapped layer that it is given to.
    is_absorbed: bool = False
    #: Attributes to set after construction.
    settings: dict[str, Sym] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Site({self.label}, line {self.node.lineno})"

    @property
    def ref(self) -> Var:
        return self.step.target

    @property
    def real(self) -> Site:
        return self.twin or self

    @property
    def label(self) -> str:
        if self.factory or not (self.rule or self.child):
            return ast.unparse(self.node.func)
        cls = self.subclass or self.child
        return cls.name if cls else self.rule.linen if self.rule else ""

    @property
    def passable(self) -> dict[str, Argument]:
        """The arguments that might move to its calls."""
        options = {f"remat_{name}": given for lift in self.lifts[:1] for name, given in lift.options.items()}
        return options | self.fields | ({FLAG: self.flag} if self.flag else {})

    @property
    def values(self) -> dict[str, Value]:
        return self.defaults | {name: argument.value for name, argument in self.fields.items()}

    @property
    def held(self) -> list[Site]:
        """The layers that it is given."""
        parts = (part for value in self.values.values() for part in members(value))
        return [part.site for part in parts if isinstance(part, Layer)]

    @property
    def is_eager(self) -> bool:
        return not self.lazy and not self.is_late and (self.summary is None or self.summary.is_eager)

    @property
    def collections(self) -> frozenset[str]:
        """Those of its variables, however deep."""
        own = {self.collection}
        if self.rule and "decode" in self.fields and constant(self.fields["decode"].value) != FALSE:
            own.add("cache")
        if self.rule and self.rule.linen in ("BatchNorm", "SpectralNorm"):
            own.add("batch_stats")
        return frozenset(own).union(self.summary.collections if self.summary else ())

    @property
    def draws_keys(self) -> bool:
        if self.rule:
            return self.label == "Dropout" or "dropout_rate" in self.fields
        return self.summary is not None and self.summary.draws_keys

    @property
    def runs_transforms(self) -> bool:
        is_own = bool(self.lifts or self.stacked_by) or self.label in ("RNN", "Bidirectional")
        summaries = self.factory.variants if self.factory else filter(None, [self.summary])
        return is_own or any(summary.runs_transforms for summary in summaries)

    @property
    def changes_when_called(self) -> bool:
        """Whether a call may write to it, which NNX forbids where a JAX transform closes over it."""
        sows = self.summary is not None and self.summary.sows
        is_own = sows or self.draws_keys or self.runs_transforms or self.collections != {"params"}
        return is_own or any(site.changes_when_called for site in self.held)

    def problem(self, code: str, message: str) -> Unsupported:
        return Unsupported(code, message, self.anchor, self.anchor_frame.file)

    def wrap(self, code: str, why: str) -> None:
        """Settle for `LinenToNNX`."""
        site = self.real
        site.lazy = site.lazy or reason(
            code, f"`{self.label}` is wrapped: {why}", self.anchor, self.anchor_frame.file
        )


@dataclass(frozen=True)
class Export(Sym):
    """An output size that a child works out in its own `__init__`, and keeps in an attribute."""

    ref: Sym
    site: Site
    outlet: Outlet
    #: The same size as arithmetic, in case the child has to be wrapped.
    fallback: Sym
    #: The same outlet of each other class that a factory may build.
    others: tuple[Outlet, ...] = ()

    @property
    def parts(self) -> tuple[Sym, ...]:
        return (self.ref,)

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        return Export(parts[0], self.site, self.outlet, self.fallback, self.others)


@dataclass(frozen=True)
class Eager(Sym):
    """Not written, but only available if nothing in the layer waits for a first call."""

    site: Site


@dataclass(frozen=True)
class Guessed(Sym):
    """Not written: marks code that works on values or dtypes which are made up."""


@dataclass(frozen=True)
class InputDtype(Sym):
    """A dtype that an input can have: integers if it is used as an index, else floats."""

    source: Input


@dataclass(frozen=True)
class ClassCode(Sym):
    """A module class of the project, as Linen code has to write it."""

    cls: ModuleClass
    spelling: Sym

    @property
    def parts(self) -> tuple[Sym, ...]:
        return (self.spelling,)

    def rebuilt(self, parts: tuple[Sym, ...]) -> Sym:
        return ClassCode(self.cls, parts[0])


@dataclass(frozen=True)
class Source(Sym):
    """In an edit to a method: the text of a node, with the edits inside it."""

    node: ast.AST


@dataclass(frozen=True)
class Member(Sym):
    """In an edit to a method: an attribute of `self` that is named once the whole family is known."""

    #: `stream`, `flag`, `sown` or `state`.
    kind: str
    key: tuple[str, ...]
