"""What one training step costs under each way that Flax offers to jit it, against Linen's `TrainState`.

The models are small on purpose: the forms differ only in the Python around the compiled step, which a large
model hides. Times are the process's CPU time, taken in interleaved rounds so that other load hits all alike.

    python benchmarks/jit_forms.py [--rounds N] [--donate]
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax
import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

WIDTH, HEADS, LAYERS, RATE = 32, 4, 4, 0.1
Step = Callable[[], jax.Array]


class LinenMLP(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.Dropout(RATE, deterministic=False)(nn.relu(nn.Dense(4 * WIDTH)(x)))
        return nn.Dense(WIDTH)(x)


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(RATE, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.dropout(nnx.relu(self.up(x))))


class LinenTransformer(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(LAYERS):
            x = x + nn.MultiHeadAttention(HEADS, dropout_rate=RATE, deterministic=False)(nn.LayerNorm()(x))
            x = x + LinenMLP()(nn.LayerNorm()(x))
        return x


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs):
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, dropout_rate=RATE, deterministic=False, decode=False, rngs=rngs
        )
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.mlp = MLP(rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def transformer(rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(*(Block(rngs) for _ in range(LAYERS)))


def linen_step(module: nn.Module, tx: optax.GradientTransformation, x: jax.Array, donate: bool) -> Step:
    def step(state: TrainState, x: jax.Array, key: jax.Array) -> tuple[TrainState, jax.Array]:
        rngs = {"dropout": jax.random.fold_in(key, state.step)}
        loss_fn = lambda params: jnp.mean(state.apply_fn({"params": params}, x, rngs=rngs) ** 2)  # noqa: E731
        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), loss

    key = jax.random.key(0)
    state = TrainState.create(apply_fn=module.apply, params=module.init(key, x)["params"], tx=tx)
    jitted = jax.jit(step, donate_argnums=(0,) if donate else ())

    def run() -> jax.Array:
        nonlocal state
        state, loss = jitted(state, x, key)
        return loss

    return run


def train_step(model: Any, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
    optimizer.update(model, grads)
    return loss


def in_place(**options: Any) -> Callable[..., Step]:
    def form(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, donate: bool) -> Step:
        jitted = nnx.jit(train_step, donate_argnums=(0, 1) if donate else (), **options)
        return lambda: jitted(model, optimizer, x)

    return form


def cached_partial(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, donate: bool) -> Step:
    bound = nnx.cached_partial(nnx.jit(train_step, donate_argnums=(0, 1) if donate else ()), model, optimizer)
    return lambda: bound(x)


def jit_partial(**options: Any) -> Callable[..., Step]:
    def form(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, donate: bool) -> Step:
        bound = nnx.jit_partial(
            train_step, model, optimizer, donate_argnums=(0,) if donate else (), **options
        )
        return lambda: bound(x)

    return form


def returned(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, donate: bool) -> Step:
    def step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array) -> tuple[Any, Any, jax.Array]:
        return model, optimizer, train_step(model, optimizer, x)

    jitted = jax.jit(step, donate_argnums=(0, 1) if donate else ())

    def run() -> jax.Array:
        nonlocal model, optimizer
        model, optimizer, loss = jitted(model, optimizer, x)
        return loss

    return run


def split_merge(pure: Callable[[Any], Any] = lambda state: state) -> Callable[..., Step]:
    def form(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array, donate: bool) -> Step:
        graphdef, state = nnx.split((model, optimizer))
        state = pure(state)

        def step(state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
            model, optimizer = nnx.merge(graphdef, state)
            loss = train_step(model, optimizer, x)
            return pure(nnx.state((model, optimizer))), loss

        jitted = jax.jit(step, donate_argnums=(0,) if donate else ())

        def run() -> jax.Array:
            nonlocal state
            state, loss = jitted(state, x)
            return loss

        return run

    return form


FORMS: dict[str, Callable[..., Step]] = {
    "nnx.jit": in_place(),
    "nnx.jit(graph_updates=False)": in_place(graph_updates=False),
    "nnx.jit(graph=False)": in_place(graph=False),
    "nnx.cached_partial": cached_partial,
    "nnx.jit_partial(graph_updates=False)": jit_partial(graph_updates=False),
    "nnx.jit_partial(graph=False)": jit_partial(graph=False),
    "jax.jit, model returned": returned,
    "jax.jit, split and merge": split_merge(),
    "jax.jit, split to plain dicts": split_merge(nnx.to_pure_dict),
}


def seconds(step: Step, calls: int) -> float:
    step().block_until_ready()  # compiles the first time, and refills the CPU's caches later
    start = time.process_time()
    for _ in range(calls):
        loss = step()
    loss.block_until_ready()
    return (time.process_time() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--donate", action="store_true", help="donate the state's buffers, in every form")
    options = parser.parse_args()
    print(f"flax {flax.__version__}, jax {jax.__version__}, {jax.devices()[0].device_kind}")

    x = jax.random.normal(jax.random.key(1), (4, 16, WIDTH))
    for name, module, build, tx, calls in (
        ("MLP, Adam", LinenMLP(), MLP, optax.adam(1e-3), 100),
        ("transformer, SGD", LinenTransformer(), transformer, optax.sgd(1e-3), 20),
        ("transformer, Adam", LinenTransformer(), transformer, optax.adam(1e-3), 20),
    ):
        steps = {"Linen": linen_step(module, tx, x, options.donate)}
        for form_name, form in FORMS.items():
            model = build(nnx.Rngs(0))
            steps[form_name] = form(model, nnx.Optimizer(model, tx, wrt=nnx.Param), x, options.donate)
        rounds = [
            {label: seconds(step, calls) for label, step in steps.items()} for _ in range(options.rounds)
        ]
        print(f"\n{name}: Linen takes {1e3 * statistics.median(r['Linen'] for r in rounds):.2f} ms")
        for label in FORMS:
            low, median, high = statistics.quantiles([r[label] / r["Linen"] for r in rounds])
            print(f"  {label:38} {median:5.2f}x  (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
