"""What a direct user of a converted class would write by hand, read from its migration data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from flax import core, nnx

from nnx_codemod.verify.worker.original import Original
from nnx_runtime import LinenToNNX, NNXToLinen
from nnx_runtime.adapter import construction, sizes, solver
from nnx_runtime.adapter.store import Store
from nnx_runtime.migration_data import migration_data
from nnx_runtime.paths import Layout, show

#: A method's name, with its positional and keyword arguments.
Call = tuple[str, list[Any], dict[str, Any]]


def construct(
    cls: type, fields: dict[str, Any], calls: Sequence[Call], variables: Any, rngs: nnx.Rngs
) -> Any:
    """Call the constructor with the old fields, and the sizes that the calls or the Linen variables give."""
    known: dict[str, Any] = {}
    holder = NNXToLinen.of(cls)(**fields)  # It only holds the fields, and is never called.
    for method, args, kwargs in calls:
        given = sizes.from_call(holder, cls, method, getattr(cls, method), tuple(args), kwargs)
        known |= {name: size for name, size in given.items() if known.get(name) is None}
    if migration_data(cls).sizes.keys() - known.keys():
        known = dict(solver.Search(holder, Store(core.bind(variables)), known).solve().session.sizes)
    return construction.construct(cls, holder, known, rngs, lambda module: LinenToNNX(module, rngs))


def set_flags(model: nnx.Module, original: Original, *, initializing: bool) -> None:
    """Give each attribute in `linen_flags` the answer that the original's call gets from Linen."""
    for place in Layout(model).modules:
        for attribute, question in place.data.flags.items():
            match re.findall(r"[\w-]+", question.removeprefix("not ")):
                case ["is_initializing"]:
                    answer = initializing
                case ["has_rng", stream]:
                    answer = stream in original.streams or initializing and stream == "params"
                case ["is_mutable_collection", collection]:
                    answer = initializing or core.scope.in_filter(original.mutable, collection)
                case ["uses_collection", collection]:
                    answer = initializing or any(
                        path.startswith(f"{collection}/") for path in original.shapes
                    )
                case ["has_variable", collection, name]:
                    answer = (
                        not initializing and show(collection, (*place.linen_path, name)) in original.shapes
                    )
                case _:
                    raise ValueError(f"linen_flags cannot ask {question!r}")
            setattr(place.module, attribute, answer != question.startswith("not "))
