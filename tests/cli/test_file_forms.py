"""Each form of a file gives the clean file's result, in that form."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.cli.sources import BLOCK, FILES


def reindent(text, unit):
    return re.sub(r"(?m)^(    )+", lambda indent: unit * (len(indent[0]) // 4), text)


FORMS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "tabs": lambda text: reindent(text, "\t").encode(),
    "two spaces": lambda text: reindent(text, "  ").encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "newer syntax": lambda text: f"{text}\n\ndef first[T](xs: list[T]) -> T: ...\n".encode(),
}


@pytest.fixture
def clean(project):
    project.write({f"../clean/{name}": text for name, text in FILES.items()})
    assert project.outcomes("../clean") == {"Block": "native", "Net": "native"}
    return {name: content.decode() for name, content in project.files("../clean").items()}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_forms(project, clean, form):
    project.write({name: form(text) for name, text in FILES.items()})
    project.run(".")
    assert project.files() == {name: form(text) for name, text in clean.items()}


def test_an_absolute_path_with_spaces_and_accents_in_an_ascii_locale(project, clean):
    folder = "my modèles/src"
    project.write({f"{folder}/{name}": text for name, text in FILES.items()})
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "nnx_codemod", project.root / folder]
    subprocess.run(command, env={**os.environ, **locale}, check=True, capture_output=True)
    assert project.files(folder) == {name: text.encode() for name, text in clean.items()}


@pytest.mark.parametrize(
    "content, cause",
    [
        (BLOCK.encode("utf-16"), "UTF-16"),
        (BLOCK.encode("latin-1"), "line 5 is not valid utf-8"),
        (BLOCK + "x = " + "1+" * 10_000 + "1\n", "nested too deeply"),
    ],
    ids=["utf-16", "undeclared latin-1", "deep"],
)
def test_a_form_that_cannot_be_read_is_named_and_untouched(project, content, cause):
    project.write({"block.py": content})
    before = project.files()
    assert re.search(f"block.py: .*{cause}", project.run(".", status=2).stderr)
    assert project.files() == before


def test_a_notebook(project):
    imports, definition = BLOCK.strip().split("\n\n\n")
    sources = [f"%load_ext autoreload\n{imports}", definition, "%%time\nmodel = Block(3)\n!echo Block(3)"]
    cells = [
        {"cell_type": "code", "metadata": {"tags": ["a"]}, "outputs": [{"text": "Block"}], "source": source}
        for source in sources
    ]
    project.write({"demo.ipynb": json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, indent=1)})
    (entry,) = project.json(".")["classes"]
    assert (entry["outcome"], entry["cell"], entry["line"]) == ("native", 2, 1)

    after = json.loads(project.files()["demo.ipynb"])["cells"]
    first, second, third = (cell["source"] for cell in after)
    assert first.startswith("%load_ext autoreload\n") and "import NNXToLinen" in first
    assert second.startswith("class Block(nnx.Module):")
    assert third == "%%time\nmodel = NNXToLinen(Block, 3)\n!echo Block(3)"
    assert [{**cell, "source": source} for cell, source in zip(after, sources)] == cells
    project.run(".", "--check")


@pytest.mark.parametrize(
    "source, outcome, expected",
    [
        ("model = blocks.Block(3)", "native", "model = NNXToLinen(blocks.Block, 3)"),
        ("# model = blocks.Block(3)", "native", "# model = blocks.Block(3)"),
        ("model = build('blocks.Block')", "wrapped", "model = build('blocks.Block')"),
    ],
)
def test_a_notebook_is_read_as_code_and_not_as_a_configuration(project, source, outcome, expected):
    cells = [{"cell_type": "code", "metadata": {}, "source": text} for text in ("import blocks", source)]
    notebook = json.dumps({"cells": cells, "metadata": {}, "nbformat": 4})
    project.write({"blocks.py": BLOCK, "demo.ipynb": notebook})
    (entry,) = project.json(".")["classes"]
    assert entry["outcome"] == outcome
    assert json.loads(project.files()["demo.ipynb"])["cells"][1]["source"] == expected
