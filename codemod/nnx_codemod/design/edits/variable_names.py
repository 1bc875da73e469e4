"""Gives the variables of `__init__` their names back.

Each assignment made a new variable. They all get the name they had, unless one would be overwritten while it is still
needed; that one is renamed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from nnx_codemod.interpret.trace.dependencies import settled
from nnx_codemod.symbolic.program import Assign, Block, Carry, If, Line, Loop, Step
from nnx_codemod.symbolic.symbols import Sym, Var

_OTHER_NAMES = {
    "features": ("features", "width", "num_features", "size"),
    "x": ("x", "y", "h", "hidden", "inputs"),
    "i": tuple("ijklmn"),
    "_": tuple("ijklmn"),
}

#: Which variables each name holds.
_State = dict[str, frozenset[Var]]


class VariableNames:
    def __init__(
        self,
        order: dict[Block, list[Step]],
        reads: Callable[[Sym], Iterable[Var]],
        wishes: dict[Var, str],
        reserved: set[str],
    ):
        self._order = order
        self._reads = reads
        self._reserved = reserved
        self._names: dict[Var, str] = {}
        steps = [step for block in order.values() for step in block]
        self._same = {step.after: step.inside for step in steps if isinstance(step, Carry)}
        self._read = {self._same.get(var, var) for step in steps for sym in step.reads for var in reads(sym)}
        self._counters = {step.index for step in steps if isinstance(step, Loop)}
        variables = [var for step in steps for var in step.writes if var.alias is None]
        authors = {var.name for var in variables if not var.generated}
        self._used = reserved | authors | set(wishes.values())
        choices: dict[tuple[str, bool], str] = {}
        for var in variables:
            wish = wishes.get(var, var.name)
            if (
                wish in reserved
                or (var.generated and wish in authors and var not in wishes and wish in _OTHER_NAMES)
                or (wish == "_" and var in self._read)
            ):
                key = (wish, var.generated)
                wish = choices[key] = choices.get(key) or self._fresh(wish, var.generated or wish == "_")
            self._names[var] = wish
        self._used |= set(self._names.values())
        self._renamed: set[Var] = set()
        self._clashes: dict[Var, None] = {}

    def __getitem__(self, var: Var) -> str:
        return self._names[self._same.get(var, var)]

    def use_order(self, order: dict[Block, list[Step]]) -> None:
        self._order = order

    def is_read(self, var: Var) -> bool:
        return var in self._read

    def _fresh(self, wish: str, is_ours: bool) -> str:
        options = (*_OTHER_NAMES.get(wish, ()) * is_ours, *(f"{wish}_{n}" for n in range(2, 9999)))
        name = next(option for option in options if option not in self._used)
        self._used.add(name)
        return name

    def settle(self, program: Block) -> None:
        while True:
            self._clashes = {}
            self._run(program, {})
            clashes = [
                var for var in self._clashes if var not in self._renamed and not self[var].startswith("self.")
            ]
            if not clashes:
                return
            for var in clashes:
                self._renamed.add(var)
                self._names[var] = self._fresh(self._names[var], var.generated or var.name == "_")

    def _check(self, sym: Sym | None, state: _State, own: Iterable[Var] = ()) -> None:
        for var in self._reads(sym) if sym is not None else ():
            var = self._same.get(var, var)
            if var in self._names and var not in own and var not in state.get(self[var], ()):
                self._clashes[var] = None

    def _assign(self, var: Var, value: Sym | None, state: _State) -> None:
        source = settled(value) if value is not None else None
        is_copy = isinstance(source, Var) and source in self._names and self[source] == self[var]
        state[self[var]] = (state.get(self[var], frozenset()) if is_copy else frozenset()) | {var}

    def _run(self, block: Block, state: _State) -> bool:
        """Follow a block. Returns whether its end is reached."""
        for step in self._order.get(block, ()):
            if isinstance(step, Loop):
                self._run_loop(step, state)
                continue
            for sym in step.reads:
                self._check(sym, state, step.writes if isinstance(step, Line) else ())
            if isinstance(step, If):
                arms = [dict(state), dict(state)]
                reached = [arm for arm, inner in zip(arms, step.blocks) if self._run(inner, arm)]
                for name in {name for arm in reached for name in arm}:
                    state[name] = frozenset.intersection(*(arm[name] for arm in reached if name in arm))
            elif step.blocks:
                self._run(step.blocks[0], state)
            elif isinstance(step, Line) and step.is_raise:
                return False
            for var in step.writes:
                self._assign(var, step.value if isinstance(step, Assign) else None, state)
        return True

    def _run_loop(self, loop: Loop, state: _State) -> None:
        carries = [step for step in self._order.get(loop.carries, ()) if isinstance(step, Carry)]
        for carry in carries:
            if carry.initial is not None:
                self._check(carry.initial, state)
                self._assign(carry.inside, carry.initial, state)
        self._check(loop.iterable, state)
        targets = [
            var for var in loop.writes if var.alias is None and (var in loop.targets or var in self._read)
        ]
        inner = [var for step in self._live(loop.body) for var in step.writes if var.alias is None]
        inner = [var for var in inner if var in self._read or var not in self._counters or not var.generated]
        state.update({self[var]: frozenset() for var in (*inner, *targets) if self[var] in state})
        if loop.index in self._read:  # the containers of layers read it anywhere in the body
            self._clashes |= {
                var: None for var in inner if self[var] == self[loop.index] and var in self._counters
            }
            if any(self[var] == self[loop.index] and var not in self._counters for var in inner):
                self._clashes[loop.index] = None
        holders: dict[str, Var] = {}
        for var in (*(carry.inside for carry in carries), *(var for var in targets if var.generated)):
            if holders.setdefault(self[var], var) is not var:
                self._clashes[var] = None
        state.update(
            {
                self[var]: frozenset([var])
                for var in (*(carry.inside for carry in carries), *dict.fromkeys(targets))
            }
        )
        self._run(loop.body, state)
        for carry in carries:
            self._check(carry.final, state)
        state.update({self[carry.inside]: frozenset([carry.inside]) for carry in carries})

    def _live(self, block: Block) -> Iterable[Step]:
        for step in self._order.get(block, ()):
            yield step
            for inner in step.blocks:
                yield from self._live(inner)
