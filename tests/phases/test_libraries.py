"""What is read from the source of installed packages."""

import sys

import pytest

from nnx_codemod.discover.libraries import Kind, Libraries
from nnx_codemod.project.environment import search_path
from nnx_codemod.project.sources import ProjectError

FILES = {
    "shapes/__init__.py": "raise SystemExit('imported')\nfrom shapes.maths import *\nfrom shapes import layers\n",
    "shapes/maths.py": """
import jax.numpy as jnp
import shapes
from flax import linen as nn
import bridge

def norm(x): return nn.relu(jnp.abs(x))
def twice(x): return shapes.norm(shapes.norm(x))
def project(x): return shapes.layers.Block()(x)
def indirect(x): return bridge.apply(x)
class Box:
    def run(self, x): return project(x)
""",
    "shapes/layers.py": "import flax.linen as nn\nclass Block(nn.Module): pass\n",
    "bridge.py": "from shapes.maths import project\ndef apply(x): return project(x)\n",
}


@pytest.fixture
def site(tmp_path):
    folder = tmp_path / ".venv/lib/python3.11/site-packages"
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    "name, kind",
    {
        "shapes.norm": Kind.PLAIN,
        "shapes.twice": Kind.PLAIN,
        "shapes.layers.Block": Kind.LINEN_CLASS,
        "shapes.project": Kind.MAY_BUILD_LAYERS,
        "shapes.indirect": Kind.MAY_BUILD_LAYERS,
        "shapes.Box.run": Kind.MAY_BUILD_LAYERS,
        "shapes.made_at_run_time": Kind.MAY_BUILD_LAYERS,
        "bridge.apply": Kind.MAY_BUILD_LAYERS,
        "absent.function": Kind.NOT_INSTALLED,
    }.items(),
)
def test_a_name_is_judged_by_all_that_it_reaches(site, tmp_path, name, kind):
    assert Libraries(search_path(tmp_path)).kind(name) is kind


def test_pythonpath_comes_first(site, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "vendored"))
    assert search_path(tmp_path)[:2] == (tmp_path / "vendored", site)


def test_a_given_python_is_asked_and_runs_nothing_of_the_project(site, tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    found = search_path(tmp_path, type(tmp_path)(sys.executable))
    assert site not in found and any((folder / "flax").is_dir() for folder in found)


def test_a_file_that_is_no_python_is_an_error(site, tmp_path):
    with pytest.raises(ProjectError, match="bridge.py cannot be run as Python"):
        search_path(tmp_path, site / "bridge.py")
