import ast
import sys

import pytest

from nnx_codemod.project import syntax
from nnx_codemod.project.sources import SourceError

NEWER = """\
type Pair[É] = tuple[É, É]
type Größe = int
def first[T: (int, str), *Ts](x: T, y=marker) -> T:
    try:
        return f"{names["a"]:>{width}}" + marker, t"{x}"
    except KeyError, ValueError:
        pass
class Box[
    T = int,
](marker): ...
class Bare[É]: size = marker
"""


def test_newer_syntax_parses_with_positions_that_hold():
    tree = syntax.parse(NEWER)
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assert [ast.get_source_segment(NEWER, node) for node in names if node.id == "marker"] == ["marker"] * 4
    assert {"Pair", "Größe", "names", "ValueError"} <= {node.id for node in names}
    assert [node.name for node in tree.body[2:]] == ["first", "Box", "Bare"]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="this Python parses it")
def test_newer_syntax_without_an_older_form_is_named():
    with pytest.raises(SourceError, match="line 2: syntax newer than Python 3.11"):
        syntax.parse('x = 1\ny = f"{"\\n".join(x)}"\n')


def test_a_broken_file_names_its_line_even_if_it_would_crash_libcst():
    with pytest.raises(SourceError, match="line 1: syntax error"):
        syntax.parse("print 'x'\ny = " + "(" * 150 + "-" * 20_000 + "1" + ")" * 150 + "\n")


@pytest.mark.parametrize(
    "text",
    [
        "x = " + "+".join("a" * 600),
        "x = " + "+".join("a" * 100_000),
        "x = " + "[" * 5000 + "]" * 5000,
        "x = a" + ".f()" * 400,
        "if a: pass\n" + "elif a: pass\n" * 600,
        "@a" + ".b" * 600 + "\ndef f(): pass",
    ],
    ids=["sum", "huge sum", "brackets", "chain", "elif", "decorator"],
)
def test_deep_nesting_is_refused(text):
    with pytest.raises(SourceError, match="nested too deeply"):
        syntax.parse(text + "\n")


def test_nesting_within_the_limit_is_accepted():
    assert isinstance(syntax.parse("x = " + "+".join("a" * 490) + "\n").body[0].value, ast.BinOp)
