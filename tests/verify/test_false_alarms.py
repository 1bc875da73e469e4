"""Record, then verify, translations that are right but not identical."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from nnx_codemod.cli import main


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    root = shutil.copytree(Path(__file__).with_name("faithful"), tmp_path_factory.mktemp("copy") / "faithful")
    linen, runner = root / "linen", CliRunner()
    recorded = runner.invoke(main, ["record", "--root", str(linen), sys.executable, str(linen / "model.py")])
    assert recorded.exit_code == 0
    result = runner.invoke(main, ["verify", str(root / "nnx"), "--against", str(linen), "--format", "json"])
    return {entry["name"]: entry for entry in json.loads(result.stdout)["classes"]}


@pytest.mark.parametrize("name", ["Attention", "Layer", "Stack", "Base", "Residual", "make_head.Head"])
def test_verified(classes, name):
    entry = classes[name]
    assert (entry["status"], entry["failure"], entry["notes"], entry["unreached"]) == (
        "verified",
        None,
        [],
        [],
    )


def test_bfloat16_differs_and_is_tolerated(classes):
    assert 1e-4 < classes["Attention"]["error"] < 0.2


def test_a_cache_is_filled_step_by_step(classes):
    assert "Attention(decode=True)(float32[2, 1, 8])" in classes["Attention"]["cases"]


def test_the_mesh_has_the_axes_that_the_rules_name(classes):
    # The batch and the kernel, by its logical names; the bias, by its shape.
    assert [(run["mesh"], run["sharded_arrays"]) for run in classes["Stack"]["mesh_runs"]] == [
        ("data=2,tensor=4", 3)
    ]


def test_a_base_class_is_verified_through_its_subclass(classes):
    assert classes["Base"]["through"] == "Residual"


def test_code_that_asks_what_is_mutable_gets_both_answers(classes):
    assert sum(case.endswith("no mutable collection") for case in classes["Residual"]["cases"]) == 1
