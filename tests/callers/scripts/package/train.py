"""Annotated, in three files, with a module factory and the dropout key in the train state."""

import jax
import numpy as np
import optax
import steps
from model import get_model
from steps import TrainState

DROPOUT_RATE = 0.1


def create_state(module, key: jax.Array, example: np.ndarray) -> TrainState:
    params_key, dropout_key = jax.random.split(key)
    variables = module.init(params_key, example, training=False)
    schedule = optax.cosine_decay_schedule(0.3, 6)
    return TrainState.create(
        apply_fn=module.apply,
        params=variables["params"],
        batch_stats=variables["batch_stats"],
        key=dropout_key,
        tx=optax.sgd(schedule),
    )


def main() -> None:
    inputs = np.random.default_rng(0).normal(size=(2, 8, 4)).astype(np.float32)
    batches = [{"x": x, "y": x[:, :3].argmax(-1)} for x in inputs]
    module = get_model(DROPOUT_RATE)
    state = create_state(module, jax.random.key(0), inputs[0])
    for _ in range(3):
        state = steps.run_epoch(state, batches)
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    print(module.apply(variables, inputs[0], training=False)[0])


if __name__ == "__main__":
    main()
