"""`nnx-codemod callers`: its options, its reports, and what it does to the text of a file."""

import json
import subprocess

import pytest

from nnx_codemod.callers.codes import CODES

SCRIPT = """
first = NNXToLinen(MLP)
print(first.apply(first.init(KEY, X), X))
second = NNXToLinen(Normed)
print(second.init(KEY, X)["params"]["a|<b>"])
"""


@pytest.fixture
def two_flows(project):
    project.script(SCRIPT)
    return project


def test_text_report_gives_the_blocking_use_and_warns_of_seeds(two_flows):
    result = two_flows.command("callers", ".")
    assert result.exit_code == 0
    assert "rewritten  MLP  train.py:18" in result.stdout and "train.py:21: weights-by-name" in result.stdout
    assert "Seeds now give NNX's numbers" in result.stdout
    assert "2 flows: 1 rewritten, 1 kept on the adapter. 1 file changed." in result.stdout
    assert two_flows.command("callers", ".", "--check").exit_code == 0


def test_diff_and_check_write_nothing_and_git_takes_the_patch(two_flows):
    before = two_flows.read()
    assert two_flows.command("callers", ".", "--check").exit_code == 1
    patch = two_flows.command("callers", ".", "--diff").stdout
    assert two_flows.read() == before
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=two_flows.root, check=True)
    assert "first = MLP(" in two_flows.read()


def test_only(two_flows):
    report = json.loads(
        two_flows.command("callers", ".", "--only", "models.py:Normed", "--format", "json").stdout
    )
    assert [(flow["name"], flow["outcome"]) for flow in report["flows"]] == [("Normed", "kept")]
    assert not report["changed_files"]
    result = two_flows.command("callers", ".", "--only", "Nope")
    assert result.exit_code == 2 and "Nope" in result.stderr


def test_review_formats(two_flows):
    def output(name):
        return two_flows.command("callers", ".", "--check", "--format", name).stdout

    assert "::notice file=train.py,line=21,title=nnx-codemod weights-by-name::" in output("github")
    results = json.loads(output("sarif"))["runs"][0]["results"]
    assert [result["ruleId"] for result in results] == ["rewritable-flow", "weights-by-name"]
    assert "fixes" in results[0]
    assert "| `Normed` | `train.py:20` | kept | `weights-by-name`" in output("markdown")


def test_explain_knows_every_code(project):
    for name, code in CODES.items():
        assert code.title[:30] in project.command("explain", name).stdout


def test_flow_through_an_excluded_file_stays(project):
    project.script("import steps\nmodel = NNXToLinen(MLP)\nsteps.show(model, model.init(KEY, X))\n")
    project.write(
        "steps.py",
        "# nnx-codemod: skip\n\n\nimport jax\n\ndef show(model, v):\n    print(model.apply(v, jax))\n",
    )
    project.write("pyproject.toml", '[tool.nnx-codemod]\nexclude = ["steps.py"]\n')
    report = json.loads(project.command("callers", ".", "--format", "json").stdout)
    assert [reason["code"] for reason in report["flows"][0]["reasons"]] == ["flow-excluded"]
    assert not report["changed_files"]


def test_comments_indent_quotes_and_unused_code_stay(project):
    project.script("")
    project.write(
        "train.py",
        """
        import jax
        from nnx_runtime import NNXToLinen

        from models import MLP


        def main(x, keys, unused):
          spare = jax.random.key(7)
          # Build the model.
          net = NNXToLinen(
              MLP,
              8,  # wide enough
              # regularised
              rate=0.5,
          )
          streams = {'params': keys[0], 'dropout': keys[1]}
          variables = net.init(streams, x)  # größe

          # Only needed for dropout.
          key = jax.random.fold_in(keys[2], 1)

          # Nothing is copied.
          alias = variables  # same weights

          if x.any():
            same = variables
          return net.apply(variables, x, train=True, rngs={'dropout': key})  # noisy
        """,
    )
    project.rewrite()
    assert project.read().split("\n")[1:] == [
        "from flax import nnx",
        "",
        "from models import MLP",
        "",
        "",
        "def main(x, keys, unused):",
        "  spare = jax.random.key(7)",
        "  # Build the model.",
        "  streams = {'params': keys[0], 'dropout': keys[1]}",
        "  net = MLP(",
        "      8,  # wide enough",
        "      # regularised",
        "      rate=0.5,",
        "      in_features=x.shape[-1],",
        "      rngs=nnx.Rngs(streams['params']),",
        "  )  # größe",
        "",
        "  # Nothing is copied.",
        "  # same weights",
        "",
        "  if x.any():",
        "    pass",
        "  return net(x, train=True)  # noisy",
        "",
    ]


def test_streams_kept_in_an_attribute(project):
    project.script("""
        class Case:
            def setup(self):
                self.rngs = {"params": KEY}

            def run(self):
                print(NNXToLinen(MLP).init(self.rngs, X))
        """)
    project.rewrite()
    assert 'rngs=nnx.Rngs(self.rngs["params"])' in project.read()


SIZED = """
from flax import nnx

class Sized(nnx.Module):
    def __init__(self, *, size): ...
    def __call__(self, x, extra=None): ...
    def decode(self, z): ...

    linen_sizes = {{"size": {source!r}}}
"""


@pytest.mark.parametrize(
    ("source", "inputs", "expected"),
    [
        ("x.shape[1:]", "jnp.zeros((1, 2, n))", "(2, n)"),
        ("x.shape[1:]", "np.ones([1, n])", "(n,)"),
        ("x.shape[1:]", "jnp.zeros((1, *SHAPE))", "(*SHAPE,)"),
        ("x.shape[-1]", "jnp.zeros((1, *SHAPE))", "(1, *SHAPE)[-1]"),
        ("x.shape[-1]", "jnp.zeros(SHAPE)", "SHAPE[-1]"),
        ("x.shape[-1]", "jnp.zeros(n)", "jnp.zeros(n).shape[-1]"),
        ("x.shape[-1]", "jax.random.normal(KEY, shape=(2, n))", "n"),
        ("x.shape[-1]", "X + 1", "(X + 1).shape[-1]"),
        ("x.ndim", "jnp.zeros((1, n))", "2"),
        ("prod(x.shape[1:])", "jnp.zeros((1, n + 1, 3, 1))", "(n + 1) * 3"),
        ("prod(x.shape[1:])", "X", "math.prod(X.shape[1:])"),
        ("x['obs'].shape[-1]", "{'obs': jnp.ones((1, 5))}", "5"),
        ("x['obs'].shape[-1]", "batch", 'batch["obs"].shape[-1]'),
        ("len(x)", "[X, X]", "2"),
        ("extra is not None", "X", "False"),
        ("extra is not None", "X, extra=jnp.ones(2)", "True"),
        ("extra.shape[-1]", "X", "None"),
        (("x.shape[0]", "decode: z.shape[-1]"), "X, method='decode'", "X.shape[-1]"),
    ],
)
def test_sizes_come_from_the_example_input(project, source, inputs, expected):
    project.write("sized.py", SIZED.format(source=source))
    project.script(f"from sized import Sized\nSHAPE = (2, 3)\nv = NNXToLinen(Sized).init(KEY, {inputs})\n")
    project.rewrite()
    assert f"model = Sized(size={expected})\n" in project.read()
