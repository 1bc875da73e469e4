"""`LinenToNNX` and `lazy_init` in a plain NNX model."""

import gc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.linen import partitioning

from nnx_runtime import LinenToNNX, NNXToLinen, lazy_init, load_linen_variables, to_linen_variables
from tests.runtime.models import Block, Coder, Converted, normal
from tests.runtime.parity import KEY, assert_same, data, perturbed

x = data(3, 4)
ones = jnp.ones((3, 32))


def wrap(module, *args, rngs=None, **kwargs):
    return lazy_init(LinenToNNX(module, rngs=rngs or nnx.Rngs(0)), *args, **kwargs)


def snapshot(model):
    leaves = jax.tree.leaves(nnx.state(model))
    return [np.array(jax.random.key_data(v) if v.dtype == KEY.dtype else v) for v in leaves]


def test_variables_are_typed_and_nested_like_the_module():
    model = wrap(Block(4), x)
    kinds = {path[1:]: type(v) for path, v in nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))}
    assert kinds["params", "Dense_0", "kernel"] is nnx.Param
    assert kinds["batch_stats", "BatchNorm_0", "mean"] is nnx.BatchStat
    assert len(kinds) == 7
    assert_same(model(x), Block(4).apply(to_linen_variables(model), x))


@pytest.mark.parametrize("jit", [lambda f: f, nnx.jit, lambda f: nnx.jit(f, graph=False)])
def test_statistics_update_in_place_and_masks_are_fresh(jit):
    model = wrap(Block(4), x)
    mean = model.linen_variables["batch_stats"]["BatchNorm_0"]["mean"]
    step = jit(lambda model: model(x, True))
    assert not np.array_equal(step(model) == 0, step(model) == 0)
    assert mean is model.linen_variables["batch_stats"]["BatchNorm_0"]["mean"] and mean[...].any()


def test_trains_with_an_optimizer():
    model = wrap(nn.Dense(4), x)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    assert step(model, optimizer) > step(model, optimizer)


def test_guarded_updates_follow_train_and_eval():
    class Guarded(nn.Module):
        @nn.compact
        def __call__(self):
            calls = self.variable("batch_stats", "calls", lambda: 0)
            if self.is_mutable_collection("batch_stats") and not self.is_initializing():
                calls.value += 1
            return calls.value

    model = wrap(Guarded())
    assert (model(), model()) == (1, 2)
    model.eval()
    assert model() == 2


def test_eval_reaches_linen_fields():
    model = nnx.Sequential(wrap(nn.Sequential([nn.Dropout(0.5, deterministic=False)]), ones))
    assert not nnx.view(model, deterministic=True)(ones).min() < 1
    assert model(ones).min() == 0
    model.eval()
    assert model(ones).min() == 1
    model.train()
    assert model(ones).min() == 0


def test_with_fields_shares_the_state():
    model = LinenToNNX(nn.BatchNorm(), rngs=nnx.Rngs(0))
    lazy_init(model.with_fields(use_running_average=False), x)
    model.with_fields(use_running_average=False)(x)
    assert to_linen_variables(model)["batch_stats"]["mean"].any()
    with pytest.raises(TypeError, match="no field 'trian'"):
        model.with_fields(trian=True)


class Parent(nnx.Module):
    def __init__(self, rngs):
        self.native = Converted.Block(4, in_features=4, rngs=rngs)
        self.wrapped = LinenToNNX(Block(4), rngs=rngs)
        self.extra = LinenToNNX(nn.Dense(4), rngs=rngs)

    def __call__(self, x):
        return self.wrapped(self.wrapped(self.native(x, True), True), True)

    def other(self, x):
        return self.extra(x)


def test_lazy_init_changes_nothing_that_exists():
    model = Parent(nnx.Rngs(0))
    before = snapshot(model.native)
    with pytest.warns(UserWarning, match="did not reach model.extra"):
        lazy_init(model, x)
    assert_same(snapshot(model.native), before, 0)
    with pytest.raises(LookupError, match="lazy_init"):
        model.other(x)
    lazy_init(model.other, jax.ShapeDtypeStruct((3, 4), jnp.float32))
    load_linen_variables(model, perturbed(to_linen_variables(model)))
    before = snapshot(model)
    assert_same(snapshot(lazy_init(model, x)), before, 0)


def test_state_before_init_shows_that_it_is_incomplete():
    assert "lazy_init" in str(nnx.state(LinenToNNX(nn.Dense(4)), nnx.Param))


def test_called_twice_with_two_shapes_is_an_error():
    model = nnx.Sequential(layer := LinenToNNX(nn.Dense(5), rngs=nnx.Rngs(0)), layer)
    with pytest.raises(Exception, match="expected to generate shape"):
        lazy_init(model, x)


def test_shapes_give_the_same_weights_as_arrays_unless_data_matters():
    spec = jax.ShapeDtypeStruct(x.shape, x.dtype)
    assert_same(to_linen_variables(wrap(Block(4), spec, False)), to_linen_variables(wrap(Block(4), x, False)))

    class Scaled(nn.Module):
        @nn.compact
        def __call__(self, x):
            return x * self.param("scale", lambda key: 1 / x.std(0))

    assert_same(wrap(Scaled(), x)(x), x / x.std(0))
    with pytest.raises(ValueError, match="real arrays"):
        wrap(Scaled(), spec)


@pytest.mark.parametrize("stacked", [False, True])
def test_lazy_init_through_a_scan(stacked):
    class Scanned(nnx.Module):
        def __init__(self, rngs):
            def make(rngs):
                return LinenToNNX(nn.Dense(4), rngs=rngs)

            self.layer = nnx.vmap(make)(rngs.split(2)) if stacked else make(rngs)

        def __call__(self, x):
            axes = (0 if stacked else None, nnx.Carry)
            return nnx.scan(lambda layer, x: layer(x), in_axes=axes, out_axes=nnx.Carry, length=2)(
                self.layer, x
            )

    model = lazy_init(Scanned(nnx.Rngs(0)), x)
    kernel = to_linen_variables(model)["params"]["layer"]["kernel"]
    first, second = kernel if stacked else (kernel, kernel)
    assert np.array_equal(first, second) != stacked
    assert_same(model(x), x @ first @ second)


def test_constructor_may_ask_for_shapes():
    class Head(nnx.Module):
        def __init__(self, rngs):
            self.body = LinenToNNX(Block(5), rngs=rngs)
            self.width = nnx.eval_shape(lambda body, x: body(x), self.body, x).shape[-1]

    model = Head(nnx.Rngs(0))
    assert (model.width, to_linen_variables(model)) == (5, {})


class Step(nn.Module):
    @nn.compact
    def __call__(self, carry, x):
        return carry, x * jax.random.bernoulli(self.make_rng("noise"), 0.5, x.shape)


def test_a_default_stream_is_split_by_a_lifted_scan():
    module = nn.scan(Step, split_rngs={"params": False, "noise": True})()
    _, masks = wrap(module, 0, ones)(0, ones)
    assert len({row.tobytes() for row in np.asarray(masks)}) == 3


def test_masks_follow_the_default_stream_and_weights_params():
    first, second = (wrap(Block(32), x, rngs=nnx.Rngs(seed, params=0)) for seed in (1, 2))
    assert_same(to_linen_variables(first), to_linen_variables(second))
    assert not np.array_equal(first(x, True) == 0, second(x, True) == 0)


def test_may_be_closed_over_while_it_draws_no_key():
    model = wrap(Block(4), x)
    assert_same(jax.jit(jax.vmap(model))(x), model(x))
    with pytest.raises(Exception, match="different trace level"):
        jax.jit(lambda: model(x, True))()


def test_updates_that_a_jax_transform_drops_are_reported(recwarn):
    model = wrap(nn.Dropout(0.5, deterministic=False), ones)
    jax.eval_shape(lambda model: (model(ones), model), model)
    nnx.jit(lambda model: model(ones), graph=False)(model)
    gc.collect()
    assert not recwarn
    jax.eval_shape(lambda model: model(ones), model)
    gc.collect()
    assert "did not return it" in str(recwarn.pop(RuntimeWarning).message)


class Sower(nn.Module):
    @nn.compact
    def __call__(self, x):
        self.sow("losses", "total", x.sum())
        self.sow("intermediates", "input", x)
        return x


def test_sown_values_are_those_of_the_last_call():
    model = wrap(Sower(), x)
    for scale in (2, 3):
        model(scale * x)
        assert_same(to_linen_variables(model), {"losses": {"total": ((scale * x).sum(),)}})
    _, captured = nnx.capture(model, nnx.Intermediate)(x)
    assert_same(captured["input"].get_value(), (x,))


def test_linens_names_do_not_clash_with_the_wrappers():
    class Hostile(nn.Module):
        train: bool = False

        @nn.compact
        def __call__(self, x, mutable=1, method=1, rngs=1):
            x = nn.Dense(4, name="module")(nn.Dense(4, name="sow")(x)) * self.param(
                "deterministic", normal, ()
            )
            return (
                x
                * self.param("rngs", normal, ())
                * self.variable("other", "rngs", jnp.ones, ()).value
                * mutable
            )

        def eval(self):
            return "mine"

    model = wrap(Hostile(), x)
    model.note = "plain"
    assert_same(model(x, mutable=2, method=1, rngs=1), 2 * model(x))
    assert (model.eval(), model.train, model.note) == ("mine", False, "plain")


def test_fields_methods_and_submodules_are_forwarded():
    model = LinenToNNX(Coder(5), rngs=nnx.Rngs(0))
    assert (
        lazy_init(model.decode, data(3, 5)) is model and "encoder" not in to_linen_variables(model)["params"]
    )
    bound = Coder(5).bind(to_linen_variables(lazy_init(model, x)))
    assert model.latent == 5 and not hasattr(model, "missing")
    assert_same(model.decode(model.encoder(x)), bound(x))
    assert_same((model.decoders[1](x), model.offset), (bound.decoders[1](x), bound.offset))


def test_weights_cannot_go_missing_or_come_untied():
    with pytest.raises(TypeError, match="holds the NNX module Linear"):
        LinenToNNX(nn.Sequential([nnx.Linear(4, 4, rngs=nnx.Rngs(0))]))
    with pytest.raises(TypeError, match="nnx.Rngs"):
        LinenToNNX(nn.Dense(4), rngs={"params": KEY})
    dense, rngs = nn.Dense(4), nnx.Rngs(0)
    with pytest.raises(ValueError, match="same Linen instance"):
        lazy_init(nnx.Sequential(LinenToNNX(dense, rngs), LinenToNNX(dense, rngs)), x)


def test_of_wraps_only_linen_modules():
    native = nnx.PReLU()
    assert [LinenToNNX.of(value) for value in (None, len, native)] == [None, len, native]
    assert LinenToNNX(native) is native and isinstance(
        LinenToNNX.of(nn.PReLU(), rngs=nnx.Rngs(0)), LinenToNNX
    )


def test_wraps_an_adapter():
    model, reference = wrap(NNXToLinen(Converted.Block, 4), x), wrap(Block(4), x)
    assert_same(
        (model(x, True), to_linen_variables(model)), (reference(x, True), to_linen_variables(reference))
    )


def test_partitioning_needs_no_mesh_and_comes_back():
    class Sharded(nn.Module):
        @nn.compact
        def __call__(self):
            self.param("plain", nn.with_partitioning(normal, ("model",)), (4,))
            self.param("logical", nn.with_logical_partitioning(normal, ("embed",)), (4,))
            partitioning.param_with_axes("old", normal, (4,), axes=("mlp",))

    model = wrap(Sharded())
    assert {name: v.out_sharding for name, v in model.linen_variables["params"].items()} == {
        "plain": ("model",),
        "logical": ("embed",),
        "old": ("mlp",),
    }
    assert list(model.linen_variables) == ["params"]
    variables, fresh = Sharded().init(KEY), LinenToNNX(Sharded())
    load_linen_variables(fresh, variables)
    assert variables["params"]["logical"].names == ("embed",)
    assert_same(to_linen_variables(fresh), variables)


def test_a_lifted_setup_class_runs_and_keeps_its_name():
    class Named(nn.Module):
        def setup(self):
            self.gain = self.param("gain", nn.initializers.ones, ())

        def __call__(self, x):
            return x * self.gain * len(self.name)

    assert_same(wrap(nn.remat(Named)(name="abc"), x)(x), 3 * x)
