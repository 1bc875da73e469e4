"""The last step of a hand-written norm."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype


def normalize(
    x: jax.Array,
    mean: jax.Array,
    var: jax.Array,
    reduction_axes: int | Iterable[int],
    feature_axes: int | Iterable[int],
    *,
    epsilon: float,
    scale: jax.Array | None = None,
    bias: jax.Array | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
) -> jax.Array:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, rounded as in Linen's norms.

    `mean` and `var` lack the reduction axes, and `scale` and `bias` have only the feature axes. With a
    `param_dtype`, those two are first cast to it.
    """
    reduced, features = _positive(reduction_axes, x.ndim), _positive(feature_axes, x.ndim)
    shape = [size if axis in features else 1 for axis, size in enumerate(x.shape)]
    y = x - jnp.expand_dims(mean, reduced)
    factor = jax.lax.rsqrt(jnp.expand_dims(var, reduced) + epsilon)
    if scale is not None:
        scale = jnp.asarray(scale, param_dtype).reshape(shape)
        factor *= scale
    y *= factor
    if bias is not None:
        bias = jnp.asarray(bias, param_dtype).reshape(shape)
        y += bias
    return jnp.asarray(y, canonicalize_dtype(x, scale, bias, dtype=dtype))


def _positive(axes: int | Iterable[int], rank: int) -> tuple[int, ...]:
    given = axes if isinstance(axes, Iterable) else (axes,)
    return tuple({axis + rank if axis < 0 else axis for axis in given})
