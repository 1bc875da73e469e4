"""Norms for the inputs that NNX's get wrong, and the last step of a hand-written one."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import canonicalize_dtype


def keep_dtypes(arrays: Any, **_: Any) -> Any:
    """A `promote_dtype` for NNX's norms. Linen's cast only their result."""
    return arrays


class Statistic(nnx.BatchStat):
    """Widens to the dtype of a new value, which NNX would cast to that of the old one."""

    def __setitem__(self, index: Any, value: Any) -> None:
        old = self.get_raw_value()
        if index is ... and (dtype := jnp.result_type(old.dtype, value)) != old.dtype:
            self.set_value(jnp.broadcast_to(jnp.asarray(value, dtype), old.shape))
        else:
            super().__setitem__(index, value)


class BatchNorm(nnx.BatchNorm):
    """Unlike `nnx.BatchNorm`, it casts only its result, and its statistics widen to the dtype of the batch."""

    def __init__(self, num_features: int, **options: Any):
        options.setdefault("promote_dtype", keep_dtypes)
        super().__init__(num_features, **options)
        self.mean, self.var = Statistic(self.mean.get_raw_value()), Statistic(self.var.get_raw_value())


class GroupNorm(nnx.GroupNorm):
    """Unlike `nnx.GroupNorm`, it also takes a lone vector, as a module does under `vmap`."""

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return normalize_groups(nnx.GroupNorm.__call__, self, x, mask=mask)


def normalize_groups(
    call: Callable[..., jax.Array], layer: nnx.GroupNorm, x: Any, **options: Any
) -> jax.Array:
    if x.ndim == 1 and layer.reduction_axes is None:
        return call(layer, x[None], **options)[0]
    return call(layer, x, **options)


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
