"""Linen projects taken all the way, by the main command, `callers` and `finish`, against their originals."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen, nnx

from nnx_runtime import load_linen_variables

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:train")

HERE = Path(__file__).parent
SAMPLES = HERE.parents[1] / "samples"
#: Each project's folder, and the name of its model's class.
PROJECTS = {
    "cnn": (SAMPLES / "cnn" / "linen", "CNN"),
    "transformer": (SAMPLES / "transformer" / "linen", "LanguageModel"),
    "vae": (SAMPLES / "vae" / "linen", "VAE"),
    "epochs": (HERE / "scripts" / "epochs", "Classifier"),
    "flat": (HERE / "scripts" / "flat", "Regressor"),
    "package": (HERE / "scripts" / "package", "Tagger"),
}
NOISE = re.compile(r"^(DROPOUT_RATE|NOISE_SCALE) = .*", re.MULTILINE)


class Built(Exception):
    pass


def copy(project, folder):
    for path in folder.glob("*.py"):
        shutil.copyfile(path, project.root / path.name)


def convert(project, *commands):
    for command in commands:
        result = project.command(*command.split(), ".", "--format", "json")
        assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def run_without_noise(project):
    text = project.read()
    project.write("train.py", NOISE.sub(r"\1 = 0.0", text))
    try:
        return project.run()
    finally:
        project.write("train.py", text)


@contextlib.contextmanager
def after_construction(class_name, action):
    """Calls `action` on each new NNX module of that name."""
    metaclass = type(nnx.Module)
    construct = metaclass.__call__

    def watched(cls, *args, **kwargs):
        module = construct(cls, *args, **kwargs)
        if cls.__name__ == class_name:
            action(module)
        return module

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metaclass, "__call__", watched)
        yield


def run_linen(project):
    """What the original prints, and the variables that it starts from."""
    init, found = linen.Module.init, []

    def recording_init(self, rngs, *args, **kwargs):
        variables = jax.jit(lambda: init(self, rngs, *args, **kwargs))()
        found.append(jax.tree.map(np.array, variables))
        return variables

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linen.Module, "init", recording_init)
        return run_without_noise(project), found[0]


def as_nnx_state(project, class_name, variables):
    """Must be called before `finish` removes the names that this needs."""

    def load(model):
        load_linen_variables(model, variables)
        raise Built(nnx.state(model, (nnx.Param, nnx.BatchStat)))

    with after_construction(class_name, load), pytest.raises(Built) as built:
        project.run()
    return built.value.args[0]


def run_recording_noise(project):
    """What the script prints, and every dropout mask or latent noise that it draws under `jit`."""
    draws = []

    def recorded(draw):
        def wrapper(key, *args, **kwargs):
            value = draw(key, *args, **kwargs)
            if isinstance(value, jax.core.Tracer):
                jax.debug.callback(lambda array: draws.append(np.asarray(array).tobytes()), value)
            return value

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("bernoulli", "normal"):
            patch.setattr(jax.random, name, recorded(getattr(jax.random, name)))
        printed = project.run()
    jax.effects_barrier()
    return printed, draws


@pytest.mark.parametrize("name", PROJECTS)
def test_plain_nnx_trains_like_the_original(project, name):
    folder, class_name = PROJECTS[name]
    copy(project, folder)
    expected, variables = run_linen(project)

    assert convert(project, "", "callers")["summary"] == {"rewritten": 1, "kept": 0}
    state = as_nnx_state(project, class_name, variables)
    assert convert(project, "finish")["ties"] == []
    for path in project.root.glob("*.py"):
        assert not re.search("linen|nnx_runtime|TrainState", path.read_text()), path.read_text()

    with after_construction(
        class_name, lambda model: nnx.update(model, jax.tree.map(jax.numpy.array, state))
    ):
        assert run_without_noise(project) == pytest.approx(expected, rel=2e-3, abs=1e-5)
        if folder.parents[1] != SAMPLES:
            return
        printed, draws = run_recording_noise(project)
    # The last line of each sample is its result, and the line before that its last step.
    steps = int(printed[-3]) + 1
    first_loss, last_loss = printed[-2 * steps], printed[-2]
    assert len(set(draws)) == len(draws) >= steps
    assert first_loss - last_loss > 0.8 * (expected[-2 * steps] - expected[-2]) > 0


def test_target_network_and_mask_stay_on_the_adapter(project):
    copy(project, SAMPLES / "dqn" / "linen")
    expected = project.run()
    convert(project, "")
    adapted = project.read()
    (flow,) = convert(project, "callers")["flows"]

    lines = adapted.split("\n")
    blockers = {reason["code"]: lines[reason["line"] - 1] for reason in flow["reasons"]}
    assert "target_params=params" in blockers["several-weight-sets"]
    assert "path_aware_map" in blockers["weights-by-name"]
    assert "nnx_runtime.NNXToLinen" in [tie["name"] for tie in convert(project, "finish")["ties"]]
    assert project.read() == adapted
    assert project.run() == pytest.approx(expected, rel=1e-3, abs=1e-6)
