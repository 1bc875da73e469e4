"""The value of a variable for which there are no weights."""

import dataclasses
from typing import Any, NoReturn

import jax


class MissingWeightError(LookupError):
    """A layer was called, but it has no weights."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Absent:
    """Holds no arrays, so transforms and optimizers pass over it, and raises when used as one."""

    reason: str
    shape: tuple[int, ...] | None = None
    dtype: Any = None

    @classmethod
    def in_place_of(cls, value: Any, reason: str) -> "Absent":
        return cls(reason, getattr(value, "shape", None), getattr(value, "dtype", None))

    def fail(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise MissingWeightError(self.reason)

    __getitem__ = __array__ = __jax_array__ = __neg__ = astype = reshape = fail
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = fail
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = fail
    T = property(fail)
