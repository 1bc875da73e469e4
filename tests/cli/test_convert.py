"""The main command with the real compiler."""

import pytest

from tests.cli.sources import BLOCK, FILES, NET, TRAIN


@pytest.fixture(autouse=True)
def linen_project(project):
    project.write({**FILES, "pyproject.toml": ""})


def test_check_then_convert_then_nothing_is_left(project):
    before = project.files()
    project.run(".", "--check", status=1)
    assert project.files() == before
    assert project.outcomes(".") == {"Block": "native", "Net": "native"}
    assert "Nothing to change" in project.run(".", "--check").stdout


@pytest.mark.parametrize(
    "args",
    [
        "block.py",
        ". --only Block",
        ". --only block.Block",
        ". --only block.py:Block",
        ". --next --step-size 1",
    ],
)
def test_a_part_is_converted_and_its_users_are_fixed(project, args):
    assert project.outcomes(*args.split()) == {"Block": "native"}
    files = project.files()
    assert b"class Net(nn.Module)" in files["net.py"] and b"NNXToLinen(Block" in files["net.py"]
    assert files["train.py"] == TRAIN.encode()


def test_parent_first_ends_in_the_same_code(project):
    project.run(".", "--out", "../whole")
    assert project.outcomes(".", "--only", "Net") == {"Net": "mixed"}
    project.run(".", "--only", "Block")
    assert project.files() == project.files("../whole")
    assert "not a Linen class" in project.run(".", "--only", "Block").stderr


def test_only_needs_one_linen_class(project):
    assert "Did you mean Block?" in project.run(".", "--only", "Blok", status=2).stderr
    project.write({"twin.py": "import torch.nn as nn\nclass Block(nn.Module): ...\n"})
    project.run(".", "--only", "Block", "--check", status=1)
    project.write({"twin.py": BLOCK})
    assert "block.py:Block, twin.py:Block" in project.run(".", "--only", "Block", status=2).stderr


def test_a_skipped_class_stays_and_fails_no_check(project):
    project.write({"block.py": BLOCK.replace("(nn.Module):", "(nn.Module):  # nnx-codemod: skip")})
    assert project.outcomes("block.py", "--check") == {"Block": "skipped"}
    assert project.outcomes(".") == {"Block": "skipped", "Net": "mixed"}


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[tool.nnx-codemod]\nexclude = ['train.py']"},
        {"train.py": "# nnx-codemod: skip\n" + TRAIN},
    ],
    ids=["exclude", "marker"],
)
def test_an_excluded_file_is_never_edited_so_what_it_uses_stays_linen(project, files):
    project.write(files)
    before = project.files()["train.py"]
    block, net = project.json(".")["classes"]
    assert (block["outcome"], net["outcome"]) == ("native", "wrapped")
    assert [(reason["code"], reason["path"]) for reason in net["reasons"]] == [
        ("used-by-excluded-file", "train.py")
    ]
    assert project.files()["train.py"] == before
    project.run(".", "--check")


def test_a_broken_file_is_named_and_the_others_proceed(project):
    project.write(
        {"broken.py": "import flax.linen as nn\nclass A(nn.Module:\n", "python2.py": "print 'hello'\n"}
    )
    result = project.run(".", status=2)
    assert "broken.py: line 2: syntax error" in result.stderr and "python2.py" not in result.output
    assert b"nnx.Module" in project.files()["block.py"]
    project.write({"pyproject.toml": "[tool.nnx-codemod]\nexclude = ['broken.py']"})
    project.run(".")


def test_standard_input(project):
    before = project.files()
    alone = project.run("-", input=BLOCK)
    assert "class Block(nnx.Module)" in alone.stdout and "1 native" in alone.stderr
    used_elsewhere = project.run("-", "--stdin-filename", "net.py", input=NET)
    assert used_elsewhere.stdout == NET and "train.py would have to change" in used_elsewhere.stderr
    assert project.run("-", input="x = 1").stdout == "x = 1"
    assert project.files() == before


def test_the_formatter_settings_reach_the_new_code(project):
    project.write({"pyproject.toml": "[tool.black]\nline-length = 50\n"})
    project.run(".")
    assert max(map(len, project.files()["block.py"].decode().splitlines())) <= 50
