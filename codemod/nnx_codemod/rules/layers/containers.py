"""Layers that hold other layers: Sequential and the weight norms."""

from __future__ import annotations

from collections.abc import Mapping

from nnx_codemod.rules.layers.rule import LayerCall, LayerRule, words
from nnx_codemod.symbolic.symbols import Op, Sym, Value, text


def _spread(arguments: dict[str, Sym], fields: Mapping[str, Value]) -> None:
    """NNX takes the layers one by one."""
    layers = arguments["layers"]
    if isinstance(layers, Op) and layers.name in ("tuple", "list"):
        arguments["layers"] = Op("arguments", layers.args)
    else:
        arguments["layers"] = text("*", layers)


def _inner_output(call: LayerCall) -> Value:
    return call.invoke(call.fields["layer_instance"], [call.inputs["inputs"]])


RULES = (
    # The interpreter runs its layers itself, since they may have been built in a loop.
    LayerRule(
        "Sequential",
        "flax.nnx.Sequential",
        "sequential",
        words("layers"),
        words("layers"),
        adjust=_spread,
        holds={"layers": "layers"},
        needs_sizes=False,
        takes_rngs=False,
    ),
    # NNX's own two overwrite the kernel on every call.
    LayerRule(
        "WeightNorm",
        "nnx_runtime.WeightNorm",
        "weight_norm",
        words("layer_instance epsilon dtype param_dtype use_scale scale_init feature_axes variable_filter"),
        words("layer_instance"),
        output=_inner_output,
        holds={"layer_instance": "layer_instance"},
        needs_sizes=False,
    ),
    LayerRule(
        "SpectralNorm",
        "nnx_runtime.SpectralNorm",
        "spectral_norm",
        words("layer_instance n_steps epsilon dtype param_dtype error_on_non_matrix collection_name"),
        words("layer_instance"),
        output=_inner_output,
        linen_only=words("collection_name"),
        holds={"layer_instance": "layer_instance"},
        needs_sizes=False,
        has_state=True,
    ),
)
