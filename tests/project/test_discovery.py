import subprocess

import pytest

from nnx_codemod.project import disk
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.sources import ProjectError, SourceError


def empty(*names):
    return dict.fromkeys(names, "")


def listed(sources):
    return [path.relative_to(sources.root).as_posix() for path in sources.paths]


@pytest.mark.parametrize("marker", ["pyproject.toml", "setup.cfg", ".git/HEAD"])
def test_a_subfolder_is_converted_within_its_project(tree, marker):
    root = tree(empty(marker, "src/pkg/a.py", "tests/test_a.py", "demo.ipynb"))
    sources = DiskSources(root / "src")
    assert listed(sources) == ["demo.ipynb", "src/pkg/a.py", "tests/test_a.py"]
    assert sources.targets == {root / "src/pkg/a.py"}
    assert DiskSources(root).targets is None


def test_without_a_marker_the_root_is_just_outside_the_packages(tree):
    root = tree(
        empty("x/pkg/__init__.py", "x/pkg/setup.py", "x/pkg/sub/__init__.py", "x/train.py", "other.py")
    )
    assert DiskSources(root / "x/pkg/sub").root == root / "x"


def test_a_repository_in_the_home_folder_is_no_project(tree, monkeypatch):
    home = tree(
        {**empty(".git/HEAD", "a/m.py", "b/m.py", "pkg/__init__.py", "m.py", "n.py"), ".gitignore": "*"}
    )
    monkeypatch.setenv("HOME", str(home))
    assert DiskSources(home / "a").paths == [home / "a/m.py"]
    assert DiskSources(home / "pkg").paths == [home / "pkg/__init__.py"]
    assert DiskSources(home / "m.py").paths == [home / "m.py", home / "n.py"]


def test_environments_and_build_output_are_not_walked(tree):
    foreign = ["e/pyvenv.cfg", "e/a.py", "c/conda-meta/x", "c/a.py", "l/site-packages/a.py", "build/lib/a.py"]
    root = tree(
        empty("pyproject.toml", "env/cartpole.py", "pkg/build/a.py", ".ipynb_checkpoints/a.ipynb", *foreign)
    )
    assert listed(DiskSources(root)) == ["env/cartpole.py", "pkg/build/a.py"]


def test_an_installed_package_can_be_named_without_its_neighbours(tree):
    root = tree(empty("pyproject.toml", "site-packages/a/__init__.py", "site-packages/b/__init__.py"))
    assert listed(DiskSources(root / "site-packages/a")) == ["a/__init__.py"]


def test_gitignore_holds_unless_the_path_is_named(tree):
    ignores = {".gitignore": "scratch/\n*_gen.py\n!\n", "p/sub/.gitignore": "!keep_gen.py\n"}
    names = ["p/a.py", "p/a_gen.py", "p/sub/keep_gen.py", "p/scratch/b.py"]
    root = tree({**ignores, **empty(".git/HEAD", "p/pyproject.toml", *names)}) / "p"
    assert listed(DiskSources(root)) == ["a.py", "sub/keep_gen.py"]
    assert DiskSources(root / "scratch").targets == {root / "scratch/b.py"}
    assert DiskSources(root / "a_gen.py").targets == {root / "a_gen.py"}


def test_a_committed_file_counts_although_it_is_ignored(tree):
    root = tree({".gitignore": "models/\n", **empty("models/net.py", "models/junk.py")})
    subprocess.run("git init -q && git add -f models/net.py", shell=True, cwd=root, check=True)
    assert listed(DiskSources(root)) == ["models/net.py"]


def test_paths_of_several_projects_need_one_that_holds_them(tree):
    root = tree(empty("a/pyproject.toml", "b/pyproject.toml", "c/x.py", "d/x.py"))
    with pytest.raises(ProjectError, match="separate projects"):
        DiskSources(root / "a", root / "b")
    assert DiskSources(root / "a", root / "b", root=root).root == root
    assert listed(DiskSources(root / "c", root / "d")) == ["c/x.py", "d/x.py"]
    tree(empty(".git/HEAD"))
    assert DiskSources(root / "a", root / "b").root == root


def test_links_are_one_file_and_those_that_lead_outside_are_protected(tree):
    top = tree({"p/pyproject.toml": "", "p/real.py": "x = 1\n", "outside.py": "x = 1\n", "data/a.py": ""})
    root = top / "p"
    for name, target in {
        "link.py": "real.py",
        "out.py": "../outside.py",
        "loop": ".",
        "data": "../data",
    }.items():
        (root / name).symlink_to(target)
    (root / "dangling.py").symlink_to("nowhere")
    sources = DiskSources(root / "link.py")
    assert listed(sources) == ["link.py", "out.py", "real.py"]
    assert sources.targets == {root / "link.py", root / "real.py"}
    assert [change.path for change in sources.changes(dict.fromkeys(sources.targets, "y\n"))] == [
        root / "real.py"
    ]
    with pytest.raises(ProjectError, match="different changes"):
        sources.changes({root / "link.py": "y\n", root / "real.py": "z\n"})
    with pytest.raises(ProjectError, match="outside the project"):
        sources.changes({root / "out.py": "y\n"})


@pytest.mark.parametrize("limit", ["MAX_CODE_BYTES", "MAX_FILE_BYTES"])
def test_a_file_over_the_limit_is_refused(tree, monkeypatch, limit):
    monkeypatch.setattr(disk, limit, 2**20)
    path = tree({"big.py": "#" * 2**20 + "\n"}) / "big.py"
    with pytest.raises(SourceError, match="limit of 1 MiB"):
        DiskSources(path).text(path)
