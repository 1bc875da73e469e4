"""Further size arguments for a class, which are kept only if they lead to less wrapping, and nowhere to more."""

from __future__ import annotations

import ast
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.factories import alternatives, size_signature
from nnx_codemod.analysis.plan import ClassPlan
from nnx_codemod.analysis.summary import Summary
from nnx_codemod.analysis.symbols import Query, Sym, Unknown, rewrite, walk
from nnx_codemod.project.nodes import descendants
from nnx_codemod.report.model import Reason

if TYPE_CHECKING:
    from nnx_codemod.analysis.project import Project

_Costs = dict[ModuleClass, float]


class Trials:
    def __init__(self, project: Project):
        self._project = project
        self._tried: set[object] = set()
        #: Classes that may ask for the sizes of what the modules in their fields return.
        self.result_sizes: set[ModuleClass] = set()
        #: Facts that a class takes only to have the signature of others that it stands in for.
        self.shared_sizes: dict[ModuleClass, list[Sym]] = {}

    def run(self, classes: list[ModuleClass]) -> bool:
        """Returns whether any class was analysed again."""
        count = len(self._tried)
        for cls in classes:
            self._try_result_sizes(cls)
            result = self._project.result(cls)
            if isinstance(result, ClassPlan) and any(
                s.lazy and s.lazy.code == "factory" for s in result.wrapped
            ):
                for name in cls.fields:
                    self._try_shared_sizes(cls, alternatives(cls, name, self._project.flows))
        return len(self._tried) > count

    def _costs(self, classes: list[ModuleClass]) -> _Costs:
        results = {cls: self._project.result(cls) for cls in self._project.with_users(classes)}
        return {cls: len(r.wrapped) if isinstance(r, ClassPlan) else math.inf for cls, r in results.items()}

    def _compare(self, before: _Costs) -> tuple[set[ModuleClass], set[ModuleClass]]:
        """The classes that are now better off, and those that are worse off."""
        after = self._costs(list(before))
        return {c for c in before if after[c] < before[c]}, {c for c in before if after[c] > before[c]}

    def _try_result_sizes(self, cls: ModuleClass) -> None:
        if cls in self._tried or not _may_lack_result_sizes(cls, self._project.result(cls)):
            return
        self._tried.add(cls)
        before, others = self._costs([cls]), set(self.result_sizes)
        better: set[ModuleClass] = set()
        worse = {cls}
        while new := worse - self.result_sizes:  # a user that passes its own field on has to ask too
            self.result_sizes |= new
            self._project.start_over(new)
            better, worse = self._compare(before)
        if worse or cls not in better:
            asked, self.result_sizes = self.result_sizes - others, others
            self._project.start_over(asked)

    def _try_shared_sizes(self, user: ModuleClass, group: list[ModuleClass]) -> None:
        project = self._project
        if (user, *group) in self._tried or len(group) < 2:
            return
        summaries = [s for cls in group if (s := project.summary(cls, user)) and project.is_converted(cls)]
        if len(summaries) < len(group) or len(set(map(size_signature, summaries))) == 1:
            return
        self._tried.add((user, *group))
        before, earlier = self._costs([*group, user]), self.shared_sizes
        self.shared_sizes = earlier | {own.cls: _as_facts_of(own, summaries) for own in summaries}
        project.start_over({*group, user})
        better, worse = self._compare(before)
        if worse or user not in better:
            self.shared_sizes = earlier
            project.start_over({*group, user})


def _may_lack_result_sizes(cls: ModuleClass, result: ClassPlan | Reason) -> bool:
    if isinstance(result, ClassPlan):
        return bool(result.wrapped and result.calls_fields and result.summary.module_fields)
    calls = (node for owner in cls.lineage for node in descendants(owner.node) if isinstance(node, ast.Call))
    callees = (ast.unparse(call.func).split(".")[:2] for call in calls)
    return result.code in ("unknown-size", "wrapped-holder", "branch-on-unknown") and any(
        callee[0] == "self" and callee[-1] in cls.fields for callee in callees
    )


def _as_facts_of(own: Summary, group: list[Summary]) -> list[Sym]:
    """What any of the group needs to know of its inputs, said of the inputs in the same positions of `own`."""

    def inputs(summary: Summary) -> list[str]:
        call = summary.methods.get("__call__")
        return [arg.arg for arg in (*call.node.args.posonlyargs, *call.node.args.args)] if call else []

    def moved(fact: Sym, names: dict[str, str]) -> Sym:
        def rule(part: Sym) -> Sym | None:
            if not isinstance(part, Query):
                return None
            name = names.get(part.source.name)
            return Query(replace(part.source, name=name), part.kind) if name else Unknown()

        return rewrite(fact, rule)

    facts = (
        moved(size.sources["__call__"], dict(zip(inputs(other), inputs(own))))
        for other in group
        for size in other.sizes
        if "__call__" in size.sources
    )
    return [fact for fact in facts if not any(isinstance(part, Unknown) for part in walk(fact))]
