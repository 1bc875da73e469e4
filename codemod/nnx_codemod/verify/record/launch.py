"""Runs the user's command with the recorder in it, and keeps what that saw."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnx_codemod.project.layout import STATE_FOLDER
from nnx_codemod.verify.cases import FILE, Case, merge, parse_case, read_recording, write_recording


class CannotStart(Exception):
    """The command is missing, or is no program."""


@dataclass(frozen=True)
class Recorded:
    status: int
    cases: list[Case]
    path: Path


def record(command: Sequence[str], root: Path, *, reset: bool = False) -> Recorded:
    """Add the cases of `command` to the recording in `root`."""
    path = root / STATE_FOLDER / FILE
    earlier = read_recording(path) if path.exists() and not reset else []
    with tempfile.TemporaryDirectory(prefix="nnx-codemod-") as spool:
        search = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, search)),
            "NNX_CODEMOD_ROOT": str(root),
            "NNX_CODEMOD_SPOOL": spool,
        }
        try:
            process = subprocess.Popen(command, env=environment)
        except OSError as error:
            raise CannotStart(error.strerror) from error
        status = _wait(process)
        cases = merge(_spooled(Path(spool)))
    if cases:
        write_recording(path, merge([*earlier, *cases]))
    return Recorded(status, cases, path)


def _wait(process: subprocess.Popen[bytes]) -> int:
    while process.returncode is None:
        # Ctrl-C reaches the command too. Stopping a long training run that way keeps its cases.
        with contextlib.suppress(KeyboardInterrupt):
            process.wait()
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _spooled(spool: Path) -> Iterator[Case]:
    for path in sorted(spool.iterdir()):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # A killed process leaves half a line.
                yield parse_case(json.loads(line))
