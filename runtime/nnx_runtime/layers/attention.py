"""Attention in Linen's order of operations."""

from typing import Any

import flax.linen as nn
import jax


def exact_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    *args: Any,
    is_causal: bool = False,
    **options: Any,
) -> jax.Array:
    """An `attention_fn` for `nnx.MultiHeadAttention` that rounds as Linen does, and honours `precision`.

    Takes the arguments of `linen.dot_product_attention`. NNX's own goes through a fused kernel.
    """
    if is_causal:
        causal = jax.numpy.tri(query.shape[-3], key.shape[-3], dtype=bool)
        mask = options.get("mask")
        options["mask"] = causal if mask is None else jax.numpy.logical_and(mask, causal)
    return nn.dot_product_attention(query, key, value, *args, **options)
