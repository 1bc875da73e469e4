"""Train with Linen, save, convert the code and the checkpoint, and go on training."""

import runpy
import subprocess
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from click.testing import CliRunner
from flax import nnx

from nnx_codemod.cli import main
from nnx_runtime import NNXToLinen
from tests.checkpoint import models as m

SOURCE = """\
from typing import Any

import flax.linen as nn
from flax.training import train_state


class Classifier(nn.Module):
    rate: float

    @nn.compact
    def __call__(self, x, train: bool):
        x = nn.Dense(6, use_bias=False)(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        x = nn.Dropout(self.rate, deterministic=not train)(x)
        return nn.Dense(2)(x)


class TrainState(train_state.TrainState):
    batch_stats: Any
"""
BUILD = """\
from classifier import Classifier

def build(rngs):
    return Classifier(0.0, in_features=3, rngs=rngs)
"""
TX = optax.adam(0.05)
RANDOM = np.random.default_rng(0)
XS, YS = RANDOM.normal(size=(6, 8, 3)).astype(np.float32), RANDOM.normal(size=(6, 8, 2)).astype(np.float32)


def linen_trainer(model):
    @jax.jit
    def step(state, x, y):
        def loss_of(params):
            variables = {"params": params, "batch_stats": state.batch_stats}
            rngs = {"dropout": jax.random.fold_in(jax.random.key(1), state.step)}
            out, updates = model.apply(variables, x, train=True, rngs=rngs, mutable="batch_stats")
            return ((out - y) ** 2).mean(), updates

        (loss, updates), grads = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **updates), loss

    def train(state):
        losses = []
        for _ in range(3):
            state, loss = step(state, XS[int(state.step)], YS[int(state.step)])
            losses.append(float(loss))
        return state, losses

    return train


@nnx.jit
def nnx_step(model, optimizer, x, y):
    loss, grads = nnx.value_and_grad(lambda model: ((model(x, train=True) - y) ** 2).mean())(model)
    optimizer.update(model, grads)
    return loss


def test_training_resumes_after_the_migration(tmp_path):
    code = tmp_path / "classifier.py"
    code.write_text(SOURCE)
    before = runpy.run_path(str(code))
    linen = before["Classifier"](0.5)
    variables = jax.jit(lambda: linen.init(jax.random.key(0), XS[0], train=False))()
    fresh = before["TrainState"].create(apply_fn=None, tx=TX, **variables).replace(step=jax.numpy.int32(0))
    train = linen_trainer(linen)
    saved, _ = train(fresh)
    _, uninterrupted = train(saved)
    final, without_dropout = linen_trainer(linen.clone(rate=0.0))(saved)
    assert not np.allclose(uninterrupted, without_dropout, rtol=1e-2)
    with ocp.CheckpointManager(tmp_path / "linen") as manager:
        manager.save(3, args=ocp.args.StandardSave(saved))

    result = CliRunner().invoke(main, [str(code)])
    assert result.exit_code == 0, result.output
    converted = runpy.run_path(str(code))["Classifier"]
    assert issubclass(converted, nnx.Module)
    (tmp_path / "build.py").write_text(BUILD)
    command = [sys.executable, "-c", "from nnx_codemod.cli import main; main()", "checkpoint", "linen", "nnx"]
    done = subprocess.run([*command, "--model", "build:build"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Wrote nnx: 19 arrays in the NNX layout.\n"), done.stderr

    def build(rngs):
        return converted(0.0, in_features=3, rngs=rngs)

    model = nnx.jit(lambda: build(nnx.Rngs(0)))()
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    target = {"model": nnx.state(model, m.WEIGHTS), "optimizer": nnx.state(optimizer)}
    with ocp.CheckpointManager(tmp_path / "nnx") as manager:
        restored = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(target))
    nnx.update(model, restored["model"])
    nnx.update(optimizer, restored["optimizer"])
    steps = range(int(optimizer.step[...]), 6)
    losses = [nnx_step(model, optimizer, XS[i], YS[i]) for i in steps]
    np.testing.assert_allclose(losses, without_dropout, rtol=1e-5)
    means = nnx.state(model, nnx.All(nnx.BatchStat, nnx.PathContains("mean")))
    np.testing.assert_allclose(jax.tree.leaves(means), [final.batch_stats["BatchNorm_0"]["mean"]], rtol=1e-4)

    m.run(tmp_path / "nnx", tmp_path / "back", build, to="linen")
    with ocp.CheckpointManager(tmp_path / "back") as manager:
        back = manager.restore(3, args=ocp.args.StandardRestore(fresh))
    m.assert_identical(back, saved)
    _, resumed = linen_trainer(NNXToLinen(converted, 0.5))(back)
    np.testing.assert_allclose(resumed, uninterrupted, rtol=1e-5)
