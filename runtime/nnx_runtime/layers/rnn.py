"""An RNN for a converted cell."""

from typing import Any

import jax
from flax import nnx


class RNN(nnx.RNN):
    """Unlike `nnx.RNN`, it asks its cell for the first carry as Linen does: `initialize_carry(key, shape)`."""

    def __call__(self, inputs: jax.Array, *, initial_carry: Any = None, **options: Any) -> Any:
        if initial_carry is None:
            cell: Any = self.cell
            time_major = self.time_major if options.get("time_major") is None else options["time_major"]
            axis = 0 if time_major else (inputs.ndim - cell.num_feature_axes - 1) % inputs.ndim
            shape = inputs.shape[:axis] + inputs.shape[axis + 1 :]
            initial_carry = cell.initialize_carry(jax.random.key(0), shape)
        return super().__call__(inputs, initial_carry=initial_carry, **options)
