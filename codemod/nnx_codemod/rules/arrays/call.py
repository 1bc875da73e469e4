"""What a shape rule is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.spans import rank_key, unknown_shape
from nnx_codemod.symbolic.symbols import NONE, Const, Op, Span, Sym, Value, constant, integer
from nnx_codemod.symbolic.values import Array, Seq, Shape, as_sequence

_FIRST_NAMES = ("x", "a", "operand", "array", "inputs", "arr", "ary", "m", "A", "image", "tensor")


@dataclass(frozen=True)
class Call:
    """One call of a library function. For an array's method, the array is the first argument."""

    args: Sequence[Value]
    keywords: Mapping[str, Value]
    geometry: Geometry
    #: Calls a function value, as `lax.cond` or `jax.tree.map` would.
    invoke: Callable[[Value, Sequence[Value]], Value]

    def get(self, position: int, *names: str) -> Value | None:
        if 0 <= position < len(self.args):
            return self.args[position]
        return next((self.keywords[name] for name in names if name in self.keywords), None)

    def shape(self, position: int = 0, *names: str) -> Shape:
        """The shape of an argument that must be an array."""
        names = names or (_FIRST_NAMES if position == 0 else ())
        return self.geometry.of_array(self.get(position, *names))

    def axis(self, position: int, default: int | None, name: str = "axis") -> int | None:
        """One axis of the first argument, or `None` if it is not known which."""
        value = self.get(position, name)
        if value is None:
            return default
        return axis_in(self.shape(), value) if integer(value) is None else integer(value)

    def rest(self, position: int, *names: str) -> Value | None:
        """A tuple that a method also takes spread out, as in `x.reshape(2, 3)`."""
        return (
            Seq(tuple(self.args[position:])) if len(self.args) > position + 1 else self.get(position, *names)
        )


#: Returns what is known of the result, or `None` for nothing.
Rule = Callable[[Call], Value | None]

#: By family and name, such as `numpy.sum`. The families are in `rules.arrays`; `method` holds an array's methods.
RULES: dict[str, Rule] = {}


def rule(**families: str) -> Callable[[Rule], Rule]:
    """Register a rule under the space-separated names given for each family."""

    def register(function: Rule) -> Rule:
        for family, names in families.items():
            RULES.update({f"{family}.{name}": function for name in names.split()})
        return function

    return register


def is_none(value: Value | None) -> bool:
    return value is None or constant(value) == NONE


def flag(value: Value | None, default: bool = False) -> bool | None:
    """An option's truth, or `None` if that is not known."""
    if value is None:
        return default
    return bool(known.value) if (known := constant(value)) else None


def string(value: Value | None) -> str | None:
    known = constant(value)
    return known.value if known and isinstance(known.value, str) else None


def items(value: Value | None) -> tuple[Value, ...] | None:
    """The items of a tuple or list of known length."""
    value = value and as_sequence(value)
    return value.items if isinstance(value, Seq) and value.is_fixed else None


def axis_in(shape: Shape, value: Value | None) -> int | None:
    """An axis of `shape`. One that is written as `x.ndim - 1` counts from the back."""
    root, extra = rank_key(shape)
    if integer(value) is not None or root is None or not isinstance(value, Sym):
        return integer(value)
    length = arithmetic.add(Op("len", (Span(root),)), Const(extra))
    axis = integer(arithmetic.canonical(arithmetic.subtract(value, length)))
    return axis if axis is not None and axis < 0 else None


def axes_in(shape: Shape, value: Value | None) -> list[int] | None:
    """One axis of `shape`, or several."""
    found = items(value)
    axes = [axis_in(shape, item) for item in ((value,) if found is None else found)]
    return None if None in axes else [axis for axis in axes if axis is not None]


def array(shape: Shape | None) -> Array:
    return Array(unknown_shape() if shape is None else shape)
