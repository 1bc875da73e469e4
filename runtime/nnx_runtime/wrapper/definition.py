"""A Linen module as a static attribute of its wrapper."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """JAX compares static values to find a compiled function, and Linen's `==` raises if a field holds an array."""

    module: nn.Module
    #: The fields whose values the wrapper holds as data.
    traced: frozenset[str] = frozenset()

    def __hash__(self) -> int:
        return hash(type(self.module))

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, Definition) and self.traced == other.traced
        return is_alike and _are_same(self.module, other.module, self.traced)  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return repr(self.module)


def _are_same(first: Any, second: Any, ignored: frozenset[str] = frozenset()) -> bool:
    if first is second:
        return True
    if type(first) is not type(second) or isinstance(first, jax.core.Tracer):
        return False
    if isinstance(first, (np.ndarray, jax.Array)):
        with jax.ensure_compile_time_eval():
            return (first.shape, first.dtype) == (second.shape, second.dtype) and bool(
                (first == second).all()
            )
    if isinstance(first, Mapping):
        return _are_same(list(first.items()), list(second.items()))
    if isinstance(first, (list, tuple)):
        return len(first) == len(second) and all(map(_are_same, first, second))
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = {field.name for field in dataclasses.fields(first)} - ignored
        return all(_are_same(getattr(first, name, None), getattr(second, name, None)) for name in names)
    return bool(first == second)
