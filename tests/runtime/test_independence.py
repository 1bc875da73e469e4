"""The runtime acts the same however it is reached, and leaves Flax as it found it."""

import functools
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from nnx_runtime import LinenToNNX, NNXToLinen, lazy_init, to_linen_variables
from tests.runtime.models import Block, Converted, normal
from tests.runtime.parity import KEY, assert_same, check, data

x = data(3, 4)


def directly(function):
    return function()


def through_a_decorator(function):
    return functools.wraps(function)(lambda: directly(function))()


def eval_shape(function):
    """A helper that only has the name of JAX's function."""
    return function()


def through_another_constructor(function):
    class Plain:
        def __init__(self):
            self.result = function()

    return Plain().result


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


HELPERS = [directly, through_a_decorator, eval_shape, through_another_constructor]


class Scaled(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x * self.param("gain", normal, (4,)) + self.param("shift", normal, (4,))
        return nn.Dense(2, name="out")(nn.ConvLocal(5, (1,), name="local")(x))


def scaled_by_example(reach):
    class Scaled(nnx.Module):
        def build(self, *, x, rngs):
            self.gain = nnx.Param(normal(reach(rngs.params), (4,)))
            self.shift = reach(lambda: nnx.Param(normal(rngs.params(), (4,))))
            self.local = LinenToNNX(nn.ConvLocal(5, (1,)), rngs=rngs)
            x = reach(lambda: nnx.clone(self.local)(x * self.gain))
            self.out = reach(lambda: nnx.Linear(x.shape[-1], 2, rngs=rngs))

        __init__ = build

        def __call__(self, x):
            return self.out(self.local(x * self.gain + self.shift))

        linen_examples = ("x",)

    return Scaled


@pytest.mark.parametrize("reach", HELPERS)
def test_keys_and_dry_runs_do_not_depend_on_the_helpers_of_a_constructor(reach):
    cls = scaled_by_example(reach)
    check(Scaled(), NNXToLinen(cls), x)
    model = cls(x=x, rngs=nnx.Rngs(0))
    assert model.out.in_features == 5 and "local" not in to_linen_variables(model)["params"]


@pytest.mark.parametrize("reach", [*HELPERS[1:], in_a_thread])
def test_nothing_depends_on_who_calls_the_model(reach):
    cls = scaled_by_example(directly)
    assert_same(reach(lambda: NNXToLinen(cls).init(KEY, x)), Scaled().init(KEY, x))
    model = reach(lambda: cls(x=x, rngs=nnx.Rngs(0)))
    with pytest.raises(LookupError, match="lazy_init"):
        reach(lambda: nnx.clone(model)(x))


def test_a_build_changes_nothing_for_other_threads():
    is_building, is_done = threading.Event(), threading.Event()

    class Waiting(nnx.Module):
        def __init__(self, rngs):
            is_building.set()
            assert is_done.wait(60)
            self.pair = x, x
            self.gain = nnx.Param(normal(rngs.params(), (4,)))

        def __call__(self):
            return self.pair[1] * self.gain

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(NNXToLinen(Waiting).init_with_output, KEY)
        try:
            assert is_building.wait(60)
            with pytest.raises(ValueError, match="static attribute"):
                nnx.PReLU().pair = x, x
            with pytest.raises(LookupError, match="lazy_init"):
                nnx.clone(LinenToNNX(nn.Dense(4)))(x)
            # This build ends first, and must leave the other's hooks in place.
            assert_same(NNXToLinen(Converted.Block, 4).init(KEY, x), Block(4).init(KEY, x))
        finally:
            is_done.set()
        y, variables = waiting.result()
    assert_same(y, x * variables["params"]["gain"])


_COMPARE_FLAX = """
import sys
import flax.linen, jax, pytest
from flax import nnx

def members():
    modules = [module for name, module in sys.modules.items() if name.startswith("flax.")]
    classes = [c for m in modules for c in vars(m).values() if isinstance(c, type) and "flax." in c.__module__]
    return {(holder, name): value for holder in modules + classes for name, value in vars(holder).items()}

before = members()
from nnx_runtime import NNXToLinen
from tests.runtime.models import Converted

x, key = jax.numpy.ones((3, 4)), jax.random.key(0)
adapter = NNXToLinen(Converted.Block, 4)
adapter.to_nnx(adapter.init(key, x), x)
with pytest.raises(TypeError):
    NNXToLinen(Converted.Block, "wide").init(key, x)
with pytest.raises(flax.errors.ScopeCollectionNotFound):
    adapter.apply({}, x)
after = members()
print([at for at, value in before.items() if callable(value) and after[at] is not value])
"""


def test_flax_is_left_as_it_was(pytestconfig):
    command = [sys.executable, "-c", _COMPARE_FLAX]
    result = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath, check=False)
    assert result.stdout.strip() == "[]", result.stderr


def test_statistics_carry_gradients_whoever_calls_batch_norm(monkeypatch):
    class Decorated(nnx.BatchNorm):
        def __call__(self, x):
            return through_a_decorator(lambda: nnx.BatchNorm.__call__(self, x))

    def gradient(module):
        def mean(x):
            return module.apply(variables, x, mutable=True)[1]["batch_stats"]["mean"].sum()

        variables = module.init(KEY, x)
        return jax.grad(mean)(x)

    plain = nnx.BatchNorm.__call__
    monkeypatch.setattr(nnx.BatchNorm, "__call__", lambda self, x: plain(self, x))
    expected = gradient(nn.BatchNorm(use_running_average=False))
    assert expected.any()
    assert_same(gradient(NNXToLinen(Decorated, use_running_average=False)), expected)


def _set_offset(module):
    module.offset = 2.0


def test_attributes_may_be_set_by_a_helper():
    class Original(nn.Module):
        def setup(self):
            if not self.is_initializing():
                _set_offset(self)

    class Shifted(nnx.Module):
        def __init__(self):
            _set_offset(self)

    adapter = NNXToLinen(Shifted)
    for holder in (LinenToNNX(Original()), adapter, adapter.bind({}), LinenToNNX(adapter)):
        assert holder.offset == 2.0 and not hasattr(holder, "missing")


def test_hasattr_needs_no_variables_and_draws_no_key():
    class Noisy(nn.Module):
        def setup(self):
            self.gain = self.param("gain", normal, (4,))
            self.noise = jax.random.normal(self.make_rng("noise"), (4,))

        def __call__(self, x):
            return x * self.gain + self.noise

    model = LinenToNNX(Noisy(), rngs=nnx.Rngs(0))
    assert not hasattr(model, "decode")
    lazy_init(model, x)
    assert not hasattr(model, "initializing") and model.linen_rngs.default.count[...] == 0


def _call(model):
    return model(jnp.ones(3))


TREE_MODE = {
    "jit": lambda model: nnx.jit(_call, graph=False)(model),
    "remat": lambda model: nnx.remat(_call, graph=False)(model),
    "grad": lambda model: nnx.jit(nnx.grad(lambda w, m: (w * _call(m)).sum(), graph=False), graph=False)(
        1.0, model
    ),
    "cond": lambda model: nnx.cond(True, _call, _call, model, graph=False),
    "scan": lambda model: nnx.scan(lambda m, _: _call(m), in_axes=(None, 0), out_axes=0, graph=False)(
        model, jnp.ones(2)
    ),
}


@pytest.mark.parametrize("transform", TREE_MODE)
def test_updates_that_nnx_collects_are_not_reported(transform, recwarn):
    model = lazy_init(LinenToNNX(nn.Dropout(0.5, deterministic=False), nnx.Rngs(0)), x)
    TREE_MODE[transform](model)
    gc.collect()
    assert model.linen_rngs.default.count[...] > 0
    assert not [warning for warning in recwarn if warning.category is RuntimeWarning]


def test_updates_that_jax_drops_are_reported_inside_an_nnx_transform_too():
    model = lazy_init(LinenToNNX(nn.Dropout(0.5, deterministic=False), nnx.Rngs(0)), x)
    with pytest.warns(RuntimeWarning, match="did not return it"):
        nnx.jit(lambda model: jax.jit(_call)(model))(model)
        gc.collect()
