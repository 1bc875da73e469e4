"""Run a `LinenToNNX` that is part of a plain NNX model."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import core, errors, nnx

from nnx_runtime import boxes, deferred, hooks, internals
from nnx_runtime.absent import MissingWeightError
from nnx_runtime.paths import Address
from nnx_runtime.wrapper import binding, dropped_updates, missing_streams, storage

Function = Callable[[nn.Module], Any]
_TRANSIENT = ["intermediates", "perturbations"]
_NOT_FOUND = (
    errors.ScopeCollectionNotFound,
    errors.ScopeParamNotFoundError,
    errors.ScopeVariableNotFoundError,
)


@dataclasses.dataclass
class LazyInit:
    """The state of `lazy_init`. Transforms copy wrappers, so each is known by the number in its `linen_index`."""

    trace: Any  # the one in which `lazy_init` calls the model
    wrappers: dict[int, Any]
    reached: set[int] = dataclasses.field(default_factory=set)
    shared_params: dict[int, dict[Address, Any]] = dataclasses.field(default_factory=dict)


running_lazy_init: contextvars.ContextVar[LazyInit | None] = contextvars.ContextVar("lazy_init", default=None)


def not_initialized(module: nn.Module) -> str:
    return (
        f"LinenToNNX({type(module).__name__}) has no variables for this call. Run"
        " nnx_runtime.lazy_init(model, *example_inputs) so that it reaches the call, or load_linen_variables."
    )


def run(wrapper: Any, fields: Mapping[str, Any], function: Function) -> Any:
    values = storage.read(wrapper)
    state, index = running_lazy_init.get(), vars(wrapper).get("linen_index")
    if state and index in state.wrappers:
        return _initialize(wrapper, fields, function, state, index)
    if is_in_dry_run(wrapper):
        scope = core.bind({}, {"params": jax.random.key(0)}, True, {"initializing": True})
        return function(binding.bind(wrapper.linen_module, scope, blank(dict(fields))))
    captures = {type(capture) for capture in vars(wrapper).get(internals.CAPTURES, ())}
    frozen = ["params", "params_axes", "perturbations"]
    frozen += ["intermediates"] * (nnx.Intermediate not in captures)

    def apply(*also_frozen: str) -> tuple[Any, dict[Address, Any], set[str]]:
        mutable = core.DenyList([*frozen, *also_frozen]) if storage.is_initialized(wrapper) else False
        return _apply(wrapper, fields, function, values, mutable)

    is_evaluating = bool(dict(wrapper.linen_mode).get("use_running_average"))
    try:
        try:
            result, changed, drawn = apply(*["batch_stats"] * is_evaluating)
        except errors.ModifyScopeVariableError:
            if not is_evaluating:
                raise
            result, changed, drawn = apply()  # the call's own flag asks for training, and that wins
    except _NOT_FOUND as error:
        raise MissingWeightError(not_initialized(wrapper.linen_module)) from error
    _advance(wrapper.linen_rngs, drawn)
    for address, value in list(changed.items()):
        collection, path = address
        if nnx.variable_type_from_name(collection, allow_register=True) in captures and type(value) is tuple:
            for item in changed.pop(address):
                nnx.Module.sow(wrapper, collection, "/".join(path), item)
    storage.write(wrapper, changed)
    held = storage.held(wrapper) if changed else {}
    updated = [held[at] for at in changed] + [wrapper.linen_rngs[name].count for name in drawn]
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(updated)):
        dropped_updates.warn_unless_collected(
            wrapper,
            updated,
            f"LinenToNNX({type(wrapper.linen_module).__name__}) drew keys or changed state inside a JAX transform"
            " that did not return it, so every call repeats the same. Use NNX's transform, or return the model.",
        )
    return result


def _initialize(
    wrapper: Any, fields: Mapping[str, Any], function: Function, state: LazyInit, index: Any
) -> Any:
    state.reached.add(index)
    original, mutable = state.wrappers[index], core.DenyList(_TRANSIENT)
    values = {**state.shared_params.get(index, {}), **storage.read(wrapper)}
    if deferred.current_trace() is not state.trace and not _is_stacked(original):
        # Weights that all steps of a scan share cannot be created inside it.
        def new_params() -> dict[Address, Any]:
            changed = _apply(original, fields, function, values, mutable, initializing=True)[1]
            return {at: value for at, value in changed.items() if at[0] == "params" and at not in values}

        created = deferred.evaluate_apart(new_params, trace=state.trace, known=original) or {}
        state.shared_params.setdefault(index, {}).update(created)
        values.update(created)
    result, changed, _ = _apply(wrapper, fields, function, values, mutable, initializing=True)
    changed = {at: value for at, value in changed.items() if at[0] != "params" or at not in values}
    storage.write(wrapper, changed, any_trace=True)
    for at in () if _is_stacked(original) else changed.keys() - values.keys():
        # A transform without graph updates returns no new variable.
        if internals.can_leave(changed[at], deferred.current_trace(), within=state.trace):
            state.shared_params.setdefault(index, {})[at] = changed[at]
    return result


def _is_stacked(wrapper: Any) -> bool:
    return any(stream.key.ndim for _, stream in (wrapper.linen_rngs or {}).items())


def _apply(
    wrapper: Any,
    fields: Mapping[str, Any],
    function: Function,
    values: Mapping[Address, Any],
    mutable: Any,
    *,
    initializing: bool = False,
) -> tuple[Any, dict[Address, Any], set[str]]:
    """The result, the variables that changed, and the streams that gave keys."""
    streams = dict(wrapper.linen_rngs.items()) if wrapper.linen_rngs is not None else {}
    sources = {name: name for name in streams if name != "default"}
    # Linen gives an unknown stream the keys of `params`, and NNX those of `default`.
    if "default" in streams and not (initializing and "params" in streams):
        sources["params"] = "default"
    module = wrapper.linen_module
    if module.scope is None:
        module = binding.with_mode(module, dict(wrapper.linen_mode))
    while True:
        keys = {name: _next_key(streams[source], name) for name, source in sources.items()}
        scope = core.bind(boxes.nest(values), keys, mutable, {"initializing": initializing})
        _place(scope, wrapper)
        watch = missing_streams.watching(scope) if "default" in streams else contextlib.nullcontext()
        try:
            with watch, internals.no_linen_parent():
                result = function(binding.bind(module, scope, fields))
            break
        except missing_streams.StreamNeeded as needed:
            sources[needed.name] = "default"
    changed = storage.changes(values, boxes.flatten(scope.mutable_variables()))
    for address, value in changed.items():
        earlier = values.get(address)
        if type(value) is tuple and type(earlier) is tuple and len(value) > len(earlier):
            changed[address] = value[len(earlier) :]  # what `sow` added in this call
    return result, changed, {sources[name] for name in _drawn(scope.rng_counters)}


def _place(scope: core.Scope, wrapper: Any) -> None:
    """Give the scope the path and name that the module had in Linen, if it asks for them."""
    path = vars(wrapper).get("linen_path", ())
    if path is None:
        raise MissingWeightError(not_initialized(wrapper.linen_module))
    if path:
        scope.path, scope.name = path, path[-1]


def _next_key(stream: nnx.RngStream, name: str) -> jax.Array:
    """The key that `stream` gives next, without advancing it."""
    key = jax.random.fold_in(stream.key[...], stream.count[...])
    return key if name in (stream.tag, "params") else jax.random.fold_in(key, internals.key_hash([name]))


def _drawn(counters: Mapping[Any, Any]) -> set[str]:
    names = set()
    for name, count in counters.items():
        if isinstance(count, Mapping):
            names |= _drawn(count)
        elif count:
            names.add(name)
    return names


def _advance(rngs: Any, names: set[str]) -> None:
    for name in names:
        rngs[name].count[...] += 1


def is_in_dry_run(wrapper: Any) -> bool:
    """Whether a constructor is calling it, before it has weights. Only the shapes of the result count then."""
    return not storage.is_initialized(wrapper) and hooks.is_constructing()


def blank(values: Any) -> Any:
    """Zeros for traced arrays. In a dry run they may be deferred, and Linen cannot initialise from those."""
    return deferred.map_arrays(jnp.zeros_like, values, jax.core.Tracer)
