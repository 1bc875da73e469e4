"""Orders the statements of `__init__`.

`setup` builds a layer before any method shows its input size, so a statement may need a later one. The original order
stays wherever it can.
"""

from __future__ import annotations

import itertools
from collections import defaultdict

from nnx_codemod.interpret.trace.dependencies import Dependencies
from nnx_codemod.symbolic.program import Block, Carry, Line, Step, owners
from nnx_codemod.symbolic.symbols import Var, unalias


class Cycle(Exception):
    def __init__(self, steps: list[Step]):
        self.steps = steps


def schedule(dependencies: Dependencies, live: set[Step]) -> dict[Block, list[Step]]:
    """The live steps of each block, each after those it needs."""
    before: dict[Step, dict[Step, None]] = defaultdict(dict)
    readers: dict[Var, list[Step]] = defaultdict(list)
    steps = [step for step in dependencies.steps if step in live]
    for step in steps:
        for need in dependencies.needs[step]:
            _order(before, need, step)
        for part in dependencies.parts(step):
            if isinstance(part, Var):
                readers[part].append(step)
    for step in steps:
        for _, old in step.updates if isinstance(step, Line) else ():
            for reader in readers.get(old, []) if isinstance(old := unalias(old), Var) else ():
                _order(before, reader, step)
    for first, second in itertools.pairwise(sorted((s for s in steps if s.touches), key=lambda s: s.turn)):
        _order(before, first, second)
    ordered: dict[Block, list[Step]] = defaultdict(list)
    done: set[Step] = set()

    def place(step: Step, waiting: list[Step]) -> None:
        if step in waiting:
            raise Cycle(waiting[waiting.index(step) :])
        if step not in done and step.block:
            for need in before[step]:
                place(need, [*waiting, step])
            done.add(step)
            ordered[step.block].append(step)

    for step in steps:
        place(step, [])
    return ordered


def _order(before: dict[Step, dict[Step, None]], first: Step, second: Step) -> None:
    """Order the two statements of one block that hold these steps."""
    holders = {step.block: step for step in (first, *owners(first))}
    for step in (second, *owners(second)):
        if other := holders.get(step.block):
            if other is not step and not isinstance(step, Carry):
                before[step][other] = None
            return
