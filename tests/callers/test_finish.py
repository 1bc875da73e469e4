import json

import pytest

MODELS = """
from flax import nnx


class Inner(nnx.Module):
    def __call__(self, x):
        return x

    linen_names = {"a": "Dense_#"}


class Outer(nnx.Module):
    def __init__(self):
        self.inner = Inner()

    linen_names = {"inner": "Inner_#"}
    linen_sizes = {}


class Other(nnx.Module):
    size = 3

    def linen_names(self):
        return {}


def build():
    return Other()
"""


def finish(project, *arguments):
    result = project.command("finish", ".", "--format", "json", *arguments)
    return json.loads(result.stdout)


@pytest.fixture(autouse=True)
def models(project):
    project.write("models.py", MODELS)


def test_data_goes_with_the_blank_line_above_it(project):
    report = finish(project)
    assert report["cleaned"] == ["Inner", "Outer", "Other"] and not report["ties"]
    expected = MODELS.lstrip("\n").replace('\n    linen_names = {"a": "Dense_#"}\n', "")
    expected = expected.replace('\n    linen_names = {"inner": "Inner_#"}\n    linen_sizes = {}\n', "")
    assert project.read("models.py") == expected.replace(
        "\n    def linen_names(self):\n        return {}\n", ""
    )
    again = finish(project)
    assert not again["changed_files"]
    shelf = json.loads(project.read(".nnx-codemod/migration-data.json"))["classes"]
    assert shelf["models.py:Inner"] == "linen_names = {'a': 'Dense_#'}"


@pytest.mark.parametrize(
    ("use", "cleaned"),
    [
        ("model = NNXToLinen(models.Outer)", ["Other"]),
        ("Model = NNXToLinen.of(models.Inner)", ["Outer", "Other"]),
        ("model = NNXToLinen(models.Inner)\nREGISTRY = {'other': models.Other}", ["Outer"]),
        ("def wrap(name):\n    return NNXToLinen(getattr(models, name))", []),
        ("from nnx_runtime import load_linen_variables\nload_linen_variables(models.build(), {})", []),
        ("from nnx_runtime import LinenToNNX\nold = LinenToNNX(None, needs_path=True)", []),
    ],
)
def test_data_stays_where_something_reads_it(project, use, cleaned):
    project.write(
        "use.py", f"import models\nfrom nnx_runtime import NNXToLinen\n{use}\nOUTER = models.Outer()\n"
    )
    report = finish(project)
    assert report["cleaned"] == cleaned
    kept = {tie["name"] for tie in report["ties"] if tie["path"] == "models.py"}
    assert kept == {"Inner", "Outer", "Other"} - set(cleaned)


def test_data_stays_if_a_file_with_an_adapter_cannot_be_parsed(project):
    project.write("use.py", "from nnx_runtime import NNXToLinen\nNNXToLinen(\n")
    result = project.command("finish", ".")
    assert result.exit_code == 2 and "use.py" in result.stderr
    assert project.read("models.py") == MODELS.lstrip("\n")


def test_functions_get_their_nnx_names_and_the_imports_go(project):
    project.write(
        "loss.py",
        """
        import jax
        import nnx_runtime
        from flax import linen as nn, struct
        from flax.linen.initializers import orthogonal

        INIT = [orthogonal(), nn.zeros, nn.initializers.he_normal(), struct, jax]
        y = nn.log_softmax(nn.relu(1.0))  # stays
        """,
    )
    assert not finish(project)["ties"]
    assert project.read("loss.py").split("\n") == [
        "import jax",
        "from flax import struct",
        "from flax import nnx",
        "",
        "INIT = [",
        "    nnx.initializers.orthogonal(),",
        "    nnx.initializers.zeros,",
        "    nnx.initializers.he_normal(),",
        "    struct,",
        "    jax,",
        "]",
        "y = nnx.log_softmax(nnx.relu(1.0))  # stays",
        "",
    ]


def test_what_still_needs_linen_is_listed_and_left(project):
    text = "import flax.linen as nn\nfrom nnx_runtime import unboxed\n\nINIT = unboxed\ny = nn.relu(nn.ConvLocal)\n"
    project.write("old.py", text)
    project.write("exports.py", "from flax.linen import Dense\n")
    project.write("user.py", "from exports import Dense\n")
    ties = [(tie["path"], tie["line"], tie["name"]) for tie in finish(project)["ties"]]
    assert ties == [
        ("exports.py", 1, "flax.linen.Dense"),
        ("old.py", 4, "nnx_runtime.unboxed"),
        ("old.py", 5, "flax.linen.ConvLocal"),
        ("old.py", 5, "flax.linen.relu"),
    ]
    assert project.read("old.py") == text
    assert "old.py:4: uses `nnx_runtime.unboxed`\n  remedy: Give" in project.command("finish", ".").stdout


def test_an_exact_layer_is_written_once(project):
    for name in ("a.py", "b.py"):
        project.write(
            name, "from nnx_runtime import GRUCell\n\nprint(len(GRUCell.__mro__), GRUCell.__module__)\n"
        )
    assert not finish(project)["ties"]
    assert [path.name for path in project.root.glob("*.py") if "class GRUCell" in path.read_text()] == [
        "exact_layers.py"
    ]
    assert "exact_layers" in project.run("b.py").text and "BatchNorm" not in project.read("exact_layers.py")


def test_check_writes_nothing_and_paths_limit_the_change(project):
    project.write("more.py", MODELS)
    assert project.command("finish", ".", "--check").exit_code == 1
    assert project.command("finish", "more.py").exit_code == 0
    assert project.read("models.py") == MODELS.lstrip("\n") and "linen_" not in project.read("more.py")
