"""Which statements of the program an expression needs, and whether `__init__` can run them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from nnx_codemod.interpret.trace.sites import ChildSize, Eager
from nnx_codemod.symbolic.availability import dependence, is_gap
from nnx_codemod.symbolic.program import Block, Line, Step
from nnx_codemod.symbolic.symbols import (
    FIELD_CALL,
    Broadcast,
    Dependence,
    DuringInit,
    Example,
    Input,
    Op,
    Query,
    Resized,
    Sym,
    Unknown,
    Var,
    unalias,
)


def written(sym: Sym) -> Iterator[Sym]:
    """`sym` and the parts of it that would appear in `__init__`."""
    pending = [sym]
    while pending:
        sym = settled(pending.pop())
        yield sym
        pending += sym.parts


def settled(sym: Sym) -> Sym:
    """`sym` without the wrappers that the analysis has by now decided on."""
    while True:
        sym = unalias(sym)
        if isinstance(sym, Broadcast):
            sym = sym.preferred
        elif isinstance(sym, Example):
            sym = sym.code
        elif isinstance(sym, ChildSize) and sym.site.why_wrapped:
            sym = sym.fallback
        elif isinstance(sym, Resized) and not is_gap(sym):
            sym = sym.base
        else:
            return sym


class Dependencies:
    def __init__(self, program: Block, size_inputs: set[Input], *, by_example: bool = False):
        self.program = program
        self._by_example = by_example
        self._size_inputs = size_inputs
        self.steps = list(program.walk())
        self.writers: dict[Var, list[Step]] = defaultdict(list)
        for step in self.steps:
            for var in step.writes:
                self.writers[var].append(step)
        self._parts = {step: [part for sym in step.reads for part in written(sym)] for step in self.steps}
        self.needs = {step: self._needs(step) for step in self.steps}
        self._gaps = self._spread_gaps()

    def parts(self, step: Step) -> list[Sym]:
        return self._parts[step]

    def _needs(self, step: Step) -> list[Step]:
        own = step.writes
        needs = [
            w
            for part in self._parts[step]
            if isinstance(part, Var) and part not in own
            for w in self.writers[part]
        ]
        return [*needs, step.block.owner] if step.block and step.block.owner else needs

    def _own_gap(self, part: Sym) -> str | None:
        if isinstance(part, Unknown):
            return part.why
        if isinstance(part, Op) and part.name == "weight":
            return "it is computed from a parameter, whose value training changes"
        if isinstance(part, Query) and part.source.method == FIELD_CALL:
            return "it depends on what a module in a field returns"
        if isinstance(part, DuringInit) and not self._by_example:
            return "it depends on whether the call is `init`"
        if isinstance(part, Op) and is_gap(part):
            return "it depends on an argument of the call"
        if is_gap(part) or (isinstance(part, Var) and not self.writers.get(part)):
            return "its size cannot be worked out"
        if isinstance(part, Query) and part.kind == "value" and part.source not in self._size_inputs:
            return f"it depends on the argument `{part.source}`"
        if isinstance(part, Eager) and not part.site.is_eager:
            return "it depends on a layer that is only built by its first call"
        return None

    def _spread_gaps(self) -> dict[Step, str]:
        readers = defaultdict(list)
        for step, needs in self.needs.items():
            for need in needs:
                readers[need].append(step)
        gaps = {
            step: why
            for step in self.steps
            if (why := next(filter(None, map(self._own_gap, self._parts[step])), None))
        }
        pending = list(gaps)
        for step in pending:
            for reader in readers[step]:
                if reader not in gaps:
                    gaps[reader] = gaps[step]
                    pending.append(reader)
        return gaps

    def gap_of_step(self, step: Step) -> str | None:
        return self._gaps.get(step)

    def gap(self, sym: Sym | None) -> str | None:
        """Why `__init__` cannot compute `sym`, if it cannot."""
        if sym is None:
            return "it is only known during a call"
        for part in written(sym):
            steps = self.writers.get(part, []) if isinstance(part, Var) else []
            if why := self._own_gap(part) or next(
                (self._gaps[step] for step in steps if step in self._gaps), None
            ):
                return why
        return None

    def gap_of_option(self, sym: Sym | None) -> str | None:
        """Like `gap`, for a value that has to hold for every call and not just for the example."""
        if dependence(sym) is Dependence.VALUE:
            return "it depends on an argument of the call"
        return self.gap(sym)

    def slice(
        self, steps: Iterable[Step] = (), syms: Iterable[Sym] = (), known: Container[Step] = ()
    ) -> set[Step]:
        """These steps, and all that they and the expressions need beyond what is `known`."""
        pending = [
            *steps,
            *(w for sym in syms for p in written(sym) if isinstance(p, Var) for w in self.writers[p]),
        ]
        live: set[Step] = set()
        while pending:
            step = pending.pop()
            if step not in live and step not in known and step in self.needs:
                live.add(step)
                pending += self.needs[step]
                for block in step.blocks:
                    pending += (
                        s for s in block.steps if isinstance(s, Line) and s.is_raise and s not in self._gaps
                    )
        return live
