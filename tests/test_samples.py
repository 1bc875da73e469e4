"""`samples/NAME/nnx` is the tool's output for `samples/NAME/linen`. `scripts/refresh` brings it up to date."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from nnx_codemod.cli import main

SAMPLES = Path(__file__).parents[1] / "samples"
NAMES = sorted(path.parent.name for path in SAMPLES.glob("*/linen"))


def files_in(folder):
    return {path.name: path.read_text("utf-8") for path in folder.iterdir() if path.is_file()}


def convert(name, out):
    arguments = [str(SAMPLES / name / "linen"), "--out", str(out), "--format", "json"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return {entry["outcome"] for entry in json.loads(result.stdout)["classes"]}


@pytest.mark.parametrize("name", NAMES)
def test_the_output_is_current(name, tmp_path):
    outcomes = convert(name, tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(SAMPLES / name / "nnx"), "run `scripts/refresh`"
    assert outcomes == ({"mixed", "wrapped"} if name == "fallback" else {"native"})


def refresh(name):
    with tempfile.TemporaryDirectory() as folder:
        convert(name, Path(folder, "out"))
        shutil.rmtree(SAMPLES / name / "nnx", ignore_errors=True)
        shutil.copytree(Path(folder, "out"), SAMPLES / name / "nnx")


if __name__ == "__main__":
    for sample in NAMES:
        refresh(sample)
