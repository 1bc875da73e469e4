"""Makes Linen and NNX draw the same random numbers, and watches what they draw when left alone."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from flax import nnx
from flax.core import Scope

from nnx_runtime.linen_rngs import Keyring

_SAMPLERS = ("bernoulli", "normal", "uniform", "categorical", "gumbel", "randint", "truncated_normal")
#: Part of JAX's cache key, so that a jitted method is not reused across the patches below.
_mode = jax.make_user_context("")
_watchers = itertools.count()


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """Every draw gets one key. Counting draws instead would fail under `nn.scan`, which traces twice."""

    def constant(*args: Any, **kwargs: Any) -> jax.Array:
        return jax.random.key(20)

    def constant_through_adapter(*args: Any) -> jax.Array:
        draw(*args)  # which also notes that the module ran
        return constant()

    draw = Keyring.draw
    with (
        _mode("pinned"),
        patch.object(Keyring, "draw", constant_through_adapter),
        patch.object(Scope, "make_rng", constant),
        patch.object(nnx.RngStream, "__call__", constant),
    ):
        yield


@contextlib.contextmanager
def sampled_keys() -> Iterator[list[bytes]]:
    """Collects the key of every sample that is computed, also within `jit` and `scan`."""
    keys: list[bytes] = []

    def watched(sample: Any) -> Any:
        def watch(key: Any, *args: Any, **kwargs: Any) -> Any:
            jax.debug.callback(lambda data: keys.append(np.asarray(data).tobytes()), jax.random.key_data(key))
            return sample(key, *args, **kwargs)

        return watch

    with contextlib.ExitStack() as stack:
        stack.enter_context(_mode(f"watched by {next(_watchers)}"))
        for name in _SAMPLERS:
            stack.enter_context(patch.object(jax.random, name, watched(getattr(jax.random, name))))
        yield keys
        jax.effects_barrier()
