"""Projects whose scripts can be rewritten, and run in this process."""

import contextlib
import io
import re
import runpy
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from nnx_codemod.callers.rewrite import rewrite_callers
from nnx_codemod.cli import main
from nnx_codemod.project.disk import DiskSources

HERE = Path(__file__).parent
HEADER = """\
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from flax.training.train_state import TrainState
from nnx_runtime import NNXToLinen

from models import MLP, Normed

X = np.cos(np.arange(12.0, dtype=np.float32)).reshape(4, 3)
Y = X.sum(-1)
KEY = jax.random.key(0)


"""
NUMBER = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")


class Project:
    def __init__(self, root):
        self.root = root
        self.write("pyproject.toml", "")

    def write(self, name, text):
        (self.root / name).write_text(textwrap.dedent(text).lstrip("\n"))

    def script(self, text, name="train.py"):
        """A script over the converted models of `models.py`, whose weights do not depend on the seed."""
        self.write("models.py", (HERE / "models.py").read_text())
        self.write(name, HEADER + textwrap.dedent(text).lstrip("\n"))

    def read(self, name="train.py"):
        return (self.root / name).read_text()

    def rewrite(self):
        result = rewrite_callers(DiskSources(self.root))
        for path, text in result.texts.items():
            path.write_text(text)
        return result

    def command(self, *arguments):
        with contextlib.chdir(self.root):
            return CliRunner().invoke(main, arguments, catch_exceptions=False)

    @contextlib.contextmanager
    def importable(self):
        with pytest.MonkeyPatch.context() as patch, contextlib.chdir(self.root):
            patch.syspath_prepend(self.root)
            patch.setattr(sys, "dont_write_bytecode", True)
            names = [path.stem for path in self.root.glob("*.py")]
            for name in names:
                patch.delitem(sys.modules, name, raising=False)
            yield
            for name in names:
                sys.modules.pop(name, None)

    def run(self, name="train.py", prepare=lambda: None):
        """The numbers that the script prints."""
        with self.importable(), contextlib.redirect_stdout(io.StringIO()) as output:
            prepare()
            runpy.run_path(name, run_name="__main__")
        return [float(number) for number in NUMBER.findall(output.getvalue())]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
