"""Resume from a Linen `TrainState` that is in memory."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, serialization

from nnx_runtime import boxes
from nnx_runtime.checkpoint.model import MODEL, OPTIMIZER, STEP, Model, flatten
from nnx_runtime.checkpoint.optimizer import OPT_STATE, unboxed
from nnx_runtime.checkpoint.to_nnx import to_nnx
from nnx_runtime.checkpoint.tree import CheckpointError, Empty, Style, names, outline, values, walk
from nnx_runtime.weights import load_linen_variables


def load_train_state(model: nnx.Module, optimizer: nnx.Optimizer, state: Any) -> None:
    """Put a Linen `TrainState`, or the dict that was restored for one, into `model` and `optimizer`, in place.

    Takes `params`, the other collections, `opt_state` and `step`. If they do not fit, raises and changes nothing.
    """
    data = dict(walk(serialization.to_state_dict(state)))
    if not {"params", OPT_STATE} <= {path[0] for path in data if path}:
        raise CheckpointError("Expected a TrainState, or a dict with 'params' and 'opt_state'.")
    known = Model.of(model, optimizer)
    try:
        conversion = to_nnx(known, outline(data), Style())
    except CheckpointError as error:
        raise CheckpointError(f"The train state {error}") from None
    arrays = {path: data[leaf.origin] for path, leaf in values(conversion.tree).items()}
    variables: dict[str, Any] = {}
    for mirror in (mirror for mirror, root in conversion.roots.items() if root == (MODEL,)):
        for slot, inner, leaf in mirror.matches.values():
            boxes.insert(variables, names((slot.collection, *slot.linen, *inner)), data[leaf.origin])

    before: Any = jax.tree.structure(nnx.state(model, optimizer.wrt))
    load_linen_variables(model, variables)
    if before != jax.tree.structure(nnx.state(model, optimizer.wrt)):
        # Wrapped children have got their variables, or layers that never ran have lost theirs.
        optimizer.opt_state = nnx.data(nnx.Optimizer(model, optimizer.tx, wrt=optimizer.wrt).opt_state)
    leaves = [
        _placed(arrays[OPTIMIZER, OPT_STATE, *names(unboxed(path))], current)
        for path, current in flatten(optimizer.opt_state)
        if not isinstance(current, Empty)
    ]
    loaded = jax.tree.unflatten(jax.tree.structure(optimizer.opt_state), leaves)
    nnx.update(optimizer.opt_state, nnx.state(loaded))
    if (OPTIMIZER, STEP) in arrays:
        optimizer.step.set_value(jnp.asarray(arrays[OPTIMIZER, STEP], optimizer.step.dtype))


def _placed(value: Any, current: Any) -> jax.Array:
    sharding = getattr(current, "sharding", None)
    return jax.device_put(value, sharding) if isinstance(sharding, jax.NamedSharding) else jnp.asarray(value)
