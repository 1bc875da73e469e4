"""What a training step costs on each rung of `callers`, as a ratio to the Linen original.

The model is small on purpose: the rungs differ only in the Python round the compiled step, which a large model
hides. Times are the process's CPU time, taken in interleaved rounds so that other load hits all alike.

    python benchmarks/training_step.py [--rounds N] [--keep DIR] [OTHER_TRAIN_PY ...]
"""

from __future__ import annotations

import argparse
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import flax
import jax
import optax

PROGRAM = """\
import jax
import optax
from flax import linen as nn
from flax.training.train_state import TrainState


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadAttention(4, dropout_rate=0.1, deterministic=False)(nn.LayerNorm()(x))
        y = nn.Dropout(0.1, deterministic=False)(nn.relu(nn.Dense(128)(nn.LayerNorm()(x))))
        return x + nn.Dense(32)(y)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            x = Block()(x)
        return x


@jax.jit
def step(state, x, key):
    rngs = {{"dropout": jax.random.fold_in(key, state.step)}}

    def loss_fn(params):
        return (state.apply_fn({{"params": params}}, x, rngs=rngs) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(x, key, tx):
    net = {net}
    params = net.init(key, x)["params"]
    state = TrainState.create(apply_fn=net.apply, params=params, tx=tx)
    while True:
        {step}
        yield loss
"""
_SIMPLE = "state, loss = step(state, x, key)"
#: What makes the program take each rung.
RUNGS = {
    "objects": {"net": "Transformer()", "step": _SIMPLE},
    "values": {"net": "Transformer()", "step": "new, loss = step(state, x, key)\n        state = new"},
    "functional": {"net": "[Transformer][0]()", "step": _SIMPLE},
}


def migrated(folder: Path, rung: str) -> Path:
    folder.mkdir(parents=True)
    (folder / "pyproject.toml").touch()
    (folder / "train.py").write_text(PROGRAM.format(**RUNGS[rung]))
    for command in ([], ["callers"], ["finish"]):
        tool = [sys.executable, "-m", "nnx_codemod", *command, str(folder), "--format", "json"]
        report = json.loads(subprocess.run(tool, check=True, capture_output=True).stdout)
        if any(flow["rung"] != rung for flow in report.get("flows", ())):
            sys.exit(f"the program for the rung `{rung}` took another")
    return folder / "train.py"


def seconds(run: Iterator[jax.Array], calls: int = 20) -> float:
    next(run).block_until_ready()  # compiles the first time, and refills the CPU's caches later
    start = time.process_time()
    for _ in range(calls):
        loss = next(run)
    loss.block_until_ready()
    return (time.process_time() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="more ports of the same program")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--keep", type=Path, help="a new folder for the programs")
    options = parser.parse_args()
    print(f"flax {flax.__version__}, jax {jax.__version__}, {jax.devices()[0].device_kind}")
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        files = {rung: migrated(root / rung, rung) for rung in RUNGS} | {
            str(path): path for path in options.others
        }
        (root / "linen.py").write_text(PROGRAM.format(**RUNGS["objects"]))
        sys.path.insert(0, str(root / "functional"))
        programs = {
            name: runpy.run_path(str(path)) for name, path in {"Linen": root / "linen.py", **files}.items()
        }
    x, key = jax.random.normal(jax.random.key(1), (4, 16, 32)), jax.random.key(0)
    for title, tx in (("SGD", optax.sgd(1e-3)), ("Adam", optax.adam(1e-3))):
        runs = {name: program["train"](x, key, tx) for name, program in programs.items()}
        rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(options.rounds + 1)][1:]
        print(f"\n{title}: Linen takes {1e3 * statistics.median(r['Linen'] for r in rounds):.2f} ms")
        for name in files:
            low, median, high = statistics.quantiles([r[name] / r["Linen"] for r in rounds])
            print(f"  {name:12} {median:5.2f}x  (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
