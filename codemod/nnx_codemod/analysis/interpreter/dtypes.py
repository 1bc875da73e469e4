"""The dtypes of arrays, for layers and parameters that are given `x.dtype`. Any step not listed here loses the dtype."""

from __future__ import annotations

import ast
from dataclasses import replace

from nnx_codemod.analysis.interpreter import names
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.symbols import NONE, Input, Library, Op, Query, Sym, Value, call, cond, constant
from nnx_codemod.analysis.values import Arguments, Array, Layer, Method, Outside, Seq, code_of
from nnx_codemod.rules.layers.rule import is_given

_FLOAT32 = Library("jax.numpy.float32")
_REARRANGING = frozenset(
    "reshape transpose swapaxes moveaxis squeeze expand_dims flatten ravel tile repeat broadcast_to pad flip roll "
    "rearrange relu stop_gradient with_logical_constraint with_sharding_constraint".split()
)
_PROMOTING = frozenset("Dense DenseGeneral Conv ConvTranspose LayerNorm RMSNorm GroupNorm".split())


def dtype_of(value: Value) -> Sym | None:
    if isinstance(value, Input):
        return Query(value, "dtype") if value.method == "__call__" else None
    return value.dtype if isinstance(value, Array) else None


def typed(value: Value, dtype: Sym | None) -> Value:
    return replace(value, dtype=dtype) if dtype and isinstance(value, Array) and not value.dtype else value


def promoted(*dtypes: Sym | None) -> Sym | None:
    parts: dict[Sym, None] = {}
    for dtype in dtypes:
        if dtype is None:
            return None
        parts |= dict.fromkeys(promoted_parts(dtype))
    return Op("result_type", tuple(parts)) if len(parts) > 1 else next(iter(parts), None)


def promoted_parts(dtype: Sym) -> tuple[Sym, ...]:
    return dtype.parts if isinstance(dtype, Op) and dtype.name == "result_type" else (dtype,)


def read(m: Machine, dtype: Sym, node: ast.Attribute) -> Sym | None:
    """`x.dtype` as an argument. A field's dtype may be a string, so other readers than `self.param` get a real one."""
    user = m.file.parent(node)
    if not isinstance(user, ast.Call | ast.keyword):
        return None
    user = m.file.parent(user) if isinstance(user, ast.keyword) else user
    is_real = isinstance(dtype, Query) or (isinstance(dtype, Op) and dtype.name == "result_type")
    is_initial = isinstance(user, ast.Call) and ast.unparse(user.func) == "self.param"
    return dtype if is_real or is_initial else call(Library("jax.numpy.dtype"), dtype)


def of_operation(op: ast.AST, left: Value, right: Value) -> Sym | None:
    if not isinstance(op, ast.Add | ast.Sub | ast.Mult):
        return None
    arrays = [side for side in (left, right) if type(getattr(constant(side), "value", None)) is not int]
    return promoted(*map(dtype_of, arrays))


def of_call(m: Machine, function: Value, arguments: Arguments) -> Sym | None:
    first = arguments.positional[0].value if arguments.positional else NONE
    if isinstance(function, Layer) and not function.path and not function.site.lifts:
        return _of_layer(m, function.site, dtype_of(first))
    if isinstance(function, Method) and isinstance(function.owner, Array | Input):
        if function.name == "astype" and is_given(first):
            return code_of(first)
        return dtype_of(function.owner) if function.name in _REARRANGING else None
    if isinstance(function, Outside) and function.name.startswith(("jax.", "einops.", "flax.linen.")):
        name = function.name.rpartition(".")[2]
        if name in ("concatenate", "stack") and isinstance(first, Seq) and "dtype" not in arguments.keywords:
            return promoted(*map(dtype_of, first.items))
        return dtype_of(first) if name in _REARRANGING else None
    return None


def _of_layer(m: Machine, site: Site, given: Sym | None) -> Sym | None:
    if site.rule is None or site.factory or site.arguments.is_open:
        return None
    if site.subclass and site.subclass.own_methods.keys() - {"__init__"}:
        return None
    if site.rule.linen == "Dropout":
        return given
    values = site.values
    weights = code_of(values.get("param_dtype", _FLOAT32))
    if site.rule.linen == "Embed":
        inferred = weights
    elif site.rule.linen in _PROMOTING and not {"use_scale", "promote_dtype", *site.rule.linen_only} & {
        *values
    }:
        inferred = promoted(given, weights)
    elif site.rule.noun == "attention" and not {*site.rule.linen_only} & {*values}:
        inferred = None
    else:
        return None
    if not is_given(values.get("dtype")):
        return inferred
    chosen = code_of(values["dtype"])
    if chosen is None or not (names.may_be_none(m, chosen) or "param_dtype" in values):
        return chosen
    return inferred and cond(Op("is", (chosen, NONE)), inferred, chosen)
