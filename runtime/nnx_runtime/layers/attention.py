"""Attention in Linen's order of operations."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

_LINEN_DEFAULTS = {
    "force_fp32_for_softmax": False,
    "qk_attn_weights_einsum": None,
    "attn_weights_value_einsum": None,
}


def _with_causal_mask(
    query: jax.Array, key: jax.Array, is_causal: bool = False, **options: Any
) -> dict[str, Any]:
    if is_causal:
        causal = jax.numpy.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask = options.get("mask")
        options["mask"] = causal if mask is None else jax.numpy.logical_and(mask, causal)
    return options


def exact_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *args: Any,
    **options: Any,
) -> jax.Array:
    """An `attention_fn` for `nnx.MultiHeadAttention` that rounds as Linen does, and honours `precision`.

    Takes the arguments of `linen.dot_product_attention`. NNX's own goes through a fused kernel.
    """
    return nn.dot_product_attention(query, key, value, *args, **_with_causal_mask(query, key, **options))


@dataclasses.dataclass(frozen=True)
class LinenAttention:
    """An `attention_fn` of Linen's for `nnx.MultiHeadAttention`. As in Linen, it gets only the options it names."""

    function: Callable[..., jax.Array]

    def __call__(self, query: jax.Array, key: jax.Array, value: jax.Array, **options: Any) -> jax.Array:
        options.pop("module", None)
        given = _LINEN_DEFAULTS | _with_causal_mask(query, key, **options)
        named = inspect.signature(self.function).parameters
        return self.function(query, key, value, **{name: given[name] for name in given.keys() & named})
