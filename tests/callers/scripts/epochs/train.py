# fmt: off
"""Two-space style: a module built anew for each use, separate jits for gradients and update, and epochs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training import train_state


class Classifier(nn.Module):

  @nn.compact
  def __call__(self, x):
    x = nn.relu(nn.Dense(features=8)(x))
    return nn.Dense(features=3)(x)


@jax.jit
def apply_model(state, inputs, labels):
  def loss_fn(params):
    logits = Classifier().apply({'params': params}, inputs)
    loss = -jnp.mean(nn.log_softmax(logits) * nn.one_hot(labels, 3))
    return loss, logits

  grad_fn = jax.value_and_grad(loss_fn, has_aux=True)
  (loss, logits), grads = grad_fn(state.params)
  return grads, loss, jnp.mean(jnp.argmax(logits, -1) == labels)


@jax.jit
def update_model(state, grads):
  return state.apply_gradients(grads=grads)


def train_epoch(state, inputs, labels, rng):
  losses = []
  for rows in np.array(jax.random.permutation(rng, len(inputs))).reshape(2, -1):
    grads, loss, _ = apply_model(state, inputs[rows], labels[rows])
    state = update_model(state, grads)
    losses.append(loss)
  return state, np.mean(losses)


def create_train_state(rng, learning_rate):
  params = Classifier().init(rng, jnp.ones([1, 4]))['params']
  tx = optax.sgd(learning_rate, 0.9)
  return train_state.TrainState.create(apply_fn=None, params=params, tx=tx)


def train(epochs):
  inputs = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
  labels = inputs[:, :3].argmax(-1)
  rng, init_rng = jax.random.split(jax.random.key(0))
  state = create_train_state(init_rng, 0.3)
  for _ in range(epochs):
    rng, input_rng = jax.random.split(rng)
    state, loss = train_epoch(state, inputs, labels, input_rng)
    _, _, accuracy = apply_model(state, inputs[:8], labels[:8])
    print(f'loss: {loss:.6f}, accuracy: {accuracy:.3f}')
  return state


if __name__ == '__main__':
  train(epochs=4)
