"""`lazy_init`: give the wrapped Linen modules in a model their variables."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from nnx_runtime import boxes, deferred, internals
from nnx_runtime.paths import Address, Layout
from nnx_runtime.wrapper import standalone, storage
from nnx_runtime.wrapper.module import LinenToNNX


class NeedsDataError(ValueError):
    """The shapes of the inputs are not enough."""


def lazy_init(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Initialise every `LinenToNNX` that a dry run of `model(*args, **kwargs)` reaches, and return the model.

    `model` may also be one of its methods, and an array may be given as a `jax.ShapeDtypeStruct`.
    Nothing else changes: existing weights, statistics and random streams stay as they are.
    """
    model, call = _split_method(model)
    wrappers = dict(_wrappers(model))
    if not wrappers:
        return model
    if any("linen_path" in vars(wrapper) for wrapper in wrappers.values()):
        Layout(model).tell_wrappers_their_paths()
    inputs, structure = jax.tree.flatten((args, kwargs), is_leaf=lambda x: isinstance(x, nnx.Module))
    abstract = [index for index, leaf in enumerate(inputs) if isinstance(leaf, jax.ShapeDtypeStruct)]
    reached: set[int] = set()

    def rehearse(*arrays: Any) -> dict[int, dict[Address, Any]]:
        leaves = [dict(zip(abstract, arrays)).get(index, leaf) for index, leaf in enumerate(inputs)]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        copy = nnx.clone(model, graph=True)
        state = standalone.LazyInit(deferred.current_trace(), _prepare(copy), reached)
        token = standalone.running_lazy_init.set(state)
        try:
            call(copy)(*args, **kwargs)
        finally:
            standalone.running_lazy_init.reset(token)
        return {index: _created(state, index, wrapper) for index, wrapper in enumerate(wrappers.values())}

    created = deferred.evaluate_apart(rehearse, [inputs[i] for i in abstract]) if abstract else rehearse()
    if created is None:
        raise NeedsDataError("An initial value depends on the input's data. Give lazy_init real arrays.")
    _refuse_untied(wrappers, created)
    for index, wrapper in enumerate(wrappers.values()):
        if index in reached:
            storage.write(wrapper, {at: boxes.sharded(value) for at, value in created[index].items()})
            storage.mark_initialized(wrapper)
    if missed := [path for path, wrapper in wrappers.items() if not storage.is_initialized(wrapper)]:
        warnings.warn(
            f"lazy_init did not reach {', '.join(missed)}, which still has no variables.", stacklevel=2
        )
    return model


def _split_method(target: Any) -> tuple[nnx.Module, Callable[[Any], Any]]:
    """The model, and how to find the same method on a copy of it."""
    if isinstance(target, nnx.Module):
        return target, lambda copy: copy
    if inspect.ismethod(target) and isinstance(target.__self__, nnx.Module):
        return target.__self__, target.__func__.__get__
    if isinstance(target, functools.partial) and isinstance(next(iter(target.args), None), nnx.Module):
        return target.args[0], lambda copy: type(target)(target.func, copy, *target.args[1:])
    raise TypeError(f"lazy_init takes an NNX module or one of its methods, not {target!r}.")


def _wrappers(model: nnx.Module) -> list[tuple[str, LinenToNNX]]:
    nodes = nnx.iter_graph(model, graph=True)
    return [
        (".".join(map(str, ("model", *path))), node) for path, node in nodes if isinstance(node, LinenToNNX)
    ]


def _prepare(copy: nnx.Module) -> dict[int, LinenToNNX]:
    for _, node in nnx.iter_graph(copy, graph=True):
        if isinstance(node, nnx.BatchNorm):
            node.axis_name = None  # unbound in a dry run, and Linen's `init` did not use it
    wrappers = dict(enumerate(wrapper for _, wrapper in _wrappers(copy)))
    for index, wrapper in wrappers.items():
        wrapper.linen_index = index
        wrapper.linen_stamp = object()  # so that a jitted method is traced again
    return wrappers


def _created(state: standalone.LazyInit, index: int, wrapper: LinenToNNX) -> dict[Address, Any]:
    values = {**state.shared_params.get(index, {}), **storage.read(state.wrappers[index])}
    existing = storage.read(wrapper)
    return {address: value for address, value in values.items() if address not in existing}


def _refuse_untied(wrappers: dict[str, LinenToNNX], created: dict[int, dict[Address, Any]]) -> None:
    seen: dict[Any, str] = {}
    for index, (path, wrapper) in enumerate(wrappers.items()):
        if created[index] or storage.held(wrapper):
            first = seen.setdefault(internals.instance_id(wrapper.linen_module), path)
            if first != path:
                raise ValueError(
                    f"{first} and {path} wrap the same Linen instance, and would not share its weights as in"
                    " Linen. To share them use one LinenToNNX twice; otherwise wrap module.clone()."
                )
