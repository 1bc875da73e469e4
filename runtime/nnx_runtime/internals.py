"""The private names of Flax and JAX that the runtime reads or sets. Those that it wraps are in `hooks`."""

import contextlib
import contextvars
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import flax
import flax.linen as nn
import jax
from flax import nnx
from flax.core import meta
from flax.linen import kw_only_dataclasses, spmd
from flax.linen import module as linen_module
from flax.nnx import pytreelib, tracers

_keeping_gradients: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar(
    "keeping_gradients", default=()
)
#: The attribute that `nnx.capture` gives each module while it runs. Converted code tests for it.
CAPTURES = "__captures__"


def attributes(node: nnx.Pytree) -> dict[str, Any]:
    """A node's attributes, without the bookkeeping of NNX and `nnx.capture`."""
    return {name: value for name, value in vars(node).items() if not name.startswith(("_pytree__", "__"))}


def set_data(node: nnx.Pytree, name: str, value: Any) -> None:
    """Set a data attribute, from whatever trace level."""
    vars(node)[name] = value
    vars(node)["_pytree__nodes"] = node._pytree__nodes.update({name: True})


def set_raw_value(variable: nnx.Variable, value: Any) -> None:
    """Set a variable's value, from whatever trace level."""
    object.__setattr__(variable, "_raw_value", value)


def can_update(variable: nnx.Variable) -> bool:
    return variable._can_update


@contextlib.contextmanager
def differentiable_statistics(module: nnx.Module) -> Iterator[None]:
    """If `module` is a BatchNorm, its new statistics carry gradients, as Linen's do.

    `nnx.BatchNorm` stops them, unless the variables claim that they cannot be updated; it then updates them
    all the same. Their class needs `DIFFERENTIABLE_STATISTICS` among its members to make that claim.
    """
    ids = (id(module.mean), id(module.var)) if isinstance(module, nnx.BatchNorm) else ()
    token = _keeping_gradients.set(ids)
    try:
        yield
    finally:
        _keeping_gradients.reset(token)


def _claims_it_can_update(variable: nnx.Variable) -> bool:
    really = nnx.Variable._can_update.fget(variable)  # type: ignore[attr-defined]
    return really and id(variable) not in _keeping_gradients.get()


DIFFERENTIABLE_STATISTICS = {"_can_update": property(_claims_it_can_update)}


def move_to_current_trace(node: nnx.Pytree | nnx.Variable) -> None:
    """Let an object that was built under another trace be updated under this one."""
    if isinstance(node, nnx.Variable):
        object.__setattr__(node, "_trace_state", tracers.TraceState())
    else:
        vars(node)["_pytree__state"] = pytreelib.PytreeState()


def move_to_trace_of(holder: nnx.Pytree, variable: nnx.Variable) -> None:
    object.__setattr__(variable, "_trace_state", holder._pytree__state.trace_state)


def look_alike(cls: Any, namespace: dict[str, Any]) -> type:
    """A subclass of an NNX module or variable class that goes by the same name."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    options = {"pytree": cls._pytree__is_pytree} if issubclass(cls, nnx.Pytree) else {}
    with _without_subclass_hook(cls):
        return type(cls)(cls.__name__, (cls,), {**names, **namespace}, **options)


def _without_subclass_hook(cls: Any) -> contextlib.AbstractContextManager[Any]:
    """The user's `__init_subclass__` is meant for the user's subclasses. Python has no way to skip it."""
    flax_hook = inspect.getattr_static(nnx.Module, "__init_subclass__")
    if not issubclass(cls, nnx.Module) or inspect.getattr_static(cls, "__init_subclass__") is flax_hook:
        return contextlib.nullcontext()
    from unittest import mock  # slow to import, and seldom needed

    return mock.patch.object(cls, "__init_subclass__", flax_hook)


@contextlib.contextmanager
def no_linen_parent() -> Iterator[None]:
    """Linen modules that are created in this block do not attach to the module that is running."""
    linen_module._context.module_stack.append(None)
    try:
        yield
    finally:
        linen_module._context.module_stack.pop()


def is_linen_running() -> bool:
    """Whether a method of a Linen module is running, with no `no_linen_parent` block inside it."""
    return linen_module._context.module_stack[-1] is not None


def is_partitioning(initializer: Any) -> bool:
    """Whether `nn.with_partitioning` or `nn.with_logical_partitioning` made this initializer.

    Neither marks its result, and both give it the name and module of the function that they wrap.
    """
    home = initializer.__globals__ if inspect.isfunction(initializer) else None
    return (home is vars(meta) or home is vars(spmd)) and hasattr(initializer, "__wrapped__")


def capture_filter() -> Callable[[nn.Module, str], bool] | None:
    """The `capture_intermediates` filter of the running `init` or `apply`."""
    stack = linen_module._context.capture_stack
    return (stack and stack[-1]) or None


# The metadata by which Linen knows a keyword-only field.
KEYWORD_ONLY = {kw_only_dataclasses.KW_ONLY: True}


def instance_id(module: nn.Module) -> Any:
    return module._id


def autoname_counters(module: nn.Module) -> dict[str, int] | None:
    """The counters behind `Dense_0`, if `module` is inside a compact method."""
    return module._state.autoname_cursor if module._state.in_compact_method else None


def is_under_construction(module: nn.Module) -> bool:
    return not module._state.is_initialized


def key_hash(suffix: Sequence[str | int]) -> int:
    """The number that Linen folds into a stream's key for a module path and a count."""
    digest = hashlib.sha1()
    for part in suffix:
        if flax.config.flax_fix_rng_separator:
            digest.update(b"\0")
        digest.update(part.encode() if isinstance(part, str) else part.to_bytes((part.bit_length() + 7) // 8))
    return int.from_bytes(digest.digest()[:4])


class FlattenObserver(nnx.Module):
    """Tells its subclasses when JAX or NNX takes it apart, and when JAX puts a copy together."""

    @staticmethod
    def linen_on_unflatten(copy: Any) -> None:
        raise NotImplementedError

    def linen_on_flatten(self) -> None:
        raise NotImplementedError

    @classmethod
    def _pytree__unflatten(cls, static: Any, node_attrs: Any) -> Any:
        copy = super()._pytree__unflatten(static, node_attrs)
        cls.linen_on_unflatten(copy)
        return copy

    def _pytree__flatten(self) -> Any:
        self.linen_on_flatten()
        return super()._pytree__flatten()

    def _pytree__flatten_with_paths(self) -> Any:
        self.linen_on_flatten()
        return super()._pytree__flatten_with_paths()

    def _graph_node_flatten(self) -> Any:
        self.linen_on_flatten()
        return super()._graph_node_flatten()


def variables_of(scope: Any) -> dict[str, Any]:
    """The very dicts that a Linen scope writes to, by collection."""
    scope._populate_collections()
    return scope._variables


def outermost_trace(trace: Any, *, within: Any) -> Any:
    """The trace of the outermost transform round `trace` that itself runs under `within`."""
    while (parent := getattr(trace, "parent_trace", None)) is not None and parent is not within:
        trace = parent
    return trace


def can_leave(value: Any, trace: Any, *, within: Any) -> bool:
    """Whether none of the transforms between the two traces has traced `value`."""
    owners = [leaf._trace for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.core.Tracer)]
    while trace is not within and trace is not None:
        if any(owner is trace for owner in owners):
            return False
        trace = getattr(trace, "parent_trace", None)
    return trace is within


def only_maps(trace: Any, *, within: Any) -> bool:
    """Whether all transforms between the two traces are `vmap`s."""
    while type(trace).__name__ == "BatchTrace":
        trace = trace.parent_trace
    return trace is within
