"""Notice when Linen, inside a lifted transform, gives a stream the keys of `params`.

A lift splits only the streams that it names and is given. With `nnx.Rngs(0)` there is no list of
streams to give it, so the wrapper learns them from the first try.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
from flax.core import Scope

_watch: contextvars.ContextVar[tuple[Scope, frozenset[str]] | None] = contextvars.ContextVar(
    "watch", default=None
)


class StreamNeeded(BaseException):
    """Unwinds a call so that it can be repeated with one more stream. User code must not catch it."""

    def __init__(self, name: str):
        self.name = name


def note_draw(scope: Scope, name: str) -> None:
    watch = _watch.get()
    if watch and name not in scope.rngs and name not in watch[1] and scope.root != watch[0]:
        raise StreamNeeded(name)


def _interceptor(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    scope = context.module.scope
    if scope is not None and "make_rng" not in vars(scope):

        def make_rng(name: str = "params") -> Any:
            note_draw(scope, name)
            return type(scope).make_rng(scope, name)

        scope.make_rng = make_rng
    return call(*args, **kwargs)


@contextlib.contextmanager
def watching(root: Scope) -> Iterator[None]:
    token = _watch.set((root, frozenset(root.rngs)))
    try:
        with nn.intercept_methods(_interceptor):
            yield
    finally:
        _watch.reset(token)
