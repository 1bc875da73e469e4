"""Same seed, same numbers, under scan, vmap and remat."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from nnx_runtime import LinenToNNX, NNXToLinen
from tests.runtime.models import Block
from tests.runtime.parity import DROPOUT, KEY, assert_same, data

x = data(3, 4)
SPLIT = {"params": True, "dropout": True}


def check(linen, adapter, x=x, **options):
    @jax.jit
    def run(x):
        def both(model):
            variables = model.init(KEY, x)
            return variables, model.apply(variables, x, rngs=DROPOUT, **options)

        return both(adapter), both(linen)

    assert_same(*run(x))


class Layer(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        y = nn.Dropout(0.5, deterministic=False)(nn.Dense(4, bias_init=nn.initializers.normal())(carry + x))
        self.sow("intermediates", "total", y.sum())
        return carry + y, y


class NativeLayer(nnx.Module):
    def __init__(self, *, rngs):
        self.linear = nnx.Linear(4, 4, bias_init=nn.initializers.normal(), rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, carry, x):
        y = self.dropout(self.linear(carry + x))
        self.sow(nnx.Intermediate, "total", y.sum())
        return carry + y, y

    linen_names = {"dropout": "Dropout_#", "linear": "Dense_#"}


def wrapped_layer(*, rngs):
    return LinenToNNX(Layer(), rngs=rngs)


both_kinds = pytest.mark.parametrize("make", [NativeLayer, wrapped_layer])


def lifting(transform, call, cls=Layer, **options):
    class Lifted(nn.Module):
        @nn.compact
        def __call__(self, x):
            return call(transform(cls, **options)(name="layer"), x)

    return Lifted()


def converted(build, call, lift=None):
    class Lifted(nnx.Module):
        def __init__(self, *, rngs):
            self.layer = build(rngs)

        def __call__(self, x):
            return call(self.layer, x)

        linen_lifts = {"layer": lift} if lift else {}

    return NNXToLinen(Lifted)


def step(layer, carry, x):
    return layer(carry, x)


def stacked(make):
    return lambda rngs: nnx.vmap(lambda rngs: make(rngs=rngs))(rngs.split(3))


def over_rows(layer, x):
    return layer(x[0], x)


@both_kinds
def test_scan_over_layers(make):
    scan = nnx.scan(nnx.remat(step), in_axes=(0, nnx.Carry, 0))
    check(
        lifting(nn.scan, over_rows, variable_axes={"params": 0, "intermediates": 0}, split_rngs=SPLIT),
        converted(stacked(make), lambda layers, x: scan(layers, x[0], x), "scan"),
        mutable=["intermediates"],
    )


@both_kinds
def test_vmap_ensemble(make):
    check(
        lifting(nn.vmap, lambda layer, x: layer(x, x), variable_axes={"params": 0}, split_rngs=SPLIT),
        converted(stacked(make), lambda layers, x: nnx.vmap(step)(layers, x, x), "vmap"),
    )


@both_kinds
def test_scan_over_time_with_one_mask(make):
    scan = nnx.scan(step, in_axes=(None, nnx.Carry, 0))
    check(
        lifting(
            nn.scan, over_rows, variable_broadcast="params", split_rngs={"params": False, "dropout": False}
        ),
        converted(lambda rngs: make(rngs=rngs), lambda layer, x: scan(layer, x[0], x), "scan"),
    )


@both_kinds
def test_scan_over_time_with_a_mask_for_each_step(make):
    scan = nnx.scan(step, in_axes=(nnx.StateAxes({nnx.RngState: 0, ...: None}), nnx.Carry, 0))
    check(
        lifting(
            nn.scan, over_rows, variable_broadcast="params", split_rngs={"params": False, "dropout": True}
        ),
        converted(
            lambda rngs: make(rngs=rngs), lambda m, x: nnx.split_rngs(splits=3)(scan)(m, x[0], x), "scan"
        ),
    )


@both_kinds
def test_a_module_in_the_carry_gets_a_new_mask_each_step(make):
    def body(state, x):
        layer, carry = state
        return (layer, carry), layer(carry, x)[1]

    model = converted(lambda rngs: make(rngs=rngs), lambda layer, x: nnx.scan(body)((layer, x[0]), x)[1])
    ones = jnp.ones((3, 8, 4))
    ys = jax.jit(lambda: model.apply(model.init(KEY, ones), ones, rngs=DROPOUT))()
    assert len({np.asarray(y == 0).tobytes() for y in ys}) == 3


@both_kinds
def test_remat_called_twice(make):
    class Parent(nnx.Module):
        def __init__(self, *, rngs):
            self.inner = make(rngs=rngs)

        __call__ = nnx.remat(lambda self, carry, x: self.inner(carry, x))

        linen_names = {"inner": ""}

    def twice(layer, x):
        return layer(*layer(x, x))

    check(
        lifting(nn.remat, twice), converted(lambda rngs: Parent(rngs=rngs), twice), mutable=["intermediates"]
    )


@pytest.mark.parametrize(
    ("transform", "call", "options"),
    [
        (nn.scan, over_rows, {"variable_axes": {"params": 0}, "split_rngs": SPLIT}),
        (
            nn.scan,
            over_rows,
            {"variable_broadcast": "params", "split_rngs": {"params": False, "dropout": True}},
        ),
        (nn.vmap, lambda layer, x: layer(x, x), {"variable_axes": {"params": 0}, "split_rngs": SPLIT}),
        (nn.remat, lambda layer, x: layer(*layer(x, x)), {}),
        (nn.jit, lambda layer, x: layer(x, x), {}),
    ],
)
def test_adapter_under_linens_transforms(transform, call, options):
    check(
        lifting(transform, call, **options), lifting(transform, call, NNXToLinen.of(NativeLayer), **options)
    )


def test_linen_cell_as_a_field_under_a_scan():
    class Original(nn.Module):
        cell: nn.Module

        @nn.compact
        def __call__(self, x):
            carry = self.cell.initialize_carry(KEY, x[0].shape)
            return nn.scan(step, variable_broadcast="params", split_rngs={"params": False})(
                self.cell, carry, x
            )

    class Twin(nnx.Module):
        def __init__(self, cell):
            self.cell = cell

        def __call__(self, x):
            carry = self.cell.initialize_carry(KEY, x[0].shape)
            return nnx.scan(step, in_axes=(None, nnx.Carry, 0))(self.cell, carry, x)

    class Outer(nn.RNNCellBase):
        inner: nn.Module

        def __call__(self, carry, x):
            return self.inner(carry, x)

        @nn.nowrap
        def initialize_carry(self, key, shape):
            return self.inner.initialize_carry(key, shape)

    cell = Outer(nn.SimpleCell(4, recurrent_kernel_init=nn.initializers.normal()))
    check(Original(cell), NNXToLinen(Twin, cell))


@pytest.mark.parametrize(
    "make", [functools.partial(nnx.Linear, 4, 4), lambda rngs: LinenToNNX(nn.Dense(4), rngs)]
)
def test_a_raw_scan_closes_over_its_layer(make):
    class Original(nn.Module):
        @nn.compact
        def __call__(self, x):
            scan = nn.scan(
                lambda m, c, x: (m(c + x), c), variable_broadcast="params", split_rngs={"params": False}
            )
            return scan(nn.Dense(4, name="layer"), x[0], x)

    def call(layer, x):
        return jax.lax.scan(lambda c, x: (layer(c + x), c), x[0], x)

    check(Original(), converted(lambda rngs: make(rngs=rngs), call))


def test_nested_scans():
    lift = functools.partial(nn.scan, variable_axes={"params": 0}, split_rngs=SPLIT)

    class Group(nn.Module):
        @nn.compact
        def __call__(self, carry, x):
            return lift(Layer)(name="inner")(carry, jnp.stack([x] * 3))

    scan = nnx.scan(step, in_axes=(0, nnx.Carry, 0))

    class NativeGroup(nnx.Module):
        def __init__(self, *, rngs):
            self.inner = stacked(NativeLayer)(rngs)

        def __call__(self, carry, x):
            return scan(self.inner, carry, jnp.stack([x] * 3))

        linen_lifts = {"inner": "scan"}

    adapter = converted(stacked(NativeGroup), lambda groups, x: scan(groups, x[0], x), "scan")
    check(lifting(lift, over_rows, Group), adapter)


def test_a_stateful_linen_field_under_remat():
    class Original(nn.Module):
        part: nn.Module

        def __call__(self, x):
            return self.part(x, True)

    class Twin(nnx.Module):
        def __init__(self, part):
            self.part = part

        def __call__(self, x):
            return nnx.remat(lambda self, x: self.part(x, True))(self, x)

    check(Original(Block(4)), NNXToLinen(Twin, Block(4)), mutable=["batch_stats"])


@both_kinds
@pytest.mark.parametrize("between", [False, True])
def test_a_cached_trace_does_not_repeat_masks(make, between):
    jitted = nnx.jit(step)

    def twice(layer, x):
        first = jitted(layer, x, x)[1]
        if between:
            layer(x, x)
        return first, jitted(layer, x, x)[1]

    model, ones = converted(lambda rngs: make(rngs=rngs), twice), jnp.ones((8, 4))
    first, second = jax.jit(lambda: model.apply(model.init(KEY, ones), ones, rngs=DROPOUT))()
    assert not np.array_equal(first == 0, second == 0)
