"""Trains the CNN to tell which quarter of a noisy image is bright."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training import train_state
from nnx_runtime import NNXToLinen

from model import CNN

IMAGE_SIZE = 8
NUM_CLASSES = 4
DROPOUT_RATE = 0.1
BATCH_SIZE = 32
STEPS = 30


class TrainState(train_state.TrainState):
    batch_stats: Any


def make_batch(rng):
    labels = rng.integers(NUM_CLASSES, size=BATCH_SIZE)
    images = rng.normal(size=(BATCH_SIZE, IMAGE_SIZE, IMAGE_SIZE, 1)).astype(np.float32)
    half = IMAGE_SIZE // 2
    for image, label in zip(images, labels):
        row, column = divmod(label, 2)
        image[row * half : (row + 1) * half, column * half : (column + 1) * half] += 1.0
    return {"image": images, "label": labels}


def create_train_state(key, learning_rate):
    model = NNXToLinen(CNN, num_classes=NUM_CLASSES, dropout_rate=DROPOUT_RATE)
    variables = model.init(key, jnp.ones((1, IMAGE_SIZE, IMAGE_SIZE, 1)), train=False)
    return TrainState.create(
        apply_fn=model.apply,
        params=variables["params"],
        batch_stats=variables["batch_stats"],
        tx=optax.sgd(learning_rate, momentum=0.9),
    )


@jax.jit
def train_step(state, batch, dropout_key):
    def loss_fn(params):
        logits, updates = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            batch["image"],
            train=True,
            mutable=["batch_stats"],
            rngs={"dropout": dropout_key},
        )
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()
        return loss, updates

    (loss, updates), grads = jax.value_and_grad(loss_fn, has_aux=True)(state.params)
    state = state.apply_gradients(grads=grads, batch_stats=updates["batch_stats"])
    return state, loss


@jax.jit
def accuracy(state, batch):
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    logits = state.apply_fn(variables, batch["image"], train=False)
    return jnp.mean(logits.argmax(-1) == batch["label"])


def main():
    data_rng = np.random.default_rng(0)
    key = jax.random.key(0)
    key, init_key = jax.random.split(key)
    state = create_train_state(init_key, learning_rate=0.02)
    print("parameters:", sum(p.size for p in jax.tree.leaves(state.params)))

    for step in range(STEPS):
        key, dropout_key = jax.random.split(key)
        state, loss = train_step(state, make_batch(data_rng), dropout_key)
        print(f"step {step}: loss {loss:.6f}")
    print(f"accuracy {accuracy(state, make_batch(data_rng)):.3f}")


if __name__ == "__main__":
    main()
