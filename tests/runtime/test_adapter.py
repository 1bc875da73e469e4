"""`NNXToLinen` does what the Linen original did."""

import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors, nnx, serialization, traverse_util

from nnx_runtime import LinenToNNX, NNXToLinen
from tests.runtime.models import Block, Coder, Converted, Net, normal
from tests.runtime.parity import DROPOUT, KEY, assert_same, check, data, perturbed

x = data(3, 4)
block = NNXToLinen(Converted.Block, 4)


@pytest.fixture(scope="module")
def variables():
    return perturbed(Block(4).init(KEY, x))


@pytest.mark.parametrize("cls", [Converted.Net, Converted.MixedNet])
def test_same_weights_masks_and_statistics(cls):
    variables = check(Net((4, 5)), NNXToLinen(cls, (4, 5)), x, True, rngs=DROPOUT, mutable=["batch_stats"])
    assert_same(serialization.msgpack_restore(serialization.to_bytes(variables)), variables)
    assert "Block_1/Dense_0/kernel" in traverse_util.flatten_dict(variables["params"], sep="/")


@pytest.mark.parametrize("cls", [Converted.Net, Converted.MixedNet])
def test_same_under_jit_and_grad(cls):
    def step(model, key):
        variables = model.init(key, x)

        def loss(variables):
            y, updates = model.apply(variables, x, True, rngs=DROPOUT, mutable=["batch_stats"])
            return (y**2).sum(), updates

        return variables, jax.grad(loss, has_aux=True)(variables)

    step = jax.jit(step, static_argnums=0)
    assert_same(step(NNXToLinen(cls, (4,)), KEY), step(Net((4,)), KEY), 1e-4)


def test_raw_keys_and_fallback_to_params():
    raw = jax.random.PRNGKey(3)
    check(Block(4), block, x, True, init_rngs=raw, rngs={"params": raw}, mutable=True)


def test_missing_key_is_an_error(variables):
    with pytest.raises(errors.InvalidRngError, match='needs PRNG for "dropout"'):
        block.apply(variables, x, True, mutable=True)


def test_missing_and_misshapen_variables_are_errors(variables):
    params = variables["params"]
    with pytest.raises(errors.ScopeCollectionNotFound):
        block.apply({}, x)
    with pytest.raises(errors.ScopeCollectionNotFound, match="batch_stats"):
        block.apply({"params": params}, x)
    with pytest.raises(errors.ScopeParamNotFoundError, match='"kernel" in scope "/Dense_0"'):
        block.apply({**variables, "params": {**params, "Dense_0": {"kernal": x, "bias": x[0]}}}, x)
    with pytest.raises(errors.ScopeParamShapeError, match="gain"):
        block.apply({**variables, "params": {**params, "gain": jnp.ones(1)}}, x)


def test_writing_an_immutable_collection_is_an_error(variables):
    with pytest.raises(errors.ModifyScopeVariableError):
        block.apply(variables, x, True, rngs=DROPOUT)


def test_callers_numpy_arrays_are_not_written_to(variables):
    arrays = jax.tree.map(np.array, variables)
    block.apply(arrays, x, True, rngs=DROPOUT, mutable=True)
    assert_same(arrays, variables, 0)


def test_missing_mutable_collection_is_initialised(variables):
    arguments = {"params": variables["params"]}, x, True
    options = {"rngs": DROPOUT, "mutable": ["batch_stats"]}
    assert_same(block.apply(*arguments, **options), Block(4).apply(*arguments, **options))


def test_called_twice_by_a_linen_parent():
    class Parent(nn.Module):
        cls: type

        @nn.compact
        def __call__(self, x):
            child = self.cls(4)
            return child(child(x, True), True) + self.cls(4, name="other")(x)

    adapter = Parent(NNXToLinen.of(Converted.Block))
    variables = check(Parent(Block), adapter, x, rngs=DROPOUT, mutable=True)
    assert set(variables["params"]) == {"Block_0", "other"}


@pytest.mark.parametrize("cls", [Converted.Net, Converted.MixedNet])
@pytest.mark.parametrize(
    "capture", [True, lambda module, _: isinstance(module, nn.Dense) and module.name != "head"]
)
def test_capture_intermediates(cls, capture):
    check(Net((4,)), NNXToLinen(cls, (4,)), x, capture_intermediates=capture)


class TestMethods:
    linen, adapter = Coder(5), NNXToLinen(Converted.Coder, 5)

    @pytest.fixture(scope="class")
    @classmethod
    def variables(cls):
        return check(cls.linen, cls.adapter, x)

    def test_every_spelling_of_method(self, variables):
        z = data(3, 5)
        expected = self.linen.apply(variables, z, method="decode")
        spellings = "decode", self.adapter.decode, type(self.adapter).decode, Converted.Coder.decode
        for method in (*spellings, lambda module, z: module.decode(z)):
            assert_same(self.adapter.apply(variables, z, method=method), expected)

    def test_init_returns_what_the_method_reached(self):
        assert set(check(self.linen, self.adapter, data(3, 5), method="decode")) == {"params"}

    @pytest.mark.parametrize(
        "method",
        [
            lambda module, x: module.get_encoder()(x),
            lambda module, x: module.encoder(x) * module.encoder.features + module.offset[0],
            lambda module, x: (module.encoder(x), module.encoder.variables["params"]),
        ],
    )
    def test_children_of_a_bound_adapter(self, method):
        check(self.linen, self.adapter, x, method=method)

    def test_child_applied_to_other_variables(self, variables):
        other = {"params": {"kernel": data(4, 4), "bias": x[0]}}
        assert_same(self.adapter.bind(variables).decoders[1].apply(other, x), nn.Dense(4).apply(other, x))

    def test_child_unbinds(self, variables):
        encoder, own = self.adapter.bind(variables).encoder.unbind()
        assert_same(encoder.apply(own, x), self.linen.bind(variables).encoder(x))

    def test_unbound_adapter_has_no_layers(self):
        assert not hasattr(self.adapter, "encoder")
        with pytest.raises(errors.CallCompactUnboundModuleError):
            self.adapter(x)


def test_constants_keep_their_values_and_initializers_do_not_run():
    runs = []

    def costly(key, shape):
        result = jax.ShapeDtypeStruct(shape, jnp.float32)
        return jax.pure_callback(
            lambda _: runs.append(1) or np.ones(shape, "f"), result, jax.random.key_data(key)
        )

    class Masked(nnx.Module):
        def __init__(self, *, in_features, rngs):
            table = jnp.arange(in_features) * 2.0
            self.lookup = lambda: table
            self.mask = jax.nn.relu(jnp.arange(in_features) - 1.0)
            self.weight = nnx.Param(costly(rngs.params(), (in_features,)))
            self.doubled = 2 * self.weight[...]

        def __call__(self, x):
            return x * self.mask + self.lookup() + self.doubled

    variables = NNXToLinen(Masked).init(KEY, x)
    assert (list(variables), list(variables["params"]), len(runs)) == (["params"], ["weight"], 1)
    y = NNXToLinen(Masked).apply({"params": {"weight": jnp.full(4, 5.0)}}, x)
    assert_same(y, x * jnp.array([0, 0, 1, 2]) + jnp.array([10, 12, 14, 16]))
    assert len(runs) == 1


def test_state_flags_sow_and_keys():
    Moment = nnx.variable_type_from_name("moments", allow_register=True)

    class Lora(nnx.Param):
        pass

    class Original(nn.Module):
        @nn.compact
        def __call__(self, x, extra=False):
            x = x + self.param("zero", nn.initializers.zeros, (4,)) + self.param("lora", normal, (4,))
            start = self.variable("moments", "start", lambda: normal(self.make_rng("noise"), (4,)))
            calls = self.variable("moments", "calls", lambda: jnp.zeros((), int))
            calls.value += 1
            if not self.is_initializing():
                start.value = start.value + x.mean(0)
            if extra:
                x = x + self.param("extra", normal, (4,))
            if not self.has_variable("cache", "first"):
                self.put_variable("cache", "first", x)
            self.sow("losses", "size", x.sum())
            self.sow("intermediates", "total", x.sum(), reduce_fn=jnp.add, init_fn=lambda: 1.0)
            x = self.perturb("probe", x)
            return x + self.get_variable("cache", "first") + normal(self.make_rng("noise"), (4,))

    class Twin(nnx.Module):
        def __init__(self, *, rngs):
            self.zero = nnx.Param(jnp.zeros(4))
            self.lora = Lora(normal(rngs.params(), (4,)))
            self.noise = rngs["noise"].fork()
            self.start = Moment(normal(self.noise(), (4,)))
            self.calls = Moment(jnp.zeros((), int))
            self.extra = nnx.Param(normal(rngs.params(), (4,)))
            self.first = nnx.data(None)
            self.initializing = False

        def __call__(self, x, extra=False):
            x = x + self.zero[...] + self.lora[...]
            self.calls[...] += 1
            if not self.initializing:
                self.start.set_value(self.start[...] + x.mean(0))
            if extra:
                x = x + self.extra[...]
            if self.first is None:
                self.first = nnx.Cache(x)
            self.sow("losses", "size", x.sum())
            self.sow(nnx.Intermediate, "total", x.sum(), reduce_fn=jnp.add, init_fn=lambda: 1.0)
            x = self.perturb("probe", x)
            return x + self.first[...] + normal(self.noise(), (4,))

        linen_state = {"first": "cache"}
        linen_on_use = ("extra",)
        linen_flags = {"initializing": "is_initializing()"}

    keys = {"params": KEY, "noise": jax.random.key(2)}
    for extra in (False, True):
        check(Original(), NNXToLinen(Twin), x, extra, init_rngs=keys, rngs=keys, mutable=True)


def test_attention_cache_and_dropout():
    class Original(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.MultiHeadAttention(2, decode=True, dropout_rate=0.5, deterministic=False)(x)

    class Twin(nnx.Module):
        def __init__(self, *, in_features, rngs):
            options = {"decode": True, "dropout_rate": 0.5, "deterministic": False}
            self.attention = nnx.MultiHeadAttention(2, in_features, **options, rngs=rngs)

        def __call__(self, x):
            return self.attention(x)

        linen_names = {"attention": "MultiHeadAttention_#"}

    def decode(model):
        variables = model.init(KEY, data(1, 3, 4))
        for token in data(2, 1, 1, 4):
            y, updates = model.apply(variables, token, rngs=DROPOUT, mutable=["cache"])
            variables = {**variables, **updates}
        return y, variables

    decode = jax.jit(decode, static_argnums=0)
    assert_same(decode(NNXToLinen(Twin)), decode(Original()))


@pytest.mark.parametrize("tied", [nnx.Param, None])
def test_tied_weights(tied):
    class Original(nn.Module):
        def setup(self):
            self.first, self.head = nn.Dense(4), nn.Dense(4, use_bias=False)

        def __call__(self, x):
            x = self.first(x)
            return self.head.apply({"params": {"kernel": self.first.variables["params"]["kernel"].T}}, x)

    class Twin(nnx.Module):
        def __init__(self, *, rngs):
            self.first, self.head = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, use_bias=False, rngs=rngs)

        def __call__(self, x):
            kernel = (tied or self.head.kernel.replace)(self.first.kernel[...].T)
            return nnx.merge(nnx.graphdef(self.head), {"kernel": kernel})(self.first(x))

    assert set(check(Original(), NNXToLinen(Twin), x)["params"]) == {"first"}


def test_linen_modules_as_fields():
    class Original(nn.Module):
        parts: tuple

        @nn.compact
        def __call__(self, x):
            for part in self.parts:
                x = jax.vmap(nn.Dense(4))(part(x, True))
            return x

    class Twin(nnx.Module):
        def __init__(self, parts, *, in_features, rngs):
            self.parts = parts
            self.linears = nnx.List()
            for part in parts:
                spec = jax.ShapeDtypeStruct((1, in_features), jnp.float32)
                width = nnx.eval_shape(lambda part, x: part(x), part, spec).shape[-1]
                self.linears.append(nnx.Linear(width, 4, rngs=rngs))
                in_features = 4

        def __call__(self, x):
            for part, linear in zip(self.parts, self.linears):
                x = jax.vmap(linear)(part(x, True))
            return x

        linen_names = {"linears[i]": "Dense_#"}

    def parts(cls):
        shared = cls(5)
        return shared, Block(4), shared

    adapter = NNXToLinen(Twin, parts(NNXToLinen.of(Converted.Block)))
    variables = check(Original(parts(Block)), adapter, x, rngs=DROPOUT, mutable=["batch_stats"])
    model = adapter.to_nnx(variables, x)
    assert model.parts[0] is model.parts[2] and model(x).shape == x.shape


def test_wrappers_nest_both_ways():
    class Nested(Converted.Net):
        def make_block(self, width, rngs):
            return LinenToNNX(NNXToLinen(Converted.Block, width), rngs=rngs)

    check(Net((4, 5)), NNXToLinen(Nested, (4, 5)), x, True, rngs=DROPOUT, mutable=["batch_stats"])


def test_arrays_inside_a_field():
    class Shift(nnx.Module):
        def __init__(self, offsets):
            self.offsets = offsets

        def __call__(self, x):
            return x + self.offsets["a"][0]

    assert_same(NNXToLinen(Shift, {"a": [x]}).apply({}, x), 2 * x)
    with pytest.raises(ValueError, match="static attribute"):
        Shift({"a": [x]})


def test_under_shard_map_init_leaves_the_axis_alone():
    class Twin(nnx.Module):
        def __init__(self, *, in_features, rngs):
            self.norm = nnx.BatchNorm(in_features, axis_name="data", rngs=rngs)

        def __call__(self, x):
            return self.norm(x)

        linen_names = {"norm": ""}

    def run(model):
        variables = model.init(KEY, x)
        mesh = jax.sharding.Mesh(jax.devices()[:3], "data")
        specs = {"in_specs": jax.P("data"), "out_specs": (jax.P("data"), jax.P())}
        return jax.jit(jax.shard_map(lambda x: model.apply(variables, x, mutable=True), mesh=mesh, **specs))(
            x
        )

    assert_same(run(NNXToLinen(Twin)), run(nn.BatchNorm(False, axis_name="data")))


def test_linens_tools_accept_an_adapter():
    spec = jax.ShapeDtypeStruct(x.shape, x.dtype)
    assert_same(block.lazy_init(KEY, spec), Block(4).init(KEY, x))
    assert_same(
        jax.vmap(block.init, (0, None))(KEY[None], x), jax.vmap(Block(4).init, (0, None))(KEY[None], x)
    )
    assert "Total Parameters: 40" in block.tabulate(KEY, x)


def test_a_call_keeps_no_weights_or_tracers_alive(variables):
    class Rematted(Converted.Block):
        __call__ = nnx.remat(Converted.Block.__call__, static_argnums=2)

    model = NNXToLinen(Rematted, 4)
    own = jax.tree.map(jnp.copy, variables)
    gain = weakref.ref(own["params"]["gain"])
    model.apply(own, x)
    del own
    gc.collect()
    assert gain() is None
    with jax.checking_leaks():
        jax.eval_shape(lambda key: model.apply(model.init(key, x), x), KEY)


def test_initializers_of_any_form():
    def tree(key):
        doubled = jax.lax.fori_loop(0, 2, lambda _, value: 2 * value, jax.nn.relu(normal(key, (4,))))
        return {"doubled": doubled, "rows": (jax.vmap(lambda key: normal(key, (4,)))(jax.random.split(key)),)}

    class Original(nn.Module):
        @nn.compact
        def __call__(self):
            return self.param("tree", tree)

    class Twin(nnx.Module):
        def __init__(self, *, rngs):
            self.tree = nnx.Param(tree(rngs.params()))

        def __call__(self):
            return self.tree.get_value()

    variables = check(Original(), NNXToLinen(Twin))
    assert_same(NNXToLinen(Twin).to_nnx(variables)(), variables["params"]["tree"])


def test_updated_statistics_carry_linens_gradients(variables):
    def gradient(model):
        def total(variables):
            _, updates = model.apply(
                variables, method=lambda m: m(m(x, True), True), rngs=DROPOUT, mutable=True
            )
            return sum(leaf.sum() for leaf in jax.tree.leaves(updates["batch_stats"]))

        return jax.grad(total)(variables)

    actual, expected = jax.jit(lambda: (gradient(block), gradient(Block(4))))()
    assert expected["params"]["Dense_0"]["kernel"].any()
    assert_same(actual, expected)
