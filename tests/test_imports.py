"""Imports point one way."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

#: A part of the codemod may import those on its own line and above.
LAYERS = [
    ("__init__", "project"),
    ("analysis", "rules"),
    ("emit",),
    ("report", "plan"),
    ("parallel",),
    ("convert",),
    ("callers",),
    ("finish",),
    ("verify",),
    ("cli",),
    ("__main__",),
]
#: Plain records, tables and text helpers, which count as the first layer.
SHARED = ("report.model", "report.codes", "project.linen_names", "emit.formatting", "emit.wrapping")
NUMERICAL = {"jax", "jaxlib", "flax", "numpy", "optax", "orbax", "nnx_runtime"}


def imports(folder):
    """Each module in the folder, with each dotted name that it imports, in functions too."""
    paths = sorted((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        module = ".".join(path.relative_to(ROOT / folder).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def layer(name):
    name = name.removeprefix("nnx_codemod.")
    if name.startswith(SHARED):
        return 0
    numbers = [number for number, parts in enumerate(LAYERS) if name.partition(".")[0] in parts]
    assert numbers, f"{name} needs a place in LAYERS"
    return numbers[0]


def test_no_part_imports_a_later_one():
    own = [(module, name) for module, name in imports("codemod") if name.startswith("nnx_codemod.")]
    assert [(module, name) for module, name in own if layer(name) > layer(module)] == []


def test_only_the_verifier_imports_jax():
    users = {module for module, name in imports("codemod") if name.partition(".")[0] in NUMERICAL}
    assert {module.split(".")[1] for module in users} == {"verify"}


def test_the_runtime_needs_none_of_the_codemod():
    packages = {name.partition(".")[0] for _, name in imports("runtime")}
    assert not packages & {"nnx_codemod", "libcst", "black", "click", "pathspec"}


def test_converting_does_not_load_jax():
    script = f"""
import sys
from nnx_codemod.cli import main
try:
    main([{str(ROOT / "samples/vae/linen")!r}, "--diff"])
finally:
    print("loaded:", sorted({NUMERICAL} & set(sys.modules)))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "+class VAE(nnx.Module):" in output and output.endswith("loaded: []\n")
