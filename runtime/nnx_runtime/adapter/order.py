"""The order in which Linen would have created the new variables, which is that of the tree from `init`."""

import itertools
import math
from typing import Any

from nnx_runtime import deferred, internals
from nnx_runtime.adapter.store import Store
from nnx_runtime.paths import Address, Layout, ModulePlace
from nnx_runtime.places import Path

#: When Linen created a variable, and what breaks a tie.
Turn = tuple[float, tuple[Any, ...]]


class Order:
    """Notes when a call reaches each module and variable, and sorts the new variables by that.

    Linen created a variable where it was declared: in `setup`, or before anything that is declared later was
    reached. Those that were created under one transform came out of it together, sorted by name.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._old = None if store.anchor.mutable is False else {*store.contents()}
        self._old_collections = {*store.anchor.root.variables()}
        self._trace = deferred.current_trace()
        self._clock = itertools.count(1)
        self._reached: dict[tuple[ModulePlace | None, Path], int] = {}
        self._entered: dict[ModulePlace, int] = {}
        self._attributes: dict[ModulePlace, list[str]] = {}
        self._stored: dict[Address, int] = {}
        self._left: dict[ModulePlace, int] = {}
        #: The trace of each transform, and when it was entered.
        self._transforms: list[tuple[Any, int]] = []
        #: For what was reached under a transform, when that was entered.
        self._lifted: dict[tuple[ModulePlace | None, Path], int] = {}

    def note_built(self, layout: Layout) -> None:
        """Remember the order of each module's attributes, which is lost once it passes through a transform."""
        if self._old is not None:
            self._attributes = {place: list(vars(place.module)) for place in layout.modules}

    def note_entry(self, place: ModulePlace) -> None:
        self.note_use(place.parent, _within_parent(place), is_stacked=bool(place.lift))
        self._entered[place] = next(self._clock)

    def note_use(self, owner: ModulePlace | None, within: Path, *, is_stacked: bool = False) -> None:
        for outer in owner.lineage() if owner else ():
            # A method may have allocated state since the last event.
            for name in () if outer.data.is_layer else outer.data.state:
                if vars(outer.module).get(name) is not None:
                    self._reached.setdefault((outer, (name,)), next(self._clock))
        now, trace = next(self._clock), deferred.current_trace()
        self._reached.setdefault((owner, within[:1]), now)
        self._reached.setdefault((owner, within), now)
        # A `vmap` that stacks no weights was JAX's own in the Linen code, and did not sort the variables.
        if trace is not self._trace and (is_stacked or not internals.only_maps(trace, within=self._trace)):
            trace = internals.outermost_trace(trace, within=self._trace)
            start = next((start for known, start in self._transforms if known is trace), now)
            self._transforms += [(trace, now)] * (start == now)
            self._lifted[owner, within] = start

    def note_stored(self) -> None:
        """Note the variables that a wrapped Linen module has just created, which are in order already."""
        for address in self._store.contents() if self._old is not None else ():
            self._stored.setdefault(address, next(self._clock))

    def note_exit(self, place: ModulePlace) -> None:
        self._left.setdefault(place, next(self._clock))

    def arrange(self, layout: Layout) -> None:
        """Put what the call has added to Linen's scope in that order."""
        if self._old is None or not (
            new := [address for address in self._store.contents() if address not in self._old]
        ):
            return
        variables = {
            place.address: place
            for place in (*layout.variables, *layout.unallocated)
            if not place.owner.is_wrapper
        }
        modules = {place.linen_path: place for place in layout.modules}

        def turn(address: Address) -> Turn:
            if place := variables.get(address):
                return self._turn(place.owner, place.within, address)
            path = address[1]
            owner = next(
                modules[path[:depth]] for depth in range(len(path) - 1, -1, -1) if path[:depth] in modules
            )
            is_linens = address in self._stored and not self._lifted_at(owner)
            return (self._stored[address], ()) if is_linens else self._turn(owner, path[-1:], address)

        placed = {
            (collection, path[:depth]) for collection, path in self._old for depth in range(len(path) + 1)
        }
        placed |= {(collection, ()) for collection in self._old_collections}
        for collection, path in sorted(new, key=turn):
            for depth in range(len(path) + 1):
                if (collection, path[:depth]) not in placed:
                    placed.add((collection, path[:depth]))
                    self._store.move_to_end((collection, path[:depth]))
        for collection in [name for name in self._store.anchor.root.variables() if (name, ()) not in placed]:
            self._store.move_to_end((collection, ()))  # such as the axes of the parameters

    def _lifted_at(self, place: ModulePlace) -> int | None:
        starts = (
            self._lifted.get((outer.parent, _within_parent(outer))) for outer in reversed([*place.lineage()])
        )
        return next(filter(None, starts), None)

    def _turn(self, owner: ModulePlace, within: Path, address: Address) -> Turn:
        if start := self._lifted_at(owner) or self._lifted.get((owner, within)):
            is_stacked = any(outer.lift for outer in owner.lineage())
            return start, (is_stacked and address[0] != "params", address)
        entered, name = self._entered.get(owner, math.inf), str(within[0])
        if (
            "layer_instance" in owner.path
        ):  # Linen's weight norms run their layer under `map_variables`, which sorts
            return entered + 0.5, (False, address)
        attributes = self._attributes.get(owner, [])
        position = attributes.index(name) if name in attributes else len(attributes)
        if owner.is_wrapper or name in owner.data.setup or hasattr(type(owner.module), "linen_variable_name"):
            return entered, (position,)
        if name in owner.data.state and owner.data.is_layer:
            return self._left.get(owner, math.inf), (position,)
        later = [(other,) for other in attributes[position + 1 :]] if len(within) == 1 else []
        first = min(self._reached.get((owner, path), math.inf) for path in (within, *later))
        if first < math.inf:
            return first - 0.5, (position,)
        return self._left.get(owner, math.inf), (position,)


def _within_parent(place: ModulePlace) -> Path:
    return place.path[len(place.parent.path) :] if place.parent else ()
