"""Number the keys that constructors draw, as Linen numbered those of its initializers."""

import collections
from collections.abc import Iterable

from nnx_runtime.adapter.store import Store
from nnx_runtime.linen_rngs import Draw, stream_name
from nnx_runtime.paths import LinenPath, ModulePlace, VariablePlace


class InitializerKeys:
    """Linen counts the keys of each stream per scope, and folds the scope's path and the count into the key."""

    def __init__(self, store: Store):
        self._store = store
        self._owners: dict[Draw, ModulePlace] = {}
        self._draws: dict[LinenPath, list[Draw]] = collections.defaultdict(list)
        #: For each scope, the collection of each variable that this call may create there.
        self._new: dict[LinenPath, list[str]] = collections.defaultdict(list)
        self._has_params: set[LinenPath] = set()

    def note_draws(self, draws: Iterable[Draw], root: ModulePlace) -> None:
        """Those of a module that was built and then thrown away count for `root`."""
        for draw in draws:
            owner = self._owners[draw] = draw.record.place or root
            self._draws[owner.linen_path].append(draw)

    def note_new(self, variable: VariablePlace) -> None:
        self._new[variable.owner.linen_path].append(variable.collection)

    def note_existing(self, variable: VariablePlace) -> None:
        if variable.collection == "params":
            self._has_params.add(variable.owner.linen_path)

    def suffix_of(self, draw: Draw) -> tuple:
        """The path and count that Linen folded into this key."""
        path = self._owners[draw].linen_path
        scope = self._store.scope(path)
        name = stream_name(scope, draw.name)
        draw.used = True
        draws, total, passes = self._counts(path, name)
        start = scope.rng_counters[name]
        if name == "params" and path in self._has_params:
            start = max(start - total * passes, 0)  # an earlier call counted them all
        own = sum(earlier.steps for earlier in draws[: draws.index(draw) + 1])
        return (*scope.rngs[name].suffix, start + total * (passes - 1) + own)

    def advance_counters(self, path: LinenPath) -> None:
        """Leave a scope's counters where creating its variables left them in Linen."""
        if self._new.get(path):
            scope = self._store.scope(path)
            for name in scope.rngs:
                if name != "params" or path not in self._has_params:
                    draws, total, passes = self._counts(path, name)
                    unused = sum(draw.name != "params" and not draw.used for draw in draws)
                    scope.rng_counters[name] += (total - unused) * passes
            del self._new[path]

    def _counts(self, path: LinenPath, name: str) -> tuple[list[Draw], int, int]:
        """The draws from one stream of one scope, how many Linen made in one pass, and how many passes."""
        scope = self._store.scope(path)
        draws = [
            draw
            for draw in self._draws[path]
            if (draw.name if scope.has_rng(draw.name) else "params") == name
        ]
        total = sum(draw.steps for draw in draws)
        if name == "params":
            total = max(total, self._new[path].count("params"))
        if not draws:
            return draws, total, 1
        lifts = [place.lift for place in self._owners[draws[0]].lineage()]
        # Linen traces a scan twice, and stacked parameters come from the second pass.
        scans = min(lifts.count("scan"), draws[0].splits - lifts.count("vmap"))
        return draws, total, 2 ** max(scans, 0)
