"""Every use of a private name of Flax, in one place."""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import inspect
import sys
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import flax
import flax.linen as nn
import jax
from flax import nnx
from flax.linen import kw_only_dataclasses
from flax.linen import module as linen_module
from flax.nnx import pytreelib, tracers

_accepting_data = contextvars.ContextVar("accepting_data", default=False)
_written: contextvars.ContextVar[dict | None] = contextvars.ContextVar("written", default=None)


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


def _can_update_unless_asked_by_batch_norm(variable: nnx.Variable) -> bool:
    asker = sys._getframe(1).f_code
    is_batch_norm = asker is inspect.unwrap(nnx.BatchNorm.__call__).__code__
    return not is_batch_norm and nnx.Variable._can_update.fget(variable)  # type: ignore[attr-defined]


# For a variable class. `nnx.BatchNorm` stops the gradient of its new statistics, which Linen's does not,
# unless they say that they cannot be updated. It then updates them all the same.
DIFFERENTIABLE_STATISTICS = {"_can_update": property(_can_update_unless_asked_by_batch_norm)}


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
    return type(cls)(cls.__name__, (cls,), {**names, **namespace}, **options)


def _hides_data(value: Any) -> bool:
    """Whether NNX would refuse `value` as an attribute, for the arrays or modules inside it."""
    if isinstance(value, dataclasses.Field) or nnx.is_data(value):
        return False
    return any(map(nnx.is_data, jax.tree.leaves(value, is_leaf=nnx.is_data)))


def _acceptable(value: Any) -> Any:
    try:
        return nnx.data(value) if _hides_data(value) else value
    except (TypeError, ValueError):  # from keys that cannot be sorted
        return types.MappingProxyType(value) if isinstance(value, Mapping) else value


@functools.cache
def _install_data_gate() -> None:
    strict = nnx.Pytree._setattr

    def _setattr(self: nnx.Pytree, name: str, value: Any) -> None:
        strict(self, name, _acceptable(value) if _accepting_data.get() else value)

    nnx.Pytree._setattr = _setattr  # type: ignore[method-assign]


@contextlib.contextmanager
def accepting_data() -> Iterator[None]:
    """Within this thread and block, store containers of arrays or modules as `nnx.data` unasked, and
    dicts whose keys have no order as read-only views.

    NNX has no switch for this, so the first use puts a gate before its check.
    """
    _install_data_gate()
    token = _accepting_data.set(True)
    try:
        yield
    finally:
        _accepting_data.reset(token)


@functools.cache
def _install_write_gate() -> None:
    plain = nnx.Variable.set_value

    @functools.wraps(plain)
    def set_value(self: nnx.Variable, /, *args: Any, **kwargs: Any) -> None:
        if (written := _written.get()) is not None:
            written.setdefault(id(self), (self, self.get_raw_value()))
        plain(self, *args, **kwargs)

    nnx.Variable.set_value = set_value  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def noting_writes() -> Iterator[dict[int, tuple[nnx.Variable, Any]]]:
    """Within this thread and block, note by its `id` each variable that is written to, with the value before.

    NNX has hooks only for single variables, so the first use puts a gate before `set_value`.
    """
    _install_write_gate()
    written: dict[int, tuple[nnx.Variable, Any]] = {}
    token = _written.set(written)
    try:
        yield written
    finally:
        _written.reset(token)


@contextlib.contextmanager
def no_linen_parent() -> Iterator[None]:
    """Linen modules that are created in this block do not attach to the module that is running."""
    linen_module._context.module_stack.append(None)
    try:
        yield
    finally:
        linen_module._context.module_stack.pop()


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


class WatchedCopies(nnx.Module):
    """Warns when a copy that a JAX transform made is updated under tracing and then dropped."""

    @classmethod
    def _pytree__unflatten(cls, static: Any, node_attrs: Any) -> Any:
        copy = super()._pytree__unflatten(static, node_attrs)
        _copies[copy] = None
        return copy

    def _pytree__flatten(self) -> Any:
        _note_collected(self)
        return super()._pytree__flatten()

    def _pytree__flatten_with_paths(self) -> Any:
        _note_collected(self)
        return super()._pytree__flatten_with_paths()

    def _graph_node_flatten(self) -> Any:
        _note_collected(self)
        return super()._graph_node_flatten()


_copies: "weakref.WeakKeyDictionary[Any, weakref.finalize | None]" = weakref.WeakKeyDictionary()


def warn_if_dropped(module: WatchedCopies, message: str) -> None:
    if module in _copies and _copies[module] is None and not _under_nnx_transform():
        _copies[module] = warning = weakref.finalize(module, warnings.warn, message, RuntimeWarning)
        warning.atexit = False


def _under_nnx_transform() -> bool:
    """In tree mode these copy modules as JAX does, and collect the updates by other means."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__", "").startswith("flax.nnx.transforms") for frame in frames)


def _note_collected(module: WatchedCopies) -> None:
    if warning := _copies.get(module):
        warning.detach()
        _copies[module] = None


def is_splitting_rngs(frame: types.FrameType) -> bool:
    """Whether `frame` belongs to `nnx.split_rngs`."""
    return frame.f_code.co_name in ("_graph_updates_split_rngs", "_split_stream")


def variables_of(scope: Any) -> dict[str, Any]:
    """The very dicts that a Linen scope writes to, by collection."""
    scope._populate_collections()
    return scope._variables


def outermost_trace(trace: Any, *, within: Any) -> Any:
    """The trace of the outermost transform round `trace` that itself runs under `within`."""
    while (parent := getattr(trace, "parent_trace", None)) is not None and parent is not within:
        trace = parent
    return trace


def only_maps(trace: Any, *, within: Any) -> bool:
    """Whether all transforms between the two traces are `vmap`s."""
    while type(trace).__name__ == "BatchTrace":
        trace = trace.parent_trace
    return trace is within
