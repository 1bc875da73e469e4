"""What the tracer knows of a value.

Linen code passes weights around as immutable values, while an NNX model is changed in place. The two agree if
the code only ever uses the latest value. So every part of a model has a version, each update makes a new one,
and a use of any other version stops the rewrite.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace

from nnx_codemod.callers.classes import ModelClass
from nnx_codemod.callers.code import MODEL, OPTIMIZER

PARAMS, STATS, OPT_STATE = "params", "batch_stats", "opt_state"
STALE = -1
fresh = itertools.count().__next__


@dataclass(frozen=True, eq=False)
class Flow:
    """One `NNXToLinen(Class, ...)`, and all that follows from it."""

    call: ast.Call
    model_class: ModelClass
    #: The expression that names the class, and the arguments for the class.
    class_name: ast.expr
    arguments: tuple[ast.expr | ast.keyword, ...]


@dataclass(eq=False)
class Instance:
    """The model that one `init` creates, on one path of calls."""

    flow: Flow
    configuration: Hashable = None
    #: The call that creates its optimizer, and the expressions that the transformation comes from.
    optimizer: tuple[ast.AST, list[ast.expr]] | None = None


@dataclass(frozen=True)
class Plain:
    """Anything else. Two values with one `term` are surely equal."""

    term: int = field(default_factory=fresh)


@dataclass(frozen=True)
class Lost:
    """Belongs to a flow that is known to stay, so nothing more need be said about it."""


@dataclass(frozen=True)
class Ambiguous:
    """Different things on different paths."""

    flows: frozenset[Flow]
    is_module: bool


@dataclass(frozen=True)
class Module:
    flow: Flow
    #: The terms of its arguments.
    configuration: Hashable
    #: Whether this is the module's `apply`.
    is_apply: bool = False


@dataclass(frozen=True)
class Part:
    """One version of a model's parameters, batch statistics or optimizer state."""

    instance: Instance
    name: str
    version: int
    #: Whether the call that gave this value will return the object that holds it.
    is_returned: bool = False

    @property
    def role(self) -> str:
        return OPTIMIZER if self.name == OPT_STATE else MODEL


@dataclass(frozen=True)
class Tree:
    """A new tree that is laid out like the parameters, such as their gradients."""

    instance: Instance


@dataclass(frozen=True)
class Updates:
    """The result of `tx.update`, which takes the parameters from one version to the next."""

    instance: Instance
    before: int
    after: int


@dataclass(frozen=True)
class Key:
    """A value from an extra field of the train state. It has no place to live, so it may only feed `rngs=`."""

    flow: Flow
    term: int


@dataclass(frozen=True)
class Record:
    #: `tuple`, `variables`, `state` or `bound`.
    kind: str
    items: tuple[tuple[str | int, Value], ...]

    def get(self, key: object) -> Value | None:
        return next((value for name, value in self.items if name == key), None)

    @property
    def values(self) -> list[Value]:
        return [value for _, value in self.items]


Value = Plain | Lost | Ambiguous | Module | Part | Tree | Updates | Key | Record


def tuple_of(*values: Value) -> Record:
    return Record("tuple", tuple(enumerate(values)))


def is_record(value: Value | None, kind: str) -> bool:
    return isinstance(value, Record) and value.kind == kind


def leaves(value: Value) -> Iterator[Value]:
    if isinstance(value, Record):
        for item in value.values:
            yield from leaves(item)
    else:
        yield value


def parts(value: Value) -> list[Part]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Part)]


def with_parts(value: Value, change: Callable[[Part], Part]) -> Value:
    if isinstance(value, Record):
        return Record(value.kind, tuple((key, with_parts(item, change)) for key, item in value.items))
    return change(value) if isinstance(value, Part) else value


def bare_params(value: Value | None) -> Part | None:
    """The parameters, if the value is just those, or variables with nothing else."""
    found = parts(value) if isinstance(value, Part) or value and is_record(value, "variables") else []
    return found[0] if [part.name for part in found] == [PARAMS] else None


def like(template: Value, params: Part) -> Value:
    """New parameters, wrapped as `template` wraps its own."""
    return params if isinstance(template, Part) else Record("variables", ((PARAMS, params),))


def flows(*values: Value | None) -> frozenset[Flow]:
    found: set[Flow] = set()
    for leaf in (leaf for value in values if value for leaf in leaves(value)):
        if isinstance(leaf, Ambiguous):
            found |= leaf.flows
        elif isinstance(leaf, Module | Key):
            found.add(leaf.flow)
        elif isinstance(leaf, Part | Tree | Updates):
            found.add(leaf.instance.flow)
    return frozenset(found)


def is_lost(*values: Value) -> bool:
    return any(isinstance(leaf, Lost) for value in values for leaf in leaves(value))


def outline(value: Value) -> Hashable:
    """What the rewritten code depends on: the value's structure, without its identity."""
    if isinstance(value, Record):
        return value.kind, tuple((key, outline(item)) for key, item in value.items)
    if isinstance(value, Part):
        return value.name, value.is_returned
    return value.is_apply if isinstance(value, Module) else type(value).__name__


@dataclass
class Memory:
    """The state of the traced program at one point."""

    variables: dict[Hashable, Value] = field(default_factory=dict)
    versions: dict[tuple[Instance, str], int] = field(default_factory=dict)
    used_keys: frozenset[Hashable] = frozenset()

    def copy(self) -> Memory:
        return Memory(dict(self.variables), dict(self.versions), self.used_keys)

    def is_current(self, part: Part) -> bool:
        return self.versions.get((part.instance, part.name)) == part.version

    def renew(self, instance: Instance, name: str) -> Part:
        self.versions[instance, name] = fresh()
        return Part(instance, name, self.versions[instance, name])

    def summary(self) -> dict[Hashable, Hashable]:
        """Equal for two passes through a loop once a further pass can show nothing new."""
        return {
            name: (outline(value), tuple(map(self.is_current, parts(value))))
            for name, value in self.variables.items()
        }


def join(memories: list[Memory]) -> Memory:
    """What holds whichever of the paths was taken."""
    first, *others = memories
    for second in others:
        both = Memory(first.variables | second.variables, first.versions | second.versions)
        both.used_keys = first.used_keys | second.used_keys
        for key, version in first.versions.items():
            if second.versions.get(key, version) != version:
                both.versions[key] = fresh()
        for name in both.variables:
            sides = [(m.variables[name], m) for m in (first, second) if name in m.variables]
            both.variables[name] = _join(*sides[0], *sides[-1], both)
        first = both
    return first


def _join(a: Value, a_memory: Memory, b: Value, b_memory: Memory, both: Memory) -> Value:
    if isinstance(a, Part) and isinstance(b, Part) and replace(a, version=0) == replace(b, version=0):
        if a_memory.is_current(a) and b_memory.is_current(b):
            return replace(a, version=both.versions[a.instance, a.name])
        return a if a == b else replace(a, version=STALE)
    if (
        isinstance(a, Record)
        and isinstance(b, Record)
        and a.kind == b.kind
        and [key for key, _ in a.items] == [key for key, _ in b.items]
    ):
        pairs = zip(a.items, b.values)
        return Record(a.kind, tuple((k, _join(x, a_memory, y, b_memory, both)) for (k, x), y in pairs))
    if a == b:
        return a
    if is_lost(a, b):
        return Lost()
    if isinstance(a, Key) and isinstance(b, Key) and a.flow is b.flow:
        return Key(a.flow, fresh())
    is_module = all(isinstance(v, Module | Plain) or getattr(v, "is_module", False) for v in (a, b))
    return Ambiguous(flows(a, b), is_module) if flows(a, b) else Plain()
