"""Fits SensorNet to a weighted sum of its sensors."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from nnx_runtime import NNXToLinen

from model import SensorNet

SENSORS = 6
CHANNELS = 2
BATCH_SIZE = 32
STEPS = 30


def make_batch(rng):
    readings = rng.normal(size=(BATCH_SIZE, SENSORS, CHANNELS)).astype(np.float32)
    return readings, readings[..., 0] @ np.linspace(-0.5, 0.5, SENSORS, dtype=np.float32)


@jax.jit
def train_step(state, readings, targets):
    def loss_fn(params):
        predictions = state.apply_fn({"params": params}, readings)
        return jnp.mean((predictions - targets) ** 2)

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def main():
    data_rng = np.random.default_rng(0)
    model = NNXToLinen(SensorNet, features=4)
    variables = model.init(jax.random.key(0), jnp.ones((1, SENSORS, CHANNELS)))
    state = TrainState.create(apply_fn=model.apply, params=variables["params"], tx=optax.adam(3e-2))

    for step in range(STEPS):
        readings, targets = make_batch(data_rng)
        state, loss = train_step(state, readings, targets)
        print(f"step {step}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
