"""Projects whose scripts can be rewritten, and run in this process."""

import contextlib
import io
import json
import re
import runpy
import sys
import textwrap

import pytest
from click.testing import CliRunner

from nnx_codemod.cli import main
from nnx_codemod.verify.worker.keys import pinned

HEADER = """\
import functools
import os

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

X = np.cos(np.arange(12.0, dtype=np.float32)).reshape(4, 3)
KEY = jax.random.key(0)


"""
MLP = """\
class MLP(nn.Module):
    hidden: int = 5

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.tanh(nn.Dense(self.hidden)(x)))


"""
NUMBER = re.compile(r"-?\d+\.?\d*(?:e-?\d+)?")


class Project:
    def __init__(self, root):
        self.root = root
        self.write("pyproject.toml", "")

    def write(self, name, text):
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text).lstrip("\n"))

    def script(self, text, name="train.py"):
        """A Linen script. It gets the class `MLP` if it names that."""
        self.write(name, HEADER + MLP * ("MLP" in text) + textwrap.dedent(text).lstrip("\n"))

    def read(self, name="train.py"):
        return (self.root / name).read_text()

    def migrate(self, *commands):
        """Runs the commands in turn, where "" is the main one. Returns the last one's report."""
        for command in commands:
            result = self.command(*command.split(), ".", "--format", "json")
            assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    def command(self, *arguments):
        with contextlib.chdir(self.root):
            return CliRunner().invoke(main, arguments, catch_exceptions=False)

    @contextlib.contextmanager
    def importable(self):
        with pytest.MonkeyPatch.context() as patch, contextlib.chdir(self.root):
            patch.syspath_prepend(self.root)
            patch.setattr(sys, "dont_write_bytecode", True)
            tops = {path.stem for path in self.root.iterdir()}
            for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
                patch.delitem(sys.modules, name)
            try:
                yield
            finally:
                for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
                    del sys.modules[name]

    def run(self, name="train.py", *, pin=True):
        """What the script prints. With `pin`, Linen and NNX draw the same weights and masks."""
        keys = pinned() if pin else contextlib.nullcontext()
        with self.importable(), keys, contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(name, run_name="__main__")
        return Printed(output.getvalue())


class Printed:
    """Equal to another if the words are the same and the numbers close."""

    def __init__(self, text):
        self.text, self.words = text, "".join(NUMBER.sub("#", text).split())
        self.numbers = [float(number) for number in NUMBER.findall(text)]
        assert self.numbers

    def __eq__(self, other):
        return self.words == other.words and self.numbers == pytest.approx(other.numbers, rel=2e-3, abs=1e-5)

    def __repr__(self):
        return self.text


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
