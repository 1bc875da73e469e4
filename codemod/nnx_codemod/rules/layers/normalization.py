"""The five norms, and Dropout."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nnx_codemod.rules.layers.linear import may_be_narrow
from nnx_codemod.rules.layers.rule import LayerCall, LayerRule, NoNnxForm, words
from nnx_codemod.symbolic.symbols import Const, Library, Sym, Unknown, Value, integer
from nnx_codemod.symbolic.values import Seq, as_sequence

#: A function that the codemod writes into the file; see `design.edits.helpers`.
KEEP_DTYPES = Library("<helper>.keep_dtypes")

_PLAIN_OPTIONS = words("epsilon use_bias use_scale bias_init scale_init")
_SHARED = "axis_name axis_index_groups use_fast_variance force_float32_reductions"


def _sizes(call: LayerCall) -> dict[str, Sym]:
    axis = as_sequence(call.fields.get("axis") or call.fields.get("feature_axes") or Const(-1))
    if isinstance(axis, Seq) and "axis" not in call.fields and len(axis.items) == 1:
        axis = axis.items[0]
    if isinstance(axis, Seq):
        raise NoNnxForm("it has several feature axes, and NNX keeps such weights flat")
    position = integer(axis)
    size = (
        Unknown("its feature axis is not constant")
        if position is None
        else call.geometry.dim(call.shape, position)
    )
    return {"num_features": size}


def _keep_dtypes(arguments: dict[str, Sym], fields: Mapping[str, Value]) -> None:
    """NNX casts the input, weights and statistics before normalising; Linen casts only the result."""
    if may_be_narrow(fields) or {"use_running_average", "use_scale", "use_bias"} <= fields.keys():
        arguments["promote_dtype"] = KEEP_DTYPES


def _norm(name: str, fields: str, linen_only: str = "") -> LayerRule:
    return LayerRule(
        name,
        f"flax.nnx.{name}",
        "norm",
        words(f"{fields} {_SHARED}"),
        words("num_features"),
        sizes=_sizes,
        inputs=words("x mask"),
        # Linen accepts a float mask; NNX does not.
        linen_only=words(f"force_float32_reductions mask {linen_only}"),
        same_options=() if name == "BatchNorm" else tuple(f for f in words(fields) if f in _PLAIN_OPTIONS),
        adjust=_keep_dtypes,
        weights=words("scale bias"),
        keeps_shape=True,
    )


_AFFINE = "epsilon dtype param_dtype use_bias use_scale bias_init scale_init"

RULES = (
    replace(
        _norm("BatchNorm", f"use_running_average axis momentum {_AFFINE}"),
        inputs=words("x use_running_average mask"),
        positional_inputs=2,
        flag="use_running_average",
        # Its float32 statistics would widen the result, once the weights are cast to half precision.
        other_precisions={"promote_dtype": KEEP_DTYPES},
        exact_nnx="nnx_runtime.BatchNorm",
        has_state=True,
    ),
    _norm("LayerNorm", f"{_AFFINE} reduction_axes feature_axes"),
    _norm("RMSNorm", "epsilon dtype param_dtype use_scale scale_init reduction_axes feature_axes"),
    replace(
        _norm("GroupNorm", f"num_groups group_size {_AFFINE} reduction_axes", "reduction_axes"),
        exact_nnx="nnx_runtime.GroupNorm",
    ),
    _norm("InstanceNorm", f"{_AFFINE} feature_axes"),
    LayerRule(
        "Dropout",
        "flax.nnx.Dropout",
        "dropout",
        words("rate broadcast_dims deterministic rng_collection"),
        words("rate"),
        inputs=words("inputs deterministic rng"),
        renamed_inputs={"rng": "rngs"},
        flag="deterministic",
        needs_sizes=False,
        has_state=True,
        keeps_shape=True,
    ),
)
