"""A destination that appears whole or not at all."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnx_runtime.checkpoint.tree import CheckpointError


def check_destination(source: Path, destination: Path) -> None:
    if os.path.lexists(destination):
        raise CheckpointError(f"{destination}: already exists, and is never overwritten")
    if destination.resolve().is_relative_to(source.resolve()):
        raise CheckpointError(f"{destination}: lies inside the source, which is never modified")


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Give a path to write in place of `destination`. What is written beside that path moves with it."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".nnx-codemod-partial-", dir=destination.parent) as name:
            draft = Path(name, destination.name)
            yield draft
            for path in Path(name).rglob("*"):
                _flush(path)
            if os.path.lexists(destination):
                raise CheckpointError(f"{destination}: was created by something else in the meantime")
            for path in sorted(Path(name).iterdir(), key=lambda path: path == draft):
                path.replace(destination.with_name(path.name))
    except OSError as error:
        raise CheckpointError(f"{destination}: cannot be written: {error}") from error


def _flush(path: Path) -> None:
    """Without this, a power cut could keep the rename and lose the data."""
    if path.is_file() and not path.is_symlink():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
