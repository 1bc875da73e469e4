"""The two functions that a file gains when its flow saves or restores."""

from __future__ import annotations

import re
from collections.abc import Callable

#: Marks the handler that `finish` removes.
LINEN_LAYOUT_COMMENT = "# saved by Linen; `nnx-codemod finish` removes this"

_WEIGHTS = "<flax.nnx.to_pure_dict>(<flax.nnx.state>(model, {}))"
_PARAMS = _WEIGHTS.format("<flax.nnx.Param>")
_ALL = _WEIGHTS.format("(<flax.nnx.Param>, <flax.nnx.BatchStat>)")
_FROM_PARAMS = "<nnx_runtime.load_linen_variables>(model, {{**<nnx_runtime.to_linen_variables>(model), {}}})"

#: For each kind of value that was saved: the tree that is saved now, and how Linen's is loaded.
_LAYOUTS = {
    "state": (
        f'{{"model": {_ALL}, "optimizer": <flax.nnx.to_pure_dict>(<flax.nnx.state>(optimizer))}}',
        "<nnx_runtime.checkpoint.load_train_state>(model, optimizer, saved)",
    ),
    "variables": (_ALL, "<nnx_runtime.load_linen_variables>(model, saved)"),
    "wrapped_params": (_PARAMS, _FROM_PARAMS.format("**saved")),
    "params": (_PARAMS, _FROM_PARAMS.format('"params": saved')),
}
#: The depth and text of each line.
Lines = list[tuple[int, str]]


def tree_function(name: str, layout: str) -> Lines:
    return [
        (0, f"def {name}({_objects(layout)}):"),
        (1, '"""What a checkpoint holds, as plain dicts of arrays."""'),
        (1, f"return {_LAYOUTS[layout][0]}"),
    ]


def load_function(name: str, tree_name: str, layout: str, readers: set[str]) -> Lines:
    objects = _objects(layout)
    updates = [f'{role}, saved["{role}"]' for role in ("model", "optimizer")]
    arrays = [
        (1, '# In a converted Orbax checkpoint, each array is inside {"value": ...}.'),
        (1, "saved = <jax.tree.map>(lambda _, leaf: <jax.tree.leaves>(leaf)[0], tree, saved)"),
    ]
    return [
        (0, f"def {name}({objects}, saved):"),
        (1, '"""Loads a checkpoint in place."""'),
        *([(1, "if saved is None:  # there is none yet"), (2, "return")] if "checkpoints" in readers else []),
        (1, f"tree = {tree_name}({objects})"),
        (1, "try:"),
        (2, "saved = <flax.serialization.from_state_dict>(tree, saved)"),
        (1, f"except ValueError:  {LINEN_LAYOUT_COMMENT}"),
        (2, f"return {_LAYOUTS[layout][1]}"),
        *(arrays if readers != {"bytes"} else []),
        (1, "saved = <jax.device_put>(saved)"),
        *((1, f"<flax.nnx.update>({pair})") for pair in (updates if layout == "state" else ["model, saved"])),
    ]


def _objects(layout: str) -> str:
    return "model, optimizer" if layout == "state" else "model"


def spelled(line: str, spell: Callable[[str], str], string: Callable[[str], str]) -> str:
    line = line if line.startswith('"""') else re.sub(r'"(\w+)"', lambda match: string(match[1]), line)
    return re.sub(r"<([\w.]+)>", lambda match: spell(match[1]), line)
