"""`nnx-codemod callers`: its options, its reports, and what it does to the text of a file."""

import json
import subprocess
import textwrap

import pytest

from nnx_codemod.callers.codes import CODES

SCRIPT = """
class Local(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.ConvLocal(1, (1,))(nn.Dense(1)(x))

first = [MLP][0]()
print(first.apply(first.init(KEY, X), X))
second = Local()
print(second.init(KEY, X))
"""


@pytest.fixture
def two_uses(project):
    project.script(SCRIPT)
    project.migrate("")
    return project


def line_of(project, text):
    return project.read().partition(text)[0].count("\n") + 1


def test_text_report_gives_the_line_the_remedy_and_warns_of_seeds(two_uses):
    used, wrapped = line_of(two_uses, "first ="), line_of(two_uses, "= LinenToNNX")
    result = two_uses.command("callers", ".")
    assert result.exit_code == 0
    assert f"functional  MLP  train.py:{used}" in result.stdout
    assert (
        f"train.py:{wrapped}: mixed-model" in result.stdout and CODES["mixed-model"].remedy in result.stdout
    )
    assert "Seeds now give NNX's numbers" in result.stdout
    assert "2 uses: 1 rewritten, 1 kept on the adapter. 2 files changed." in result.stdout
    assert two_uses.command("callers", ".", "--check").exit_code == 0


def test_diff_and_check_write_nothing_and_git_takes_the_patch(two_uses):
    before = two_uses.read()
    assert two_uses.command("callers", ".", "--check").exit_code == 1
    patch = two_uses.command("callers", ".", "--diff").stdout
    assert two_uses.read() == before and not (two_uses.root / "functional.py").exists()
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=two_uses.root, check=True)
    assert "Functional.of(MLP)" in two_uses.read() and "class Functional" in two_uses.read("functional.py")


def test_out_holds_the_new_module(two_uses, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    assert two_uses.command("callers", ".", "--out", str(out)).exit_code == 0
    assert (out / "functional.py").exists() and not (two_uses.root / "functional.py").exists()


def test_a_file_of_the_same_name_is_left_alone(two_uses):
    two_uses.write("functional.py", "MINE = 1\n")
    two_uses.migrate("callers")
    assert two_uses.read("functional.py") == "MINE = 1\n"
    assert "from functional_ import Functional" in two_uses.read()


def test_only(two_uses):
    report = two_uses.migrate("callers --only train.py:Local")
    assert [(flow["name"], flow["outcome"]) for flow in report["flows"]] == [("Local", "kept")]
    assert not report["changed_files"]
    result = two_uses.command("callers", ".", "--only", "Nope")
    assert result.exit_code == 2 and "Nope" in result.stderr


def test_review_formats(two_uses):
    def output(name):
        return two_uses.command("callers", ".", "--check", "--format", name).stdout

    assert f"line={line_of(two_uses, '= LinenToNNX')},title=nnx-codemod mixed-model::" in output("github")
    results = json.loads(output("sarif"))["runs"][0]["results"]
    assert [result["ruleId"] for result in results] == ["rewritable-flow", "mixed-model"]
    assert "fixes" in results[0]
    assert "| adapter | `mixed-model`" in output("markdown")


def test_explain_knows_every_code(project):
    for name, code in CODES.items():
        assert code.title[:30] in project.command("explain", name).stdout


def test_an_excluded_file_is_not_changed(project):
    project.script("import steps\nnet = MLP()\nvariables = net.init(KEY, X)\nsteps.show(net, variables, X)\n")
    steps = "def show(net, variables, x):\n    print(net.apply(variables, x))\n"
    project.write("steps.py", steps)
    expected = project.run()
    project.write("pyproject.toml", '[tool.nnx-codemod]\nexclude = ["steps.py"]\n')
    assert [flow["rung"] for flow in project.migrate("", "callers")["flows"]] == ["functional"]
    assert project.read("steps.py") == steps and project.run() == expected


@pytest.mark.parametrize(
    ("registry", "spelled"),
    [("from .net import MLP", "from .functional"), ("from lib.net import MLP", "from lib.functional")],
)
def test_the_new_module_goes_into_the_package(project, registry, spelled):
    project.script("# MLP\n", "lib/net.py")
    project.write("lib/__init__.py", "")
    project.write("lib/registry.py", f"{registry}\n\nMODELS = [MLP]\n")
    project.script(
        "from lib.registry import MODELS\nnet = MODELS[0]()\nprint(net.apply(net.init(KEY, X), X))"
    )
    expected = project.run()
    project.migrate("", "callers")
    assert spelled in project.read("lib/registry.py") and project.run() == expected


def test_comments_indent_quotes_and_newlines_stay(project):
    project.script("# MLP\n", "models.py")
    text = """\
        import jax

        from models import MLP


        def main(x, keys):
          # Build the model.
          net = MLP(
              8,  # wide enough
          )
          streams = {'params': keys[0], 'dropout': keys[1]}
          variables = net.init(streams, x)  # größe

          # Only now.
          return net.apply({'params': variables['params']}, x)  # done
        """
    (project.root / "train.py").write_bytes(textwrap.dedent(text).replace("\n", "\r\n").encode("utf-8-sig"))
    project.migrate("", "callers")
    written = (project.root / "train.py").read_bytes()
    assert written.startswith(b"\xef\xbb\xbf") and written.count(b"\n") == written.count(b"\r\n")
    assert written.decode().split("\r\n")[6:] == [
        "def main(x, keys):",
        "  # Build the model.",
        "  # wide enough",
        "  streams = {'params': keys[0], 'dropout': keys[1]}",
        "  graphdef, params = nnx.split(",
        "      MLP(8, in_features=x.shape[-1], rngs=nnx.Rngs(streams['params']))",
        "  )",
        "  variables = {'params': nnx.to_pure_dict(params)}  # größe",
        "",
        "  # Only now.",
        "  return nnx.merge(graphdef, variables['params'])(x)  # done",
        "",
    ]


SIZED = """
from flax import nnx

class Sized(nnx.Module):
    def __init__(self, *, size, rngs): ...
    def __call__(self, x, extra=None): ...
    def decode(self, z): ...

    linen_sizes = {{"size": {source!r}}}
"""


@pytest.mark.parametrize(
    ("source", "inputs", "expected"),
    [
        ("x.shape[1:]", "jnp.zeros((1, 2, n))", "(2, n)"),
        ("x.shape[1:]", "np.ones([1, n])", "(n,)"),
        ("x.shape[-1]", "jnp.zeros((1, *SHAPE))", "jnp.zeros((1, *SHAPE)).shape[-1]"),
        ("x.shape[-1]", "jnp.zeros(4)", "4"),
        ("x.shape[-1]", "X + 1", "(X + 1).shape[-1]"),
        ("prod(x.shape[1:])", "X", "math.prod(X.shape[1:])"),
        ("x['obs'].shape[-1]", "batch", 'batch["obs"].shape[-1]'),
        ("extra is not None", "X, extra=X", "X is not None"),
        ("extra.shape[-1]", "X", "None"),
    ],
)
def test_sizes_come_from_the_example_input(project, source, inputs, expected):
    project.write("sized.py", SIZED.format(source=source))
    imports = "from nnx_runtime import NNXToLinen\nfrom sized import Sized\n"
    project.script(f"{imports}net = NNXToLinen(Sized)\nv = net.init(KEY, {inputs})\n")
    project.migrate("callers")
    assert f"Sized(size={expected}, " in project.read()
