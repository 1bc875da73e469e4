"""Modules whose faithful translations could raise a false alarm."""

import jax
import jax.numpy as jnp
from flax import linen as nn


class Attention(nn.Module):
    """NNX computes this in another order."""

    dtype: jnp.dtype = jnp.float32
    decode: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.MultiHeadAttention(2, dtype=self.dtype, decode=self.decode, name="attention")(x)


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        initial = nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", "hidden"))
        y = nn.with_logical_constraint(nn.Dense(8, kernel_init=initial, name="dense")(x), ("batch", "hidden"))
        return nn.Dropout(0.5, deterministic=False)(y), None


class Stack(nn.Module):
    """NNX derives other keys for the layers, so only statistics can compare their initial values."""

    @nn.compact
    def __call__(self, x):
        return nn.scan(
            Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True, "dropout": True},
            length=2,
            metadata_params={nn.PARTITION_NAME: "layers"},
        )(name="layers")(x, None)[0]


class Base(nn.Module):
    def squash(self, x):
        return jnp.tanh(x)


class Residual(Base):
    inner: nn.Module

    @nn.compact
    def __call__(self, x):
        total = self.variable("totals", "total", jnp.zeros, ())
        if self.is_mutable_collection("totals"):
            total.value += 1
        return x + self.squash(self.inner(x)) * total.value


def make_head(scale):
    class Head(nn.Module):
        def __call__(self, x):
            return x * scale

    return Head()


def run():
    key, x = jax.random.key(0), jnp.ones((2, 4, 8))
    for model in (Attention(jnp.bfloat16), Residual(nn.PReLU()), make_head(3)):
        jax.eval_shape(model.init, key, x)
    cache = jax.eval_shape(Attention(decode=True).init, key, x)
    jax.eval_shape(lambda v: Attention(decode=True).apply(v, x[:, :1], mutable=True), cache)
    with nn.logical_axis_rules([("batch", "data"), ("hidden", "tensor")]):
        jax.eval_shape(Stack().init, key, x)


if __name__ == "__main__":
    run()
