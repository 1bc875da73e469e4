"""Runs the phases one by one on a project of one file. Nothing here imports JAX."""

import textwrap

from nnx_codemod.design.edits.whole_project import edit_project
from nnx_codemod.discover.catalog import discover
from nnx_codemod.interpret.run import interpret
from nnx_codemod.interpret.trace.trace import Environment
from nnx_codemod.pipeline.convert import Options, convert
from nnx_codemod.pipeline.planner import Planner
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.index import Index

IMPORTS = "import jax.numpy as jnp\nfrom flax import linen as nn\n\n\n"


def compact(body, fields="", name="Model"):
    method = "@nn.compact\ndef __call__(self, x, train=False):\n" + textwrap.indent(
        textwrap.dedent(body).strip(), "    "
    )
    return f"class {name}(nn.Module):\n" + textwrap.indent(f"{fields}\n\n{method}".strip(), "    ") + "\n\n\n"


class Project:
    def __init__(self, folder, source, **files):
        self.path = folder / "model.py"
        for name, text in {"model": IMPORTS + textwrap.dedent(source).strip() + "\n", **files}.items():
            (folder / f"{name}.py").write_text(text)
        self.sources = DiskSources(folder, root=folder)
        self.catalog = discover(Index(self.sources), None)
        self.planner = Planner(self.catalog, {}, self.catalog.obstacles)
        self.classes = {cls.name: cls for cls in self.catalog.classes.linen}

    def trace(self, name="Model", **options):
        return interpret(Environment(self.classes[name], self.planner, **options))

    def plan(self, name="Model"):
        return self.planner.result(self.classes[name])

    def edits(self, name="Model"):
        return edit_project(self.catalog.classes, [[self.plan(name)]], {})

    def converted(self):
        conversion = convert(self.sources, Options())
        assert [why for report in conversion.classes for why in report.reasons] == []
        return {path.stem: text for path, text in conversion.texts.items()}
