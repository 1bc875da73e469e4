"""The shapes that array operations give.

A size that a rule claims is right for every rank and every size that the code could run with. Any other is `Unknown`.
`Geometry` makes the few exceptions, which docs/limits.md lists.
"""

from __future__ import annotations

import ast

from nnx_codemod.rules.arrays import (  # noqa: F401  (importing them registers their rules)
    axes,
    control,
    creation,
    joining,
    neural,
    patterns,
    reductions,
    reshape,
)
from nnx_codemod.rules.arrays.call import RULES, Call, Rule, array
from nnx_codemod.rules.arrays.elementwise import broadcast_values, unchanged, unchanged_tree
from nnx_codemod.rules.arrays.indexing import UPDATES, At, Slice, index
from nnx_codemod.rules.arrays.products import einsum_shape, matmul_shape
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.symbols import Value
from nnx_codemod.symbolic.values import Array, Seq

__all__ = [
    "Slice",
    "attribute",
    "einsum_shape",
    "function_rule",
    "index",
    "keeps_shape",
    "method_rule",
    "operator",
]

FAMILIES = {
    "numpy": "numpy jax.numpy",
    "linalg": "numpy.linalg jax.numpy.linalg",
    "fft": "numpy.fft jax.numpy.fft",
    "nn": "jax.nn flax.linen flax.nnx flax.linen.activation flax.linen.attention flax.linen.pooling "
    "flax.linen.spmd flax.linen.partitioning",
    "dtypes": "flax.linen.dtypes flax.nnx.nn.dtypes",
    "lax": "jax.lax",
    "random": "jax.random",
    "special": "jax.scipy.special",
    "image": "jax.image",
    "tree": "jax.tree jax.tree_util",
    "jax": "jax jax.ad_checkpoint",
    "einops": "einops einops.einops",
}
_FAMILY_OF = {module: family for family, modules in FAMILIES.items() for module in modules.split()}


def function_rule(dotted: str) -> Rule | None:
    """The rule for a library function, by its canonical dotted name."""
    module, _, name = dotted.rpartition(".")
    return RULES.get(f"{_FAMILY_OF.get(module)}.{name}")


def method_rule(name: str) -> Rule | None:
    """The rule for a method of an array, or of `array.at[...]`."""
    plain = RULES.get(f"method.{name}")
    if name not in UPDATES:
        return plain

    def either(call: Call) -> Value | None:
        if isinstance(at := call.args[0], At):
            return at.result(call.geometry, name)
        return plain(call) if plain else None

    return either


def attribute(geometry: Geometry, value: Value, name: str) -> Value | None:
    """`array.shape`, `.ndim`, `.size`, `.T`, `.original` and the like."""
    if name == "at":
        return At(value)
    if name not in ("shape", "ndim", "size", "real", "imag", "T", "mT"):
        return None
    shape = geometry.of_array(value)
    if name in ("T", "mT"):
        return array(
            axes.permuted(geometry, shape, None) if name == "T" else axes.swapped(geometry, shape, -1, -2)
        )
    if name in ("ndim", "size"):
        return geometry.length(shape) if name == "ndim" else geometry.size(shape)
    return Seq(shape) if name == "shape" else Array(shape)


def operator(geometry: Geometry, op: ast.operator | ast.cmpop, left: Value, right: Value) -> Value:
    if isinstance(op, ast.MatMult):
        return array(matmul_shape(geometry, geometry.of_array(left), geometry.of_array(right)))
    return Array(broadcast_values(geometry, [left, right], is_sum=isinstance(op, ast.Add | ast.Sub)))


def keeps_shape(dotted: str) -> bool:
    """Whether the function, called on one array, returns one of the same shape."""
    return function_rule(dotted) in (unchanged, unchanged_tree)
