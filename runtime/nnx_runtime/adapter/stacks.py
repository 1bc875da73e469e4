"""Fields whose module Linen's `vmap` copied for each row, and which the NNX class takes already stacked."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx

from nnx_runtime.wrapper.module import LinenToNNX


def stack_fields(adapter: nn.Module, stacks: Mapping[str, str | int], arguments: Mapping[str, Any]) -> None:
    """Widen, in place, each of the constructor's `arguments` that was made from a single Linen module."""
    for name, rows in stacks.items():
        if isinstance(getattr(adapter, name), nn.Module):
            _stack(arguments[name], getattr(adapter, rows) if isinstance(rows, str) else rows)


def _stack(module: nnx.Module, rows: int) -> None:
    if isinstance(module, LinenToNNX):
        module.linen_rngs = None if module.linen_rngs is None else module.linen_rngs.split(rows)
        return
    # This is for `to_nnx`, which goes on to load each row's own weights.
    for _, node in nnx.iter_graph(module, graph=True):
        if isinstance(node, nnx.RngKey):
            node.set_raw_value(jax.random.split(node.get_raw_value(), rows))
        elif isinstance(node, nnx.Variable):
            node.set_raw_value(jax.tree.map(lambda x: jnp.stack([x] * rows), node.get_raw_value()))
