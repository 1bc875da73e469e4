"""The arguments of an NNX layer, read back as those of the Linen layer that it was."""

from __future__ import annotations

from nnx_codemod.analysis.values import Arguments
from nnx_codemod.rules.layers.rule import LayerRule

_SIZES = (
    "in_features",
    "num_features",
    "in_kv_features",
    "rngs",
    "promote_dtype",
    "ln_promote_dtype",
    "attention_fn",
    "bias_shape",
)


def as_linen_arguments(rule: LayerRule | None, arguments: Arguments) -> Arguments:
    if rule is None:
        return arguments
    linen = {new: old for old, new in rule.renamed.items()}
    given = arguments.bound(rule.positional)
    return Arguments((), {linen.get(key, key): each for key, each in given.items() if key not in _SIZES})
