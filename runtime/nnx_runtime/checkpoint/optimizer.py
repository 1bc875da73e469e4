"""Optax state, as a `TrainState` saves it and as `nnx.state(optimizer)` lists it."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from flax import nnx

from nnx_runtime.checkpoint.checks import Problems
from nnx_runtime.checkpoint.mirrors import Mirror
from nnx_runtime.checkpoint.model import Model, flatten
from nnx_runtime.checkpoint.tree import (
    BOX,
    Empty,
    KeyPath,
    Names,
    Position,
    Style,
    Tree,
    names,
    starts_with,
    values,
)
from nnx_runtime.paths import WRAPPED_VARIABLES

OPT_STATE = "opt_state"


def state_root(path: KeyPath) -> KeyPath | None:
    """The start of `path` up to `opt_state`, if it lies in there."""
    return path[: path.index(OPT_STATE) + 1] if OPT_STATE in path else None


def unboxed(path: KeyPath) -> KeyPath:
    return path[:-1] if path[-1:] == (BOX,) else path


def check_optimizer(model: Model, tree: Tree, style: Style, present: Collection[Names]) -> None:
    """Compare a tree in the NNX layout with the optimizer, if one is known. `present` names the weights."""
    if model.optimizer is None:
        return
    absent = {style.spell(slot.nnx) for slot in model.slots if slot.nnx not in present}
    expected = {
        style.spell(unboxed(path)): np.shape(leaf)
        for path, leaf in flatten(model.optimizer.opt_state)
        if not isinstance(leaf, Empty)
    }
    problems = Problems()
    for root in {names(root) for path in tree if (root := state_root(path))}:
        found = {
            names(unboxed(path[len(root) :])): leaf.shape
            for path, leaf in values(tree).items()
            if starts_with(path, root)
        }
        for path, shape in found.items():
            if path in expected and shape != expected[path]:
                problems.add_shape(root + path, shape, expected[path])
            elif path not in expected and not (model.wrappers and WRAPPED_VARIABLES in path):
                problems.unexpected.append(root + path)
        for path in expected:
            if path not in found and not any(path[start:] in absent for start in range(len(path))):
                problems.missing.append(root + path)
    problems.raise_if_any("does not fit the optimizer")


def nnx_placeholders(optimizer: nnx.Optimizer) -> list[Names]:
    """Where `nnx.state(optimizer)` has a variable without a value, within `opt_state`."""
    state = nnx.state(optimizer.opt_state, graph=True)
    return [names(path) for path, leaf in flatten(state) if isinstance(leaf, Empty) and path]


def linen_placeholders(model: Model, root: KeyPath, tree: Tree, mirrors: list[Mirror], style: Style) -> Tree:
    """The states without values, which `nnx.state` leaves out and a `TrainState` has."""
    inside = [names(path[len(root) :]) for path in tree if path[: len(root)] == root]
    roots = [names(m.root[m.root.index(OPT_STATE) + 1 :]) for m in mirrors if state_root(m.root)]

    def is_outside_mirrors(path: Names) -> bool:
        return not any(starts_with(path, other) for other in roots)

    if model.optimizer is not None:
        empty = {
            names(path): leaf if style.boxed and leaf.kind != "NamedTuple" else style.placeholder
            for path, leaf in flatten(model.optimizer.opt_state)
            if isinstance(leaf, Empty) and is_outside_mirrors(names(path))
        }
    else:
        # The gaps in a chain show. What follows its last state with values does not.
        empty = {
            (*path[:depth], str(index)): style.placeholder
            for path in inside
            for depth, name in enumerate(path)
            if _is_index(name) and is_outside_mirrors(path[:depth])
            for index in range(int(name))
        }
    return {
        root + with_positions(path, style): leaf
        for path, leaf in empty.items()
        if not any(starts_with(other, path) for other in inside)
    }


def with_positions(path: KeyPath, style: Style) -> KeyPath:
    """Orbax tells a chain's tuple from a dict. `flax.serialization` makes dicts of both."""
    return tuple(Position(name) if style.boxed and _is_index(name) else name for name in names(path))


def _is_index(name: str) -> bool:
    return name.isdecimal() and len(name) <= 3
