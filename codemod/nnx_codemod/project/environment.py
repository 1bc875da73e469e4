"""Where the project's Python would look for the packages that it imports."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from pathlib import Path

from nnx_codemod.project.sources import ProjectError


def search_path(root: Path, python: Path | None = None) -> tuple[Path, ...]:
    """Those of `python`, if given. Otherwise `PYTHONPATH`, the project's `.venv`, the active environment and our own."""
    if python:
        return _asked_of(python)
    homes: list[str | Path] = [
        root / ".venv",
        *filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))),
    ]
    folders: list[str | Path] = [
        *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)),
        *(
            folder
            for home in homes
            for pattern in ("lib/python3*/site-packages", "Lib/site-packages")
            for folder in sorted(Path(home).glob(pattern))
        ),
        *filter(None, sys.path),
    ]
    return tuple(dict.fromkeys(Path(folder).resolve() for folder in folders))


def _asked_of(python: Path) -> tuple[Path, ...]:
    # Without the current folder on its path, it cannot import the project's code in place of `json`.
    code = "import sys; sys.path = [p for p in sys.path if p]; import json; print(json.dumps(sys.path))"
    try:
        done = subprocess.run([python.absolute(), "-c", code], capture_output=True, check=True)
        return tuple(map(Path, json.loads(done.stdout.splitlines()[-1])))
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError) as error:
        raise ProjectError(f"{python} cannot be run as Python: {error}") from None
