"""Partition boxes through the adapter."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from flax.linen import partitioning

from nnx_runtime import NNXToLinen, to_linen_variables
from tests.runtime.models import normal
from tests.runtime.parity import KEY, assert_same, data

x = data(2, 4)
mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "model")


class Layer(nn.Module):
    init_fn: object

    @nn.compact
    def __call__(self, x, _):
        return nn.DenseGeneral(4, kernel_init=self.init_fn)(x), None


class Stack(nn.Module):
    init_fn: object

    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
        return nn.scan(Layer, split_rngs={"params": True}, length=2, **axes)(self.init_fn, name="stack")(
            x, None
        )[0]


class NativeLayer(nnx.Module):
    def __init__(self, init_fn, rngs):
        self.linear = nnx.LinearGeneral(4, 4, kernel_init=init_fn, rngs=rngs)

    def __call__(self, x):
        return self.linear(x)

    linen_names = {"linear": "*_#"}


class NativeStack(nnx.Module):
    def __init__(self, init_fn, *, rngs):
        build = nnx.vmap(lambda r: NativeLayer(init_fn, r), transform_metadata={nnx.PARTITION_NAME: "layers"})
        self.stack = build(rngs.split(2))

    def __call__(self, x):
        axes = {"out_axes": nnx.Carry, "transform_metadata": {nnx.PARTITION_NAME: "layers"}}
        return nnx.scan(lambda x, layer: layer(x), **axes)(x, self.stack)

    linen_lifts = {"stack": "scan"}


NAMES = None, "model"
plain, logical = nn.with_partitioning(normal, NAMES, mesh), nn.with_logical_partitioning(normal, NAMES)


@pytest.mark.parametrize(
    ("linen", "native"),
    [
        (plain, nnx.with_partitioning(normal, NAMES, mesh, eager_sharding=False)),
        (logical, nnx.with_partitioning(normal, NAMES, eager_sharding=False, linen_meta_type="logical")),
        (logical, logical),
    ],
)
def test_boxes_are_linens(linen, native):
    def run(model):
        y, variables = model.init_with_output(KEY, x)
        bare = jax.tree.map(
            lambda box: getattr(box, "value", box), variables, is_leaf=nn.meta.is_axis_metadata
        )
        return y, variables, model.apply(variables, x), model.apply(bare, x)

    adapter = NNXToLinen(NativeStack, native)
    actual, expected = jax.jit(lambda: (run(adapter), run(Stack(linen))))()
    assert_same(actual, expected)
    assert nn.get_partition_spec(actual[1])["params"]["stack"]["DenseGeneral_0"]["kernel"] == jax.P(
        "layers", *NAMES
    )
    assert_same(to_linen_variables(adapter.to_nnx(expected[1])), expected[1])


def test_linens_scan_adds_its_axis_and_boxes_constrain():
    class Native(NativeLayer):
        def __call__(self, x, _):
            return self.linear(x), None

    axes = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: "layers"}}
    init_fn = nnx.with_partitioning(normal, NAMES, mesh, eager_sharding=False)
    model = nn.scan(NNXToLinen.of(Native), split_rngs={"params": True}, length=2, **axes)(init_fn)
    variables = jax.eval_shape(model.init, KEY, x, None)
    assert variables["params"]["DenseGeneral_0"]["kernel"].names == ("layers", *NAMES)
    assert "sharding_constraint" in str(jax.make_jaxpr(model.apply)(variables, x, None))


def test_param_with_axes():
    class Original(nn.Module):
        @nn.compact
        def __call__(self):
            return partitioning.param_with_axes("w", normal, (4,), axes=("embed",))

    class Twin(nnx.Module):
        def __init__(self, *, rngs):
            metadata = {"out_sharding": ("embed",), "eager_sharding": False, "linen_meta_type": "axes"}
            self.w = nnx.Param(normal(rngs.params(), (4,)), **metadata)

        def __call__(self):
            return self.w[...]

    y, variables = Original().init_with_output(KEY)
    assert_same(NNXToLinen(Twin).init_with_output(KEY), (y, variables))
    assert_same(NNXToLinen(Twin).apply(variables), y)
