"""The rank that an input may be taken to have, since all its callers in the project give it that one."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Mapping

from nnx_codemod.analysis.classes import Classes, ModuleClass
from nnx_codemod.analysis.staging import Staged
from nnx_codemod.analysis.symbols import Input
from nnx_codemod.report.model import ClassId, Observed

#: A rank, or an input of the caller with how many more axes this one has.
Given = int | tuple[Input, int] | None


class KnownRanks:
    def __init__(self, everything: list[Staged], classes: Classes, observed: Mapping[ClassId, Observed]):
        self._classes = classes
        self._observed = observed
        self._given: dict[tuple[ModuleClass, Input], list[tuple[ModuleClass, Given]]] = defaultdict(list)
        self._followed: set[ast.Call] = set()
        for staged in everything:
            self._followed |= staged.m.found.calls
            for child, source, rank in staged.m.found.ranks_given:
                self._given[child, source].append((staged.cls, rank))

    def rank_of(
        self, cls: ModuleClass, source: Input, seen: frozenset[ModuleClass] = frozenset()
    ) -> int | None:
        recorded = self._observed.get(cls.id, Observed()).ranks.get((source.method, source.name))
        if recorded is not None and not source.path:
            return recorded
        if cls in seen or (cls, source) not in self._given or self._is_used_alone(cls):
            return None
        found = set()
        for parent, rank in self._given[cls, source]:
            if isinstance(rank, tuple):
                outer = self.rank_of(parent, rank[0], seen | {cls})
                rank = None if outer is None else outer + rank[1]
            found.add(rank)
        # A parent that says nothing is taken to agree with those that do.
        return (found - {None}).pop() if len(found - {None}) == 1 else None

    def _is_used_alone(self, cls: ModuleClass) -> bool:
        """Whether code outside all modules builds it, as a test does, and so may give it anything."""
        for file in self._classes.files.values():
            for node in file.mentions.get(cls.name, ()):
                call = file.parent(node)
                if (
                    isinstance(call, ast.Call)
                    and call not in self._followed
                    and self._classes.of(node, file) is cls
                ):
                    owners = (outer for outer in file.ancestors(call) if isinstance(outer, ast.ClassDef))
                    if not any(self._classes.get(owner, file).framework for owner in owners):
                        return True
        return False
