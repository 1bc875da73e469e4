"""The interpreter's state."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NoReturn

from nnx_codemod.interpret.trace.frames import Argument, Arguments, Frame
from nnx_codemod.interpret.trace.sites import Layer, Level, Site, home_of
from nnx_codemod.interpret.trace.trace import ClassTrace, Environment
from nnx_codemod.project.file import File
from nnx_codemod.project.problems import Unsupported, reason
from nnx_codemod.symbolic.availability import dependence
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.program import Assign, Guard, Home, Step, VariableId, With
from nnx_codemod.symbolic.symbols import FALSE, Dependence, Field, Sym, Unknown, Value, Var, definition_of
from nnx_codemod.symbolic.values import code_of, members

RESULT = "<result>"


class FoundFactory(Exception):
    """The result of this call is used as a module, so interpretation has to start again knowing that."""

    def __init__(self, node: ast.Call):
        self.node = node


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


@dataclass
class Cursor:
    """Where the interpreter is."""

    frame: Frame
    path: Path
    levels: tuple[Level, ...] = ()
    #: The method that was called from outside.
    entry: str = "setup"
    statement: ast.stmt | None = None
    #: In a branch that this call of a helper never takes.
    is_dead: bool = False

    def saved(self) -> Cursor:
        return replace(self, path=self.path.copy())


class Machine(ClassTrace):
    """A trace in the making. The constructs reach each other through the four methods that `Interpreter` fills in."""

    def __init__(self, environment: Environment):
        super().__init__(**vars(environment))
        #: Holds the attributes of `self`.
        self.root = Frame(self.cls.node, self.cls.file, self.cls)
        self.at = Cursor(self.root, Path({self.root: {}}, Geometry(may_spell_shapes=self.probing)))
        self.effects_of = self.context.catalog.effects
        #: Counts layers made or called, and attributes set.
        self.effects = 0
        self.shares: list[Share] = []
        #: The variables, not modelled, whose objects the current statement changes.
        self.unrepeated: set[VariableId] = set()
        #: The variable of `__init__` for each example input.
        self.examples: dict[str, Var] = {}
        #: For probes: the last value of each expression, and the shape that each layer-building helper returned.
        self.values: dict[ast.AST, Value] = {}
        self.returned: dict[ast.AST, Sym] = {}
        #: The expressions behind the entries of dicts, by the identity of their values.
        self.entries: dict[int, Argument] = {}
        self.first_sites: dict[tuple[object, ...], Site] = {}
        #: Cells that were built only for their carry, each with the compact method that numbered it.
        self.spare_cells: list[tuple[str, Frame]] = []
        #: Results of unknown calls that may be constructions; for build-time ones, by the identity of their code.
        self.possible_modules: set[Value] = set()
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

    def trace(self) -> ClassTrace:
        self.stored.update(self.attributes)
        return ClassTrace(**{each.name: getattr(self, each.name) for each in dataclasses.fields(self)})

    @property
    def geometry(self) -> Geometry:
        return self.at.path.geometry

    @property
    def file(self) -> File:
        return self.at.frame.file

    @property
    def in_setup(self) -> bool:
        return self.at.entry == "setup"

    @property
    def is_dry(self) -> bool:
        """Whether the code being interpreted is part of the dry run."""
        return self.by_example and self.at.entry == "__call__"

    @property
    def runs_in_order(self) -> bool:
        """Whether `__init__` can run every statement here, rather than only those that it understands."""
        return self.in_setup or self.is_dry

    def is_static(self, values: Iterable[Value]) -> bool:
        """Whether all these are known at construction, and so are no arrays of the call."""
        codes = [code_of(value) for value in values]
        return None not in codes and not (self.is_dry and Dependence.VALUE in map(dependence, codes))

    @property
    def locals(self) -> dict[str, Value]:
        return self.at.path.variables[self.at.frame]

    @property
    def attributes(self) -> dict[str, Value]:
        return self.at.path.variables[self.root]

    def scope_holding(self, name: str) -> dict[str, Value] | None:
        if name.startswith("self."):
            return self.attributes if name in self.attributes else None
        frame: Frame | None = self.at.frame
        while frame:
            names = self.at.path.variables.get(frame, frame.final)
            if name in names:
                return names
            frame = frame.closure
        return None

    def lookup(self, name: str) -> Value | None:
        names = self.scope_holding(name)
        return names[name] if names else None

    @property
    def home(self) -> Home:
        return home_of(self.at.path.guards, self.at.levels)

    def emit(self, step: Step) -> None:
        self.program.add(step, self.home)

    def define(self, name: str, value: Sym, *, generated: bool = False, keep: bool = False) -> Var:
        var = Var(name, value, generated=generated)
        self.emit(Assign(var, value, keep=keep, origin=None if generated else self.origin))
        return var

    @property
    def origin(self) -> tuple[ast.stmt, File] | None:
        return (self.at.statement, self.file) if self.at.statement else None

    def aside(self) -> AbstractContextManager[None]:
        """Round code that is interpreted for what it shows, and that `__init__` does not run."""
        return self.program.inside(With(Unknown()).body)

    def refuse(self, code: str, message: str, node: ast.AST) -> NoReturn:
        raise Unsupported(code, message, node, self.file)

    def note(self, code: str, message: str, node: ast.AST) -> None:
        self.notes[reason(code, message, node, self.file)] = None

    def rewrite(self, node: ast.AST, code: Sym) -> None:
        """Ask for an edit to a method. `setup` needs none, since it is written anew."""
        if self.in_setup or self.cls.framework == "nnx":
            return
        if not self.at.frame.is_editable:
            self.refuse(
                "outside-helper", "a function outside the class works on its layers or variables", node
            )
        self.edits.rewrites[node] = (code, self.file)

    def escape(self, value: Value) -> None:
        """Note that any layers in `value` may be called where the interpreter cannot see it."""
        for member in members(value):
            if isinstance(member, Layer) and not member.path:
                member.site.original.usage.escaped = True
            elif isinstance(member, Sym) and isinstance(held := definition_of(member), Field):
                self.fields.escaped.add(held.name)
