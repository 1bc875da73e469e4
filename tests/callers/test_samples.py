"""Linen projects taken all the way, by the main command, `callers` and `finish`, against their originals."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:train")

HERE = Path(__file__).parent
SAMPLES = HERE.parents[1] / "samples"
PROJECTS = {
    "cnn": (SAMPLES / "cnn" / "linen", "objects"),
    "transformer": (SAMPLES / "transformer" / "linen", "objects"),
    "vae": (SAMPLES / "vae" / "linen", "values"),
    "dqn": (SAMPLES / "dqn" / "linen", "values"),
    "epochs": (HERE / "scripts" / "epochs", "functional"),
    "flat": (HERE / "scripts" / "flat", "functional"),
    "package": (HERE / "scripts" / "package", "functional"),
}


@pytest.mark.parametrize("name", PROJECTS)
def test_plain_nnx_trains_like_the_original(project, name):
    folder, rung = PROJECTS[name]
    for path in folder.glob("*.py"):
        shutil.copyfile(path, project.root / path.name)
    expected = project.run()
    assert {flow["rung"] for flow in project.migrate("", "callers")["flows"]} == {rung}
    assert project.migrate("finish")["ties"] == []
    for path in project.root.glob("*.py"):
        assert "linen" not in path.read_text() and "nnx_runtime" not in path.read_text()
    assert project.run() == expected
