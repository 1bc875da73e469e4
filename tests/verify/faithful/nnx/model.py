"""A faithful translation of ../linen/model.py."""

import jax
import jax.numpy as jnp
from flax import linen, nnx

Total = nnx.variable_type_from_name("totals", allow_register=True)


class Attention(nnx.Module):
    def __init__(self, dtype=jnp.float32, decode=False, *, in_features, rngs):
        self.attention = nnx.MultiHeadAttention(2, in_features, dtype=dtype, decode=decode, rngs=rngs)

    def __call__(self, x):
        return self.attention(x)


class Layer(nnx.Module):
    def __init__(self, *, in_features, rngs):
        initial = nnx.with_partitioning(
            lambda key, *args: nnx.initializers.lecun_normal()(jax.random.fold_in(key, 1), *args),
            ("embed", "hidden"),
            eager_sharding=False,
        )
        self.dense = nnx.Linear(in_features, 8, kernel_init=initial, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x, _):
        return self.dropout(linen.with_logical_constraint(self.dense(x), ("batch", "hidden"))), None


class Stack(nnx.Module):
    def __init__(self, *, in_features, rngs):
        build = nnx.vmap(
            lambda rngs: Layer(in_features=in_features, rngs=rngs),
            transform_metadata={nnx.PARTITION_NAME: "layers"},
        )
        self.layers = build(rngs.split(2))

    def __call__(self, x):
        scan = nnx.scan(lambda x, layer: layer(x, None), transform_metadata={nnx.PARTITION_NAME: "layers"})
        return scan(x, self.layers)[0]


class Base(nnx.Module):
    def squash(self, x):
        return jnp.tanh(x)


class Residual(Base):
    def __init__(self, inner, *, rngs):
        self.inner = inner
        self.total = Total(jnp.zeros(()))
        self.counting = True

    def __call__(self, x):
        if self.counting:
            self.total[...] += 1
        return x + self.squash(self.inner(x)) * self.total[...]

    linen_flags = {"counting": "is_mutable_collection('totals')"}


def make_head(scale):
    class Head(nnx.Module):
        def __call__(self, x):
            return x * scale

    return Head()
