"""Operations that keep a shape, or broadcast several."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from nnx_codemod.rules.arrays.call import Call, Rule, is_none, rule
from nnx_codemod.symbolic.availability import is_unknown
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.symbols import Input, Sym, Value, integer
from nnx_codemod.symbolic.values import Array, Choice, Map, Opaque, Seq, Shape, holds, options

_MATH = (
    "abs acos acosh asin asinh atan atanh cbrt ceil conj cos cosh exp exp2 expm1 floor imag log log1p real "
    "reciprocal round sign sin sinh sqrt square tan tanh "
)


@rule(
    numpy=_MATH
    + "absolute angle arccos arccosh arcsin arcsinh arctan arctanh around astype bitwise_not conjugate "
    "copy deg2rad degrees fabs flip fliplr flipud i0 invert isfinite isinf isnan isneginf isposinf log10 log2 "
    "logical_not nan_to_num negative positive rad2deg radians rint roll signbit sinc tril triu trunc "
    "bfloat16 bool_ complex64 float16 float32 float64 int8 int16 int32 int64 uint8 uint32",
    nn="celu elu gelu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu log_sigmoid log_softmax mish "
    "normalize relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus sparse_sigmoid squareplus "
    "standardize swish tanh",
    lax=_MATH
    + "convert_element_type cumlogsumexp cummax cummin cumprod cumsum digamma dynamic_update_index_in_dim "
    "dynamic_update_slice dynamic_update_slice_in_dim erf erf_inv erfc integer_pow is_finite lgamma logistic neg "
    "reduce_precision rev rsqrt",
    special="digamma entr erf erfc erfinv expit gamma gammaln i0 i0e i1 i1e log_ndtr log_softmax logit ndtr ndtri "
    "softmax",
    linalg="cholesky inv",
    fft="fftshift ifftshift",
    method="astype block_until_ready conj conjugate round",
)
def unchanged(call: Call) -> Value:
    return Array(call.geometry.of(call.get(0, "x", "a", "m", "operand", "array")))


def map_leaves(tree: Value, change: Callable[[Value], Value]) -> Value:
    """A pytree with its leaves changed. An input, which may be a whole tree, counts as a leaf."""
    if isinstance(tree, Seq):
        return Seq(tuple(map_leaves(i, change) for i in tree.items), tree.kind) if tree.is_fixed else Opaque()
    if isinstance(tree, Map):
        return Map(
            tuple((key, map_leaves(v, change)) for key, v in in_tree_order(tree)), tree.kind, tree.is_open
        )
    if isinstance(tree, Choice):
        return Choice(tree.test, map_leaves(tree.then, change), map_leaves(tree.otherwise, change))
    return tree if is_none(tree) else change(tree)


def in_tree_order(tree: Map) -> list[tuple[Any, Value]]:
    """JAX gives a dict back with its keys sorted."""
    is_sorted = tree.kind == "dict" and len({type(key) for key, _ in tree.entries}) == 1
    return sorted(tree.entries, key=lambda entry: entry[0]) if is_sorted else list(tree.entries)


def same_shapes(tree: Value) -> Value:
    """A pytree of the same shapes, whose values `__init__` cannot know."""
    return map_leaves(
        tree,
        lambda leaf: (
            Array(leaf.shape) if isinstance(leaf, Array) else leaf if isinstance(leaf, Input) else Opaque()
        ),
    )


@rule(
    lax="optimization_barrier pmax pmean pmin psum stop_gradient with_sharding_constraint",
    nn="with_logical_constraint with_sharding_constraint",
    jax="block_until_ready checkpoint_name device_put",
)
def unchanged_tree(call: Call) -> Value | None:
    tree = call.get(0, "x")
    return tree and same_shapes(tree)


@rule(dtypes="promote_dtype")
def _promote_dtype(call: Call) -> Value | None:
    if len(call.args) < 2 or any(isinstance(arg, Seq) for arg in call.args):
        return None  # NNX's form, or `*args`
    others = (Opaque() if holds(arg, Input) else same_shapes(arg) for arg in call.args[1:])  # perhaps `None`
    return Seq((Array(call.shape()), *others), "list")


@rule(method="copy")
def _copy(call: Call) -> Value | None:
    return same_shapes(call.args[0]) if len(call.args) == 1 and not call.keywords else None


def broadcast_values(geometry: Geometry, values: Iterable[Value | None], *, is_sum: bool = False) -> Shape:
    operands = [value for value in values if not is_none(value)]
    operands.sort(key=_may_be_number)
    shape: Shape = ()
    for operand in operands:
        shape = _with_operand(geometry, shape, operand, is_sum)
    return shape


def _may_be_number(operand: Value | None) -> bool:
    arms = options(operand) if isinstance(operand, Choice) else []
    return any(isinstance(arm, Sym) and not is_none(arm) for arm in arms) and not any(map(is_none, arms))


def _with_operand(geometry: Geometry, shape: Shape, operand: Value | None, is_sum: bool) -> Shape:
    """An operand that is an array or a number, as an optional bias is, has no one rank."""
    if shape and isinstance(operand, Choice) and _may_be_number(operand):
        arms = (_with_operand(geometry, shape, arm, is_sum) for arm in (operand.then, operand.otherwise))
        return geometry.join(operand.test, *arms)
    return geometry.broadcast(shape, geometry.of_operand(operand), is_sum=is_sum)


def _broadcasting(*parameters: str) -> Rule:
    def apply(call: Call) -> Value | None:
        values = [call.get(position, *names.split()) for position, names in enumerate(parameters)]
        return values[0] and Array(broadcast_values(call.geometry, values))

    return apply


rule(
    numpy="add subtract arctan2 atan2 bitwise_and bitwise_or bitwise_xor copysign divide equal float_power floor_divide fmax fmin "
    "fmod greater greater_equal heaviside hypot isclose left_shift less less_equal logaddexp logical_and "
    "logical_or logical_xor maximum minimum mod multiply not_equal pow power remainder right_shift true_divide",
    lax="add sub atan2 complex div eq ge gt le lt max min mul ne pow rem",
    special="xlog1py xlogy",
)(_broadcasting("x x1", "y x2"))
rule(numpy="clip", method="clip")(_broadcasting("a arr x", "min a_min", "max a_max"))
rule(lax="clamp")(_broadcasting("min", "x", "max"))


@rule(numpy="where")
def _where(call: Call) -> Value | None:
    values = [call.get(1, "x"), call.get(2, "y"), call.get(0, "condition")]
    return values[0] and Array(broadcast_values(call.geometry, values))


@rule(lax="select")
def _select(call: Call) -> Value:
    cases = [call.shape(1, "on_true"), call.shape(2, "on_false")]  # which must have the same shape
    return Array(min(cases, key=lambda shape: any(map(is_unknown, shape))))


@rule(numpy="broadcast_arrays")
def _broadcast_arrays(call: Call) -> Value:
    return Seq((Array(broadcast_values(call.geometry, call.args)),) * len(call.args), "list")


@rule(numpy="cumsum cumprod nancumsum nancumprod", method="cumsum cumprod")
def _cumulative(call: Call) -> Value | None:
    axis, shape = call.get(1, "axis"), call.shape()
    if is_none(axis):
        return Array((call.geometry.size(shape),))
    return None if integer(axis) is None else Array(shape)


@rule(numpy="sort argsort", method="sort argsort")
def _sort(call: Call) -> Value | None:
    return None if call.axis(1, -1) is None else Array(call.shape())
