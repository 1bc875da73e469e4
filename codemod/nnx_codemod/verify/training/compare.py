"""Runs the command in a scratch copy of each version, and finds the first step that differs."""

from __future__ import annotations

import json
import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnx_codemod.verify.results import VerificationError

Event = dict[str, Any]
#: A gradient this far below the largest is rounding, which Adam turns into steps of any sign.
_NOISE = 1e-5


@dataclass(frozen=True)
class Comparison:
    steps: int
    #: The first that differs, counted from 1, and how.
    step: int | None = None
    difference: str = ""


def compare_training(command: Sequence[str], root: Path, original: Path, tolerance: float) -> Comparison:
    old, new = _run(command, root, original), _run(command, root, root)
    if not old:
        raise VerificationError("the command took no step: it never called jax.grad or optax.apply_updates")
    noisy = _noisy(old)
    found = [next(_differences(kind, old, new, noisy, tolerance), None) for kind in ("loss", "weights")]
    steps = max(
        round(sum(1 / e["replicas"] for e in old if e["kind"] == kind)) for kind in ("loss", "weights")
    )
    return Comparison(steps, *min(filter(None, found), key=lambda pair: pair[0], default=(None, "")))


def _run(command: Sequence[str], root: Path, version: Path) -> list[Event]:
    """Both copies have the project's data. What the command writes there is thrown away."""

    def skipped(folder: str, names: list[str]) -> list[str]:
        is_tool = [n for n in names if n in (".git", "__pycache__") or Path(folder, n, "pyvenv.cfg").exists()]
        return is_tool + [n for n in names if n.endswith(".py") and not Path(folder).is_relative_to(version)]

    with tempfile.TemporaryDirectory(prefix="nnx-codemod-") as scratch:
        copy, log = Path(scratch, root.name).resolve(), Path(scratch, ".steps")
        log.mkdir()
        try:
            for source in dict.fromkeys((root, version)):
                shutil.copytree(
                    source,
                    copy,
                    ignore=skipped,
                    dirs_exist_ok=True,
                    copy_function=_copy,
                    ignore_dangling_symlinks=True,
                )
            search = [
                Path(__file__).parents[1] / "record" / "boot",
                copy,
                copy / "src",
                os.environ.get("PYTHONPATH"),
            ]
            settings = {"NNX_CODEMOD_STEPS": str(log), "NNX_CODEMOD_ROOT": str(root), "PYTHONHASHSEED": "0"}
            environment = (
                os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, search)))}
            )
            here = Path.cwd().resolve()
            folder = copy / here.relative_to(root) if here.is_relative_to(root) else copy
            # The interpreter may lie in the project's environment, which is not copied.
            program = (
                command[0]
                if (folder / command[0]).is_file()
                else os.path.abspath(shutil.which(command[0]) or command[0])
            )
            arguments = [argument.replace(f"{root}{os.sep}", f"{copy}{os.sep}") for argument in command[1:]]
            done = subprocess.run(
                [program, *arguments], cwd=folder, env=environment, stdout=2, stdin=subprocess.DEVNULL
            )
        except OSError as error:
            raise VerificationError(f"{command[0]} cannot be run: {error}") from None
        events = [
            json.loads(line) for path in sorted(log.iterdir()) for line in path.read_bytes().splitlines()
        ]
    if done.returncode:
        name = "the present version" if version is root else "the original"
        raise VerificationError(f"the command failed on {name}, with exit status {done.returncode}")
    if outside := [event["file"] for event in events if event["kind"] == "outside"]:
        raise VerificationError(
            f"the command imports {outside[0]} and not its copy; put that package on a relative PYTHONPATH"
        )
    return events


def _copy(source: str, destination: str) -> None:
    Path(destination).unlink(missing_ok=True)
    shutil.copy(source, destination)


def _noisy(events: Sequence[Event]) -> set[str]:
    """The weights that no gradient ever really moves, such as a bias before a batch norm."""
    shares: dict[str, float] = {}
    for event in (event for event in events if event["kind"] == "loss"):
        largest = max((norm for _, _, norm, _ in event["arrays"]), default=0) or 1
        shares |= {name: max(shares.get(name, 0), norm / largest) for name, _, norm, _ in event["arrays"]}
    return {name for name, share in shares.items() if 0 < share < _NOISE}


def _differences(
    kind: str, old: list[Event], new: list[Event], noisy: set[str], tolerance: float
) -> Iterator[tuple[int, str]]:
    left, count = [event for event in new if event["kind"] == kind], 0.0
    for event in (event for event in old if event["kind"] == kind):
        count += 1 / event["replicas"]
        # Devices report in any order.
        causes = [_difference(event, other, noisy, tolerance) for other in left[: 4 * event["replicas"] - 3]]
        if all(causes):
            yield math.ceil(count - 1e-9), causes[0] if causes else f"the original goes on, with its {kind}"
        del left[causes.index("")]
    if left:
        yield round(count) + 1, f"the present version goes on, with its {kind}"


def _difference(old: Event, new: Event, noisy: set[str], tolerance: float) -> str:
    if not math.isclose(old["loss"], new["loss"], rel_tol=tolerance, abs_tol=tolerance / 100):
        return f"the loss is {new['loss']:.7g}, and was {old['loss']:.7g}"
    left = list(new["arrays"]) if old["kind"] == "weights" else []
    # Names differ between the versions, so each array is paired with the nearest of its shape.
    for name, shape, norm, projection in sorted(old["arrays"], key=lambda a: a[0] in noisy) if left else ():
        gaps = [(abs(a[2] - norm) + abs(a[3] - projection), a) for a in left if a[1] == shape]
        if not gaps:
            return f"no weight takes the place of {name}, of shape {tuple(shape)}"
        gap, nearest = min(gaps)
        if not gap <= tolerance * (norm + 0.01) and name not in noisy:
            return f"{name} is updated differently; the nearest is {nearest[0]}, off by {gap / (norm + 0.01):.2g}"
        left.remove(nearest)
    return f"{left[0][0]} is a weight that the original lacks" if left else ""
