"""Branches: running both arms, and joining what they leave."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace

from nnx_codemod.interpret.machine import RESULT, Machine, Path
from nnx_codemod.interpret.trace.frames import Frame
from nnx_codemod.interpret.trace.sites import Layer, Weight, is_structural
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import dependence, is_call_time
from nnx_codemod.symbolic.facts import consequences, decide, either, given_facts, staged_part
from nnx_codemod.symbolic.program import Assign, Block, Guard, If
from nnx_codemod.symbolic.symbols import (
    FALSE,
    NONE,
    TRUE,
    Axis,
    Cond,
    Const,
    Dependence,
    Example,
    Input,
    Op,
    Query,
    Span,
    Sym,
    Unknown,
    Value,
    Var,
    cond,
    definition_of,
    during_init,
    integer,
    negated,
    rewrite,
    walk,
)
from nnx_codemod.symbolic.values import (
    Array,
    Choice,
    Each,
    Impossible,
    Map,
    Opaque,
    Rest,
    Seq,
    code_of,
    holds,
    members,
    options,
    with_code,
)

_MOST_OPTIONS = 12


def truth(value: Value) -> Sym:
    """`value` as a test."""
    if isinstance(value, Sym):
        return value
    if isinstance(value, Input):
        return Query(value, "value")
    if isinstance(value, Choice):
        return either(value.test, truth(value.then), truth(value.otherwise))
    if isinstance(value, Seq) and any(not isinstance(item, Span | Each | Rest) for item in value.items):
        return TRUE
    if isinstance(value, Seq) and not value.items:
        return FALSE
    if isinstance(value, Array | Seq | Map | Opaque | Impossible):
        return code_of(value) or Unknown()
    return TRUE


def given(m: Machine, value: Value) -> Sym:
    """The test `value is not None`."""
    if isinstance(value, Query) and value.kind == "value":
        return Op("flag", (Op("is not", (value, NONE)),))
    if isinstance(value, Input):
        m.inputs.optional.add(value)
        return Query(value, "given")
    if isinstance(value, Choice):
        return either(value.test, given(m, value.then), given(m, value.otherwise))
    if isinstance(value, Sym):
        form = Example(value.code, Dependence.FORM) if isinstance(value, Example) else value
        return Op("is not", (form, NONE))
    return Unknown() if isinstance(value, Opaque) else TRUE


def narrowed(m: Machine, value: Value) -> Value:
    """`value` as it is on the current path."""
    while isinstance(value, Choice) and (result := decide(m.at.path.facts, value.test)) is not None:
        arm = value.then if result else value.otherwise
        value = (
            replace(arm, code=value.code)
            if isinstance(arm, Choice | Seq | Map | Layer) and value.code
            else arm
        )
    if isinstance(value, Array) and m.at.path.facts:
        return replace(value, shape=tuple(given_facts(m.at.path.facts, size) for size in value.shape))
    return value


Arm = Callable[[], Value | None]


def branch(m: Machine, test: Sym, then: Arm, otherwise: Arm, node: ast.AST | None = None) -> Value:
    """Run both arms and join their variables and results."""
    if (known := decide(m.at.path.facts, test)) is not None:
        return (then if known else otherwise)() or NONE
    staged = m.is_dry or not is_call_time(test)
    step = If(test, is_expression=isinstance(node, ast.expr))
    if staged:
        step.origin = m.origin if isinstance(node, ast.stmt) else None
        m.emit(step)
    before, paths, results = m.at.path, [], []
    for arm, outcome, block in ((then, test, step.then), (otherwise, negated(test), step.otherwise)):
        m.at.path = before.copy()
        m.at.path.facts.update(consequences(outcome, True))
        _learn_ranks(m, outcome)
        if not staged:
            block = _enter_call_time_arm(m, outcome)
        else:
            m.at.path.guards += (Guard(outcome, True),)
            if _is_loose(outcome) is False:
                m.at.path.guards += (Guard(Unknown(), False),)
            elif m.is_dry and is_call_time(outcome):
                m.at.path.guards += (Guard(outcome, False),)
        with m.program.inside(block):
            result = arm() or NONE
        paths.append(m.at.path)
        results.append(Impossible() if m.at.path.exit == "raise" else result)
    m.at.path = before
    joiner = _Joiner(m, test if staged else Op("flag", (test,)), step if staged else None, paths)
    joiner.join_paths()
    result = joiner.join(results[0], results[1])
    if m.is_dry and (answer := during_init(test)) is not None:
        _keep_one_arm(m, step, answer, node)
    return result


def _keep_one_arm(m: Machine, step: If, answer: bool, node: ast.AST | None) -> None:
    """The dry run is Linen's `init`, so it takes the arm that `init` took."""
    other = step.otherwise if answer else step.then
    skipped = set(other.walk())
    if any(site.step in skipped and site.kind != "variable" for site in m.sites):
        m.refuse("unusual-code", "it builds a layer where `init` does not go", node or m.at.frame.node)
    other.steps.clear()
    step.test = Const(answer)


def _learn_ranks(m: Machine, test: Sym) -> None:
    """Under `if x.ndim == 4`, the rank is known."""
    for atom, is_true in consequences(test, True):
        if (
            is_true
            and isinstance(atom, Op)
            and atom.name == "=="
            and (rank := integer(atom.args[1])) is not None
        ):
            for part in walk(atom.args[0]):
                if isinstance(part, Op) and part.name == "len" and isinstance(span := part.args[0], Span):
                    if (extra := integer(arithmetic.subtract(atom.args[0], part))) is not None:
                        m.geometry.with_rank(m.geometry.expand((span,)), rank - extra)


def _is_loose(test: Sym) -> bool | None:
    """For a test that rests on a `maybe`: whether it errs towards true."""
    test = definition_of(test)
    if isinstance(test, Op) and test.name == "maybe":
        return True
    if isinstance(test, Op) and test.name in ("not", "and", "or"):
        results = {
            result != (test.name == "not") for arg in test.args if (result := _is_loose(arg)) is not None
        }
        return all(results) if results else None
    return None


def _enter_call_time_arm(m: Machine, test: Sym) -> Block:
    """`__init__` runs both arms of a branch that it cannot decide, as far as the configuration allows them."""
    necessary, block = staged_part(test), m.program.block
    if necessary != TRUE:
        step = If(necessary)
        m.emit(step)
        block = step.then
        m.at.path.guards += (Guard(necessary, True),)
    m.at.path.guards += (Guard(test, False),)
    return block


class _Joiner:
    def __init__(self, m: Machine, test: Sym, step: If | None, paths: list[Path]):
        self.m = m
        self.test = test
        self.step = step
        self.paths = paths
        self.named: dict[Sym, Sym] = {}

    def join_paths(self) -> None:
        m, (first, second) = self.m, self.paths
        alive = [path for path in self.paths if path.exit != "raise"]
        if len(alive) < 2:
            survivor = alive[0] if alive else first
            m.at.path = replace(survivor, guards=m.at.path.guards)
            self._rehome(survivor)
            return
        going_on = [path for path in alive if not (path.exit == "return" and path.exited == TRUE)]
        geometry = going_on[0].geometry if len(going_on) == 1 else first.geometry.merged(second.geometry)
        exited = either(self.test, first.exited, second.exited)
        kinds = {path.exit for path in alive if path.exited != FALSE}
        variables: dict[Frame, dict[str, Value]] = {}
        m.at.path = Path(
            variables,
            geometry,
            m.at.path.guards,
            m.at.path.facts,
            exited,
            kinds.pop() if len(kinds) == 1 else "",
        )
        for frame, left in first.variables.items():
            right = second.variables[frame]
            joined = variables[frame] = left | right
            for name in joined:
                if (
                    frame is m.at.frame
                    and name != RESULT
                    and len(going_on) == 1
                    and name in going_on[0].variables[frame]
                ):
                    joined[name] = going_on[0].variables[frame][name]
                elif name in left and name in right and left[name] is not right[name]:
                    joined[name] = self.join(left[name], right[name], name)

    def _rehome(self, survivor: Path) -> None:
        """When the other arm raises, what this one assigned is there for all that follows."""
        if self.step:
            block = self.step.then if survivor is self.paths[0] else self.step.otherwise
            added = {guard.test for guard in survivor.guards[len(self.m.at.path.guards) :]}
            for var in (var for step in block.walk() for var in step.writes if var in self.m.program.homes):
                self.m.program.homes[var] = replace(
                    self.m.program.homes[var], tests=self.m.program.homes[var].tests - added
                )

    def join(self, then: Value, otherwise: Value, name: str = "") -> Value:
        if then is otherwise or isinstance(otherwise, Impossible):
            return then
        if isinstance(then, Impossible):
            return otherwise
        value = self._structure(then, otherwise, name)
        first, second = code_of(then), code_of(otherwise)
        if first is None or second is None:
            return value
        if first != second and self.m.in_setup and holds(value, Weight):
            return with_code(value, Op("weight", (self._merge(_stored(first), _stored(second), name),)))
        return with_code(value, first if first == second else self._merge(first, second, name))

    def _merge(self, then: Sym, otherwise: Sym, name: str) -> Sym:
        choice = cond(self.test, then, otherwise)
        if self.m.is_dry and (answer := during_init(self.test)) is not None:
            choice = Example(then if answer else otherwise, Dependence.VALUE)
        if not name or self.step is None:
            return choice
        var = Var(name.lstrip("~"), choice)
        if name.startswith("<"):  # not a variable of the author's
            held = next((arm for arm in (then, otherwise) if isinstance(arm, Var) and name != RESULT), None)
            var.name, var.generated = held.name if held else "result", True
        self.step.then.add(Assign(var, then))
        self.step.otherwise.add(Assign(var, otherwise))
        self.m.program.homes[var] = self.m.home
        if self.m.is_dry and (level := dependence(choice)):
            var.definition = None
            return Example(var, level)
        return var

    def _structure(self, then: Value, otherwise: Value, name: str) -> Value:
        if isinstance(then, Sym) and isinstance(otherwise, Sym):
            return then
        if self.m.is_dry and any(dependence(code_of(arm)) for arm in (then, otherwise)):
            if not any(is_structural(arm) or isinstance(arm, Map) for arm in (then, otherwise)):
                return Opaque()
        if isinstance(then, Array | Input | Opaque) and isinstance(otherwise, Array | Input | Opaque):
            if then == otherwise:
                return with_code(then, None)
            is_stored = self.m.in_setup and Weight in (type(then), type(otherwise))
            if not is_stored and (isinstance(then, Array) or isinstance(otherwise, Array)):
                if not any(
                    value in self.m.inputs.optional for value in (then, otherwise) if isinstance(value, Input)
                ):
                    return self._array(then, otherwise)
        if isinstance(then, Seq) and isinstance(otherwise, Seq):
            return self._sequence(then, otherwise, name)
        if isinstance(then, Map) and isinstance(otherwise, Map) and then.kind == otherwise.kind:
            if [key for key, _ in then.entries] == [key for key, _ in otherwise.entries]:
                entries = tuple(
                    (k, self.join(a, b)) for (k, a), (_, b) in zip(then.entries, otherwise.entries)
                )
                return Map(entries, then.kind, then.is_open or otherwise.is_open)
        if then == otherwise:
            return with_code(then, None)
        choice = Choice(self.test, then, otherwise)
        if len(options(choice)) > _MOST_OPTIONS and not any(
            isinstance(part, Layer) for part in members(choice)
        ):
            return Opaque()
        return choice

    def _array(self, then: Value, otherwise: Value) -> Array:
        shapes = [path.geometry.of(value) for path, value in zip(self.paths, (then, otherwise))]
        if not isinstance(then, Array) or not isinstance(otherwise, Array) or then.shape != otherwise.shape:
            return Array(tuple(map(self._named, self.m.geometry.join(self.test, *shapes))))
        return Array(then.shape)

    def _named(self, size: Sym) -> Sym:
        """Long chains of branches would otherwise give expressions of exponential length."""
        if isinstance(size, Cond) and size.test == self.test:
            if size not in self.named:
                self.named[size] = self.m.define("features", size, generated=True)
            return self.named[size]
        return size

    def _sequence(self, then: Seq, otherwise: Seq, name: str) -> Value:
        widths = None
        if then.widths and otherwise.widths:
            is_same = then.widths == otherwise.widths
            widths = then.widths if is_same else self._merge(then.widths, otherwise.widths, widths_name(name))
        if all(isinstance(item, Span | Axis | Const | Var) for item in (*then.items, *otherwise.items)):
            if not (then.is_fixed and otherwise.is_fixed):
                return Seq(
                    self.m.geometry.join(
                        self.test, self.m.geometry.sizes(then), self.m.geometry.sizes(otherwise)
                    )
                )
        items: list[Value] = []
        for a, b in zip(then.items, otherwise.items):
            if a is not b and (isinstance(a, Span | Each | Rest) or isinstance(b, Span | Each | Rest)):
                break
            items.append(self.join(a, b))
        shared = len(items)
        for arm, test in ((then, self.test), (otherwise, negated(self.test))):
            items += (
                Rest() if isinstance(i, Span | Rest) else Each(None, i, test) for i in arm.items[shared:]
            )
        return Seq(tuple(items), then.kind, widths)


def _stored(code: Sym) -> Sym:
    """Parameters themselves, rather than their values."""
    return rewrite(
        code, lambda part: part.args[0] if isinstance(part, Op) and part.name == "weight" else None
    )


def widths_name(name: str) -> str:
    return f"{name.removeprefix('self.')}_features" if name and name[0] != "<" else "widths"


def join(m: Machine, test: Sym, then: Value, otherwise: Value) -> Value:
    """The value `then if test else otherwise`, where neither has effects."""
    if (known := decide(m.at.path.facts, test)) is not None:
        return then if known else otherwise
    is_marked = isinstance(test, Op) and test.name == "flag"
    marked = Op("flag", (test,)) if is_call_time(test) and not (is_marked or m.is_dry) else test
    return _Joiner(m, marked, None, [m.at.path, m.at.path]).join(then, otherwise)


def over(m: Machine, value: Value, operation: Callable[[Value], Value]) -> Value:
    """Apply an operation without effects to each thing that `value` may be."""
    value = narrowed(m, value)
    if isinstance(value, Choice):
        return join(m, value.test, over(m, value.then, operation), over(m, value.otherwise, operation))
    return operation(value)
