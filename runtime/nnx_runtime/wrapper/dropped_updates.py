"""Warn when a plain JAX transform copies a wrapper, the copy changes, and nothing collects the change."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from flax import nnx

from nnx_runtime import internals
from nnx_runtime.wrapper import storage

_copies: "weakref.WeakSet[Any]" = weakref.WeakSet()
# By the `id` of a changed variable. NNX's transforms collect it through another copy of the wrapper.
_warnings: dict[int, weakref.finalize] = {}


class WatchedModule(internals.FlattenObserver):
    @staticmethod
    def linen_on_unflatten(copy: Any) -> None:
        _copies.add(copy)

    def linen_on_flatten(self) -> None:
        for variable in _variables(self) if _warnings else ():
            if warning := _warnings.pop(id(variable), None):
                warning.detach()


def _variables(wrapper: Any) -> list[Any]:
    # JAX also flattens copies whose leaves are placeholders of its own.
    streams = wrapper.linen_rngs.items() if isinstance(wrapper.linen_rngs, nnx.Rngs) else ()
    held = storage.held(wrapper).values() if isinstance(wrapper.linen_variables, dict) else ()
    return [*held, *(stream.count for _, stream in streams)]


def warn_unless_collected(wrapper: WatchedModule, changed: Sequence[nnx.Variable], message: str) -> None:
    """A transform that returns the wrapper flattens it. If the copy is freed before that, warn."""
    if wrapper in _copies and not any(id(variable) in _warnings for variable in changed):
        warning = _warnings[id(changed[0])] = weakref.finalize(wrapper, _warn, id(changed[0]), message)
        warning.atexit = False


def _warn(key: int, message: str) -> None:
    del _warnings[key]
    warnings.warn(message, RuntimeWarning, stacklevel=1)
