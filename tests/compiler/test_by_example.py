"""Constructors that take example inputs, used as NNX code uses them."""

import json
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from flax import nnx, serialization

from nnx_codemod.cli import main
from nnx_runtime import LinenToNNX, load_linen_variables, to_linen_variables
from nnx_runtime.checkpoint.__main__ import run
from tests.compiler.harness import converted, imported
from tests.generated.on_numpy import on_numpy
from tests.runtime.parity import assert_same, data, perturbed

SOURCE = """\
import jax.numpy as jnp
from flax import linen as nn


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(3)(x))
        return nn.Dropout(0.5, deterministic=not train)(x)


class Centred(nn.Module):
    @nn.compact
    def __call__(self, x):
        calls = self.variable("counters", "calls", jnp.zeros, ())
        calls.value += 1
        return x - self.param("centre", lambda key: x.mean((0, 1)))


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, train=True):
        x = Block()(Centred()(x), train)
        return nn.Dense(2)(jnp.kron(x, x))
"""
X = data(2, 3, 4)


@pytest.fixture(scope="module")
def original():
    with imported({"program.py": SOURCE}) as program:
        return program.Model()


@pytest.fixture(scope="module")
def program():
    with imported(converted({"program.py": SOURCE}).files) as program:
        return program


@pytest.fixture(scope="module")
def model(program):
    return program.Model(x=X, rngs=nnx.Rngs(0))


def weights(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState)))


def test_it_is_eager_and_holds_no_linen(model):
    assert not any(isinstance(module, LinenToNNX) for _, module in nnx.iter_modules(model))
    assert model.linear.kernel.shape == (9, 2)


def test_the_dry_run_leaves_statistics_and_streams_untouched(model):
    np.testing.assert_array_equal(model.block.norm.mean[...], 0)
    np.testing.assert_array_equal(model.block.norm.var[...], 1)
    assert model.block.dropout.rngs.count[...] == 0


def test_it_keeps_what_linens_init_wrote_and_computed(model):
    variables = to_linen_variables(model)
    assert variables["counters"] == {"Centred_0": {"calls": 1}}
    assert_same(variables["params"]["Centred_0"]["centre"], X.mean((0, 1)))


def test_it_builds_under_eval_shape(program, model):
    abstract = nnx.eval_shape(lambda: program.Model(x=jnp.zeros(X.shape), rngs=nnx.Rngs(0)))
    assert jax.tree.map(jnp.shape, weights(abstract)) == jax.tree.map(jnp.shape, weights(model))


def test_it_builds_under_jit(program, model):
    built = nnx.jit(lambda x: program.Model(x=x, rngs=nnx.Rngs(0)))(X)
    assert_same(weights(built), weights(model))


def test_it_builds_under_vmap(program, model):
    def build(seeds):
        return weights(nnx.vmap(lambda seed: program.Model(x=X, rngs=nnx.Rngs(jax.random.key(seed))))(seeds))

    rows = on_numpy(build, np.arange(2))
    assert_same(jax.tree.map(lambda stack: stack[0], rows), weights(model), 2e-4)
    assert not np.allclose(*rows["linear"]["kernel"])


def test_a_checkpoint_converts_for_it(program, original, tmp_path, monkeypatch):
    variables = perturbed(on_numpy(lambda: original.init(jax.random.key(0), X, False)))
    (tmp_path / "linen").write_bytes(serialization.to_bytes(variables))
    project = SimpleNamespace(build=lambda rngs: program.Model(x=jnp.zeros(X.shape), rngs=rngs))
    monkeypatch.setitem(sys.modules, "examples", project)
    assert run(str(tmp_path / "linen"), str(tmp_path / "nnx"), "examples:build", "nnx") == 0

    expected = project.build(nnx.Rngs(0))
    load_linen_variables(expected, variables)
    assert_same(serialization.msgpack_restore((tmp_path / "nnx").read_bytes()), weights(expected), 0)


def test_the_report_gives_each_construction_and_verifies_it(tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    result = CliRunner().invoke(main, [str(tmp_path), "--verify", "--mesh", "none", "--format", "json"])
    report = json.loads(result.stdout)
    constructions = {entry["name"]: entry["construction"] for entry in report["classes"]}
    assert constructions == {"Block": "sizes", "Centred": "example", "Model": "example"}
    assert [entry["status"] for entry in report["verification"]["classes"]] == ["verified"] * 3
