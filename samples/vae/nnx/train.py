"""Trains the VAE on images of one horizontal bar, with plain Optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from nnx_runtime import NNXToLinen

from model import VAE

SIDE = 6
PIXELS = SIDE * SIDE
NOISE_SCALE = 1.0
BATCH_SIZE = 32
STEPS = 40


def make_batch(rng):
    rows = np.eye(SIDE, dtype=np.float32)[rng.integers(SIDE, size=BATCH_SIZE)]
    return np.repeat(rows, SIDE, axis=1)


def negative_elbo(logits, images, mean, logvar):
    reconstruction = optax.sigmoid_binary_cross_entropy(logits, images).sum(-1)
    kl = -0.5 * jnp.sum(1 + logvar - mean**2 - jnp.exp(logvar), axis=-1)
    return jnp.mean(reconstruction + kl)


def main():
    data_rng = np.random.default_rng(0)
    key, init_key, noise_key = jax.random.split(jax.random.key(0), 3)

    model = NNXToLinen(VAE, PIXELS, noise_scale=NOISE_SCALE)
    params = model.init({"params": init_key, "latent": noise_key}, jnp.ones((1, PIXELS)))["params"]
    tx = optax.adam(1e-2)
    opt_state = tx.init(params)

    def loss_fn(params, images, key):
        logits, mean, logvar = model.apply({"params": params}, images, rngs={"latent": key})
        return negative_elbo(logits, images, mean, logvar)

    @jax.jit
    def train_step(params, opt_state, images, key):
        loss, grads = jax.value_and_grad(loss_fn)(params, images, key)
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        return params, opt_state, loss

    for step in range(STEPS):
        key, step_key = jax.random.split(key)
        params, opt_state, loss = train_step(params, opt_state, make_batch(data_rng), step_key)
        print(f"step {step}: loss {loss:.6f}")

    # Reconstruct from the mean code, without noise.
    images = make_batch(data_rng)
    mean, _ = model.apply({"params": params}, images, method=VAE.encode)
    reconstructed = model.apply({"params": params}, mean, method="decode")
    print(f"pixel error {jnp.abs(reconstructed - images).mean():.6f}")


if __name__ == "__main__":
    main()
