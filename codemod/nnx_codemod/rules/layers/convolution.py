"""Conv and ConvTranspose."""

from __future__ import annotations

from nnx_codemod.rules.layers.linear import LINEAR_OPTIONS
from nnx_codemod.rules.layers.rule import LayerCall, LayerRule, words
from nnx_codemod.rules.nnx_names import DATA
from nnx_codemod.symbolic.geometry import spatial
from nnx_codemod.symbolic.spans import resized
from nnx_codemod.symbolic.symbols import FALSE, NONE, ONE, TRUE, Const, Op, Sym, Value, any_of, constant, text
from nnx_codemod.symbolic.values import Array, Seq, as_sequence, as_size, code_of

_KEEP_SIZE = ("SAME", "CIRCULAR", "REFLECT", "CAUSAL")


def _is_strided(strides: Value, axes: int) -> Sym:
    strides = as_sequence(strides)
    if isinstance(strides, Seq) and strides.is_fixed:
        return any_of(*(Op("!=", (as_size(stride), ONE)) for stride in strides.items))
    if constant(strides) == NONE:
        return FALSE
    return Op("not in", (as_size(strides), Op("tuple", (ONE, Op("tuple", (ONE,) * axes)))))


def _is_padded_to_size(padding: Value, kernel: Value) -> bool:
    known, sizes = constant(padding), constant(as_size(kernel))
    if known and known.value in _KEEP_SIZE:
        return True
    if sizes and isinstance(sizes.value, tuple) and known and known.value == "VALID":
        return set(sizes.value) == {1}
    pairs = as_sequence(padding)
    if not (
        sizes
        and isinstance(sizes.value, tuple)
        and isinstance(pairs, Seq)
        and len(pairs.items) == len(sizes.value)
    ):
        return False
    amounts = [constant(as_size(pair)) for pair in pairs.items]
    return all(
        a and isinstance(a.value, tuple) and sum(a.value) == size - 1 for a, size in zip(amounts, sizes.value)
    )


def _output(call: LayerCall) -> Value:
    kernel = as_sequence(call.fields.get("kernel_size", NONE))
    axes = len(kernel.items) if isinstance(kernel, Seq) and kernel.is_fixed else None
    changes = _is_strided(call.fields.get("strides", NONE), axes or 2)
    is_dilated = any(name in call.fields for name in ("input_dilation", "kernel_dilation"))
    if is_dilated or not _is_padded_to_size(call.fields.get("padding", Const("SAME")), kernel):
        changes = TRUE
    shape = call.with_last(as_size(call.fields.get("features"))).shape
    if axes is not None:
        return Array(spatial(call.geometry, shape, axes, changes))
    call.geometry.at_least(shape, 2)
    return Array((*(resized(size, changes) for size in shape[:-1]), shape[-1]))


def _sizes(call: LayerCall) -> dict[str, Sym]:
    """The layer stores its mask as it gets it, and NNX would take a traced one for a static value."""
    mask = code_of(call.fields.get("mask", NONE)) or NONE
    return {"in_features": call.last()} | ({} if mask == NONE else {"mask": text(DATA, "(", mask, ")")})


def _rule(name: str, noun: str, fields: str, linen_only: str) -> LayerRule:
    return LayerRule(
        name,
        f"flax.nnx.{name}",
        noun,
        words(fields),
        words("in_features out_features kernel_size"),
        sizes=_sizes,
        same_options=LINEAR_OPTIONS,
        output=_output,
        renamed={"features": "out_features"},
        linen_only=words(linen_only),
        weights=words("kernel bias"),
    )


RULES = (
    _rule(
        "Conv",
        "conv",
        "features kernel_size strides padding input_dilation kernel_dilation feature_group_count use_bias mask dtype "
        "param_dtype precision kernel_init bias_init promote_dtype conv_general_dilated conv_general_dilated_cls",
        "promote_dtype conv_general_dilated conv_general_dilated_cls",
    ),
    _rule(
        "ConvTranspose",
        "deconv",
        "features kernel_size strides padding kernel_dilation use_bias mask dtype param_dtype precision kernel_init "
        "bias_init transpose_kernel promote_dtype preferred_element_type",
        "promote_dtype",
    ),
)
