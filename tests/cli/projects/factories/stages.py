import functools
from collections.abc import Callable

import jax.numpy as jnp
from flax import linen as nn


class Unit(nn.Module):
    features: int
    conv: Callable = nn.Conv
    norm: Callable = nn.LayerNorm

    @nn.compact
    def __call__(self, x):
        return nn.relu(self.norm()(self.conv(self.features * 2, (3, 3), padding="VALID")(x)))


class Flatten(nn.Module):
    @nn.compact
    def __call__(self, x):
        calls = self.variable("counts", "calls", jnp.zeros, ())
        if not self.is_initializing():
            calls.value += 1
        x = nn.Conv(2, (2, 2), strides=2)(x)
        return nn.Dense(3)(x.reshape(len(x), -1))


class Net(nn.Module):
    unit_cls: Callable = Unit

    @nn.compact
    def __call__(self, x, train):
        norm = functools.partial(nn.BatchNorm, use_running_average=not train)
        x = self.unit_cls(2, norm=norm)(x)
        return nn.Dense(2)(Flatten()(x))
