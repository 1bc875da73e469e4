import ast
import json

import pytest

from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.notebook import NotebookFile
from nnx_codemod.project.sources import SourceError

CELLS = [
    "%matplotlib inline\n!pip install flax \\\n    optax\npip install jax\nfiles = !ls 'it\nOLD = 1",
    "%%bash\necho OLD",
    "%%time\nx = (OLD\n  % 2)\ns = '''\n!not magic\n'''\n",
    "for i in x:\n    %timeit -n 3 f(OLD)\n    !echo OLD\nf?\nawait g()",
    "",
]


def notebook(sources, as_lines=True, **layout):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["# Café OLD"]}]
    for source in sources:
        output = {"output_type": "stream", "name": "stdout", "text": ['"source": ["OLD"]']}
        lines = source.splitlines(keepends=True) if as_lines else source
        cells.append({"cell_type": "code", "metadata": {"source": 1.0}, "outputs": [output], "source": lines})
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4}, **layout).encode()


@pytest.mark.parametrize(
    "layout",
    [
        {"indent": 1, "ensure_ascii": False},
        {"indent": 2},
        {"separators": (",", ":")},
        {"indent": 1, "as_lines": False},
    ],
)
def test_only_python_changes_and_every_other_byte_stays(layout):
    file = NotebookFile(notebook(CELLS, **layout))
    ast.parse(file.text)
    expected = [
        CELLS[0].replace("OLD = 1", "NEW = 1\nmore = 2"),
        CELLS[1],
        CELLS[2].replace("OLD", "NEW"),
        CELLS[3].replace("f(OLD)", "f(NEW)"),
        "",
    ]
    rewritten = file.text.replace("OLD = 1", "OLD = 1\nmore = 2").replace("OLD", "NEW")
    assert file.encode(rewritten) == notebook(expected, **layout)


def test_a_line_is_located_in_its_cell():
    file = NotebookFile(notebook(CELLS))
    assert file.locate(file.text.split("\n").index("x = (OLD") + 1) == (4, 2)


def test_text_before_the_first_cell_goes_into_the_first_python_cell():
    file = NotebookFile(notebook(["%%bash\nls", "%%time\nx = 1"], indent=1))
    assert file.encode("import a\n" + file.text) == notebook(
        ["%%bash\nls", "%%time\nimport a\nx = 1"], indent=1
    )


def test_a_rewrite_that_a_notebook_cannot_hold_is_refused():
    file = NotebookFile(notebook(CELLS))
    with pytest.raises(SourceError, match="no longer fits on one line"):
        file.encode(file.text.replace("f(OLD)", "f(\n        OLD\n    )"))
    with pytest.raises(SourceError, match="boundary of a cell"):
        file.encode(file.text.replace("# nnx-codemod cell 4\n", ""))


def test_a_syntax_error_names_the_cell(tree):
    path = tree({"a.ipynb": notebook(["x = 1", "y = 2\nz = = 3"])}) / "a.ipynb"
    sources = DiskSources(path)
    with pytest.raises(SourceError, match="cell 3, line 2: syntax error"):
        sources.parse(path, sources.text(path))


@pytest.mark.parametrize(
    "data, cause",
    [
        (b'{"cells": [', "not valid JSON"),
        (b'{"worksheets": []}', "format 4"),
        (b"[]", "format 4"),
        (b"\xff", "UTF-8"),
    ],
)
def test_a_damaged_notebook_is_refused(data, cause):
    with pytest.raises(SourceError, match=cause):
        NotebookFile(data)


def test_a_notebook_in_another_language_has_no_code():
    document = {**json.loads(notebook(["x <- 1"])), "metadata": {"kernelspec": {"language": "R"}}}
    assert NotebookFile(json.dumps(document).encode()).text == "\n"
