"""What tracing finds: the uses that block a flow, and the edits for those that nothing blocks."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from nnx_codemod.callers.callables import Function, Transform
from nnx_codemod.callers.code import Code, Holder
from nnx_codemod.callers.lookup import Lookup, Variable
from nnx_codemod.callers.values import Flow, Lost
from nnx_codemod.project.file import Scope
from nnx_codemod.project.outcomes import Reason


@dataclass
class Table:
    """One kind of finding about nodes. A node that is traced several times must give the same each time."""

    plan: Plan
    entries: dict[Any, Any] = field(default_factory=dict)
    owners: dict[Any, frozenset[Flow]] = field(default_factory=dict)

    def put(self, node: ast.AST, finding: Hashable, flows: Iterable[Flow]) -> None:
        self.owners[node] = self.owners.get(node, frozenset()).union(flows)
        if self.entries.setdefault(node, finding) != finding:
            subject = f"`{node.name}`" if isinstance(node, ast.FunctionDef) else self.plan.lookup.quote(node)
            message = (
                f"{subject} also runs with other values, for which it cannot be rewritten in the same way"
            )
            self.plan.block(self.owners[node], node, "flow-escapes", message)


class Plan:
    def __init__(self, lookup: Lookup):
        self.lookup = lookup
        self.blockers: dict[Flow, list[Reason]] = defaultdict(list)
        self.notes: dict[Flow, dict[str, Reason]] = defaultdict(dict)
        #: Flows whose module is only applied to the weights of another flow.
        self.followers: dict[Flow, Flow] = {}
        self.initialized: set[Flow] = set()
        #: Flows whose constructor arguments cannot move to `init`, so that a `partial` carries them there.
        self.factories: set[Flow] = set()

        #: The outline of each name that is read, of each function's arguments, and of its result.
        self.reads, self.inputs, self.results = Table(self), Table(self), Table(self)
        #: New code for an expression.
        self.replacements = Table(self)
        #: Statements to put before the one that holds an expression, in order of evaluation.
        self.hoists = Table(self)
        #: New code for a statement, or `None` to remove it.
        self.statements = Table(self)
        #: What replaces each parameter of a function, and each argument of a call.
        self.parameters, self.arguments = Table(self), Table(self)
        self.transforms: dict[Transform, Function] = {}
        #: Calls that do nothing but repackage weights.
        self.erased: set[ast.AST] = set()
        self.followed: set[ast.Call] = set()
        #: Functions that only work when called from traced code.
        self.dependents: dict[Function, frozenset[Flow]] = defaultdict(frozenset)
        self.tracked: dict[Variable, frozenset[Flow]] = defaultdict(frozenset)
        #: Variables that will still exist, and those of them that will hold a `partial`.
        self.kept: set[Variable] = set()
        self.factory_variables: set[Variable] = set()
        #: The scopes that use each holder, and the flow that it belongs to.
        self.holders: dict[Holder, set[Scope]] = defaultdict(set)
        self.holder_flows: dict[Holder, Flow] = {}
        #: Calls of jitted functions in a loop, with why each cannot be bound ahead, if so.
        self.hot_steps: dict[Function, tuple[frozenset[Flow], str]] = {}
        #: Variables that hold an Optax transformation.
        self.transformations: set[Variable] = set()
        #: Each `NNXToLinen.of(Class)` that only names a method for a flow's `apply`.
        self.class_uses: set[ast.Call] = set()
        #: Where each flow's constructor arguments move to, and the reverse.
        self.destinations: dict[Flow, ast.AST] = {}
        self.arrivals: dict[ast.AST, Flow] = {}
        #: The flow and the layout of each call that writes or reads a checkpoint.
        self.saves: dict[ast.Call, tuple[Flow, str]] = {}
        self.restores: dict[ast.Call, tuple[Flow, str]] = {}

    def reason(self, node: ast.AST, code: str, message: str) -> Reason:
        return Reason(self.lookup.file(node).path, getattr(node, "lineno", 1), code, message)

    def block(self, flows: Iterable[Flow], node: ast.AST, code: str, message: str) -> Lost:
        for flow in flows:
            if all(reason.code != code for reason in self.blockers[flow]):
                self.blockers[flow].append(self.reason(node, code, message))
        return Lost()

    def note(self, flow: Flow, node: ast.AST, code: str, message: str) -> None:
        self.notes[flow].setdefault(code, self.reason(node, code, message))

    def hoist(self, node: ast.AST, flows: Iterable[Flow], *statements: Code) -> None:
        self.hoists.put(node, statements, flows)
