import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from nnx_runtime.sharding import partition_specs

MESH = AbstractMesh((2, 4), ("data", "model"))


def annotated(names, **metadata):
    return nnx.Param(jnp.zeros((8, 8)), out_sharding=names, eager_sharding=False, **metadata)


def spec_of(leaf, *args, mesh=MESH, **kwargs):
    (spec,) = jax.tree.leaves(partition_specs({"leaf": leaf}, mesh, *args, **kwargs))
    return spec


class Model(nnx.Module):
    def __init__(self):
        self.large = nnx.Param(jnp.zeros((512, 64)))
        self.small = nnx.Param(jnp.zeros((8, 8)))
        self.marked = annotated((None, "model"))
        self.table = jnp.zeros((6, 4096))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "make",
    [
        Model,
        lambda: nnx.eval_shape(Model),
        lambda: nnx.state(Model()),
        lambda: nnx.to_pure_dict(nnx.state(Model())),
    ],
    ids=["concrete", "abstract", "state", "arrays"],
)
def test_models_and_states_are_alike(make):
    model = make()
    specs = partition_specs(model, MESH)
    found = {name: jax.tree.leaves(specs[name]) for name in ("large", "small", "table", "dropout", "marked")}
    marked = P() if type(model) is dict else P(None, "model")
    assert found == {
        "large": [P("model", None)],
        "small": [P()],
        "table": [P(None, "model")],
        "dropout": [P(), P()],
        "marked": [marked],
    }


def test_the_specs_place_the_state():
    model, mesh = Model(), Mesh(np.array(jax.devices()).reshape(2, 4), ("data", "model"))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), partition_specs(model, mesh))
    nnx.update(model, jax.device_put(nnx.state(model), shardings))
    assert model.large[...].addressable_shards[0].data.shape == (128, 64)


@pytest.mark.parametrize(
    ("shape", "axes", "expected"),
    [
        ((1001, 64), {"data": 2, "model": 4}, P(None, "model")),
        ((1001, 63), {"data": 2, "model": 4}, P()),
        ((256, 256), {"data": 8}, P()),
        ((512, 64), {"fsdp": 2, "tensor": 4}, P("tensor", "fsdp")),
        ((2**15,), {"fsdp": 2, "tensor": 4}, P("tensor")),
    ],
)
def test_only_dimensions_that_divide_are_split(shape, axes, expected):
    mesh = AbstractMesh(tuple(axes.values()), tuple(axes))
    assert spec_of(jax.ShapeDtypeStruct(shape, jnp.float32), mesh=mesh) == expected


@pytest.mark.parametrize(
    "rules",
    [
        [("embed", "data"), ("embed", "model"), ("hidden", "model")],
        [("hidden", "model"), ("embed", "model")],
        [("hidden", ("data", "model"))],
        [("embed", None)],
    ],
)
def test_logical_names_resolve_as_in_linen(rules):
    names = ("embed", "hidden")
    expected = linen.logical_to_mesh_axes(names, rules)
    assert spec_of(annotated(names), rules) == expected
    assert spec_of(annotated(names, sharding_rules=tuple(rules))) == expected
    with linen.logical_axis_rules(rules):
        assert spec_of(annotated(names)) == expected


def test_an_annotation_to_replicate_is_kept():
    assert spec_of(annotated((None, None)), min_size=0) == P(None, None)


def test_a_rule_for_a_missing_axis_is_an_error():
    with pytest.raises(ValueError, match="needs the mesh axis 'tensor'"):
        spec_of(annotated(("embed", None)), [("embed", "tensor")])
