"""Collect the sizes that each module in a field gets during an example call, so that `to_nnx` can build it."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax

from nnx_runtime.deferred import map_arrays
from nnx_runtime.paths import LinenPath

Noted = dict[LinenPath, dict[str, Any] | None]  # `None` for a module that has to stay Linen

_noted: contextvars.ContextVar[Noted | None] = contextvars.ContextVar("noted", default=None)


@contextlib.contextmanager
def collecting(into: Noted | None) -> Iterator[None]:
    token = _noted.set(into)
    try:
        yield
    finally:
        _noted.reset(token)


def note(path: LinenPath, sizes: dict[str, Any] | None) -> None:
    if (noted := _noted.get()) is not None:
        earlier = noted.get(path, {})
        if sizes is None or earlier is None:
            noted[path] = None
        else:
            sizes = map_arrays(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), sizes, jax.core.Tracer)
            noted[path] = sizes | {name: size for name, size in earlier.items() if size is not None}
