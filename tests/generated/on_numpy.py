"""Runs a JAX function by tracing it and doing the common operations in NumPy.

Each generated program has new shapes, and XLA would spend most of the time compiling for them.
"""

from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from scipy import special

_ROUNDS = ContextVar("rounds", default=True)

ELEMENTWISE = {
    **{
        name: getattr(np, name)
        for name in ["abs", "add", "cos", "exp", "log", "log1p", "sign", "sin", "sqrt", "square", "tanh"]
    },
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "logistic": special.expit,
    "erf": special.erf,
    "erf_inv": special.erfinv,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "div": np.divide,  # integers are truncated with the result's type
    "convert_element_type": np.asarray,
    "stop_gradient": np.asarray,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
}


def _broadcast_in_dim(x, *, shape, broadcast_dimensions, **_):
    return np.broadcast_to(
        np.expand_dims(x, [i for i in range(len(shape)) if i not in broadcast_dimensions]), shape
    )


def _dot_general(left, right, *, dimension_numbers, **_):
    (left_sum, right_sum), (left_batch, right_batch) = dimension_numbers
    shared = dict(zip((*right_sum, *right_batch), (*left_sum, *left_batch)))
    labels = [shared.get(axis, left.ndim + axis) for axis in range(right.ndim)]
    free = [label for label in (*range(left.ndim), *labels) if label not in shared.values()]
    return np.einsum(left, range(left.ndim), right, labels, [*left_batch, *free])


def _pad(x, value, *, padding_config):
    for axis, (low, high, gap) in enumerate(padding_config):
        places = low + np.arange(x.shape[axis]) * (gap + 1)
        size = low + x.shape[axis] + max(x.shape[axis] - 1, 0) * gap + high
        inside = (places >= 0) & (places < size)
        padded = np.full((size, *np.delete(x.shape, axis)), value)
        padded[places[inside]] = np.moveaxis(x, axis, 0)[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _convolve(
    image, kernel, *, dimension_numbers, padding, window_strides, lhs_dilation, rhs_dilation, **others
):
    if (others["feature_group_count"], others["batch_group_count"]) != (1, 1):
        return NotImplemented
    image, kernel = image.transpose(dimension_numbers[0]), kernel.transpose(dimension_numbers[1])
    whole, axes = [(0, 0, 0)] * 2, range(2, image.ndim)
    image = _pad(
        image, 0.0, padding_config=whole + [(*ends, n - 1) for ends, n in zip(padding, lhs_dilation)]
    )
    kernel = _pad(kernel, 0.0, padding_config=whole + [(0, 0, n - 1) for n in rhs_dilation])
    if any(image.shape[axis] < kernel.shape[axis] for axis in axes):
        return NotImplemented
    windows = np.lib.stride_tricks.sliding_window_view(image, kernel.shape[2:], axis=tuple(axes))
    windows = windows[:, :, *(slice(None, None, stride) for stride in window_strides)]
    result = np.tensordot(windows, kernel, ([1, *range(image.ndim, windows.ndim)], [1, *axes]))
    return np.moveaxis(result, -1, 1).transpose(np.argsort(dimension_numbers[2]))


def _random_bits(key, *, bit_width, shape, num_streams=1, **_):
    """Threefry-2x32 over a counter, as JAX does it."""
    if (bit_width, num_streams) != (32, 1):
        return NotImplemented
    first, second = np.asarray(jax.random.key_data(key)).reshape(-1, 2).T[..., None]
    keys = [first, second, first ^ second ^ np.uint32(0x1BD11BDA)]
    left, right = first, second + np.arange(np.prod(shape), dtype=np.uint32)
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            left = left + right
            right = ((right << turn) | (right >> (32 - turn))) ^ left
        left, right = left + keys[block % 3], right + keys[(block + 1) % 3] + block
    return left ^ right


def _scan(*args, jaxpr, length, reverse, **others):
    if "num_carry" not in others:
        return NotImplemented
    start, count = others["num_consts"], others["num_carry"]
    carry, outputs = args[start : start + count], [None] * length
    for at in range(length)[:: -1 if reverse else 1]:
        results = _evaluate(jaxpr, [*args[:start], *carry, *(steps[at] for steps in args[start + count :])])
        carry, outputs[at] = results[:count], results[count:]
    return [*carry, *map(np.stack, zip(*outputs))]


OTHERS = {
    "scan": _scan,
    "broadcast_in_dim": _broadcast_in_dim,
    "dot_general": _dot_general,
    "pad": _pad,
    "conv_general_dilated": _convolve,
    "random_bits": _random_bits,
    "reshape": lambda x, *, dimensions, **_: np.transpose(x, dimensions) if dimensions else x,
    "squeeze": lambda x, **_: x,
    "transpose": lambda x, *, permutation: np.transpose(x, permutation),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "slice": lambda x, *, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "iota": lambda *, shape, dimension, **_: np.indices(shape)[dimension],
    "tile": lambda x, *, reps: np.tile(x, reps),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "reduce_sum": lambda x, *, axes, **_: np.sum(x, tuple(axes)),
    "reduce_max": lambda x, *, axes, **_: np.max(x, tuple(axes)),
    "integer_pow": lambda x, *, y: x**y,
    "shift_right_logical": lambda x, n: x >> n if x.dtype.kind == "u" else NotImplemented,
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),
}
#: Primitives that only call a traced function, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "remat2": "jaxpr",
}


def _is_key(variable):
    return jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)


def _narrowed(variable, value):
    return value.astype(jnp.bfloat16) if variable.aval.dtype == jnp.bfloat16 else value


def _apply(equation, args):
    primitive, parameters = equation.primitive, equation.params
    if primitive.name in CALLS:
        return _evaluate(parameters[CALLS[primitive.name]], args)
    result, exact = NotImplemented, list(map(_narrowed, equation.invars, args))
    if primitive.name == "bitcast_convert_type":
        args = exact
    if not any(map(_is_key, equation.outvars)):
        if primitive.name in ELEMENTWISE:
            result = ELEMENTWISE[primitive.name](*args)
        elif primitive.name in OTHERS:
            result = OTHERS[primitive.name](*args, **parameters)
    if result is NotImplemented:
        result = primitive.bind(*exact, **parameters)
    return result if isinstance(result, list | tuple) else [result]


def _evaluate(traced, args):
    jaxpr, values = getattr(traced, "jaxpr", traced), {}

    def typed(variable, value):
        if _is_key(variable):
            return value
        dtype = variable.aval.dtype
        dtype = np.float32 if dtype == jnp.bfloat16 and not _ROUNDS.get() else dtype
        return np.asarray(value).astype(dtype).reshape(variable.aval.shape)

    def read(variable):
        return typed(variable, variable.val) if isinstance(variable, Literal) else values[variable]

    def write(variables, results):
        values.update(
            (variable, typed(variable, value)) for variable, value in zip(variables, results, strict=True)
        )

    write((*jaxpr.constvars, *jaxpr.invars), (*getattr(traced, "consts", ()), *args))
    for equation in jaxpr.eqns:
        write(equation.outvars, _apply(equation, [read(variable) for variable in equation.invars]))
    return [read(variable) for variable in jaxpr.outvars]


def on_numpy(function, *args, rounds=True):
    """Without `rounds`, bfloat16 is computed as float32 until the end, so the order of a sum hardly matters."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    token = _ROUNDS.set(rounds)
    try:
        with np.errstate(all="ignore"):
            results = map(_narrowed, traced.jaxpr.outvars, _evaluate(traced, jax.tree.leaves(args)))
            return jax.tree.unflatten(jax.tree.structure(shapes), list(results))
    finally:
        _ROUNDS.reset(token)
