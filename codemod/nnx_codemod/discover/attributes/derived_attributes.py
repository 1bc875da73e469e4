"""Attributes of `setup` that become properties, since `__init__` must not store them.

Linen ran `setup` for every call. A value that it derived from a parameter would go stale, and a NumPy array whose values
a method needs would be traced. The statements that compute such a value move into a property of the same name.
"""

from __future__ import annotations

import ast
import itertools
import keyword
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nnx_codemod.discover.attributes.numpy_attributes import numpy_values_needed
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.effects import evaluated
from nnx_codemod.discover.flows import Flows
from nnx_codemod.project.file import COMPREHENSIONS, FUNCTIONS, File
from nnx_codemod.project.linen_names import IMPURE_FUNCTIONS, MODULE_API, NNX_MODULE_API
from nnx_codemod.project.nodes import child_nodes, descendants

_METADATA = ("shape", "dtype", "ndim", "size")
_CONTAINERS = (ast.List, ast.Tuple, ast.Dict, ast.IfExp, ast.Starred, ast.comprehension, *COMPREHENSIONS)


@dataclass(frozen=True)
class Derived:
    name: str
    #: The statements of `setup` that compute it, without the `if` statements round them.
    statements: tuple[ast.stmt, ...]
    #: The calls of `self.param` in them.
    parameters: tuple[ast.Call, ...]


@dataclass(frozen=True)
class Properties:
    """What leaves one class's `setup`."""

    derived: tuple[Derived, ...]
    #: The attribute for each parameter that they read.
    attributes: dict[ast.Call, str]
    #: The statements that `__init__` only repeats if it needs their result.
    moved: frozenset[ast.stmt]
    #: The attributes that are computed from parameters, and cannot become properties.
    stuck: frozenset[str] = frozenset()


def properties_of(cls: ModuleClass, flows: Flows) -> Properties:
    setup = cls.own_methods.get("setup")
    if setup is None or cls.framework != "linen":
        return Properties((), {}, frozenset())
    family = flows.classes.family_of(cls)
    computed, weighty = _computed_from_parameters(setup)
    wanted = computed | {name for member in family for name in numpy_values_needed(member)}
    found = (_derived(name, setup, cls.file) for name in sorted(wanted))
    derived = [each for each in found if each and _may_move(each, cls, family, flows)]
    derived.sort(key=lambda each: each.statements[-1].lineno)
    stuck = frozenset(computed - {each.name for each in derived})
    return Properties(tuple(derived), _attributes(derived, family), _moved(derived, setup, weighty), stuck)


def _key(node: ast.AST) -> str:
    """`x` or `self.x`; empty for anything else."""
    if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) and node.id != "self" else ""


def _is_parameter(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and _key(node.func) == "self.param"


def _outside_parameters(root: ast.AST) -> Iterator[ast.AST]:
    """The nodes of some code, without the insides of `self.param(...)`."""
    pending = [root]
    for node in pending:
        yield node
        pending += [] if _is_parameter(node) else child_nodes(node)


def _reads(nodes: Iterable[ast.AST]) -> set[str]:
    return {key for node in nodes if (key := _key(node)) and isinstance(getattr(node, "ctx", None), ast.Load)}


def _changes(statement: ast.stmt) -> set[str]:
    """The variables and attributes that a statement may assign, or change in place."""
    changed = set()
    for node in descendants(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            while not _key(node) and isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            changed.add(_key(node))
        elif isinstance(node, ast.FunctionDef | ast.alias):
            changed.add(getattr(node, "asname", None) or node.name.partition(".")[0])
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            changed.update(map(_key, (getattr(call.func, "value", call), *call.args)))
    return changed - {""}


def _computed_from_parameters(setup: ast.FunctionDef) -> tuple[set[str], set[str]]:
    """The attributes that are computed from parameters, and all names that hold or depend on one."""
    holders: set[str] = set()
    results: set[str] = set()

    def is_reached(node: ast.AST) -> bool:
        if _is_parameter(node) or _key(node) in holders | results:
            return True
        return getattr(node, "attr", "") not in _METADATA and any(map(is_reached, child_nodes(node)))

    def computes(node: ast.AST) -> bool:
        if _is_parameter(node) or _key(node):
            return _key(node) in results
        return any(map(computes, child_nodes(node))) if isinstance(node, _CONTAINERS) else is_reached(node)

    assignments = (node for node in descendants(setup) if isinstance(node, ast.Assign | ast.AugAssign))
    for node in sorted(assignments, key=lambda node: node.lineno):
        if isinstance(node, ast.AugAssign):
            results |= _changes(node) if is_reached(node) else set()
        elif is_reached(node.value):
            (results if computes(node.value) else holders).update(_changes(node))
    return {name.removeprefix("self.") for name in results if "." in name}, holders | results


def _leaves(block: list[ast.stmt]) -> list[ast.stmt]:
    """The statements of a block in their order, with each `if` taken apart."""
    return [leaf for s in block for leaf in (_leaves([*s.body, *s.orelse]) if isinstance(s, ast.If) else [s])]


def _tests_round(statement: ast.stmt, file: File) -> list[ast.expr]:
    return [
        outer.test
        for outer in itertools.takewhile(lambda n: isinstance(n, ast.If), file.ancestors(statement))
        if isinstance(outer, ast.If)
    ]


def _evaluated(statement: ast.stmt, file: File) -> list[ast.AST]:
    """The nodes that a property runs for a statement."""
    return [
        node for root in (statement, *_tests_round(statement, file)) for node in _outside_parameters(root)
    ]


def _derived(name: str, setup: ast.FunctionDef, file: File) -> Derived | None:
    needed = {f"self.{name}"}
    statements: list[ast.stmt] = []
    for statement in reversed(_leaves(setup.body)):
        if _changes(statement) & needed:
            statements.insert(0, statement)
            if isinstance(statement, ast.Assign) and statement in setup.body:
                needed -= {key for key in map(_key, statement.targets) if "." not in key}
            needed |= {key for key in _reads(_evaluated(statement, file)) if "." not in key}
            needed |= _changes(statement) if isinstance(statement, ast.AugAssign) else set()
    parameters = (node for s in statements for node in _outside_parameters(s) if isinstance(node, ast.Call))
    return Derived(name, tuple(statements), tuple(filter(_is_parameter, parameters))) if statements else None


def _may_move(derived: Derived, cls: ModuleClass, family: list[ModuleClass], flows: Flows) -> bool:
    """Whether running its statements later, and again, gives what `setup` got."""
    setup, own = cls.own_methods["setup"], f"self.{derived.name}"
    inside = {node for statement in derived.statements for node in descendants(statement)}
    returns = any(isinstance(node, ast.Return) for statement in setup.body for node in evaluated(statement))
    if derived.name in NNX_MODULE_API or returns:
        return False
    for node in (node for member in family for base in member.mro for node in descendants(base.node)):
        if _key(node) == own and not isinstance(getattr(node, "ctx", None), ast.Load) and node not in inside:
            return False
    stores = [
        (s.lineno, key) for s in _leaves(setup.body) for key in _changes(s) if "." in key and key != own
    ]
    for statement in derived.statements:
        nodes = _evaluated(statement, cls.file)
        reads = [
            (min(node.lineno, statement.lineno), _key(node))
            for node in nodes
            if _reads([node]) and isinstance(node, ast.Attribute)
        ]
        attributes = {key.removeprefix("self.") for _, key in reads}
        calls = (cls.index.external_name(n.func, cls.file) for n in nodes if isinstance(n, ast.Call))
        if (
            {key for key in _changes(statement) if "." in key}
            - {own, *map(_key, _unpacked_targets(statement))}
            or any(key == stored and line <= later for line, key in reads for later, stored in stores)
            or any(key == own and line < statement.lineno for line, key in reads)
            or attributes & MODULE_API
            or any(map(cls.method, attributes))
            or any(name.startswith(IMPURE_FUNCTIONS) for name in calls)
            or flows.builds_layers(statement, cls.file)
        ):
            return False
    return all(_is_made_once(call, cls) for call in derived.parameters)


def _unpacked_targets(statement: ast.stmt) -> list[ast.expr]:
    """`a` and `b` in `a, b = ...`."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return targets[0].elts if len(targets) == 1 and isinstance(targets[0], ast.Tuple) else []


def _is_made_once(parameter: ast.Call, cls: ModuleClass) -> bool:
    name = getattr(next(iter(parameter.args), None), "value", None)
    outer = list(cls.file.ancestors(parameter))
    outer = outer[: outer.index(cls.own_methods["setup"])]
    is_repeated = any(isinstance(node, (ast.For, ast.While, *COMPREHENSIONS, *FUNCTIONS)) for node in outer)
    return isinstance(name, str) and f"raw_{name}".isidentifier() and not is_repeated


def _attributes(derived: list[Derived], family: list[ModuleClass]) -> dict[ast.Call, str]:
    bases = {base for member in family for base in member.mro} if derived else ()
    taken = {getattr(node, "attr", "") for base in bases for node in descendants(base.node)}
    taken |= {name for base in bases for name in base.file.scope_in(base.node).bindings}
    taken |= NNX_MODULE_API | MODULE_API
    names = {}
    for call in (call for each in derived for call in each.parameters):
        name = ast.literal_eval(call.args[0])
        while name in taken or not name.isidentifier() or keyword.iskeyword(name):
            name = f"raw_{name}"
        names[call] = name
    return names


def _moved(derived: list[Derived], setup: ast.FunctionDef, weighty: set[str]) -> frozenset[ast.stmt]:
    copied = {statement for each in derived for statement in each.statements}
    properties = {f"self.{each.name}" for each in derived}
    moved: set[ast.stmt] = set()
    tests = (node.test for node in descendants(setup) if isinstance(node, ast.If)) if derived else ()
    still_read = _reads(node for test in tests for node in descendants(test))
    for statement in reversed(_leaves(setup.body)) if derived else ():
        changed = _changes(statement) - properties
        is_stored = any("." in key for key in changed)
        if statement in copied and not is_stored and (changed & weighty or not changed & still_read):
            moved.add(statement)
            calls = filter(_is_parameter, descendants(statement))
            still_read |= _reads(node for call in calls for node in descendants(call))
        else:
            still_read |= _reads(descendants(statement))
    return frozenset(moved)
