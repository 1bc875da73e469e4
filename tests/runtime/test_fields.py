"""Modules in an adapter's fields: Flax's own layers run as NNX layers, and `to_nnx` unwraps them all."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from nnx_runtime import LinenToNNX, NNXToLinen
from tests.runtime.parity import DROPOUT, KEY, assert_same, check, data

x = data(2, 3, 4)


class LinenChain(nn.Module):
    steps: tuple

    def __call__(self, x):
        for step in self.steps:
            if isinstance(step, nn.RNNCellBase):
                x = step(step.initialize_carry(KEY, x.shape), x)[1] * step.features
            else:
                x = step(x)
        return x


class Chain(nnx.Module):
    def __init__(self, steps, *, rngs):
        self.steps = nnx.List(steps)

    def __call__(self, x):
        for step in self.steps:
            if hasattr(step, "initialize_carry"):
                x = step(step.initialize_carry(KEY, x.shape), x)[1] * step.features
            else:
                x = step(x)
        return x


def wrapped_in(model):
    modules = (module for _, module in nnx.iter_modules(model))
    return [type(module.linen_module) for module in modules if isinstance(module, LinenToNNX)]


def test_layers_in_fields_give_a_plain_model():
    def make(chain):
        shared = nn.Dense(5)
        inner = chain((nn.Conv(5, (2,)), nn.BatchNorm(use_running_average=True), shared))
        return chain((nn.GRUCell(3), inner, nn.relu, shared, nn.OptimizedLSTMCell(2), nn.LayerNorm()))

    original, adapter = make(LinenChain), make(NNXToLinen.of(Chain))
    variables = check(original, adapter, x)
    model = adapter.to_nnx(variables, jax.ShapeDtypeStruct(x.shape, x.dtype))
    assert wrapped_in(model) == []
    assert model.steps[3] is model.steps[1].steps[2]
    assert_same(nnx.jit(lambda model: model(x))(model), original.apply(variables, x))


def test_a_layer_in_a_field_keeps_state_keys_and_boxes():
    init = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
    steps = nn.Dense(3, kernel_init=init), nn.BatchNorm(False), nn.Dropout(0.5, deterministic=False)
    check(LinenChain(steps), NNXToLinen(Chain, steps), x, rngs=DROPOUT, mutable=["batch_stats"])


@pytest.mark.parametrize("example, wrapped", [((x,), [nn.LayerNorm]), ((), [nn.LayerNorm, nn.Dense])])
def test_a_layer_without_an_nnx_form_or_a_size_stays_wrapped(example, wrapped):
    adapter = NNXToLinen(Chain, (nn.LayerNorm(feature_axes=1), nn.Dense(2)))
    variables = adapter.init(KEY, x)
    model = adapter.to_nnx(variables, *example)
    assert wrapped_in(model) == wrapped
    assert_same(model(x), adapter.apply(variables, x))


class LinenTail(nn.Module):
    body: nn.Module

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="head")(self.body(x))


class Tail(nnx.Module):
    def __init__(self, body, *, body_features, rngs):
        self.body = body
        self.head = nnx.Linear(body_features, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.body(x))

    linen_sizes = {"body_features": "body().shape[-1]"}


@pytest.mark.parametrize("body", [nn.Dense(7), lambda x: jnp.tile(x, 3)])
def test_a_size_from_what_a_field_returns(body):
    adapter = NNXToLinen(Tail, NNXToLinen(Tail, body))
    variables = check(LinenTail(LinenTail(body)), adapter, x)
    model = adapter.to_nnx(variables, x)
    assert wrapped_in(model) == []
    assert_same(model(x), adapter.apply(variables, x))
