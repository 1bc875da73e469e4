"""Runs inside the user's command: pins Flax's keys, and notes each loss and each update of the weights."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import json
import math
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_LOG = Path(os.environ["NNX_CODEMOD_STEPS"], f"{time.time_ns()}-{os.getpid()}")
_gradients_open: list[None] = []


def after_import(name: str) -> None:
    module: Any = sys.modules[name]
    if name == "jax":
        # A callback that waits for a free thread, while the others wait in a collective, would hang.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        random.seed(0)
        np.random.seed(0)
        module.value_and_grad, module.grad = (
            _noting_loss(jax.value_and_grad, keep) for keep in (True, False)
        )
        atexit.register(_finish)
    elif name == "optax":
        apply_updates = module.apply_updates
        module.apply_updates = lambda params, updates: _note("weights", 0.0, apply_updates(params, updates))
    else:
        _pin_keys()


def _pin_keys() -> None:
    """Linen and NNX derive other keys from one seed, so every key that either hands out is the same one."""
    from flax import core, nnx

    def pinned(draw: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (draw(*args, **kwargs), jax.random.key(20))[1]

    owners: list[tuple[Any, str]] = [(core.Scope, "make_rng"), (nnx.RngStream, "__call__")]
    if importlib.util.find_spec("nnx_runtime"):
        from nnx_runtime.linen_rngs import LinenStream

        owners.append((LinenStream, "__call__"))
    for owner, method in owners:
        setattr(owner, method, pinned(getattr(owner, method)))


def _noting_loss(value_and_grad: Callable[..., Any], keeps_value: bool) -> Callable[..., Any]:
    def transform(fun: Any, argnums: Any = 0, has_aux: bool = False, *options: Any, **named: Any) -> Any:
        both = value_and_grad(fun, argnums, has_aux, *options, **named)

        @functools.wraps(both)
        def noted(*args: Any, **kwargs: Any) -> Any:
            _gradients_open.append(None)
            try:
                value, grads = both(*args, **kwargs)
            finally:
                _gradients_open.pop()
            _note("loss", value[0] if has_aux else value, grads)
            return (value, grads) if keeps_value else (grads, value[1]) if has_aux else grads

        return noted

    return transform


def _note(kind: str, loss: Any, tree: Any) -> Any:
    """Each array is summed up by its shape, its norm and one projection. What a loss does inside is no step."""
    if _gradients_open:
        return tree
    leaves = [
        (p, a) for p, a in jax.tree.leaves_with_path(tree) if jnp.issubdtype(jnp.result_type(a), jnp.inexact)
    ]
    labels = [(jax.tree_util.keystr(path, simple=True, separator="/"), jnp.shape(a)) for path, a in leaves]
    flat = [jnp.ravel(jnp.real(array)).astype(jnp.float32) for _, array in leaves]
    sums = [(jnp.linalg.norm(a), a @ jnp.cos(jnp.arange(a.size, dtype=a.dtype))) for a in flat]
    mesh = jax.sharding.get_abstract_mesh()
    replicas = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)

    def write(numbers: Any) -> None:
        loss, *rest = np.asarray(numbers).tolist()
        arrays = [[*label, *rest[2 * i : 2 * i + 2]] for i, label in enumerate(labels)]
        _write(kind=kind, loss=loss, arrays=arrays, replicas=replicas)

    jax.debug.callback(write, jnp.array([jnp.real(loss), *(n for pair in sums for n in pair)], jnp.float32))
    return tree


def _finish() -> None:
    """An installed copy of the project would stand in for both versions."""
    jax.effects_barrier()
    files = [Path(str(vars(module).get("__file__"))) for module in list(sys.modules.values()) if module]
    for file in files:
        is_ours = not {"site-packages", "nnx_codemod", "nnx_runtime"}.isdisjoint(file.parts)
        if file.is_relative_to(os.environ["NNX_CODEMOD_ROOT"]) and not is_ours:
            _write(kind="outside", file=str(file))


def _write(**event: Any) -> None:
    with _LOG.open("a") as log:
        log.write(json.dumps(event) + "\n")
