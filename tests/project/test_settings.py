import pytest

from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.outcomes import ClassId
from nnx_codemod.project.prefilter import may_define_linen
from nnx_codemod.project.sources import ProjectError, Style


@pytest.mark.parametrize(
    "name, settings, style",
    [
        ("pyproject.toml", "", Style()),
        ("pyproject.toml", "[tool.black]", Style(88, '"')),
        ("pyproject.toml", "[tool.black]\nline_length = 100\nskip-string-normalization = true", Style(100)),
        ("pyproject.toml", "[tool.pyink]\nline-length = 80\npyink-use-majority-quotes = true", Style(80)),
        ("pyproject.toml", "[tool.ruff]\nline-length = 120", Style(120)),
        ("ruff.toml", "[format]\nquote-style = 'single'", Style(88, "'")),
        ("pyproject.toml", "[tool.black]\n[tool.nnx-codemod]\nline-length = 70", Style(70, '"')),
        ("pyproject.toml", "[tool.black]\n[tool.nnx-codemod]\nquote-style = 'preserve'", Style(88)),
    ],
)
def test_style_follows_the_formatter(tree, name, settings, style):
    root = tree({name: settings, "pkg/a.py": ""})
    assert DiskSources(root).style(root / "pkg/a.py") == style


@pytest.mark.parametrize(
    "line, message",
    [
        ("excludes = []", "unknown key 'excludes'"),
        ("exclude = 'a'", "must be a list of patterns"),
        ("step-size = true", "must be a positive integer"),
        ("quote-style = ['single']", "must be one of"),
        ("step-size =", "not valid TOML"),
    ],
)
def test_bad_configuration_is_refused(tree, line, message):
    with pytest.raises(ProjectError, match=f"pyproject.toml.*{message}"):
        DiskSources(tree({"pyproject.toml": f"[tool.nnx-codemod]\n{line}\n"}))


def test_excluded_files_are_read_but_their_classes_are_skipped(tree):
    root = tree(
        {"pyproject.toml": "[tool.nnx-codemod]\nexclude = ['old/']", "a/old/m.py": "", "a/new.py": ""}
    )
    sources = DiskSources(root)
    assert [sources.is_skipped(ClassId(path, "A")) for path in sources.paths] == [False, True]


MARK = "# nnx-codemod: skip"


@pytest.mark.parametrize(
    "text, skipped",
    [
        (f"class A: ...  {MARK}\nclass B: ...", "A"),
        (f"class A: ...\n{MARK} (it is frozen)\n# more\n@wrap\nclass B: ...", "B"),
        (f"class A:\n  {MARK}\n  x = 1\nclass B: ...", "A"),
        (f"def f():\n  class C: ...  {MARK}\nclass B: ...", "f.C"),
        (f"{MARK}\n\nclass A: ...\nclass B: ...", "A B f.C"),
        (f"'''\n{MARK}\n'''\nclass A: x = 'é {MARK}'", ""),
    ],
)
def test_skip_markers(tree, text, skipped):
    path = tree({"m.py": text}) / "m.py"
    sources = DiskSources(path)
    assert [name for name in ("A", "B", "f.C") if sources.is_skipped(ClassId(path, name))] == skipped.split()


@pytest.mark.parametrize(
    "text, expected",
    [
        ("def f(): ...\nclass A: ...", False),
        (
            "import enum\nfrom torch import nn\nclass A(nn.Module): ...\nclass B(A, enum.Enum, dict): ...",
            False,
        ),
        ("from lib.bases import Plain as P\nclass A(\n    P,\n):\n    x = 1", False),
        ("from lib.bases import Linen\nclass A(Linen): ...", True),
        ("from lib.bases import Plain\nclass A(Plain.Inner): ...", True),
        ("from lib.bases import Plain, Linen\nif x:\n    Plain = Linen\nclass A(Plain): ...", True),
        ("import flax", True),
        ("from compat import nn\nclass A(nn.Module): ...", True),
        ("from .base import *\nclass A(Warning): ...", True),
        ("from types import Base\nclass A(Base): ...", True),
        ("import abc\ndef f(abc):\n  class A(abc): ...", True),
        ("class A(make_base()): ...", True),
    ],
)
def test_only_files_that_cannot_define_linen_are_passed_over(tree, text, expected):
    bases = "from .core import nn, Root\nclass Plain(Root): ...\nclass Linen(nn.Module): ..."
    core = "import flax.linen as nn\nclass Root(dict):\n    '''\nnot indented\n    '''"
    path = tree({"m.py": text, "types.py": "", "lib/bases.py": bases, "lib/core.py": core}) / "m.py"
    assert may_define_linen(DiskSources(path), path) is expected
