import subprocess
import sys

import pytest
from click.shell_completion import ShellComplete

from nnx_codemod.cli import main
from nnx_codemod.report.codes import CODES

LIST_IMPORTS = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from nnx_codemod.cli import main
main()
"""


@pytest.mark.parametrize("args", [["--help"], ["--check", "--diff", "util.py"]], ids=["help", "hook"])
def test_quick_commands_load_neither_the_compiler_nor_its_libraries(project, args):
    project.write({"util.py": "import enum\nclass Kind(enum.Enum): ...\n"})
    result = subprocess.run(
        [sys.executable, "-c", LIST_IMPORTS, *args], capture_output=True, text=True, check=True
    )
    modules = set(result.stderr.split())
    assert "click" in modules
    assert not modules & {"jax", "libcst", "black", "pathspec", "nnx_codemod.pipeline.convert"}


def test_help_has_examples_and_lists_the_commands(project):
    text = project.run("--help").stdout
    assert "Examples:" in text and "\n  checkpoint " in text
    assert "nnx-codemod plan [OPTIONS] PATH..." in project.run("plan", "-h").stdout


@pytest.mark.parametrize(
    "args, incomplete, expected",
    [
        ([], "pl", [("plain", "plan")]),
        ([], "src/", [("file", "src/")]),
        (["."], "pl", [("file", "pl")]),
        ([], "--di", [("plain", "--diff")]),
        (["plan", "--format"], "m", [("plain", "markdown")]),
        (["explain"], "skipp", [("plain", "skipped")]),
    ],
)
def test_shell_completion(args, incomplete, expected):
    items = ShellComplete(main, {}, "nnx-codemod", "_COMPLETE").get_completions(args, incomplete)
    assert [(item.type, item.value) for item in items] == expected


@pytest.mark.parametrize(
    "args, message",
    [
        ("missing", "does not exist"),
        (". --out x --diff", "cannot be used with"),
        (". --only A --next", "give one of them"),
        (". --strict", "need --verify"),
        (". -", "cannot be used with other paths"),
        (". --diff --format sarif", "use --check"),
        ("explain skiped", "Did you mean skipped?"),
    ],
)
def test_misuse_is_explained(project, args, message):
    assert message in project.run(*args.split(), status=2).stderr


def test_explain(project):
    assert all(code in project.run("explain").stdout for code in CODES)
    assert CODES["skipped"].remedy in " ".join(project.run("explain", "skipped").stdout.split())
