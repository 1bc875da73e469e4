"""Reductions, and other operations along one axis."""

from __future__ import annotations

from nnx_codemod.rules.arrays.axes import removed
from nnx_codemod.rules.arrays.call import Call, Rule, array, axes_in, flag, is_none, rule
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.spans import blurred, rank
from nnx_codemod.symbolic.symbols import ONE, Const, Span, Sym, Unknown, Value
from nnx_codemod.symbolic.values import Array, Seq, Shape, as_size


def reduced(geometry: Geometry, shape: Shape, axis: Value | None, keepdims: bool | None) -> Shape | None:
    axes = axes_in(shape, axis)
    if keepdims is None:
        return None
    if is_none(axis):
        if not keepdims:
            return ()
        return (ONE,) * len(shape) if rank(shape) is not None else (Span(Unknown()), ONE)
    if not keepdims:
        return None if axes is None else removed(geometry, shape, axes)
    found = None if axes is None else geometry.locate(shape, axes)
    if found is None:
        return blurred(shape)
    return tuple(ONE if i in found[1] else size for i, size in enumerate(found[0]))


def _reduction(keepdims_at: int, axis_at: int = 1) -> Rule:
    def apply(call: Call) -> Value:
        keepdims = call.get(keepdims_at, "keepdims")
        keeps = not is_none(keepdims) and flag(keepdims)
        return array(reduced(call.geometry, call.shape(), call.get(axis_at, "axis"), keeps))

    return apply


_PLAIN = "all any argmax argmin max min ptp"
rule(numpy=_PLAIN + " amax amin nanmax nanmin", method=_PLAIN)(_reduction(3))
rule(numpy="mean median nanmean nansum prod sum", method="mean prod sum")(_reduction(4))
rule(numpy="nanstd nanvar std var", method="std var")(_reduction(5))
rule(numpy="count_nonzero")(_reduction(2))
rule(nn="logsumexp", special="logsumexp")(_reduction(3))
rule(linalg="norm")(_reduction(3, axis_at=2))


@rule(random="categorical")
def _categorical(call: Call) -> Value:
    if not is_none(shape := call.get(3, "shape")):
        return Array(call.geometry.sizes(shape))
    return array(reduced(call.geometry, call.shape(1, "logits"), call.get(2, "axis") or Const(-1), False))


@rule(lax="top_k")
def _top_k(call: Call) -> Value:
    top = Array(call.geometry.changed(call.shape(), call.axis(-1, -1), lambda _: as_size(call.get(1, "k"))))
    return Seq((top, top))


@rule(nn="glu")
def _glu(call: Call) -> Value:
    shape, axis = call.shape(), call.axis(1, -1)
    return Array(call.geometry.changed(shape, axis, lambda n: arithmetic.divide_exactly(n, [Const(2)])))


@rule(numpy="diff")
def _diff(call: Call) -> Value | None:
    if len(call.args) > 3 or {"prepend", "append"} & set(call.keywords):
        return None
    order = as_size(call.get(1, "n") or ONE)
    return Array(
        call.geometry.changed(
            call.shape(), call.axis(2, -1), lambda n: arithmetic.subtract(n, arithmetic.smaller(order, n))
        )
    )


def _fourier(name: str) -> Rule:
    def apply(call: Call) -> Value:
        given = call.get(1, "n")

        def length(size: Sym) -> Sym:
            if not is_none(given):
                size = as_size(given)
            elif name == "irfft":
                size = arithmetic.multiply(Const(2), arithmetic.subtract(size, ONE))
            return arithmetic.add(arithmetic.floor_divide(size, Const(2)), ONE) if name == "rfft" else size

        if name in ("fft", "ifft") and is_none(given):
            return Array(call.shape())
        return Array(call.geometry.changed(call.shape(), call.axis(2, -1), length))

    return apply


for _name in ("fft", "ifft", "rfft", "irfft"):
    rule(fft=_name)(_fourier(_name))


@rule(fft="fft2 ifft2 fftn ifftn")
def _fourier_of_several_axes(call: Call) -> Value:
    return Array(call.shape() if is_none(call.get(1, "s")) else blurred(call.shape()))
