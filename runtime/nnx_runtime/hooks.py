"""Watch NNX build a model, for which Flax has no interface.

A converted class is plain NNX code that calls `nnx.Linear` and its like directly, so the adapter cannot
pass it anything that would report back. It therefore wraps a few of NNX's functions. Each wrapper is in
place only during the `with` block that needs it, and acts only for the thread that entered the block.
"""

import contextlib
import contextvars
import dataclasses
import functools
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx
from flax.nnx import pytreelib, rnglib


class Constructor(NamedTuple):
    """A call of an NNX module's `__init__` that has not returned yet."""

    module: nnx.Module
    args: tuple
    kwargs: dict[str, Any]


Writes = dict[int, tuple[nnx.Variable, Any]]

# `None` outside `watching_constructors`.
_constructors: contextvars.ContextVar[tuple[Constructor, ...] | None] = contextvars.ContextVar(
    "constructors", default=None
)
_writes: contextvars.ContextVar[Writes | None] = contextvars.ContextVar("writes", default=None)
_is_splitting = contextvars.ContextVar("is_splitting", default=False)


@contextlib.contextmanager
def _set(variable: contextvars.ContextVar, value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Hook:
    """Routes calls of `owner.name` through `around`, until the last thread has left the `with` block."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]):
        self._owner, self._name, self._around = owner, name, around
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                original = self._original = vars(self._owner)[self._name]
                hooked = functools.wraps(original)(lambda *a, **kw: self._around(original, *a, **kw))
                setattr(self._owner, self._name, hooked)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                setattr(self._owner, self._name, self._original)


def _around_init(init: Any, cls: type, node: Any, /, *args: Any, **kwargs: Any) -> None:
    running = _constructors.get()
    if running is not None and isinstance(node, nnx.Module):
        running = (Constructor(node, args, kwargs), *running)
    with _set(_constructors, running):
        init(cls, node, *args, **kwargs)


def _around_setattr(assign: Any, node: nnx.Pytree, name: str, value: Any) -> None:
    assign(node, name, value if _constructors.get() is None else _as_attribute(value))


def _as_attribute(value: Any) -> Any:
    if isinstance(value, dataclasses.Field) or nnx.is_data(value):
        return value
    try:
        leaves = jax.tree.leaves(value, is_leaf=nnx.is_data)
    except (TypeError, ValueError):  # from keys that cannot be sorted
        return types.MappingProxyType(value) if isinstance(value, Mapping) else value
    return nnx.data(value) if any(map(nnx.is_data, leaves)) else value


def _around_set_value(set_value: Any, variable: nnx.Variable, /, *args: Any, **kwargs: Any) -> None:
    if (writes := _writes.get()) is not None:
        writes.setdefault(id(variable), (variable, variable.get_raw_value()))
    set_value(variable, *args, **kwargs)


def _around_split(split: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _set(_is_splitting, True):
        return split(*args, **kwargs)


_INIT = _Hook(pytreelib.PytreeMeta, "_pytree_meta_construct", _around_init)
_SETATTR = _Hook(nnx.Pytree, "_setattr", _around_setattr)
_SET_VALUE = _Hook(nnx.Variable, "set_value", _around_set_value)
_SPLIT_IN_PLACE = _Hook(rnglib, "_graph_updates_split_rngs", _around_split)
_SPLIT_COPY = _Hook(rnglib, "_simple_split_rngs", _around_split)


@contextlib.contextmanager
def watching_constructors() -> Iterator[None]:
    """Make `running_constructors` work, and let modules store what a Linen field could hold.

    Linen's key for a parameter depends on the module that owns it, and NNX does not tell a stream which
    module is drawing from it. NNX also refuses a tuple of arrays, or a dict whose keys have no order, as
    an attribute: here the first becomes `nnx.data` and the second a read-only view.
    """
    with _INIT, _SETATTR, _set(_constructors, ()):
        yield


def running_constructors() -> tuple[Constructor, ...]:
    """Innermost first."""
    return _constructors.get() or ()


@contextlib.contextmanager
def watching_writes() -> Iterator[Writes]:
    """Collects each variable that is written to, under its `id`, with the value that it had before.

    NNX's own hooks have to be given to a variable when it is created.
    """
    writes: Writes = {}
    with _SET_VALUE, _set(_writes, writes):
        yield writes


@contextlib.contextmanager
def watching_splits() -> Iterator[None]:
    """Make `is_splitting_rngs` work. `nnx.split_rngs` asks a stream for a key just as a layer does."""
    with _SPLIT_IN_PLACE, _SPLIT_COPY:
        yield


def is_splitting_rngs() -> bool:
    return _is_splitting.get()


def is_constructing() -> bool:
    """Whether this thread is inside the constructor of an NNX object, however deeply.

    When a program calls a constructor itself, none of this package's code runs first, so no hook can be in
    place. Its dry run `nnx.clone(self.child)(x)` has to work, while the same call of a finished model that
    lacks weights has to raise. Flax keeps no state that tells them apart, so only in this case the stack
    is searched for the one function through which NNX constructs everything.
    """
    if (running := _constructors.get()) is not None:
        return bool(running)
    construct = pytreelib._graph_node_meta_call.__code__
    return any(frame.f_code is construct for frame, _ in traceback.walk_stack(None))
