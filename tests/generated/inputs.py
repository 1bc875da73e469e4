"""The arrays that a program is run on. Its source does not show their ranks or dtypes."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

#: All axes but the last, by rank.
LEADING = {1: (), 2: (2,), 3: (2, 3), 4: (2, 3, 2), 5: (2, 1, 3, 2)}
PRECISIONS = ["bfloat16-inputs", "bfloat16-weights", "bfloat16", "bfloat16-later", "float64", "float64"]


@dataclass(frozen=True)
class Inputs:
    rank: int = 3
    width: int = 4
    #: One of `PRECISIONS`. With `bfloat16-later`, only `init` is given float32.
    precision: str | None = None
    #: Whether training gets another `batch` than `init`, or another `length` too.
    resized: str | None = None
    #: Whether the model is given its optional input.
    has_extra: bool = False
    #: Whether evaluation is given a key, which it is only if Linen asks for one.
    always_draws: bool = False

    @classmethod
    def choose(cls, choose, rank, takes_extra, minds_dtypes):
        return cls(
            rank,
            choose.rarely("width", 0.25, [1, 3], "input-width") or 4,
            choose.rarely("precision", 0.8 if minds_dtypes else 0.2, PRECISIONS, "precision"),
            choose.rarely("resized", 0.4, ["batch", "length"], "resized-input") if rank > 2 else None,
            takes_extra and choose.chance("extra", 0.6),
        )

    @property
    def shape(self):
        return (*LEADING[self.rank], self.width)

    @property
    def casts_weights(self):
        return self.precision in ("bfloat16-weights", "bfloat16", "bfloat16-later")

    def arrays(self, *, for_init=False, resized=None):
        """The input, and the keyword arguments."""
        dtype = np.float64 if self.precision == "float64" else np.float32
        if self.precision in ("bfloat16-inputs", "bfloat16", *([] if for_init else ["bfloat16-later"])):
            dtype = jnp.bfloat16
        shape = list(self.shape)
        if resized:
            shape[0] = 1
        if resized == "length":
            shape[-2] = 6
        generator = np.random.default_rng(0)
        x = generator.normal(size=shape).astype(dtype)
        return x, {"extra": generator.normal(size=(*shape[:-1], 2)).astype(dtype)} if self.has_extra else {}
