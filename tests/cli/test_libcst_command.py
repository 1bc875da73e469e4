"""LibCST's runner gives what the main command does."""

import shutil
import subprocess
import sys
from pathlib import Path

SAMPLE = Path(__file__).parents[2] / "samples" / "vae"


def run_libcst(folder, *arguments):
    command = [sys.executable, "-m", "libcst.tool", "codemod", "-x", "nnx_codemod.commands.ConvertToNNX"]
    return subprocess.run([*command, "--no-format", *arguments], cwd=folder, capture_output=True, text=True)


def texts(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.py")}


def test_it_converts_the_models_and_their_users(tmp_path):
    project = shutil.copytree(SAMPLE / "linen", tmp_path / "project")
    done = run_libcst(project, ".", "--jobs", "2")
    assert done.returncode == 0, done.stderr
    assert texts(project) == texts(SAMPLE / "nnx")


def test_it_writes_nothing_if_a_user_of_the_class_is_left_out(tmp_path):
    project = shutil.copytree(SAMPLE / "linen", tmp_path / "project")
    (project / "pyproject.toml").touch()
    done = run_libcst(project, "model.py")
    assert done.returncode == 2 and "train.py has to change too" in done.stderr
    assert texts(project) == texts(SAMPLE / "linen")
