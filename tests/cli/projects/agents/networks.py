from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp


class MLP(nn.Module):
    sizes: Sequence[int]

    @nn.compact
    def __call__(self, x):
        for i, size in enumerate(self.sizes):
            x = nn.tanh(nn.Dense(size, name=f"hidden_{i}")(x))
        return x


class Policy(nn.Module):  # nnx-codemod: skip
    actions: int

    @nn.compact
    def __call__(self, obs):
        return MLP([4, self.actions])(obs)


class Critic(nn.Module):
    @nn.compact
    def __call__(self, obs, action):
        return MLP([4, 1])(jnp.concatenate([obs, action], axis=-1))


def make_critic():
    return Critic()
