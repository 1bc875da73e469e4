import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from nnx_runtime import GRUCell, LinenToNNX, NNXToLinen


class Block(nnx.Module):
    def __init__(
        self,
        widths: Sequence[int],
        norm: Callable = nnx.LayerNorm,
        *,
        in_features: int,
        context_features: int | None = None,
        rngs: nnx.Rngs,
    ):
        self.widths = widths
        self.norm = norm
        self.norms = nnx.List()
        self.layers = nnx.List()
        features = in_features
        for i, width in enumerate(widths):
            self.layers.append(nnx.Linear(features, width, rngs=rngs))
            self.norms.append(norm(width, rngs=rngs))
            features = width
        if context_features is not None:
            self.linear = nnx.Linear(context_features, features, rngs=rngs)
        self.norm_layer = nnx.BatchNorm(features, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.out_features = features

    def __call__(self, x, train, context=None):
        for layer, norm in zip(self.layers, self.norms):
            x = nnx.gelu(norm(layer(x)))
        if context is not None:
            x = x + self.linear(context)
        x = self.norm_layer(x, use_running_average=not train)
        return self.dropout(x, deterministic=not train)

    linen_names = {
        "norms[i]": "*_#",
        "layers[i]": "layer_{i}",
        "linear": "Dense_#",
        "norm_layer": "BatchNorm_#",
        "dropout": "Dropout_#",
    }
    linen_sizes = {"in_features": "x.shape[-1]", "context_features": "context.shape[-1]"}
    linen_factories = {"norm": "norm"}


class Step(nnx.Module):
    def __init__(self, *, in_features: int, rngs: nnx.Rngs):
        self.linear = nnx.Linear(in_features, in_features, rngs=rngs)

    def __call__(self, x, _):
        return x + self.linear(x), None

    linen_names = {"linear": "Dense_#"}


class Named(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("gain", nn.initializers.normal(), (len(self.name),)).sum()


Counters = nnx.variable_type_from_name("counters", allow_register=True)


class Memory(nnx.Module):
    def __init__(self, *, in_features: int, rngs: nnx.Rngs):
        self.rnn = nnx.RNN(GRUCell(in_features, 3, rngs=rngs))
        self.offset = nnx.Param(nnx.initializers.normal()(rngs.params(), (3,)))
        self.calls = Counters(jnp.zeros(()))
        self.update_counters = True
        self.initializing = False

    def __call__(self, x):
        if self.update_counters and not self.initializing:
            self.calls.set_value(self.calls[...] + 1)
        return self.rnn(x) + self.offset[...]

    linen_flags = {"update_counters": "is_mutable_collection('counters')", "initializing": "is_initializing()"}


class Net(nnx.Module):
    def __init__(self, classes: int = 2, *, input_shape: tuple[int, ...], rngs: nnx.Rngs):
        self.classes = classes
        x = jax.ShapeDtypeStruct(input_shape, jnp.float32)
        self.conv = nnx.Conv(
            input_shape[-1],
            4,
            (2,),
            kernel_init=nnx.with_partitioning(
                nnx.initializers.he_normal(), (None, None, "model"), eager_sharding=False
            ),
            rngs=rngs,
        )
        x = jax.eval_shape(lambda x: self.conv(x), x)
        self.block = Block(
            (6, 4), functools.partial(nnx.GroupNorm, num_groups=2), in_features=4, context_features=4, rngs=rngs
        )
        x = jax.eval_shape(lambda x: nnx.clone(self.block)(x, False, x), x)
        self.step = nnx.vmap(lambda rngs: Step(in_features=self.block.out_features, rngs=rngs))(rngs.split(2))
        x = jax.ShapeDtypeStruct((*x.shape[:-1], self.block.out_features), jnp.float32)
        self.attention = nnx.MultiHeadAttention(2, self.block.out_features, decode=False, rngs=rngs)
        self.memory = Memory(in_features=self.block.out_features, rngs=rngs)
        x = jax.eval_shape(lambda x: nnx.clone(self.memory)(jax.nn.tanh(x)), x)
        x = jax.eval_shape(lambda x: jnp.kron(x, jnp.ones(2)), x)
        x = jax.eval_shape(lambda x: x.reshape(x.shape[0], -1), x)
        self.head = nnx.Linear(x.shape[-1], classes, rngs=rngs)
        self.collect_intermediates = False

    def __call__(self, x, train=False):
        x = self.conv(x)
        x = self.block(x, train, x)
        x, _ = nnx.scan(lambda layer, x: layer(x, None), in_axes=(0, nnx.Carry), out_axes=(nnx.Carry, 0))(self.step, x)
        x = x + self.attention(x)
        x = self.memory(jax.nn.tanh(x))
        if self.collect_intermediates:
            self.sow(nnx.Intermediate, "memory", x)
        x = jnp.kron(x, jnp.ones(2))
        return self.head(x.reshape(x.shape[0], -1))

    linen_names = {
        "conv": "Conv_#",
        "block": "Block_#",
        "step": "ScanStep_#",
        "attention": "SelfAttention_#",
        "memory": "Memory_#",
    }
    linen_sizes = {"input_shape": "x.shape"}
    linen_flags = {"collect_intermediates": "is_mutable_collection('intermediates')"}
    linen_lifts = {"step": "scan"}


class Mixed(nnx.Module):
    def __init__(self, *, in_features: int, rngs: nnx.Rngs):
        self.linear = nnx.Linear(in_features, 3, rngs=rngs)
        self.named = LinenToNNX(Named(), rngs=rngs, needs_path=True)

    def __call__(self, x, train=False):
        return self.named(self.linear(x))

    linen_names = {"named": "Named_#", "linear": "Dense_#"}


models = {"net": NNXToLinen(Net), "mixed": NNXToLinen(Mixed)}
