"""Functions that make arrays."""

from __future__ import annotations

from collections.abc import Callable

from nnx_codemod.rules.arrays.axes import inserted
from nnx_codemod.rules.arrays.call import Call, Rule, array, is_none, rule, string
from nnx_codemod.rules.arrays.elementwise import broadcast_values
from nnx_codemod.rules.arrays.joining import stacked
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import leaves
from nnx_codemod.symbolic.geometry import is_integer
from nnx_codemod.symbolic.spans import chain, rank
from nnx_codemod.symbolic.symbols import ONE, Const, Op, Span, Sym, Unknown, Value, constant, integer
from nnx_codemod.symbolic.values import Array, Seq, as_sequence, as_size


@rule(numpy="zeros ones empty full", lax="full")
def _filled(call: Call) -> Value:
    return Array(call.geometry.sizes(call.get(0, "shape")))


@rule(numpy="broadcast_to", image="resize")
def _to_shape(call: Call) -> Value:
    return Array(call.geometry.sizes(call.get(1, "shape")))


@rule(lax="broadcast")
def _broadcast(call: Call) -> Value:
    return Array(chain(call.geometry.sizes(call.get(1, "sizes")), call.geometry.of(call.get(0, "operand"))))


@rule(lax="broadcasted_iota")
def _broadcasted_iota(call: Call) -> Value:
    return Array(call.geometry.sizes(call.get(1, "shape")))


def _like(position: int) -> Rule:
    def apply(call: Call) -> Value:
        shape = call.get(position, "shape")
        return Array(
            call.geometry.of(call.get(0, "a", "x")) if is_none(shape) else call.geometry.sizes(shape)
        )

    return apply


rule(numpy="zeros_like ones_like empty_like")(_like(2))
rule(numpy="full_like", lax="full_like")(_like(3))


@rule(numpy="array asarray")
def _array(call: Call) -> Value | None:
    value = call.get(0, "object", "a")
    if value is None or "ndmin" in call.keywords:
        return None
    value = as_sequence(value)
    if isinstance(value, Seq):
        return array(stacked(call.geometry, value, 0))
    if isinstance(value, Sym) and not constant(value) and not is_integer(value):
        return array(None)  # a field may hold a number or a table
    return Array(call.geometry.of(value))


def _may_be_fractional(size: Sym) -> bool:
    return any(
        (isinstance(part, Const) and isinstance(part.value, float))
        or (isinstance(part, Op) and part.name == "/")
        for part in leaves(size)
    )


@rule(numpy="arange")
def _arange(call: Call) -> Value:
    first, second, third = call.get(0, "start"), call.get(1, "stop"), call.get(2, "step")
    start = Const(0) if first is None or is_none(second) else as_size(first)
    stop = as_size(first if is_none(second) else second)
    step = 1 if is_none(third) else integer(third)
    if not step or _may_be_fractional(start) or _may_be_fractional(stop):
        return Array((Unknown(),))
    length = arithmetic.subtract(*((stop, start) if step > 0 else (start, stop)))
    length = arithmetic.floor_divide(arithmetic.add(length, Const(abs(step) - 1)), Const(abs(step)))
    return Array((Const(0) if arithmetic.is_negative(length) else length,))


@rule(numpy="linspace logspace geomspace")
def _linspace(call: Call) -> Value | None:
    if len(call.args) > 4 or {"retstep", "axis"} & set(call.keywords):
        return None
    ends = broadcast_values(call.geometry, [call.get(0, "start"), call.get(1, "stop")])
    return Array((as_size(call.get(2, "num") or Const(50)), *ends))


@rule(numpy="eye tri")
def _eye(call: Call) -> Value:
    rows, columns = call.get(0, "N"), call.get(1, "M")
    return Array((as_size(rows), as_size(rows if is_none(columns) else columns)))


@rule(numpy="identity")
def _identity(call: Call) -> Value:
    return Array((as_size(call.get(0, "n")),) * 2)


@rule(numpy="meshgrid")
def _meshgrid(call: Call) -> Value | None:
    indexing = string(call.keywords.get("indexing", Const("xy")))
    if indexing is None or "sparse" in call.keywords:
        return None
    sizes = [call.geometry.size(call.geometry.of_array(arg)) for arg in call.args]
    if indexing == "xy":
        sizes[:2] = sizes[1::-1]
    return Seq((Array(tuple(sizes)),) * len(sizes), "list")


@rule(nn="one_hot")
def _one_hot(call: Call) -> Value:
    shape, axis = call.geometry.of(call.get(0, "x")), integer(call.keywords.get("axis", Const(-1)))
    return array(
        None if axis is None else inserted(call.geometry, shape, axis, as_size(call.get(1, "num_classes")))
    )


def _random(position: int, parameter: str = "") -> Rule:
    """A sampler whose `shape` is at `position`. Without it the shape is that of its parameter, if it has one."""

    def apply(call: Call) -> Value:
        shape = call.get(position, "shape")
        if not is_none(shape):
            return Array(call.geometry.sizes(shape))
        values = [call.get(i, name) for i, name in enumerate(parameter.split(), 1)]
        return Array(broadcast_values(call.geometry, values))

    return apply


rule(random="bits cauchy exponential gumbel laplace logistic normal rademacher randint uniform")(_random(1))
rule(random="bernoulli")(_random(2, "p"))
rule(random="gamma")(_random(2, "a"))
rule(random="poisson")(_random(2, "lam"))
rule(random="beta")(_random(3, "a b"))
rule(random="truncated_normal")(_random(3, "lower upper"))


@rule(random="split")
def _split_key(call: Call) -> Value:
    # A key is a scalar or a pair of words, depending on how it was made.
    count = call.get(1, "num") or Const(2)
    return array(None if integer(count) is None else (as_size(count), Span(Unknown())))


@rule(random="permutation")
def _permutation(call: Call) -> Value | None:
    value = call.get(1, "x")
    if isinstance(value, Sym):
        return Array((value,)) if is_integer(value) else None
    return Array(value.shape) if isinstance(value, Array) and value.shape else None


def _at_least(wanted: int) -> Callable[[Call], Value | None]:
    def apply(call: Call) -> Value | None:
        if len(call.args) != 1:
            return None
        shape = call.geometry.of(call.args[0])
        if rank(shape) is not None:
            return Array((*(ONE,) * (wanted - len(shape)), *shape))
        if call.geometry.lowest_rank(shape) >= wanted:
            return Array(shape)
        found = call.geometry.locate(shape, [-1]) if call.geometry.lowest_rank(shape) else None
        result = (Span(Unknown()), found[0][-1] if found else Unknown())
        call.geometry.at_least(result, wanted)
        return Array(result)

    return apply


rule(numpy="atleast_1d")(_at_least(1))
rule(numpy="atleast_2d")(_at_least(2))


@rule(numpy="shape")
def _shape(call: Call) -> Value:
    value = call.get(0, "a")
    return Seq(array(None).shape if isinstance(value, Sym) else call.geometry.of(value))


@rule(numpy="ndim")
def _ndim(call: Call) -> Value | None:
    return None if isinstance(call.get(0, "a"), Sym) else call.geometry.length(call.shape())
