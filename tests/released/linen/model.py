import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn


class Block(nn.Module):
    widths: Sequence[int]
    norm: Callable = nn.LayerNorm

    @nn.compact
    def __call__(self, x, train, context=None):
        for i, width in enumerate(self.widths):
            x = nn.gelu(self.norm()(nn.Dense(width, name=f"layer_{i}")(x)))
        if context is not None:
            x = x + nn.Dense(x.shape[-1])(context)
        x = nn.BatchNorm(use_running_average=not train)(x)
        return nn.Dropout(0.2, deterministic=not train)(x)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.Dense(x.shape[-1])(x), None


class Named(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("gain", nn.initializers.normal(), (len(self.name),)).sum()


class Memory(nn.Module):
    def setup(self):
        self.rnn = nn.RNN(nn.GRUCell(3))
        self.offset = self.param("offset", nn.initializers.normal(), (3,))
        self.calls = self.variable("counters", "calls", jnp.zeros, ())

    def __call__(self, x):
        if self.is_mutable_collection("counters") and not self.is_initializing():
            self.calls.value += 1
        return self.rnn(x) + self.offset


class Net(nn.Module):
    classes: int = 2

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(
            4, (2,), kernel_init=nn.with_partitioning(nn.initializers.he_normal(), (None, None, "model"))
        )(x)
        x = Block((6, 4), functools.partial(nn.GroupNorm, num_groups=2))(x, train, x)
        x, _ = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)()(x, None)
        x = x + nn.SelfAttention(num_heads=2)(x)
        x = Memory()(jax.nn.tanh(x))
        self.sow("intermediates", "memory", x)
        x = jnp.kron(x, jnp.ones(2))
        return nn.Dense(self.classes, name="head")(x.reshape(x.shape[0], -1))


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        return Named()(nn.Dense(3)(x))


models = {"net": Net(), "mixed": Mixed()}
