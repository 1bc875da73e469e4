from functools import partial
from typing import Any

import jax
import optax
from flax.training import train_state


class TrainState(train_state.TrainState):
    batch_stats: Any
    key: jax.Array


@partial(jax.jit, static_argnames=("smoothing",), donate_argnames=("state",))
def train_step(batch: dict, state: TrainState, smoothing: float) -> tuple[TrainState, dict]:
    dropout_key = jax.random.fold_in(key=state.key, data=state.step)

    def loss_fn(params):
        logits, updates = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            x=batch["x"],
            training=True,
            rngs={"dropout": dropout_key},
            mutable=["batch_stats"],
        )
        targets = jax.nn.one_hot(batch["y"], 3)
        if smoothing:
            targets = optax.smooth_labels(targets, smoothing)
        return optax.softmax_cross_entropy(logits, targets).mean(), (logits, updates)

    (loss, (logits, updates)), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    state = state.apply_gradients(grads=grads)
    state = state.replace(batch_stats=updates["batch_stats"])
    return state, {"loss": loss, "spread": logits.std()}


def run_epoch(state: TrainState, batches: list) -> TrainState:
    for batch in batches:
        state, metrics = train_step(batch, state, smoothing=0.1)
        print(f"loss {metrics['loss']:.6f}, spread {metrics['spread']:.6f}")
    return state
