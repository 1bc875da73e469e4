"""Deep Q-learning in a corridor that pays at its right end."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from flax.training import train_state
from nnx_runtime import NNXToLinen

from model import QNetwork

CELLS = 5
NUM_ACTIONS = 2  # left and right
DISCOUNT = 0.9
BATCH_SIZE = 32
STEPS = 100
TARGET_PERIOD = 5


class TrainState(train_state.TrainState):
    target_params: Any  # a lagging copy of the weights, which keeps the targets still


def sample_transitions(rng):
    cell = rng.integers(CELLS - 1, size=BATCH_SIZE)
    action = rng.integers(NUM_ACTIONS, size=BATCH_SIZE)
    next_cell = np.maximum(cell + 2 * action - 1, 0)
    done = (next_cell == CELLS - 1).astype(np.float32)
    one_hot = np.eye(CELLS, dtype=np.float32)
    return one_hot[cell], action, done, one_hot[next_cell], done


def decay_mask(params):
    """Weight decay applies to the kernels, but not to those of the output layer."""
    return traverse_util.path_aware_map(lambda path, _: path[-1] == "kernel" and path[0] != "Dense_1", params)


@jax.jit
def train_step(state, observations, actions, rewards, next_observations, done):
    next_values = state.apply_fn({"params": state.target_params}, next_observations).max(-1)
    targets = rewards + DISCOUNT * (1 - done) * next_values

    def loss_fn(params):
        values = state.apply_fn({"params": params}, observations)
        return jnp.mean((values[jnp.arange(len(actions)), actions] - targets) ** 2)

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    data_rng = np.random.default_rng(0)
    network = NNXToLinen(QNetwork, NUM_ACTIONS)
    params = network.init(jax.random.key(0), jnp.ones((1, CELLS)))["params"]
    state = TrainState.create(
        apply_fn=network.apply,
        params=params,
        target_params=params,
        tx=optax.adamw(2e-2, weight_decay=1e-2, mask=decay_mask(params)),
    )

    for step in range(STEPS):
        state, loss = train_step(state, *sample_transitions(data_rng))
        if step % TARGET_PERIOD == 0:
            state = state.replace(target_params=state.params)
        print(f"step {step}: loss {loss:.6f}")

    policy = network.apply({"params": state.params}, jnp.eye(CELLS)[:-1]).argmax(-1)
    print("policy:", " ".join("LR"[action] for action in policy.tolist()))


if __name__ == "__main__":
    main()
