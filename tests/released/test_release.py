"""What release 3f1bbfc wrote for the project in `linen/`: the code in `nnx/`, and the files in `stored/`.

They are never regenerated.
"""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import orbax.checkpoint as ocp
import pytest
from click.testing import CliRunner
from flax import linen, nnx, serialization

from nnx_codemod.cli import main
from nnx_runtime import lazy_init, load_linen_variables
from nnx_runtime.checkpoint.__main__ import run
from tests.compiler.harness import imported
from tests.generated.on_numpy import on_numpy
from tests.runtime.parity import assert_same, data

HERE = Path(__file__).resolve().parent
STORED = HERE / "stored"
X = data(2, 3, 4)
KEYS = {"params": jax.random.key(0), "dropout": jax.random.key(1)}


def load(version):
    with imported({"program.py": (HERE / version / "model.py").read_text("utf-8")}) as program:
        return program


@pytest.fixture(scope="module")
def versions():
    return load("linen"), load("nnx")


@pytest.fixture(scope="module")
def weights():
    return serialization.msgpack_restore((STORED / "linen.msgpack").read_bytes())


@pytest.mark.parametrize("name", ["net", "mixed"])
def test_its_code_gives_the_same_weights_and_results(versions, name):
    def observe(model):
        variables = model.init(KEYS, X)
        return variables, model.apply(variables, X, True, rngs=KEYS, mutable=linen.DenyList("params"))

    old, new = (on_numpy(lambda program=program: observe(program.models[name])) for program in versions)
    assert_same(new, old, 2e-4)


def test_its_mixed_class_works_without_the_adapter(versions):
    variables = versions[0].models["mixed"].init(KEYS, X)
    model = lazy_init(versions[1].Mixed(in_features=4, rngs=nnx.Rngs(0)), X)
    load_linen_variables(model, variables)
    assert_same(model(X), versions[0].models["mixed"].apply(variables, X))


@pytest.mark.parametrize("name", ["nnx.msgpack", "nnx-orbax"])
def test_its_checkpoints_go_back_to_linen_whole(name, versions, weights, tmp_path, monkeypatch):
    project = SimpleNamespace(build=lambda rngs: versions[1].Net(input_shape=X.shape, rngs=rngs))
    monkeypatch.setitem(sys.modules, "released", project)
    back = tmp_path / "back"
    assert run(str(STORED / name), str(back), "released:build", "linen") == 0
    found = (
        serialization.msgpack_restore(back.read_bytes())
        if back.is_file()
        else ocp.StandardCheckpointer().restore(back)
    )
    assert_same(found, weights, 0)


def test_its_checkpoint_fits_its_model(versions, weights):
    def call():
        model = versions[1].Net(input_shape=X.shape, rngs=nnx.Rngs(0))
        state = nnx.state(model)
        nnx.replace_by_pure_dict(state, serialization.msgpack_restore((STORED / "nnx.msgpack").read_bytes()))
        nnx.update(model, state)
        return model(X)

    assert_same(on_numpy(call), on_numpy(lambda: versions[0].models["net"].apply(weights, X)), 2e-4)


def test_its_recording_verifies_its_code(tmp_path):
    project = shutil.copytree(HERE / "nnx", tmp_path / "project")
    (project / ".nnx-codemod").mkdir()
    shutil.copy(STORED / "recording.json", project / ".nnx-codemod")
    options = ["--against", str(HERE / "linen"), "--mesh", "none", "--format", "json"]
    result = CliRunner().invoke(main, ["verify", str(project), *options], catch_exceptions=False)
    (block,) = (entry for entry in json.loads(result.stdout)["classes"] if entry["name"] == "Block")
    assert block["status"] == "verified"
    assert all("GroupNorm" in case for case in block["cases"])  # which only the recording shows
