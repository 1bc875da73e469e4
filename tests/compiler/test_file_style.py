"""Every way to import Linen is understood, and new code is written as the file is."""

import re

import pytest

from tests.compiler.case import CASES, Case
from tests.compiler.harness import check, converted

MODEL = """
class Model({0}Module):
    @{0}compact
    def __call__(self, x):
        return {0}relu({1}Dense(5, bias_init={0}initializers.ones)(x))
"""
FILES = {"compat.py": "from flax import linen\nfrom flax.linen import Dense\n"}

#: The imports, how they reach Linen, and how they reach its `Dense` if that is different.
SPELLINGS = [
    ("from flax import linen as nn", "nn.", None),
    ("from flax import linen", "linen.", None),
    ("import flax.linen as nn", "nn.", None),
    ("import flax.linen", "flax.linen.", None),
    ("import flax", "flax.linen.", None),
    ("import flax as fx", "fx.linen.", None),
    ("import flax\n\nnn = flax.linen", "nn.", None),
    ("from flax import linen as nn, struct", "nn.", "nn.linear."),
    ("from flax.linen import Dense, Module, compact, initializers, relu", "", None),
    ("from flax.linen import *", "", None),
    ("import flax.linen as nn\nfrom flax.linen.linear import Dense as FlaxDense", "nn.", "Flax"),
    ("from compat import Dense, linen as nn", "nn.", ""),
    ("try:\n    import flax.linen as nn\nexcept ImportError:\n    nn = None", "nn.", None),
    ("import flax.linen as nn\nimport flax.nnx as fnx", "nn.", None),
    ("import flax.linen as nnx", "nnx.", None),
]


@pytest.mark.parametrize(("imports", "linen", "dense"), SPELLINGS, ids=[row[0] for row in SPELLINGS])
def test_import_spelling(imports, linen, dense):
    source = MODEL.format(linen, linen if dense is None else dense)
    check(Case(imports=imports, source=source, files=FILES, shows=[".Linear(in_features, 5"]))


def reindented(text, unit):
    return re.sub(r"(?m)^(?:    )+", lambda match: unit * (len(match[0]) // 4), text)


@pytest.mark.parametrize("unit", ["  ", "\t"], ids=["two-spaces", "tab"])
def test_new_blocks_are_indented_like_the_file(unit):
    text = reindented(CASES["structure/design-example"].program["program.py"], unit)
    lines = converted({"program.py": text}).files["program.py"].split("\n")
    for depth, start in enumerate(
        ["def __init__(", "for width in", "if normalize:", "self.norms.append("], 1
    ):
        assert any(line.startswith(unit * depth + start) for line in lines), start


def test_new_strings_are_quoted_like_the_file():
    text = Case(body="x = nn.Dense(2, name='head')(nn.Dense(5)(x))").program["program.py"]
    after = converted({"program.py": text}).files["program.py"]
    assert "'Dense_#'" in after and '"' not in after


def test_other_code_is_untouched():
    odd = "def odd( a,b ):\n  return {'a':a ,\n          \"b\" : b};   # as it was\n"
    assert odd in check(Case(source=odd, body="x = nn.Dense(5)(x)")).files["program.py"]


def test_a_native_class_imports_nothing_of_ours():
    text = CASES["structure/design-example"].program["program.py"].rpartition("\n\nmodel =")[0]
    after = converted({"nets.py": text}).files["nets.py"]
    assert "(nnx.Module)" in after and "nnx_runtime" not in after


def test_converting_runs_none_of_the_code(tmp_path):
    source = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    assert converted(Case(source=source, body="x = nn.Dense(5)(x)").program).outcomes == {"Model": "native"}
    assert not (tmp_path / "ran").exists()


def test_a_guard_round_a_rewritten_statement_is_indented_like_the_file():
    case = Case(body='self.sow("intermediates", "active", nn.relu(x))')
    text = converted({"program.py": reindented(case.program["program.py"], "  ")}).files["program.py"]
    assert "    if _is_capturing(self):\n      self.sow(" in text


def test_new_parameters_get_lines_of_their_own_where_the_old_ones_have():
    program = CASES["factories/flag-for-any-norm"].program["program.py"]
    spread = program.replace("(self, x):", "(\n        self,\n        x,\n    ):")
    text = converted({"program.py": spread}).files["program.py"]
    assert "        x,\n        *,\n        use_running_average=None,\n    ):" in text


def test_a_call_that_now_fits_one_line_is_joined():
    body = "x = nn.Dropout(rate=0.5, broadcast_dims=(1,), rng_collection='dropout')(\n    x, deterministic=True\n)"
    text = converted(Case(body=body).program).files["program.py"]
    assert "        x = self.dropout(x, deterministic=True)\n" in text
