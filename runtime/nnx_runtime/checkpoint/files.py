"""The single-file formats: `flax.serialization` msgpack, flat `.npz` and safetensors."""

from __future__ import annotations

import json
import math
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from flax import serialization

from nnx_runtime.checkpoint.sources import Advance, Snapshot, Source, reading
from nnx_runtime.checkpoint.tree import CheckpointError, Stored, Style, Tree, names, nest, outline, walk

_BLOCK = 16 << 20
_PICKLED = "holds pickled data, which is never loaded. Save it as msgpack, .npz, safetensors or with Orbax"


def open_file(path: Path) -> Source:
    """Recognise a file by its first bytes; its name says nothing."""
    with reading(path, "a checkpoint"), path.open("rb") as file:
        head = file.read(9)
    if not head:
        raise CheckpointError(f"{path}: the file is empty")
    if head[4:] == b"\0\0\0\0{":  # a header's length of under 4 GiB, then its JSON
        return SafetensorsFile(path)
    if head.startswith(b"PK"):
        return NpzFile(path)
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise CheckpointError(f"{path}: {_PICKLED}")
    if not head.startswith(b"\x93NUMPY") and (0x81 <= head[0] <= 0x9F or 0xDC <= head[0] <= 0xDF):
        return MsgpackFile(path)  # a map or a list that is not empty
    raise CheckpointError(f"{path}: not a checkpoint in a known format (Orbax, msgpack, .npz, safetensors)")


class _File:
    snapshots: Sequence[Snapshot]

    def __init__(self, path: Path, tree: Tree, style: Style, size: int):
        self.path = path
        self.snapshots = [Snapshot(path, tree, style)]
        self.size = size
        self.notes: list[str] = []

    def record_path(self, snapshot: Snapshot, root: Path) -> Path:
        # The name goes last: Flax takes every file that starts with `checkpoint_` for a step.
        return root.with_name(f"linen_layout.{root.name}.json")


class MsgpackFile(_File):
    def __init__(self, path: Path):
        with reading(path, "a flax.serialization file"):
            self._data = dict(walk(serialization.msgpack_restore(path.read_bytes())))
            if not all(isinstance(key, str | int) for keys in self._data for key in keys):
                raise ValueError("a key is neither text nor an integer")
        super().__init__(path, outline(self._data), Style(), path.stat().st_size)

    def write(self, destination: Path, snapshots: Sequence[Snapshot], advance: Advance) -> None:
        # Working in place is what keeps the order of keys.
        nested = nest(snapshots[0].tree, self._data)
        destination.write_bytes(serialization.msgpack_serialize(nested, in_place=True))
        advance(self.size)


class _FlatFile(_File):
    """Arrays under joined paths. They are copied as bytes, so every dtype survives."""

    what: str

    def __init__(self, path: Path, shapes: Mapping[str, tuple[int, ...]], separators: str, size: int):
        separator = max(separators, key=lambda mark: sum(mark in key for key in shapes))
        tree: Tree = {tuple(key.split(separator)): Stored((key,), shape) for key, shape in shapes.items()}
        super().__init__(path, tree, Style(separator=separator), size)

    def _renamed(self, snapshot: Snapshot) -> Iterable[tuple[str, str]]:
        """Each array's key in the source and in the destination."""
        assert snapshot.style.separator is not None
        for path, leaf in snapshot.tree.items():
            if isinstance(leaf, Stored):
                yield str(leaf.origin[0]), snapshot.style.separator.join(names(path))

    def _blocks(self, file: IO[bytes], size: int) -> Iterator[bytes]:
        while size:
            with reading(self.path, self.what):
                block = file.read(min(size, _BLOCK))
                if not block:
                    raise ValueError("the data ends early")
            size -= len(block)
            yield block


class NpzFile(_FlatFile):
    what = "an .npz file"

    def __init__(self, path: Path):
        with reading(path, self.what), zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            shapes = {m.filename.removesuffix(".npy"): self._shape(path, archive, m) for m in members}
            if len(shapes) != len(members):
                raise ValueError("a name occurs twice")
        super().__init__(path, shapes, "/.", sum(member.file_size for member in members))

    @staticmethod
    def _shape(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
        if member.filename.endswith(".pkl"):
            raise CheckpointError(f"{path}: {_PICKLED}")
        if not member.filename.endswith(".npy"):
            raise ValueError(f"{member.filename!r} is not an array")
        with archive.open(member) as file:
            major, _ = np.lib.format.read_magic(file)
            read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
            if dtype.hasobject:
                raise CheckpointError(f"{path}: {member.filename!r} {_PICKLED}")
            if file.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
                raise ValueError(f"{member.filename!r} is not as long as its shape says")
        return shape

    def write(self, destination: Path, snapshots: Sequence[Snapshot], advance: Advance) -> None:
        with zipfile.ZipFile(self.path) as source, zipfile.ZipFile(destination, "w") as target:
            for old, new in self._renamed(snapshots[0]):
                member = source.getinfo(f"{old}.npy")
                entry = zipfile.ZipInfo(f"{new}.npy")
                entry.compress_type = member.compress_type
                with source.open(member) as file, target.open(entry, "w", force_zip64=True) as out:
                    for block in self._blocks(file, member.file_size):
                        advance(out.write(block))


class SafetensorsFile(_FlatFile):
    """Read without the `safetensors` package, which Flax does not bring and which cannot write piecewise."""

    what = "a safetensors file"

    def __init__(self, path: Path):
        with reading(path, self.what), path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            self._start = 8 + length
            size = path.stat().st_size - self._start
            if size < 0:
                raise ValueError("the header ends early")
            self._entries = json.loads(file.read(length))
            self._metadata = self._entries.pop("__metadata__", None)
            self._check_extents(size)
        shapes = {key: tuple(entry["shape"]) for key, entry in self._entries.items()}
        super().__init__(path, shapes, "./", size)

    def _check_extents(self, size: int) -> None:
        end = 0
        for key, entry in sorted(self._entries.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = entry["data_offsets"]
            if not all(type(n) is int and n >= 0 for n in (start, stop, *entry["shape"])):
                raise ValueError(f"{key!r} has no valid shape or place")
            if start != end or 8 * (stop - start) != _bits(entry["dtype"]) * math.prod(entry["shape"]):
                raise ValueError(f"the place of {key!r} does not agree with its shape")
            end = stop
        if end != size:
            raise ValueError(f"the header promises {end} bytes of data, and there are {size}")

    def write(self, destination: Path, snapshots: Sequence[Snapshot], advance: Advance) -> None:
        header: dict[str, Any] = {} if self._metadata is None else {"__metadata__": self._metadata}
        extents = []
        end = 0
        # The source's order of data is what aligns each array to its dtype.
        for old, new in sorted(
            self._renamed(snapshots[0]), key=lambda k: self._entries[k[0]]["data_offsets"]
        ):
            start, stop = self._entries[old]["data_offsets"]
            header[new] = self._entries[old] | {"data_offsets": [end, end + stop - start]}
            extents.append((start, stop - start))
            end += stop - start
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        with self.path.open("rb") as file, destination.open("wb") as out:
            out.write(struct.pack("<Q", len(text)) + text)
            for start, size in extents:
                file.seek(self._start + start)
                for block in self._blocks(file, size):
                    advance(out.write(block))


def _bits(dtype: str) -> int:
    """The width in a dtype's name: `BF16`, `F8_E4M3`."""
    return 8 if dtype == "BOOL" else int(dtype.split("_")[0].lstrip("BCFIU"))
