"""Finds the Linen original of a converted project, and the classes that have been converted since."""

from __future__ import annotations

import ast
import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from nnx_codemod.project.outcomes import ClassId
from nnx_codemod.verify.branches import classes
from nnx_codemod.verify.results import VerificationError
from nnx_codemod.verify.settings import Tree


@contextlib.contextmanager
def checked_out(revision: str, root: Path) -> Iterator[Path]:
    """A temporary copy of `root` as it was at a git revision. The repository is left as it is."""
    with tempfile.TemporaryDirectory(prefix="nnx-codemod-") as scratch:

        def git(*arguments: str, cwd: Path = root) -> str:
            environment = os.environ | {"GIT_INDEX_FILE": os.path.join(scratch, "index")}
            done = subprocess.run(
                ["git", *arguments], cwd=cwd, env=environment, capture_output=True, check=True
            )
            return os.fsdecode(done.stdout).strip()

        try:
            top = Path(git("rev-parse", "--show-toplevel")).resolve()
            git(
                "read-tree", git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{tree}}"), cwd=top
            )
            copy = Path(scratch, "tree", top.name).resolve()
            git("checkout-index", "--all", f"--prefix={copy}/", cwd=top)
        except (OSError, subprocess.CalledProcessError) as error:
            cause = os.fsdecode(getattr(error, "stderr", b"")).strip() or error
            raise VerificationError(
                f"{revision} is neither a folder nor a revision of {root}: {cause}"
            ) from None
        yield copy / root.relative_to(top)


def converted_classes(original: Tree, converted: Tree, files: Iterable[str]) -> list[ClassId]:
    """The classes of `files` that are NNX modules now and were not before, and Linen classes that are gone."""
    before: dict[tuple[str, str], ast.ClassDef] = {}
    after = dict(before)
    for file in files:
        existed = file.endswith(".py") and (original.root / file).is_file()
        if existed and original.source(file) != converted.source(file):
            before |= _classes(original, file)
            after |= _classes(converted, file)
    were_nnx, are_nnx = _nnx_classes(before), _nnx_classes(after)
    gone = {place for place, node in before.items() if place not in after and "Module" in _base_names(node)}
    changed = (are_nnx & before.keys() | gone) - were_nnx
    return sorted(ClassId(converted.root / file, name) for file, name in changed)


def _classes(tree: Tree, file: str) -> dict[tuple[str, str], ast.ClassDef]:
    try:
        return {(file, name): node for name, node in classes(ast.parse(tree.source(file)))}
    except (SyntaxError, ValueError, RecursionError) as error:
        raise VerificationError(f"{tree.root / file} cannot be parsed: {error}") from None


def _base_names(node: ast.ClassDef) -> set[str]:
    return {ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in node.bases}


def _nnx_classes(found: dict[tuple[str, str], ast.ClassDef]) -> set[tuple[str, str]]:
    def looks_like_nnx(node: ast.ClassDef) -> bool:
        # A Linen class has no `__init__` of its own, let alone one that takes `rngs`.
        constructors = [s for s in node.body if isinstance(s, ast.FunctionDef) and s.name == "__init__"]
        takes_rngs = any(
            isinstance(n, ast.arg) and n.arg == "rngs" for s in constructors for n in ast.walk(s)
        )
        by_base = any("nnx" in ast.unparse(base).split(".") for base in node.bases)
        return (
            by_base or bool(node.bases) and takes_rngs or bool(constructors) and "Module" in _base_names(node)
        )

    places = {place for place, node in found.items() if looks_like_nnx(node)}
    while True:
        names = {found[place].name for place in places}
        heirs = {place for place, node in found.items() if _base_names(node) & names} - places
        if not heirs:
            return places
        places |= heirs
