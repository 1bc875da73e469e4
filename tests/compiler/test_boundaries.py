"""Code that stays Linen or functional keeps working with a converted class, however it reaches it."""

import jax
import numpy as np
import pytest

from tests.compiler.case import Case
from tests.compiler.harness import check, converted, imported
from tests.runtime.parity import assert_same, data

NETS = """\
from flax import linen as nn


class Block(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x):
        return self.squash(nn.Dense(self.width)(x))

    def squash(self, x):
        return nn.tanh(x)

    @staticmethod
    def default_width():
        return 5

    @classmethod
    def wide(cls):
        return cls(width=5)
"""
IMPORTS = "import functools\n\nfrom flax import linen as nn\n\nimport nets\nfrom nets import Block"

#: Code for the file, and an expression that makes the model.
USES = {
    "registry": ('MODELS = {"block": Block}', 'MODELS["block"](5)'),
    "getattr": ('NAME = "Block"', "getattr(nets, NAME)(5)"),
    "alias": ("Net = Block", "Net(5)"),
    "import-as": ("from nets import Block as Net", "Net(5)"),
    "partial": ("Wide = functools.partial(Block, width=5)", "Wide()"),
    "default-argument": ("def build(cls=Block):\n    return cls(5)", "build()"),
    "class-attribute": (
        "class Trainer:\n    module_class = Block\n\n    def build(self):\n        return self.module_class(5)",
        "Trainer().build()",
    ),
    "isinstance": (
        "def checked(model):\n    assert isinstance(model, Block) and isinstance(model, nn.Module)\n    return model",
        "checked(Block(5))",
    ),
    "static-method": ("", "Block(Block.default_width())"),
    "class-method": ("", "Block.wide()"),
    "clone-and-field": ("", "Block(2).clone(width=Block(5).width)"),
    "hashed": ("", "{Block(5): Block(4)}[Block(5)]"),
    "in-a-linen-layer": ("", "nn.Sequential([Block(5), nn.relu, Block()])"),
    "lifted": ("", 'nn.vmap(Block, variable_axes={"params": 0}, split_rngs={"params": True})(5)'),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_gets_the_adapter(use):
    source, model = USES[use]
    result = check(Case(source=source, model=model, imports=IMPORTS, files={"nets.py": NETS}))
    assert "class Block(nnx.Module):" in result.files["nets.py"]


def test_a_linen_parent_holds_the_adapter():
    check(
        Case(
            body="x = Block(len(self.path) + 2, name='first')(Block()(x))",
            imports=IMPORTS,
            files={"nets.py": NETS},
            outcomes={"Model": "wrapped"},
            reasons=["module-api"],
            shows=["NNXToLinen(Block, len(self.path) + 2, name='first')"],
        )
    )


def test_methods_and_bind_work_as_before():
    program = f"""{IMPORTS}


def run(key, x):
    model = Block()
    variables = model.init(key, x)
    by_function = model.apply(variables, x, method=Block.squash)
    return by_function, model.apply(variables, x, method="squash"), model.bind(variables)(x)
"""
    files, results = {"nets.py": NETS, "program.py": program}, []
    result = converted(files)
    assert result.outcomes == {"Block": "native"}
    for version in (files, result.files):
        with imported(version) as module:
            results.append(jax.jit(module.run)(jax.random.key(0), data(2, 4)))
    assert_same(*results)


def test_a_class_that_gin_builds_stays_linen():
    source = NETS.replace("class Block", "@gin.configurable\nclass Block").replace("\n", "\nimport gin\n", 1)
    result = converted({"nets.py": source, "base.gin": "train.model = @nets.Block()\nnets.Block.width = 5\n"})
    assert result.files["nets.py"] == source
    assert [(r.code, r.path.name, r.line) for r in result.reasons] == [
        ("named-in-configuration", "base.gin", 1)
    ]


def test_train_and_eval_do_not_override_a_flag():
    body = "x = nn.BatchNorm(use_running_average=True)(x), nn.Dropout(0.5, deterministic=False)(x)"
    with imported(converted(Case(body=body).program).files) as program:
        model, x = program.Model(in_features=4, rngs=program.nnx.Rngs(0)), data(8, 4) + 5
        for switch in (model.train, model.eval):
            switch()
            normalised, dropped = model(x)
            np.testing.assert_allclose(normalised, x, rtol=1e-4)
            assert (dropped == 0).any()
