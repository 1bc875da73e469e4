"""One call through the adapter: build the NNX model, bind it to Linen's scope, write back."""

import collections
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from flax import nnx

from nnx_runtime import boxes, deferred, internals, places
from nnx_runtime.adapter import construction, keys, overrides
from nnx_runtime.adapter.hosting import Host
from nnx_runtime.adapter.order import Order
from nnx_runtime.adapter.sites import SITE, Site, plain_class
from nnx_runtime.adapter.slots import Slot
from nnx_runtime.adapter.store import Store
from nnx_runtime.paths import Address, Layout, LinenPath, ModulePlace, VariablePlace, show
from nnx_runtime.weights import shapes_of
from nnx_runtime.wrapper.module import LinenToNNX


class _Unset(nn.Module):
    """Lets a wrapper be built for a bound module, which its constructor would unbind."""


class Session:
    def __init__(self, adapter: Any, store: Store, sizes: Mapping[str, Any], *, note_sizes: bool = False):
        """Build the model, without running its initializers."""
        self.adapter, self.store, self.sizes = adapter, store, sizes
        self.trace = deferred.current_trace()
        self.initializing = bool(store.anchor.get_flag("initializing", False))
        self.capture = internals.capture_filter()
        self.order = Order(store)
        self.sites: dict[ModulePlace, Site] = {}
        self._hosts: list[Host] = []
        self._slots: list[Slot] = []
        self._unallocated: list[VariablePlace] = []
        self._draws: dict[LinenPath, list[keys.Draw]] = collections.defaultdict(list)
        self._new: dict[LinenPath, list[Slot]] = collections.defaultdict(list)
        self._has_params: set[LinenPath] = set()
        self._stand_ins: dict[Site, nn.Module] = {}
        with (
            deferred.deferring() as trace,
            overrides.delegating_to(self) as cls,
            internals.noting_writes() as written,
        ):
            self.keyring = keys.Keyring(trace, self._suffix_of, note_sizes)
            rngs = self.keyring.rngs(store.anchor)
            self.model = construction.construct(cls, adapter, sizes, rngs, self._wrap_field)
        self.keyring.trace = None
        self.layout = Layout(self.model, internals.autoname_counters(adapter))
        self.order.note_built(self.layout)
        self.variables = [place for place in self.layout.variables if not place.owner.is_wrapper]
        for place in self.variables:
            # A dry run makes the writes of Linen's `init`, and the call that follows makes them again.
            if place.owner.data.examples is not None and id(place.variable) in written:
                internals.set_raw_value(place.variable, written[id(place.variable)][1])

    def _wrap_field(self, module: nn.Module) -> LinenToNNX:
        if module.scope is None:
            return LinenToNNX(module, self.keyring.rngs(self.store.anchor))
        wrapper = LinenToNNX(_Unset(parent=None), self.keyring.rngs(module.scope))
        vars(wrapper)["linen_module"] = module
        self._hosts.append(Host(self, wrapper))
        return wrapper

    def bind(self, unsized: Mapping[Address, list[str]], any_shape: set[Address]) -> None:
        """Give each variable its value from the scope.

        Where a size had to be guessed, `unsized` variables cannot be created, and those in `any_shape`
        may differ from the guess.
        """
        overrides.refuse_replaced_attributes(self.adapter, self.model)
        construction.move_to_current_trace(self.layout)
        for host in self._hosts:
            internals.move_to_current_trace(host.wrapper)
            self._claim_streams(host.wrapper.linen_rngs, None)
        for place in self.layout.modules:
            site = self.sites[place] = Site(self, place, self.sites[place.parent] if place.parent else None)
            if builder := vars(place.module).pop(keys.BUILDER, None):
                builder.site = site
            if place.is_wrapper:
                self._hosts.append(Host(self, place.module, site))
                self._note_keys_drawn_at(place)
            else:
                site.attach()
        self._hide_from_lifted_fields()
        for holder, place in reversed(self.layout.streams):
            self._claim_streams(holder, self.sites[place])
            self._note_keys_drawn_at(place)
        for draw in self.keyring.draws:
            self._draws[self._site_of(draw).place.linen_path].append(draw)
        self._bind_variables(unsized, any_shape)
        for host in self._hosts:
            host.attach()
        construction.compute_constants(self.layout)

    def _hide_from_lifted_fields(self) -> None:
        for place in self.layout.modules:
            shared = {key: lift for key, lift in place.data.lifts.items() if lift == "shared"}
            shared |= dict.fromkeys(place.data.stacks, "stacked")
            for match in places.matches(place.module, shared) if shared else ():
                for _, node in nnx.iter_graph(match.found, graph=True):
                    if isinstance(node, nnx.Module) and SITE in vars(node):
                        vars(node)[SITE].sees_only_params = True

    def _claim_streams(self, holder: Any, site: Site | None) -> None:
        construction.move_streams(holder)
        for stream in construction.streams_of(holder):
            if isinstance(stream, keys.LinenStream):
                stream.linen_origin.site = site
                self.keyring.originals[id(stream)] = stream

    def _note_keys_drawn_at(self, place: ModulePlace) -> None:
        for ancestor in place.lineage():
            self.sites[ancestor].draws_keys = True

    def _bind_variables(self, unsized: Mapping[Address, list[str]], any_shape: set[Address]) -> None:
        taken: set[Address] = set()
        new = []
        for place in self.variables:
            if place.address in taken:
                raise ValueError(
                    f"Two variables of {type(self.adapter).__name__} have the Linen path"
                    f" {show(*place.address)}. Check linen_names."
                )
            taken.add(place.address)
            slot = self._add_slot(place)
            stored = self.store.get(place.address)
            if stored is not None:
                self._load(
                    slot, stored, check=place.collection == "params" and place.address not in any_shape
                )
            elif not slot.mutable:
                slot.withhold()
            elif place.address in unsized:
                slot.withhold_unsized(unsized[place.address])
            else:
                new.append(slot)
                self._new[place.owner.linen_path].append(slot)
        for slot in new:
            slot.initialize()
        self._unallocated = list(self.layout.unallocated)
        self._bind_allocated_state()

    def _add_slot(self, place: VariablePlace) -> Slot:
        slot = Slot(self.sites[place.owner], place)
        slot.ignores_writes = self.initializing and isinstance(place.owner.module, nnx.BatchNorm)
        self._slots.append(slot)
        return slot

    def _load(self, slot: Slot, stored: Any, *, check: bool) -> None:
        if slot.place.collection == "params":
            self._has_params.add(slot.place.owner.linen_path)
        expected, given = shapes_of(slot.variable.get_raw_value()), shapes_of(stored)
        if check and expected != given:
            slot.withhold_misshapen(
                *(shapes[0] if len(shapes) == 1 else shapes for shapes in (given, expected))
            )
        else:
            slot.load(stored)

    def _bind_allocated_state(self) -> None:
        for place in list(self._unallocated):
            if (stored := self.store.get(place.address)) is not None:
                place.variable = boxes.to_variable(place.collection, stored)
                internals.set_data(place.owner.module, str(place.within[0]), place.variable)
                self._add_slot(place).load(stored)
                self._unallocated.remove(place)

    def commit(self) -> None:
        if self.store.anchor.mutable is not False:
            for host in self._hosts:
                host.commit()
            for site in self.sites.values():
                site.commit()
        for slot in self._slots:
            slot.commit()
        for place in self._unallocated:
            if isinstance(variable := vars(place.owner.module).get(str(place.within[0])), nnx.Variable):
                self.store.put(place.address, boxes.from_variable(variable))

    def commit_used(self) -> None:
        for slot in self._slots:
            if slot.used:
                slot.commit()

    def reload(self) -> None:
        """Catch up with what Linen code has written to the scope since `commit`."""
        for slot in self._slots:
            if slot.mutable and (stored := self.store.get(slot.place.address)) is not None:
                slot.load(stored)
                slot.is_new = False
        self._bind_allocated_state()
        for host in self._hosts:
            host.reload()

    def finish(self) -> None:
        self.commit()
        self.order.arrange(self.layout)
        counters = internals.autoname_counters(self.adapter)
        if counters is not None and self.layout.counters != counters:
            # A compact method of a Linen subclass goes on counting where this call's layers stopped.
            names = {site.place.linen_path[:1] for site in self.sites.values() if site.ran and site.parent}
            if any(name and name[0].rpartition("_")[0] in self.layout.counters for name in names):
                counters.update(self.layout.counters)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        """Let go of everything. JAX's caches keep the static parts of a model, and with them its sites."""
        for part in (*self.sites.values(), *self._slots, *self._hosts, self.keyring, self):
            vars(part).clear()

    def _site_of(self, draw: keys.Draw) -> Site:
        return draw.builder.site or self.sites[self.layout.modules[0]]

    def _plan(self, path: LinenPath, name: str) -> tuple[list[keys.Draw], int, int]:
        """The constructor's draws from one stream of one scope; Linen's count for them; its passes."""
        scope = self.store.scope(path)
        draws = [
            draw
            for draw in self._draws[path]
            if (draw.name if scope.has_rng(draw.name) else "params") == name
        ]
        total = sum(draw.steps for draw in draws)
        if name == "params":
            total = max(total, sum(slot.place.collection == "params" for slot in self._new[path]))
        if not draws:
            return draws, total, 1
        lifts = [place.lift for place in self._site_of(draws[0]).place.lineage()]
        # Linen traces a scan twice, and stacked parameters come from the second pass.
        scans = min(lifts.count("scan"), draws[0].splits - lifts.count("vmap"))
        return draws, total, 2 ** max(scans, 0)

    def _suffix_of(self, draw: keys.Draw) -> tuple:
        path = self._site_of(draw).place.linen_path
        scope = self.store.scope(path)
        name = keys.stream_name(scope, draw.name)
        draw.used = True
        draws, total, passes = self._plan(path, name)
        start = scope.rng_counters[name]
        if name == "params" and path in self._has_params:
            start = max(start - total * passes, 0)  # an earlier call counted them all
        own = sum(earlier.steps for earlier in draws[: draws.index(draw) + 1])
        return (*scope.rngs[name].suffix, start + total * (passes - 1) + own)

    def count_initializer_keys(self, path: LinenPath) -> None:
        """Advance Linen's counters as creating this scope's variables did."""
        if self._new.get(path):
            scope = self.store.scope(path)
            for name in scope.rngs:
                if name != "params" or path not in self._has_params:
                    draws, total, passes = self._plan(path, name)
                    unused = sum(draw.name != "params" and not draw.used for draw in draws)
                    scope.rng_counters[name] += (total - unused) * passes
            del self._new[path]

    def stand_in(self, site: Site) -> nn.Module:
        """A Linen module with the site's class, name and attributes, for a `capture_intermediates` filter."""
        if site not in self._stand_ins:
            data, module = site.place.data, site.place.module
            cls = getattr(nn, data.linen_class_name, None) if data.is_layer else None
            stand_in = object.__new__(cls or self.adapter.linen_adapter_of(plain_class(type(module))))
            object.__setattr__(stand_in, "parent", None)
            nn.Module.__post_init__(stand_in)
            vars(stand_in).update(internals.attributes(module), name=site.scope.name, scope=site.scope)
            self._stand_ins[site] = stand_in
        return self._stand_ins[site]
