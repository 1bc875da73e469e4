"""Trains the language model to count upwards in steps of one, two or three."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from nnx_runtime import NNXToLinen

from model import Config, LanguageModel

DROPOUT_RATE = 0.1
CONFIG = Config(dropout_rate=DROPOUT_RATE)
BATCH_SIZE = 16
STEPS = 30


def make_batch(rng):
    start = rng.integers(CONFIG.vocab_size, size=(BATCH_SIZE, 1))
    stride = rng.integers(1, 4, size=(BATCH_SIZE, 1))
    return (start + stride * np.arange(CONFIG.max_len + 1)) % CONFIG.vocab_size


def cross_entropy(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


# The old state is never used again, so its buffers can hold the new one.
@functools.partial(jax.jit, donate_argnums=0)
def train_step(state, tokens, key):
    dropout_key = jax.random.fold_in(key, state.step)

    def loss_fn(params):
        logits = state.apply_fn(
            {"params": params}, tokens[:, :-1], deterministic=False, rngs={"dropout": dropout_key}
        )
        return cross_entropy(logits, tokens[:, 1:])

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


@jax.jit
def eval_step(state, tokens):
    logits = state.apply_fn({"params": state.params}, tokens[:, :-1])
    return cross_entropy(logits, tokens[:, 1:])


def main():
    data_rng = np.random.default_rng(0)
    init_key, train_key = jax.random.split(jax.random.key(0))

    model = NNXToLinen(LanguageModel, CONFIG)
    params = model.init(init_key, jnp.ones((1, CONFIG.max_len), jnp.int32))["params"]
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)

    for step in range(STEPS):
        state, loss = train_step(state, make_batch(data_rng), train_key)
        print(f"step {step}: loss {loss:.6f}")
    print(f"held-out loss {eval_step(state, make_batch(data_rng)):.6f}")


if __name__ == "__main__":
    main()
