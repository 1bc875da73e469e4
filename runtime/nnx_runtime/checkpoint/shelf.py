"""Give classes back the migration data that `nnx-codemod finish` moved out of them."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from flax import nnx

from nnx_runtime.checkpoint.tree import CheckpointError

_SHELF = ".nnx-codemod/migration-data.json"


def restore_migration_data(folder: Path) -> None:
    """For every NNX class that is defined by now, from the nearest such file in or above `folder`."""
    root = next((place for place in (folder, *folder.parents) if (place / _SHELF).is_file()), None)
    if root is None:
        return
    try:
        document = json.loads((root / _SHELF).read_bytes())
        if document["format"] != 1:
            raise ValueError(f"format {document['format']!r} needs a later nnx-codemod")
        entries = [(*key.rsplit(":", 1), source) for key, source in document["classes"].items()]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{root / _SHELF}: cannot be read: {error}") from None
    for cls in _subclasses(nnx.Module):
        module = sys.modules.get(cls.__module__)
        home = Path(getattr(module, "__file__", None) or "/").resolve()
        is_own = home.is_relative_to(root.resolve()) and "site-packages" not in home.parts
        if not is_own or any(name.startswith("linen_") for name in vars(cls)):
            continue
        named = {
            path: source
            for path, name, source in entries
            if name == cls.__qualname__.replace(".<locals>", "")
        }
        here = home.relative_to(root.resolve()).as_posix()
        moved = [source for path, source in named.items() if not _defines(root / path, cls)]
        if source := named.get(here) or (len(moved) == 1 and moved[0]):
            data: dict[str, object] = {}
            exec(source, vars(module), data)  # it is the project's code, as much as the class is
            for name, value in data.items():
                setattr(cls, name, value)


def _defines(path: Path, cls: type) -> bool:
    """If not, the class may have moved from there."""
    return path.is_file() and f"class {cls.__name__}".encode() in path.read_bytes()


def _subclasses(cls: type) -> Iterator[type]:
    for heir in list[type](cls.__subclasses__()):
        yield heir
        yield from _subclasses(heir)
