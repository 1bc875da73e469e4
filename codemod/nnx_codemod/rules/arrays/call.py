"""What a shape rule is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nnx_codemod.analysis.geometry import Geometry
from nnx_codemod.analysis.symbols import Value


@dataclass(frozen=True)
class Call:
    """One call of a library function. For an array's method, the array is the first argument."""

    args: Sequence[Value]
    keywords: Mapping[str, Value]
    geometry: Geometry
    #: Calls a function value, as `lax.cond` or `jax.tree.map` would.
    invoke: Callable[[Value, Sequence[Value]], Value]

    def get(self, position: int, *names: str) -> Value | None:
        if 0 <= position < len(self.args):
            return self.args[position]
        return next((self.keywords[name] for name in names if name in self.keywords), None)


#: Returns what is known of the result, or `None` for nothing.
Rule = Callable[[Call], Value | None]
