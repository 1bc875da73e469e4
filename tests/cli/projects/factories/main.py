import jax.numpy as jnp
from stages import Net


def run(key):
    images = jnp.linspace(-1, 1, 2 * 6 * 6 * 3).reshape(2, 6, 6, 3)
    variables = Net().init(key, images, train=False)
    return variables, Net().apply(variables, images, train=True, mutable=["batch_stats", "counts"])
