"""Multi-head attention, under its three names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from nnx_codemod.rules.layers.linear import may_be_narrow
from nnx_codemod.rules.layers.normalization import KEEP_DTYPES
from nnx_codemod.rules.layers.rule import LayerCall, LayerRule, NoNnxForm, is_given, words
from nnx_codemod.symbolic.arithmetic import same
from nnx_codemod.symbolic.spans import rank
from nnx_codemod.symbolic.symbols import (
    FALSE,
    NONE,
    Const,
    Input,
    Library,
    Op,
    Query,
    Sym,
    Value,
    cond,
    constant,
)
from nnx_codemod.symbolic.symbols import call as call_code
from nnx_codemod.symbolic.values import Choice, Outside, as_size

#: A function that the codemod writes into the file; see `design.edits.helpers`.
_UNFUSED = Library("<helper>.unfused_attention")
_AS_IN_LINEN = Library("nnx_runtime.LinenAttention")
#: For these, Linen reads 0 as the input's width, like `None`.
_WIDTHS = ("qkv_features", "out_features")
_LINENS_OWN = ("flax.linen.dot_product_attention", "flax.linen.attention.dot_product_attention")


def _width(call: LayerCall, value: Value | None, default: Sym) -> Sym:
    """The width of keys or values, which default to the previous input when they are `None`."""
    if value is None or constant(value) == NONE:
        return default
    if isinstance(value, Choice):
        return cond(value.test, _width(call, value.then, default), _width(call, value.otherwise, default))
    if isinstance(value, Input) and call.may_be_none(value):
        return cond(Query(value, "given"), call.last(value), default)
    return call.last(value)


def _sizes(call: LayerCall) -> dict[str, Sym]:
    query = call.last()
    keys = _width(call, call.inputs.get("inputs_k") or call.inputs.get("inputs_kv"), query)
    if not same(keys, _width(call, call.inputs.get("inputs_v"), keys)):
        raise NoNnxForm("its keys and values may differ in width")
    sizes = {"in_features": query} if same(query, keys) else {"in_features": query, "in_kv_features": keys}
    if is_given(call.inputs.get("mask")) and rank(call.shape) not in (2, 3):
        sizes["attention_fn"] = _UNFUSED  # NNX's own cannot broadcast a mask over one of several batch axes
    for name in _WIDTHS:
        if name in call.fields and call.defaults_to_zero(call.fields[name]):
            sizes[name] = Op("or", (as_size(call.fields[name]), NONE))
    return sizes


def _output(call: LayerCall) -> Value:
    call.geometry.at_least(call.shape, 2)
    features = call.fields.get("out_features")
    if not is_given(features) or constant(features) == Const(0):
        return call.with_last(call.last())
    size = as_size(features)
    is_optional = call.may_be_none(size) or call.defaults_to_zero(size)
    return call.with_last(Op("or", (size, call.last())) if is_optional else size)


def _adjust(arguments: dict[str, Sym], fields: Mapping[str, Value]) -> None:
    arguments.setdefault("decode", FALSE)
    for name in _WIDTHS:
        if constant(fields.get(name)) == Const(0):
            del arguments[name]
    if "normalize_qk" in fields and may_be_narrow(fields):
        arguments["ln_promote_dtype"] = KEEP_DTYPES
    function = fields.get("attention_fn")
    if function and not (isinstance(function, Outside) and function.name in _LINENS_OWN):
        arguments["attention_fn"] = call_code(_AS_IN_LINEN, as_size(function))
    elif (rate := constant(fields.get("dropout_rate"))) and rate.value:
        arguments.pop("attention_fn", None)  # with dropout, NNX's own is not fused
    elif may_be_narrow(fields) or is_given(fields.get("precision")):
        arguments["attention_fn"] = _UNFUSED
    elif function:
        del arguments["attention_fn"]


_DOT_PRODUCT = LayerRule(
    "MultiHeadDotProductAttention",
    "flax.nnx.MultiHeadAttention",
    "attention",
    words(
        "num_heads dtype param_dtype qkv_features out_features broadcast_dropout dropout_rate deterministic precision "
        "kernel_init out_kernel_init bias_init out_bias_init use_bias attention_fn decode normalize_qk "
        "force_fp32_for_softmax qkv_dot_general out_dot_general qkv_dot_general_cls out_dot_general_cls "
        "qk_attn_weights_einsum_cls attn_weights_value_einsum_cls"
    ),
    words("num_heads in_features"),
    default_sizes={"in_kv_features": "in_features"},
    sizes=_sizes,
    output=_output,
    inputs=words("inputs_q inputs_k inputs_v"),
    positional_inputs=3,
    renamed_inputs={"inputs_kv": "inputs_k"},
    linen_only=words(
        "force_fp32_for_softmax qkv_dot_general out_dot_general qkv_dot_general_cls out_dot_general_cls "
        "qk_attn_weights_einsum_cls attn_weights_value_einsum_cls dropout_rng sow_weights"
    ),
    flag="deterministic",
    adjust=_adjust,
    other_precisions={"attention_fn": _UNFUSED},
    has_state=True,
)

RULES = (
    _DOT_PRODUCT,
    replace(_DOT_PRODUCT, linen="MultiHeadAttention"),
    replace(
        _DOT_PRODUCT,
        linen="SelfAttention",
        inputs=words("inputs_q mask deterministic dropout_rng sow_weights"),
        positional_inputs=1,
    ),
)
