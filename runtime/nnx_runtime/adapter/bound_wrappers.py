"""Run a `LinenToNNX` inside an adapter, exactly as the Linen child ran at its path."""

from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
from flax.core import Scope

from nnx_runtime import boxes, deferred, internals
from nnx_runtime.adapter import store
from nnx_runtime.adapter.bound_modules import BOUND, BoundModule
from nnx_runtime.adapter.context import CallContext
from nnx_runtime.linen_rngs import LinenRngs
from nnx_runtime.paths import Address
from nnx_runtime.wrapper import binding, storage

Function = Callable[[nn.Module], Any]


class BoundWrapper:
    """Outside NNX's transforms the module runs in Linen's own scope.

    A transform passes a copy of the wrapper. The module then runs on the copy's variables and keys, so
    that the transform slices, stacks and returns them.
    """

    is_bound = False  # before and after the call
    #: Whether it runs under a transform that, in Linen, hid all streams and collections from it but `params`.
    sees_only_params = False

    def __init__(
        self,
        context: CallContext,
        wrapper: Any,
        commit_used: Callable[[], None],
        as_child: BoundModule | None = None,
    ):
        """`commit_used` stores the variables that the NNX model has used. `as_child` is `None` for a module
        that came in a field: Linen has bound that one already.
        """
        self.context, self.wrapper, self.as_child = context, wrapper, as_child
        self._commit_used = commit_used
        self._changed: set[Address] = set()
        vars(wrapper)[BOUND] = self

    @property
    def scope(self) -> Scope:
        # A module that came as a field has a scope already.
        return self.as_child.scope if self.as_child else self.wrapper.linen_module.scope

    def attach(self) -> None:
        storage.mark_initialized(self.wrapper)
        self.is_bound = True
        self.reload()

    def reload(self) -> None:
        storage.write(self.wrapper, boxes.flatten(self.scope.variables()), any_trace=True)

    def commit(self) -> None:
        values = storage.read(self.wrapper) if self._changed else {}
        for address in self._changed & values.keys():
            store.put(self.scope, address, values[address])
        self._changed.clear()

    def run(self, wrapper: Any, fields: Mapping[str, Any], function: Function) -> Any:
        if self.as_child:
            self.as_child.enter()
        if wrapper is self.wrapper:
            return self._run_in_scope(fields, function)

        def run_copy(copy: Any) -> Any:
            return self._run_copy(copy, fields, function)

        return (
            self.as_child.as_linen_traced_it(wrapper, run_copy, (), {})
            if self.as_child
            else run_copy(wrapper)
        )

    def _run_in_scope(self, fields: Mapping[str, Any], function: Function) -> Any:
        if not self.as_child and self.context.initializing and deferred.current_trace() is self.context.trace:
            # The field's variables may lie outside the adapter's, and `init` lists them after those used so far.
            self._commit_used()
        self.commit()
        self._create_shared_params(fields, function)
        module = self.wrapper.linen_module
        if self.as_child or fields:
            module = binding.bind(module, self.scope.rewound(), fields)
        result = function(module)
        if self.scope.mutable is not False:
            self.reload()
            self.context.order.note_stored()
        return result

    def _run_copy(self, copy: Any, fields: Mapping[str, Any], function: Function) -> Any:
        values, keys = storage.read(copy), dict(self.scope.rngs)
        if isinstance(copy.linen_rngs, LinenRngs) and (self._is_stacked() or not self.sees_only_params):
            for name, stream in copy.linen_rngs.items():
                if name in keys:
                    keys[name] = keys[name].replace(rng=self.context.keyring.base_key(stream))
        if not self._is_stacked():
            self._create_shared_params(fields, function)
            values = {**self._params(), **values}
        result, changed = self._run_apart(values, keys, fields, function)
        changed = {at: value for at, value in changed.items() if at[0] != "params" or at not in values}
        storage.write(copy, changed, any_trace=True)
        self._changed.update(changed)
        for at in () if self._is_stacked() else changed.keys() - values.keys():
            # A transform without graph updates returns no new variable.
            if internals.can_leave(changed[at], deferred.current_trace(), within=self.context.trace):
                store.put(self.scope, at, changed[at])
        return result

    def _run_apart(
        self, values: Mapping[Address, Any], keys: Any, fields: Mapping[str, Any], function: Function
    ) -> tuple[Any, dict[Address, Any]]:
        """Run in a scratch scope that holds `values` and `keys`. Gives the result and the changed variables."""
        real = self.scope
        mutable = real.mutable
        if self.sees_only_params:
            values = {at: value for at, value in values.items() if at[0] == "params"}
            keys = {name: key for name, key in keys.items() if name == "params"}
            mutable = real.is_mutable_collection("params") and "params"
        scope = Scope(boxes.nest(values), keys, real.name, mutable, path=real.path, flags=real.flags)
        scope.rng_counters = real.rng_counters
        with internals.no_linen_parent():
            result = function(binding.bind(self.wrapper.linen_module, scope, fields))
        return result, storage.changes(values, boxes.flatten(scope.mutable_variables()))

    def _is_stacked(self) -> bool:
        rngs = self.wrapper.linen_rngs
        return isinstance(rngs, LinenRngs) and rngs.linen_origin.splits > 0

    def _params(self) -> dict[Address, Any]:
        return {at: value for at, value in boxes.flatten(self.scope.variables()).items() if at[0] == "params"}

    def _create_shared_params(self, fields: Mapping[str, Any], function: Function) -> None:
        """Parameters cannot leave a scan that shares them among its steps, so create them outside it."""
        scope, trace = self.scope, self.context.trace
        if deferred.current_trace() is trace or not scope.is_mutable_collection("params"):
            return
        if not self.context.initializing and self._params():
            return
        values = boxes.flatten(scope.variables())

        def new_params() -> dict[Address, Any]:
            changed = self._run_apart(values, scope.rngs, fields, function)[1]
            return {at: value for at, value in changed.items() if at[0] == "params" and at not in values}

        counts = _snapshot(scope.rng_counters)
        known = scope.rngs, values, binding.fields_of(self.wrapper.linen_module)
        created = deferred.evaluate_apart(new_params, trace=trace, known=known) or {}
        for address, value in created.items():
            store.put(scope, address, value)
        _restore(scope.rng_counters, counts, keep="params" if created else None)


def _snapshot(counters: dict) -> dict:
    return {key: _snapshot(count) if isinstance(count, dict) else count for key, count in counters.items()}


def _restore(counters: dict, snapshot: dict, keep: str | None) -> None:
    for key, count in counters.items():
        if isinstance(count, dict):
            _restore(count, snapshot.get(key, {}), keep)
        elif key != keep:
            counters[key] = snapshot.get(key, 0)
