"""Convolution, pooling and attention, as functions."""

from __future__ import annotations

from nnx_codemod.rules.arrays.call import Call, Rule, array, is_none, items, rule, string
from nnx_codemod.rules.arrays.elementwise import broadcast_values
from nnx_codemod.rules.arrays.products import einsum_shape
from nnx_codemod.symbolic.geometry import spatial
from nnx_codemod.symbolic.spans import blurred, chain, resized, unknown_shape
from nnx_codemod.symbolic.symbols import ONE, TRUE, Const, Op, Sym, Unknown, Value, any_of, integer
from nnx_codemod.symbolic.values import Array, code_of


def _resizes(strides: Value | None, padding: Value | None) -> Sym:
    """A test that holds if a window with these options may change the spatial sizes."""
    if string(padding) != "SAME":
        return TRUE
    if strides is None or is_none(strides):
        return Const(False)
    steps = items(strides)
    if steps is None:
        return TRUE
    return any_of(*(TRUE if (code := code_of(step)) is None else Op("!=", (code, ONE)) for step in steps))


def _pooling(first: int) -> Rule:
    def apply(call: Call) -> Value:
        geometry, shape, window = call.geometry, call.shape(), items(call.get(first, "window_shape"))
        when = _resizes(call.get(first + 1, "strides"), call.get(first + 2, "padding"))
        if window is not None:
            return Array(spatial(geometry, shape, len(window), when))
        found = geometry.locate(shape, [-1])
        return array(found and (*(resized(size, when) for size in found[0][:-1]), found[0][-1]))

    return apply


rule(nn="avg_pool max_pool min_pool")(_pooling(1))
rule(nn="pool")(_pooling(3))


@rule(lax="reduce_window")
def _reduce_window(call: Call) -> Value | None:
    window, strides = items(call.get(3, "window_dimensions")), items(call.get(4, "window_strides"))
    is_plain = len(call.args) <= 6 and not {"base_dilation", "window_dilation"} & set(call.keywords)
    if window is None or strides is None or not is_plain or string(call.get(5, "padding")) is None:
        return None
    shape = call.geometry.with_rank(call.shape(), len(window))
    return Array(
        tuple(n if integer(w) == integer(s) == 1 else resized(n) for n, w, s in zip(shape, window, strides))
    )


@rule(lax="conv_general_dilated")
def _convolution(call: Call) -> Value | None:
    geometry, numbers = call.geometry, call.get(6, "dimension_numbers")
    layouts = [layout for item in items(numbers) or () if (layout := string(item))]
    if is_none(numbers) and (strides := items(call.get(2, "window_strides"))):
        layouts = [start + "012345"[: len(strides)] for start in ("NC", "OI", "NC")]
    if len(layouts) != 3:
        return Array(blurred(call.shape(0, "lhs")))
    image = dict(zip(layouts[0], geometry.with_rank(call.shape(0, "lhs"), len(layouts[0]))))
    kernel = dict(zip(layouts[1], geometry.with_rank(call.shape(1, "rhs"), len(layouts[1]))))
    is_dilated = not is_none(call.get(4, "lhs_dilation"))
    when = TRUE if is_dilated else _resizes(call.get(2, "window_strides"), call.get(3, "padding"))
    sizes = {label: size if label == "N" else resized(size, when) for label, size in image.items()}
    sizes["C"] = kernel.get("O", Unknown())
    if integer(call.get(8, "batch_group_count") or ONE) != 1:
        sizes["N"] = Unknown()
    return Array(tuple(sizes.get(label, Unknown()) for label in layouts[2]))


@rule(nn="dot_product_attention")
def _attention(call: Call) -> Value | None:
    if "return_residual" in call.keywords:
        return None
    depth = call.geometry.dim(call.shape(2, "value"), -1)
    query = call.shape(0, "query")
    call.geometry.at_least(query, 3)
    return Array(call.geometry.changed(query, -1, lambda _: depth))


@rule(nn="dot_product_attention_weights")
def _attention_weights(call: Call) -> Value:
    return array(
        einsum_shape(call.geometry, "...qhd,...khd->...hqk", [call.shape(0, "query"), call.shape(1, "key")])
    )


def _mask(call: Call, query: Value | None, key: Value | None, extra_dims: Value | None) -> Value:
    geometry = call.geometry
    shape = einsum_shape(geometry, "...q,...k->...qk", [geometry.of_array(query), geometry.of_array(key)])
    if shape is None:
        return array(None)
    count = 0 if extra_dims is None else integer(extra_dims)
    return Array(chain(unknown_shape() if count is None else (ONE,) * count, shape[:-2], (ONE,), shape[-2:]))


@rule(nn="make_attention_mask")
def _attention_mask(call: Call) -> Value:
    return _mask(call, call.get(0, "query_input"), call.get(1, "key_input"), call.get(3, "extra_batch_dims"))


@rule(nn="make_causal_mask")
def _causal_mask(call: Call) -> Value:
    return _mask(call, call.get(0, "x"), call.get(0, "x"), call.get(1, "extra_batch_dims"))


@rule(nn="combine_masks")
def _combine_masks(call: Call) -> Value | None:
    # With no mask at all the result is `None`.
    if not any(isinstance(mask, Array) for mask in call.args):
        return None
    masks = [mask if isinstance(mask, Array) or is_none(mask) else array(None) for mask in call.args]
    return Array(broadcast_values(call.geometry, masks))
