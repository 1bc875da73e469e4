"""The interpreter's state."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn, Protocol

from nnx_codemod.analysis.availability import dependence
from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.effects import Effects
from nnx_codemod.analysis.flows import Flows
from nnx_codemod.analysis.geometry import Geometry
from nnx_codemod.analysis.gradient_uses import CustomGradient
from nnx_codemod.analysis.problems import Unsupported, reason
from nnx_codemod.analysis.program import Assign, Block, Guard, Loop, Step
from nnx_codemod.analysis.site import Level, Member, Site
from nnx_codemod.analysis.symbols import FALSE, Dependence, Field, Input, Sym, Value, Var, definition_of, walk
from nnx_codemod.analysis.unit_widths import UnitWidths
from nnx_codemod.analysis.values import Argument, Arguments, Layer, code_of, members
from nnx_codemod.project.file import File
from nnx_codemod.report.model import Reason

if TYPE_CHECKING:
    from nnx_codemod.analysis.summary import Factory, FieldCall, Summary

RESULT = "<result>"


class FoundFactory(Exception):
    """The result of this call is used as a module, so interpretation has to start again knowing that."""

    def __init__(self, node: ast.Call):
        self.node = node


#: A variable: the function that it belongs to, and its name.
VariableId = tuple[ast.AST, str]


class Unmodelled(Exception):
    """These variables reach an object that changes, so interpretation has to start again without following them."""

    def __init__(self, variables: dict[VariableId, Dependence]):
        self.variables = variables


@dataclass(frozen=True)
class Share:
    """A change to one variable's object shows in another variable."""

    changed: VariableId
    affected: VariableId
    guards: tuple[Guard, ...]
    #: Whether only a change to something inside the object does.
    is_deep: bool = False


@dataclass(frozen=True)
class Changed:
    """The variables whose objects an expression changes."""

    names: frozenset[str]
    #: Whether nothing outside its function can tell.
    is_local: bool
    #: Whether the interpreter followed it, and so knows all the variables that see it.
    is_followed: bool = False


class Context(Protocol):
    """What the interpreter asks about the rest of the project."""

    flows: Flows
    effects: Effects
    unit_widths: UnitWidths

    def summary(self, cls: ModuleClass, user: ModuleClass) -> Summary | None: ...

    def is_converted(self, cls: ModuleClass) -> bool: ...

    def call_fields(self, cls: ModuleClass) -> frozenset[str]: ...

    def factory_fields(self, cls: ModuleClass) -> dict[str, Factory]: ...

    def is_inner(self, cls: ModuleClass) -> bool: ...

    def passed_fields(self, anchor: ast.Call) -> frozenset[str] | None: ...

    def observed_callables(self, cls: ModuleClass, name: str) -> frozenset[str]: ...


@dataclass(eq=False)
class Frame:
    """One call of a function."""

    node: ast.AST
    file: File
    #: The class that defines it, for a method or a closure in one.
    owner: ModuleClass | None = None
    closure: Frame | None = None
    caller: Frame | None = None
    call: ast.Call | None = None
    arguments: dict[str, Argument] = field(default_factory=dict)
    #: Whether its statements stay in `__init__` whatever reads them.
    keeps: bool = False
    #: Its variables as they were when it returned, for closures.
    final: dict[str, Value] = field(default_factory=dict)
    returned_in_loop: bool = False
    #: The outermost compact method that is running: Linen's automatic names start over with each.
    compact: Frame | None = None
    #: For that method: how many loops and guards there were round its call.
    depths: tuple[int, int] = (0, 0)

    def chain(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame:
            yield frame
            frame = frame.caller

    @property
    def is_editable(self) -> bool:
        return self.owner is not None and self.owner.framework == "linen"


@dataclass
class Path:
    """All that differs between the arms of a branch."""

    variables: dict[Frame, dict[str, Value]]
    geometry: Geometry
    guards: tuple[Guard, ...] = ()
    facts: dict[Sym, bool] = field(default_factory=dict)
    #: When the rest of the block is skipped, by `return`, `continue`, `break` or `raise`.
    exited: Sym = FALSE
    #: The statement that skips it, where there is only one kind.
    exit: str = ""

    def copy(self) -> Path:
        variables = {frame: dict(names) for frame, names in self.variables.items()}
        return Path(variables, self.geometry.copy(), self.guards, dict(self.facts), self.exited, self.exit)


@dataclass(frozen=True)
class Home:
    """Where a variable of `__init__` is assigned, and so where it may be read."""

    tests: frozenset[Sym]
    loops: tuple[Loop, ...]


@dataclass
class Findings:
    """What interpreting a class turns up, besides the program."""

    sites: list[Site] = field(default_factory=list)
    #: New text for nodes of the methods.
    rewrites: dict[ast.AST, tuple[Sym, File]] = field(default_factory=dict)
    members: dict[Member, None] = field(default_factory=dict)
    notes: dict[Reason, None] = field(default_factory=dict)
    #: Functions that were interpreted, and among them those that only ever served to build things.
    visited: dict[ast.AST, File] = field(default_factory=dict)
    builders: dict[ast.AST, bool] = field(default_factory=dict)
    #: Cells that were built only for their carry, each with the compact method that numbered it.
    spare_cells: list[tuple[str, Frame]] = field(default_factory=list)
    #: What the author calls the parts of an input.
    input_names: dict[Input, str] = field(default_factory=dict)
    #: Statements that have no counterpart in NNX.
    dropped: dict[ast.stmt, File] = field(default_factory=dict)
    field_calls: list[FieldCall] = field(default_factory=list)
    field_attributes: dict[str, set[str]] = field(default_factory=dict)
    #: Fields that got into code which could not be followed, or were compared.
    escaped_fields: set[str] = field(default_factory=set)
    #: NNX forms of partials that were written for a factory field.
    native_partials: set[Assign] = field(default_factory=set)
    #: Inputs that may be `None`, and those that are used as indices.
    optional: set[Input] = field(default_factory=set)
    integral: set[Input] = field(default_factory=set)
    #: Arguments of methods whose value is a size.
    size_inputs: set[Input] = field(default_factory=set)
    #: What the author calls an input's axes.
    axis_names: dict[Sym, str] = field(default_factory=dict)
    wanted_call_fields: set[tuple[ModuleClass, str]] = field(default_factory=set)
    effectful_calls: set[ast.AST] = field(default_factory=set)
    changes: dict[ast.AST, Changed] = field(default_factory=dict)
    #: Variables of `__init__` that a function reads after `__init__` has ended.
    captured: list[Var] = field(default_factory=list)
    #: Writes to the module's variables that Linen's `init` ran, and the steps of a dry run that make them.
    writes_during_init: dict[Reason, list[Site]] = field(default_factory=dict)
    writes: dict[Step, list[Site]] = field(default_factory=dict)
    #: Methods that the dry run goes through, and that outside code could call by themselves.
    other_entries: dict[str, ast.FunctionDef] = field(default_factory=dict)
    #: The rank that the inputs which it pools are taken to have at least, and children that are not given it.
    pooled_inputs: dict[Input, int] = field(default_factory=dict)
    short_of_axes: set[ModuleClass] = field(default_factory=set)
    #: Whether a dry run calls modules that the class was given.
    runs_given_modules: bool = False
    calls_of: dict[ast.AST, set[ast.Call]] = field(default_factory=dict)
    calls: set[ast.Call] = field(default_factory=set)
    tested_variables: set[tuple[str, ...]] = field(default_factory=set)
    #: What each read of `self.name` may find, where that holds parameters or variables.
    weight_reads: dict[ast.AST, list[Value]] = field(default_factory=dict)
    #: The transforms that lift a function, and the NNX form of those that were called.
    lifted_functions: dict[ast.Call, File] = field(default_factory=dict)
    lifted_functions_run: dict[ast.Call, Sym] = field(default_factory=dict)
    #: The calls of `nn.vjp` and `nn.custom_vjp`, and the layers that they differentiate. `None` is the module itself.
    vjps: dict[ast.Call, File] = field(default_factory=dict)
    custom_gradients: dict[ast.Call, CustomGradient] = field(default_factory=dict)
    differentiated: dict[Site | None, tuple[ast.Call, File]] = field(default_factory=dict)
    #: Fields whose module runs in a scan that hid all from it but its parameters.
    shared_fields: dict[str, None] = field(default_factory=dict)
    #: Fields whose module is mapped over rows, with their number or the field that gives it.
    stacked_fields: dict[str, str | int] = field(default_factory=dict)
    #: Whether a method now hands a module to one of NNX's transforms, other than for a lifted class.
    runs_transforms: bool = False
    #: What each call with several possible callees may reach.
    callees: dict[ast.Call, list[Value]] = field(default_factory=dict)
    #: In a subclass of one of Flax's layers: calls of that layer whose input may have another width than its own.
    resized_base_calls: list[ast.Call] = field(default_factory=list)
    #: Reads of a child's field, which are spelt differently if the child is native.
    layer_fields: list[tuple[ast.Attribute, File, Site, str]] = field(default_factory=list)


class Machine:
    """The state, and the operations through which the interpreter's modules reach each other."""

    def __init__(
        self,
        cls: ModuleClass,
        context: Context,
        *,
        probing: bool = False,
        by_example: bool = False,
        factories: frozenset[ast.Call] = frozenset(),
        unmodelled: Mapping[VariableId, Dependence] = {},
    ):
        self.cls = cls
        self.context = context
        self.flows = context.flows
        self.effects_of = context.effects
        self.index = cls.index
        #: Whether `__init__` runs the statements of `__call__`, and its variable for each example input.
        self.by_example = by_example
        self.examples: dict[str, Var] = {}
        #: Variables that an earlier attempt saw change behind its back, and those of `__init__` that stand for them.
        self.unmodelled = unmodelled
        self.volatile: dict[Var, VariableId] = {}
        self.shares: list[Share] = []
        #: How many steps there are, and the number of the last that uses an object which changes.
        self.turns, self.last_touch = 0, -1
        #: The variables, not modelled, whose objects the current statement changes.
        self.unrepeated: set[VariableId] = set()
        #: Whether `jax.eval_shape` may stand in where arithmetic fails.
        self.probing = probing
        #: Whether a size may come from an attribute of a child.
        self.reads_exports = True
        #: Calls whose results turned out, on an earlier attempt, to be used as modules.
        self.factories = factories
        self.factory_fields = context.factory_fields(cls)
        self.found = Findings()
        self.program = self.block = Block()
        #: Holds the attributes of `self`, under names like `self.dense`.
        self.root = self.frame = Frame(cls.node, cls.file, cls)
        self.path = Path({self.root: {}}, Geometry(may_spell_shapes=probing))
        self.levels: tuple[Level, ...] = ()
        self.homes: dict[Var, Home] = {}
        self.entry = "setup"
        self.statement: ast.stmt | None = None
        self.is_dead = False
        #: Counts layers made or called, and attributes set.
        self.effects = 0
        self.values: dict[ast.AST, Value] = {}
        #: The shadow of what each call of a layer-building helper last returned.
        self.returned: dict[ast.AST, Sym] = {}
        #: The test of each conditional expression, as it was before the statement assigned anything.
        self.tests: dict[ast.AST, Sym] = {}
        #: The expressions behind the entries of dicts, by the identity of their values.
        self.entries: dict[int, Argument] = {}
        self.first_sites: dict[tuple[object, ...], Site] = {}
        #: Results of unknown calls without arrays, which may be constructions.
        self.possible_modules: set[Value] = set()
        self.defaults: dict[Input, Value] = {}
        #: The calls of unknown functions behind build-time values, by the identity of their code.
        self.unseen_calls: dict[int, tuple[ast.Call, Sym]] = {}

    def evaluate(self, node: ast.expr) -> Value:
        raise NotImplementedError

    def test(self, node: ast.expr) -> Sym:
        raise NotImplementedError

    def execute(self, statements: list[ast.stmt]) -> None:
        raise NotImplementedError

    def apply(
        self, function: Value, arguments: Arguments, node: ast.Call, *, is_direct: bool = False
    ) -> Value:
        """Call a value. `is_direct` says that `node` is this very call, rather than one that leads to it."""
        raise NotImplementedError

    @property
    def geometry(self) -> Geometry:
        return self.path.geometry

    @property
    def file(self) -> File:
        return self.frame.file

    @property
    def in_setup(self) -> bool:
        return self.entry == "setup"

    @property
    def is_dry(self) -> bool:
        """Whether the code being interpreted is part of the dry run."""
        return self.by_example and self.entry == "__call__"

    @property
    def runs_in_order(self) -> bool:
        """Whether `__init__` can run every statement here, rather than only those that it understands."""
        return self.in_setup or self.is_dry

    def is_static(self, values: Iterable[Value]) -> bool:
        """Whether all these are known at construction, and so are no arrays of the call."""
        codes = [code_of(value) for value in values]
        return None not in codes and not (self.is_dry and Dependence.VALUE in map(dependence, codes))

    def touched_by(self, syms: Iterable[Sym]) -> frozenset[VariableId]:
        parts = (part for sym in syms if self.volatile for part in walk(sym) if isinstance(part, Var))
        return frozenset(self.volatile[part] for part in parts if part in self.volatile)

    @property
    def locals(self) -> dict[str, Value]:
        return self.path.variables[self.frame]

    @property
    def attributes(self) -> dict[str, Value]:
        return self.path.variables[self.root]

    def scope_holding(self, name: str) -> dict[str, Value] | None:
        if name.startswith("self."):
            return self.attributes if name in self.attributes else None
        frame: Frame | None = self.frame
        while frame:
            names = self.path.variables.get(frame, frame.final)
            if name in names:
                return names
            frame = frame.closure
        return None

    def lookup(self, name: str) -> Value | None:
        names = self.scope_holding(name)
        return names[name] if names else None

    @property
    def home(self) -> Home:
        return home_of(self.path.guards, self.levels)

    def emit(self, step: Step) -> None:
        self.block.add(step)
        step.touches, step.turn = self.touched_by((*step.reads, *step.writes)), self.turns
        self.turns += 1
        if step.touches:
            self.last_touch = step.turn
            # What is made of such an object may hold it. `after_reading` decides for its own variables.
            holders = (
                step.targets if isinstance(step, Loop) else [var for var in step.writes if not var.generated]
            )
            for holder in holders:
                self.volatile.setdefault(holder, min(step.touches, key=lambda variable: variable[1]))
        self.homes.update(dict.fromkeys(step.writes, self.home))

    def define(self, name: str, value: Sym, *, generated: bool = False, keep: bool = False) -> Var:
        var = Var(name, value, generated=generated)
        self.emit(Assign(var, value, keep=keep, origin=None if generated else self.origin))
        return var

    @property
    def origin(self) -> tuple[ast.stmt, File] | None:
        return (self.statement, self.file) if self.statement else None

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    def refuse(self, code: str, message: str, node: ast.AST) -> NoReturn:
        raise Unsupported(code, message, node, self.file)

    def note(self, code: str, message: str, node: ast.AST) -> None:
        self.found.notes[reason(code, message, node, self.file)] = None

    def rewrite(self, node: ast.AST, code: Sym) -> None:
        """Ask for an edit to a method. `setup` needs none, since it is written anew."""
        if self.in_setup or self.cls.framework == "nnx":
            return
        if not self.frame.is_editable:
            self.refuse(
                "outside-helper", "a function outside the class works on its layers or variables", node
            )
        self.found.rewrites[node] = (code, self.file)

    def escape(self, value: Value) -> None:
        """Note that any layers in `value` may be called where the interpreter cannot see it."""
        for member in members(value):
            if isinstance(member, Layer) and not member.path:
                member.site.real.escaped = True
            elif isinstance(member, Sym) and isinstance(held := definition_of(member), Field):
                self.found.escaped_fields.add(held.name)


def home_of(guards: tuple[Guard, ...], levels: tuple[Level, ...]) -> Home:
    tests = frozenset(guard.test for guard in guards if guard.staged)
    return Home(tests, tuple(level.loop for level in levels if level.loop))
