"""Notebook style: everything at the top level, and gradient descent by hand."""

import flax.linen as nn
import jax
import numpy as np
from jax import numpy as jnp
from jax import random


class Regressor(nn.Module):
    widths: tuple

    def setup(self):
        self.layers = [nn.Dense(width) for width in self.widths]

    def __call__(self, x):
        for layer in self.layers[:-1]:
            x = nn.tanh(layer(x))
        return self.layers[-1](x)


xs = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)
ys = np.sin(3 * xs[:, :3])

model = Regressor(widths=(8, 3))
params = model.init(random.key(0), xs)


def mse(params, x, y):
    return jnp.mean((model.apply(params, x) - y) ** 2)


loss_grad_fn = jax.value_and_grad(mse)


@jax.jit
def descend(params, learning_rate):
    loss, grads = loss_grad_fn(params, xs, ys)
    params = jax.tree_util.tree_map(lambda p, g: p - learning_rate * g, params, grads)
    return params, loss


for _ in range(6):
    params, loss = descend(params, 0.3)
    print(f"loss {loss:.6f}")

fitted = model.bind(params)
print(fitted(xs)[0])
