"""Convert a checkpoint on disk: read its outline, rename and check all of it, and only then write."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from nnx_runtime.checkpoint.checks import check_nothing_stays_random
from nnx_runtime.checkpoint.conversion import Conversion
from nnx_runtime.checkpoint.files import open_file
from nnx_runtime.checkpoint.model import Model
from nnx_runtime.checkpoint.orbax_directory import OrbaxDirectory
from nnx_runtime.checkpoint.record import read_record, write_record
from nnx_runtime.checkpoint.sources import Advance, Snapshot, Source
from nnx_runtime.checkpoint.staging import staged
from nnx_runtime.checkpoint.to_linen import to_linen
from nnx_runtime.checkpoint.to_nnx import to_nnx
from nnx_runtime.checkpoint.tree import CheckpointError, Style, Tree, check_paths, values

Direction = Callable[[Model, Tree, Style], Conversion]
_DIRECTIONS: dict[str, tuple[Direction, Direction]] = {"nnx": (to_nnx, to_linen), "linen": (to_linen, to_nnx)}


@dataclass
class Summary:
    arrays: int
    notes: list[str]


def open_source(path: Path) -> Source:
    if not path.exists():
        raise CheckpointError(f"{path}: no such file or directory")
    if not (path.is_dir() or path.is_file()):
        raise CheckpointError(f"{path}: neither a file nor a directory")
    return OrbaxDirectory(path) if path.is_dir() else open_file(path)


def convert(
    source: Source, destination: Path, model: Model, layout: str, advance: Advance = lambda size: None
) -> Summary:
    converted, notes, done = [], list(source.notes), []
    for snapshot in source.snapshots:
        record = source.record_path(snapshot, source.path)
        recorded = None
        if layout == "linen" and record.exists() and not (recorded := _as_recorded(model, snapshot, record)):
            notes.append(f"{record} describes another tree, and was ignored")
        result, remarks = recorded or _renamed(model, snapshot, layout)
        if result is snapshot:  # a run that went on after the switch holds steps of both layouts
            done.append(snapshot)
        converted.append(result)
        notes += remarks
    if done and len(done) == len(converted):
        raise CheckpointError(f"{done[0].path}: is in the {layout} layout already")
    with staged(destination) as draft:
        source.write(draft, converted, advance)
        for old, new in zip(source.snapshots, converted):
            if layout == "nnx" and new is not old:
                write_record(source.record_path(old, draft), old, new.tree)
    return Summary(sum(len(values(snapshot.tree)) for snapshot in converted), list(dict.fromkeys(notes)))


def _renamed(model: Model, snapshot: Snapshot, layout: str) -> tuple[Snapshot, list[str]]:
    forward, backward = _DIRECTIONS[layout]
    try:
        check_paths(snapshot.tree)
        if not values(snapshot.tree):
            raise CheckpointError("holds no arrays")
        conversion = forward(model, snapshot.tree, snapshot.style)
        if layout == "nnx":
            check_nothing_stays_random(model, list(conversion.roots))
    except CheckpointError as error:
        if values(snapshot.tree) and _attempt(backward, model, snapshot):
            return snapshot, [f"{snapshot.path} is in the {layout} layout already, and was copied"]
        raise CheckpointError(f"{snapshot.path}: {error}") from error
    return replace(snapshot, tree=conversion.tree), conversion.notes


def _as_recorded(model: Model, snapshot: Snapshot, record: Path) -> tuple[Snapshot, list[str]] | None:
    """A record counts only if converting what it describes gives this very checkpoint."""
    linen = read_record(record, snapshot)
    again = linen and _attempt(to_nnx, model, linen)
    return (linen, []) if linen and again and values(again.tree) == values(snapshot.tree) else None


def _attempt(direction: Direction, model: Model, snapshot: Snapshot) -> Conversion | None:
    try:
        check_paths(snapshot.tree)
        return direction(model, snapshot.tree, snapshot.style)
    except CheckpointError:
        return None
