"""The exact layers, Flax's own layers, and layers that a caller's factory builds."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from nnx_runtime import GRUCell, LinenToNNX, NNXToLinen, SpectralNorm, WeightNorm, exact_attention
from nnx_runtime import to_linen_variables as tree_of
from tests.runtime.parity import KEY, assert_same, data

x = data(2, 3, 4)
random = nn.initializers.normal(0.5)
CELL = {"kernel_init": random, "recurrent_kernel_init": random, "bias_init": random}


def compare(linen, adapter, *args, **kwargs):
    def run(model):
        variables = model.init(KEY, *args, **kwargs)
        y, updates = model.apply(variables, *args, mutable=["batch_stats"], **kwargs)
        loss = jax.grad(lambda v: model.apply(v, *args, mutable=True, **kwargs)[0].astype(float).var())
        return variables, y, updates, loss(variables)

    assert_same(*jax.jit(lambda: (run(adapter), run(linen)))(), 1e-4)


def holding(make_linen, make_nnx, names=None):
    class Original(nn.Module):
        @nn.compact
        def __call__(self, x, **kwargs):
            return make_linen()(x, **kwargs)

    class Twin(nnx.Module):
        def __init__(self, *, rngs):
            self.layer = make_nnx(rngs)

        def __call__(self, x, **kwargs):
            return self.layer(x, **kwargs)

        linen_names = {**(names or {}), "layer": "*_#"}

    return Original(), NNXToLinen(Twin)


def test_recurrent_cells():
    def linen():
        both = nn.Bidirectional(nn.RNN(nn.GRUCell(2, **CELL)), nn.RNN(nn.LSTMCell(2, **CELL)))
        return nn.Sequential([both, nn.RNN(nn.SimpleCell(4, **CELL))])

    def native(rngs):
        forward, backward = (
            nnx.RNN(cell(4, 2, **CELL, rngs=rngs), rngs=rngs) for cell in (GRUCell, nnx.LSTMCell)
        )
        last = nnx.RNN(nnx.SimpleCell(4, 4, **CELL, rngs=rngs))
        return nnx.Sequential(nnx.Bidirectional(forward, backward), last)

    cells = "layer.layers[0].forward_rnn.cell", "layer.layers[0].backward_rnn.cell", "layer.layers[1].cell"
    compare(*holding(linen, native, dict.fromkeys(cells, "*_#")), x)


def test_other_layers_map_by_themselves():
    inits = {"scale_init": random, "bias_init": random}

    class Original(nn.Module):
        def setup(self):
            norms = [nn.LayerNorm(**inits), nn.GroupNorm(2, **inits), nn.InstanceNorm(**inits), nn.RMSNorm()]
            others = [nn.Einsum((4, 4), "btd,de->bte", bias_init=random), nn.PReLU(), nn.DenseGeneral((2, 2))]
            self.chain = nn.Sequential([*norms, nn.relu, nn.Conv(4, 2), nn.ConvTranspose(4, 2), *others])

        def __call__(self, x):
            return self.chain(x)

    class Twin(nnx.Module):
        def __init__(self, *, rngs):
            self.chain = nnx.Sequential(
                nnx.LayerNorm(4, **inits, rngs=rngs),
                nnx.GroupNorm(4, 2, **inits, rngs=rngs),
                nnx.InstanceNorm(4, **inits, rngs=rngs),
                nnx.RMSNorm(4, rngs=rngs),
                nnx.relu,
                nnx.Conv(4, 4, 2, rngs=rngs),
                nnx.ConvTranspose(4, 4, 2, rngs=rngs),
                nnx.Einsum("btd,de->bte", (4, 4), (4,), bias_init=random, rngs=rngs),
                nnx.PReLU(),
                nnx.LinearGeneral(4, (2, 2), rngs=rngs),
            )

        def __call__(self, x):
            return self.chain(x)

    assert_same(
        *jax.jit(lambda: [m.init_with_output(KEY, x) for m in (NNXToLinen(Twin), Original())])(), 1e-4
    )


@pytest.mark.parametrize(
    ("linen", "native", "options", "call"),
    [
        (nn.WeightNorm, WeightNorm, {"scale_init": random}, {}),
        (
            nn.WeightNorm,
            WeightNorm,
            {"scale_init": random, "variable_filter": None, "feature_axes": None},
            {},
        ),
        (nn.SpectralNorm, SpectralNorm, {"n_steps": 2}, {"update_stats": True}),
    ],
)
def test_weight_norms(linen, native, options, call):
    def make(rngs):
        return native(nnx.Conv(4, 3, 2, bias_init=random, rngs=rngs), **options, rngs=rngs)

    pair = holding(
        lambda: linen(nn.Conv(3, 2, bias_init=random), **options), make, {"layer.layer_instance": "*_#"}
    )
    compare(*pair, x, **call)
    layer = make(nnx.Rngs(0))
    before = tree_of(layer)["params"]
    nnx.jit(lambda layer: layer(x, **call))(layer)
    assert_same(tree_of(layer)["params"], before, 0)


def test_weight_norm_refuses_what_it_cannot_normalise():
    rngs = nnx.Rngs(0)
    with pytest.raises(ValueError, match="matches no path"):
        WeightNorm(nnx.LayerNorm(4, rngs=rngs), variable_filter={"LayerNorm_0"}, rngs=rngs)
    with pytest.raises(TypeError, match="LinenToNNX"):
        WeightNorm(LinenToNNX(nn.Dense(4)), rngs=rngs)


def test_exact_attention_in_bfloat16():
    options = {"dtype": jnp.bfloat16, "normalize_qk": False, "decode": False}
    pair = holding(
        lambda: nn.MultiHeadDotProductAttention(2, **options),
        lambda rngs: nnx.MultiHeadAttention(2, 4, attention_fn=exact_attention, **options, rngs=rngs),
    )
    mask = nn.make_causal_mask(x[..., 0])
    native, linen = jax.jit(lambda: [model.init_with_output(KEY, x, mask=mask) for model in pair])()
    assert_same(native, linen, 0)
    heads = x[..., None, :]
    assert_same(
        exact_attention(heads, heads, heads, is_causal=True), exact_attention(heads, heads, heads, mask=mask)
    )


class Unit(nn.Module):
    conv: type
    norm: type

    @nn.compact
    def __call__(self, x):
        return self.norm()(self.conv(5, kernel_size=(2,))(x))


class NativeUnit(nnx.Module):
    def __init__(self, conv, norm, *, in_features, rngs):
        self.first = conv(in_features, 5, kernel_size=(2,), rngs=rngs)
        self.second = norm(5, rngs=rngs)

    def __call__(self, x):
        return self.second(self.first(x))

    linen_names = {"second": "*_#", "first": "*_#"}
    linen_factories = {"conv": "Conv", "norm": "norm"}


@pytest.mark.parametrize(
    ("conv", "norm", "kinds"),
    [
        (
            functools.partial(
                nn.Conv, kernel_init=nn.with_partitioning(random, (None, None, "model")), name="given"
            ),
            functools.partial(nn.BatchNorm, use_running_average=False, dtype=jnp.bfloat16),
            (nnx.Conv, nnx.BatchNorm),
        ),
        (nn.ConvLocal, lambda: nn.LayerNorm(reduction_axes=(1, 2)), (LinenToNNX, LinenToNNX)),
    ],
)
def test_factories(conv, norm, kinds):
    adapter = NNXToLinen(NativeUnit, conv, norm)
    native, linen = jax.jit(lambda: [m.init_with_output(KEY, x) for m in (adapter, Unit(conv, norm))])()
    assert_same(native, linen)
    model = adapter.to_nnx(linen[1], x)
    assert (type(model.first), type(model.second)) == kinds
    np.testing.assert_allclose(np.float32(jax.jit(lambda m: m(x))(model)), np.float32(linen[0]), atol=1e-5)


def test_attention_takes_a_mask_that_spans_one_of_two_batch_axes():
    pair = holding(
        lambda: nn.MultiHeadDotProductAttention(2),
        lambda rngs: nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs),
    )
    inputs, mask = data(2, 3, 3, 4), data(2, 1, 1, 3, 3) > 0
    assert_same(*jax.jit(lambda: [model.init_with_output(KEY, inputs, mask=mask) for model in pair])())
