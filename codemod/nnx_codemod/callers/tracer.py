"""The state of a trace, and the steps that all rules share."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from nnx_codemod.callers.callables import Callables
from nnx_codemod.callers.code import Holder
from nnx_codemod.callers.lookup import Lookup
from nnx_codemod.callers.plan import Plan
from nnx_codemod.callers.values import (
    Flow,
    Instance,
    Key,
    Lost,
    Memory,
    Module,
    Part,
    Plain,
    Record,
    Tree,
    Updates,
    Value,
    flows,
    fresh,
    is_lost,
    leaves,
    parts,
)
from nnx_codemod.project.file import Scope

_RAW_TRANSFORMS = (
    *[
        "jax.vmap",
        "jax.pmap",
        "jax.lax.",
        "jax.shard_map",
        "jax.experimental.",
        "jax.checkpoint",
        "jax.remat",
    ],
    *["jax.jvp", "jax.vjp", "jax.jac", "jax.hessian", "jax.eval_shape", "flax.jax_utils."],
)
_BY_NAME = ("flax.traverse_util.", "flax.core.pop", "flax.core.copy", "jax.tree_util.keystr")


@dataclass(eq=False)
class Frame:
    """A running function or module."""

    scope: Scope
    call: ast.Call | None = None
    #: Whether it runs directly under `jit` or `grad`, where only its arguments can be changed in place.
    is_transformed: bool = False
    #: The objects that arrive as arguments or are created here.
    holders: dict[tuple[Instance, str], Holder] = field(default_factory=dict)
    used: set[Holder] = field(default_factory=set)
    changed: set[Holder] = field(default_factory=set)
    returns: list[Memory] = field(default_factory=list)
    #: The states that left each enclosing loop by `break` and by `continue`.
    loops: list[tuple[list[Memory], list[Memory]]] = field(default_factory=list)


class Tracer:
    """Runs code abstractly. `evaluate` and `run` are given, so that the rules can call them without a cycle."""

    def __init__(
        self,
        callables: Callables,
        constructions: Mapping[ast.Call, Flow],
        factories: frozenset[Flow],
        evaluate: Callable[[Tracer, ast.expr], Value],
        run: Callable[[Tracer, list[ast.stmt]], bool],
    ):
        self.callables = callables
        self.lookup: Lookup = callables.lookup
        self.plan = Plan(self.lookup)
        self.constructions = constructions
        self.factories = factories
        #: The functions from which a construction is reached.
        self.leads_to_flow: set[ast.AST] = set()
        self._evaluate, self._run = evaluate, run
        self.memory = Memory()
        self.frames: list[Frame] = []
        #: For each enclosing `try`, the states in which its handlers may start.
        self.attempts: list[list[Memory]] = []
        self.instances: dict[Hashable, Instance] = {}
        #: For a version inside a transform, the version outside that has the same step count.
        self.steps: dict[int, int] = {}
        self.checked: set[Flow] = set()
        self.calls_followed = 0
        self._terms: dict[Hashable, int] = {}

    def evaluate(self, node: ast.expr) -> Value:
        return self._evaluate(self, node)

    def run(self, statements: list[ast.stmt]) -> bool:
        """Whether the end is reached."""
        return self._run(self, statements)

    def term(self, *structure: object) -> int:
        return self._terms.setdefault(structure, fresh())

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    def is_global(self, flow: Flow) -> bool:
        """Whether the module is constructed once, at the top of a file, and so is the same wherever it is read."""
        statement, file = self.lookup.parent(flow.call), self.lookup.file(flow.call)
        if not isinstance(statement, ast.Assign) or statement not in file.tree.body:
            return False
        target = statement.targets[0]
        return isinstance(target, ast.Name) and len(file.scope.bindings[target.id]) == 1

    def block(self, value: Value | Iterable[Flow], node: ast.AST, code: str, message: str) -> Lost:
        """`{}` in the message stands for the node's code."""
        if isinstance(value, Value) and is_lost(value):
            return Lost()
        owners = flows(value) if isinstance(value, Value) else value
        return self.plan.block(owners, node, code, message.replace("{}", self.lookup.quote(node), 1))

    def vanishes(self, value: Value) -> bool:
        """Whether the rewritten code has no such value, because the model or the optimizer stands for it."""
        if isinstance(value, Record):
            return value.kind != "tuple" or bool(value.items) and all(map(self.vanishes, value.values))
        if isinstance(value, Module):
            return value.is_apply or value.flow not in self.factories
        return isinstance(value, Part | Updates | Key)

    def shrinks(self, value: Value) -> bool:
        """Whether this is a tuple that loses some of its items, but not all."""
        return not self.vanishes(value) and any(map(self.vanishes, leaves(value)))

    def plain(self, node: ast.expr) -> Plain:
        """Evaluates an expression whose place has no use for a model."""
        return self.as_plain(self.evaluate(node), node)

    def as_plain(self, value: Value, node: ast.AST) -> Plain:
        if isinstance(value, Plain):
            return value
        self.escape(value, node)
        return Plain()

    def escape(self, value: Value, node: ast.AST) -> Lost:
        """Blocks the value's flow, with the most telling reason for the place where `node` stands."""
        if is_lost(value):
            return Lost()
        user = self.lookup.parent(node)
        while isinstance(user, ast.Tuple | ast.keyword | ast.Starred | ast.List | ast.Dict):
            user = self.lookup.parent(user)
        if any(isinstance(leaf, Key) for leaf in leaves(value)) and not parts(value):
            return self.block(value, node, "custom-train-state", "{} is an extra field of the train state")
        if isinstance(user, ast.Call) and user.func is not node:
            if name := self.transform_at(user):
                return self.block(value, node, "raw-transform", f"{{}} passes through `{name}`")
            name = self.lookup.called(user)
            if name.startswith(_BY_NAME) or name.endswith("with_path"):
                return self.block(value, node, "weights-by-name", f"{{}} is passed to `{name}`")
            if name.startswith(("optax.incremental_update", "optax.periodic_update", "copy.")):
                return self.block(
                    value, node, "several-weight-sets", f"`{name}` makes other weights from {{}}"
                )
            return self.block(
                value, node, "flow-escapes", f"{{}} is passed to {self.lookup.quote(user.func)}"
            )
        is_weights = isinstance(value, Part | Tree) or isinstance(value, Record) and value.kind == "variables"
        if is_weights and isinstance(user, ast.Subscript | ast.Attribute | ast.For | ast.comprehension):
            return self.block(value, node, "weights-by-name", "{} is taken apart by name")
        place = (
            f" in {self.lookup.quote(user)}"
            if user and hasattr(user, "lineno") and not hasattr(user, "body")
            else ""
        )
        return self.block(value, node, "flow-escapes", f"{{}} is used{place} in a way that is not understood")

    def transform_at(self, node: ast.AST) -> str:
        """The raw transform that a call or decorator applies, or that made the function it calls."""
        heads = [node.func, *node.args[:1]] if isinstance(node, ast.Call) else [node]
        if self.lookup.called(node) != "functools.partial":
            heads = heads[:1]
        for head in heads:
            for origin in self.callables.origins(head) if isinstance(head, ast.expr) else ():
                definition = self.lookup.definition(origin)
                inner: list[ast.expr] = (
                    [origin] if isinstance(origin, ast.Call) and origin is not node else []
                )
                inner += definition.decorator_list if isinstance(definition, ast.FunctionDef) else []
                names = [self.lookup.external(origin), *map(self._outermost_transform, inner)]
                if name := next((name for name in names if name.startswith(_RAW_TRANSFORMS)), ""):
                    return name
        return ""

    def _outermost_transform(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Call):
            return self.lookup.external(node)
        name = self.lookup.called(node)
        is_wrapper = name in ("functools.partial", "jax.jit") and node.args
        return self._outermost_transform(node.args[0]) if is_wrapper else name

    def check_current(self, value: Value, node: ast.AST) -> None:
        for part in parts(value):
            if not self.memory.is_current(part):
                message = f"{{}} may use `{part.name}` other than the model's current ones"
                self.block(part, node, "several-weight-sets", message)

    def holder(self, instance: Instance, role: str, node: ast.AST, *, changes: bool = False) -> Holder:
        """The variable by which the code at `node` will reach the model or its optimizer."""
        is_outside_transform = False
        for frame in reversed(self.frames):
            holder = frame.holders.get((instance, role))
            if holder and self.encloses(frame.scope):
                if changes and is_outside_transform:
                    message = f"{{}} changes the {role} under `jit` or `grad`, where it is not an argument"
                    self.block([instance.flow], node, "raw-transform", message)
                frame.used.add(holder)
                if changes:
                    frame.changed.add(holder)
                self.use(holder, instance, self.lookup.scope(node))
                return holder
            is_outside_transform |= frame.is_transformed
        self.block([instance.flow], node, "flow-escapes", f"the {role} would be out of reach at {{}}")
        return Holder(self.frame.scope, node, role)

    def encloses(self, scope: Scope) -> bool:
        inner: Scope | None = self.frame.scope
        while inner and inner is not scope:
            inner = inner.parent
        return inner is scope

    def create(self, instance: Instance, role: str, node: ast.AST) -> Holder:
        holder = self.frame.holders[instance, role] = Holder(self.frame.scope, node, role)
        self.use(holder, instance, self.lookup.scope(node))
        return holder

    def use(self, holder: Holder, instance: Instance, scope: Scope) -> None:
        self.plan.holders[holder].add(scope)
        self.plan.holder_flows.setdefault(holder, instance.flow)

    def drop(self, node: ast.expr, owners: Iterable[Flow]) -> None:
        """The new code has no use for this expression, but must keep what else it does."""
        calls = (part for part in ast.walk(node) if isinstance(part, ast.Call | ast.NamedExpr))
        if not all(call in self.plan.erased or self.lookup.is_pure(call) for call in calls):
            self.plan.hoist(node, owners, node)
        else:
            self.plan.erased.add(node)
