"""Convert a large Orbax checkpoint, and compare its peak memory and time with a plain Orbax restore and save.

    python benchmarks/checkpoint_memory.py [--layers 1024] [--directory DIR]

A layer is 4 MiB. The default needs 8 GiB of disk, and the plain restore as much memory. Exits with 1 if the
conversion takes more than 1.5 GB or changes an array.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

WIDTH = 1024
LIMIT = 1.5e9


def build_model(rngs: Any) -> Any:
    from flax import nnx

    class Deep(nnx.Module):
        def __init__(self, layers: int):
            self.linears = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(layers)])

        linen_names = {"linears[i]": "Dense_#"}

    return Deep(int(os.environ["BENCHMARK_LAYERS"]))


def layer(index: int) -> dict[str, Any]:
    import numpy as np

    random = np.random.default_rng(index)
    return {
        "kernel": random.standard_normal((WIDTH, WIDTH), np.float32),
        "bias": random.standard_normal(WIDTH, np.float32),
    }


def create(path: str) -> None:
    import jax
    import orbax.checkpoint as ocp

    params = {f"Dense_{i}": jax.device_put(layer(i)) for i in range(int(os.environ["BENCHMARK_LAYERS"]))}
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, {"params": params})


def restore_and_save(source: str, destination: str) -> None:
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(destination, checkpointer.restore(source))


def check(path: str) -> None:
    import numpy as np
    import orbax.checkpoint as ocp

    linears = ocp.StandardCheckpointer().restore(path)["linears"]
    for index in range(int(os.environ["BENCHMARK_LAYERS"])):
        for name, expected in layer(index).items():
            if not np.array_equal(linears[str(index)][name]["value"], expected):
                sys.exit(f"The {name} of layer {index} has changed.")


def measure(code: str, *arguments: object) -> tuple[float, float, int]:
    """Wall time, CPU time and peak resident bytes. Each step has its own process, and this one stays small."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)], cwd=Path(__file__).parent)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(1)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def step(name: str, *arguments: object) -> tuple[float, float, int]:
    return measure(f"import sys, checkpoint_memory; checkpoint_memory.{name}(*sys.argv[1:])", *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=1024)
    parser.add_argument("--directory", help="where the files go; they are removed afterwards")
    options = parser.parse_args()
    os.environ.update(BENCHMARK_LAYERS=str(options.layers), JAX_PLATFORMS="cpu")
    with tempfile.TemporaryDirectory(dir=options.directory) as name:
        source, destination = Path(name, "linen").resolve(), Path(name, "out").resolve()
        step("create", source)
        plain = step("restore_and_save", source, destination)
        shutil.rmtree(destination)
        command = "checkpoint", source, destination, "--model", "checkpoint_memory:build_model"
        ours = measure("from nnx_codemod.cli import main; main()", *command)
        step("check", destination)
        before, after = (sum(file.stat().st_size for file in x.rglob("*")) for x in (source, destination))
    print(f"{options.layers * (WIDTH + 1) * WIDTH * 4 / 1e9:.2f} GB in {2 * options.layers} arrays")
    for label, (wall, cpu, peak) in (("Orbax restore and save", plain), ("nnx-codemod checkpoint", ours)):
        print(f"{label}: {peak / 1e9:.2f} GB peak, {wall:.1f} s, {cpu:.1f} s of CPU")
    print(
        f"Ratios: memory {ours[2] / plain[2]:.2f}, time {ours[0] / plain[0]:.2f}, CPU {ours[1] / plain[1]:.2f}"
    )
    print(f"On disk: {before / 1e9:.2f} GB before, {after / 1e9:.2f} GB after")
    sys.exit(ours[2] > LIMIT)


if __name__ == "__main__":
    main()
