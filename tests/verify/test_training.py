"""`nnx-codemod verify --against REV -- COMMAND`."""

import contextlib
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from nnx_codemod.cli import main

TRAIN = """
import jax
import numpy as np
import optax
from flax import jax_utils
from flax import linen as nn
from flax.training.train_state import TrainState

jax.config.update("jax_num_cpu_devices", 2)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.25, deterministic=False)(nn.Dense(8)(x))
        return nn.Dense(1)(x)


def step(state, x, key):
    def loss_fn(params):
        return (state.apply_fn({"params": params}, x, rngs={"dropout": key}) ** 2).mean()

    grads = jax.lax.pmean(jax.grad(loss_fn)(state.params), "batch")
    return state.apply_gradients(grads=grads)


data = np.loadtxt("data.txt").reshape(4, 2, 2, 3)
net = Net()
params = net.init(jax.random.key(0), data[0, 0])["params"]
rates = optax.piecewise_constant_schedule(0.1, {2: 1.0})
state = jax_utils.replicate(TrainState.create(apply_fn=net.apply, params=params, tx=optax.adam(rates)))
mapped = jax.pmap(step, axis_name="batch")
for batch in data:
    state = mapped(state, batch, jax.random.split(jax.random.key(1)))
open("written.txt", "w").close()
"""


@pytest.fixture
def root(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Linen"]):
        subprocess.run(["git", *arguments], cwd=tmp_path, check=True)
    (tmp_path / "data.txt").write_text("\n".join(str(i * 7 % 11 / 5) for i in range(48)))  # untracked
    with contextlib.chdir(tmp_path):
        yield tmp_path


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def verify(*command):
    return run(
        "verify", "--against", "HEAD", "--format", "json", "--", *(command or (sys.executable, "train.py"))
    )


@pytest.mark.parametrize("commands", [[], ["callers", "finish"]], ids=["adapter", "plain"])
def test_a_faithful_version_agrees_and_the_project_is_not_written_to(root, commands):
    for command in ([], *([command] for command in commands)):
        assert run(*command, ".").exit_code == 0
    result = verify()
    assert (result.exit_code, json.loads(result.stdout)) == (0, {"steps": 4, "step": None, "difference": ""})
    assert not (root / "written.txt").exists()


@pytest.mark.parametrize(
    ("old", "new", "step", "words"),
    [
        ("Dropout(0.25", "Dropout(0.5", 1, "the loss is"),
        ("{2: 1.0}", "{2: 0.5}", 3, "is updated differently"),
    ],
)
def test_the_first_step_that_differs_is_named(root, old, new, step, words):
    assert run(".").exit_code == run("callers", ".").exit_code == 0
    (root / "train.py").write_text((root / "train.py").read_text().replace(old, new))
    result = verify()
    found = json.loads(result.stdout)
    assert (result.exit_code, found["step"]) == (1, step) and words in found["difference"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ((sys.executable, "-c", "pass"), "took no step"),
        ((sys.executable, "-c", "exit(3)"), "failed on the original, with exit status 3"),
        (("no-such-program",), "cannot be run"),
    ],
)
def test_a_run_that_shows_nothing_is_an_error(root, command, words):
    result = verify(*command)
    assert result.exit_code == 2 and words in result.stderr


def test_code_from_outside_the_copy_is_an_error(root, monkeypatch):
    (root / "lib").mkdir()
    (root / "lib" / "installed.py").write_text("import jax\n")
    monkeypatch.setenv("PYTHONPATH", str(root / "lib"))
    result = verify(sys.executable, "-c", "import installed")
    assert result.exit_code == 2 and "installed.py and not its copy" in result.stderr
