"""Converted models. Their initial weights ignore the key, so a script prints the same before and after."""

import math

import numpy as np
from flax import nnx


def waves(key, shape, dtype):
    return nnx.initializers.constant(np.sin(np.arange(math.prod(shape)) + 1.0).reshape(shape) / 2)(
        key, shape, dtype
    )


class MLP(nnx.Module):
    def __init__(self, hidden: int = 4, rate: float = 0.0, *, in_features: int, rngs: nnx.Rngs):
        self.hidden = hidden
        self.rate = rate
        self.linear = nnx.Linear(in_features, hidden, kernel_init=waves, rngs=rngs)
        self.dropout = nnx.Dropout(rate, rngs=rngs)
        self.head = nnx.Linear(hidden, 1, kernel_init=waves, rngs=rngs)

    def __call__(self, x, train: bool = False):
        return self.head(self.dropout(self.encode(x), deterministic=not train))[..., 0]

    def encode(self, x):
        return nnx.tanh(self.linear(x))

    linen_names = {"linear": "Dense_#", "dropout": "Dropout_#", "head": "Dense_#"}


class Normed(nnx.Module):
    def __init__(self, *, in_features: int, rngs: nnx.Rngs):
        self.norm = nnx.BatchNorm(in_features, momentum=0.5, rngs=rngs)
        self.head = nnx.Linear(in_features, 1, kernel_init=waves, rngs=rngs)

    def __call__(self, x, train: bool = False):
        return self.head(self.norm(x, use_running_average=not train))[..., 0]

    linen_names = {"norm": "BatchNorm_#", "head": "Dense_#"}
