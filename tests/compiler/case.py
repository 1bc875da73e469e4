"""The Linen programs in `cases/*.toml`. Each table there gives the fields of one `Case`."""

import re
import textwrap
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

IMPORTS = """\
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import linen as nn
"""


@dataclass(frozen=True)
class Case:
    #: Statements for the compact `__call__` of a class `Model`. It takes and returns `x`, and takes `train` if it uses it.
    body: str = ""
    fields: str = ""
    #: Code for the file. Without a `body`, it has to define `Model`.
    source: str = ""
    imports: str = IMPORTS
    files: dict[str, str] = field(default_factory=dict)

    #: Those of `Model`'s constructor.
    arguments: str = ""
    #: Another way to make the model. It is then only run through the adapter.
    model: str = ""
    shape: tuple[int, ...] = (2, 3, 4)
    dtype: str = "float32"
    #: The arguments of the call, made from an array `x` of that shape and dtype.
    inputs: str = "x"

    #: False where `init` may give its tree in another order.
    keeps_order: bool = True
    #: The classes that are not native, with their outcomes.
    outcomes: dict[str, str] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()
    #: If any are named: all the classes whose constructors take example inputs.
    by_example: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    #: Code that the output must and must not contain. Line breaks do not count.
    shows: tuple[str, ...] = ()
    hides: tuple[str, ...] = ()

    @property
    def program(self) -> dict[str, str]:
        parts = [self.imports, self.source, self._model_class() if self.body else ""]
        parts.append(f"model = {self.model or f'Model({self.arguments})'}")
        return {**self.files, "program.py": "\n\n\n".join(part.strip("\n") for part in parts if part) + "\n"}

    def _model_class(self):
        flag = ", train" if re.search(r"\btrain\b", self.body) else ""
        body = textwrap.indent(f"{self.body.strip()}\nreturn x", "    ")
        members = f"{self.fields.strip()}\n\n@nn.compact\ndef __call__(self, x{flag}):\n{body}".lstrip()
        return "class Model(nn.Module):\n" + textwrap.indent(members, "    ")


def load(folder):
    return {
        f"{path.stem}/{name}": Case(**table)
        for path in sorted(folder.glob("*.toml"))
        for name, table in tomllib.loads(path.read_text("utf-8")).items()
    }


CASES = load(Path(__file__).with_name("cases"))
