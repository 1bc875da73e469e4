"""Takes projects through `--next` to the end, running the program after each step."""

import ast
import importlib
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

from nnx_codemod.report.steps import make_plan
from tests.compiler.case import CASES
from tests.compiler.harness import assert_computes_the_same, converted

PROJECTS = Path(__file__).parent / "projects"


def run_program(folder):
    """The weights and outputs of `main.run`, by path."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        try:
            result = jax.jit(importlib.import_module("main").run)(jax.random.key(0))
        finally:
            ours = {path.stem for path in folder.iterdir()}
            for name in [name for name in sys.modules if name.partition(".")[0] in ours]:
                del sys.modules[name]
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(result)}


@pytest.mark.parametrize(
    "name, order",
    [
        ("vision", [["ConvNorm"], ["Residual"], ["ResNet"]]),
        ("language", [["FeedForward"], ["Layer"], ["Trunk", "TiedModel"]]),
        ("agents", [["MLP"], ["Critic"], ["Agent"]]),
        ("factories", [["Unit"], ["Flatten"], ["Net"]]),
    ],
)
def test_each_step_works_and_the_last_gives_the_code_of_one_full_run(project, name, order):
    for copy in ("steps", "whole"):
        shutil.copytree(PROJECTS / name, copy)
    expected = run_program(project.root / "steps")

    done = 0
    for number, step in enumerate(order):
        plan = project.json("plan", "steps", "--step-size", 1)
        assert [[entry["name"] for entry in later["classes"]] for later in plan["steps"]] == order[number:]
        assert plan["progress"]["done"] == done
        planned = {entry["name"]: entry["outcome"] for entry in plan["steps"][0]["classes"]}
        assert project.outcomes("steps", "--next", "--step-size", 1) == planned
        done += len(step)

        actual = run_program(project.root / "steps")
        assert actual.keys() == expected.keys()
        for path, value in expected.items():
            np.testing.assert_allclose(actual[path], value, rtol=1e-5, atol=1e-6, err_msg=path)

    assert "No steps remain" in project.run("steps", "--next", "--check").stderr
    project.run("whole")
    assert project.files("steps") == project.files("whole")


@pytest.mark.parametrize(
    "name",
    [
        "state/variable-in-setup",
        "lifted_functions/cond",
        "lifted_functions/vmap-stacks-a-layer",
        "lifted_gradients/maps-over-the-gradient",
        "lifted_gradients/over-the-module-itself",
        "lifted_gradients/gradient-of-the-input",
    ],
)
def test_a_later_parent_sees_the_sizes_of_a_converted_child(name):
    parent = "class Top(nn.Module):{}\n    @nn.compact\n    def __call__(self, x):\n"
    parent += f"        return nn.Dense(2)(Model({CASES[name].arguments})(x))\n"
    source = CASES[name].program["program.py"] + "\n\n" + parent
    marker = "  # nnx-codemod: skip"
    first = converted({"program.py": source.replace("{}\n", f"{marker}\n")}).files["program.py"]
    texts = (first.replace(marker, ""), source.replace("{}\n", "\n"))
    later, at_once = (converted({"program.py": text}).files["program.py"] for text in texts)
    assert "class Top(nn.Module)" in first and "class Top(nnx.Module)" in later
    assert later.partition("class Top")[2] == at_once.partition("class Top")[2]


@pytest.mark.parametrize(
    "name",
    [
        "factories/borrowed-from-a-child",
        "factories/size-from-what-a-field-returns",
        "layer_subclasses/new-defaults",
        "layer_subclasses/in-a-factory-field",
        "lifted_functions/scan-over-a-cell-in-a-field",
        "lifted_functions/vmap-stacks-a-field",
        "lifted_gradients/over-a-class-of-the-project",
        "lifted_gradients/over-a-layer-that-is-held-twice",
        "lifted_gradients/over-a-layer-that-is-also-in-a-sequence",
        "lifted_gradients/over-a-module-with-an-array",
        "lifts/raw-vmap-over-a-field",
    ],
)
def test_the_plan_loses_nothing_that_a_parent_needs(name):
    files = CASES[name].program
    for step in make_plan(converted(files).classes.values(), 1).steps:
        files = converted(files, only=[report.id.qualname for report in step.classes]).files
    at_once = converted(CASES[name].program).files
    assert ast.dump(ast.parse(files["program.py"])) == ast.dump(ast.parse(at_once["program.py"]))


@pytest.mark.parametrize(
    "name",
    [
        "factories/borrowed-for-a-wrapped-layer",
        "layer_subclasses/in-a-field-from-linen",
        "layer_subclasses/wrapped-call",
        "relations/parent-of-a-jitted-call",
    ],
)
def test_a_child_can_follow_its_parent(name):
    case = CASES[name]
    first = converted(case.program, only=["Model"])
    second = converted(first.files)
    assert case.program != first.files != second.files
    assert_computes_the_same(replace(case, model=case.model or f"Model({case.arguments})"), second)
