"""Methods under `nn.scan` whose steps share their weights, as in a recurrent layer."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Any

from nnx_codemod.analysis.classes import ModuleClass

_KEPT_OPTIONS = ("reverse", "unroll", "length")


@dataclass(frozen=True)
class ScannedMethod:
    decorator: ast.Call
    #: For each argument after the carry: the axis that is scanned, or `None`.
    in_axes: tuple[int | None, ...]
    out_axis: int
    #: Those that NNX's `scan` takes as they are.
    options: tuple[ast.keyword, ...] = ()


def scanned(cls: ModuleClass, method: ast.FunctionDef) -> ScannedMethod | None:
    """The scan round a method, if it has an exact NNX form or already is in it."""
    decorator, names = next(iter(method.decorator_list), None), cls.decorators(method)
    spec = method.args
    if not isinstance(decorator, ast.Call) or len(spec.args) < 2 or set(names[1:]) - {"flax.linen.compact"}:
        return None
    if spec.posonlyargs or spec.kwonlyargs or spec.vararg or spec.kwarg or spec.defaults:
        return None
    given = {keyword.arg: _literal(cls, keyword.value) for keyword in decorator.keywords}
    in_axes, out_axes = given.pop("in_axes", 0), given.pop("out_axes", 0)
    if names[0] == "flax.nnx.scan" and isinstance(in_axes, tuple) and isinstance(out_axes, tuple):
        in_axes, out_axes = in_axes[2:], out_axes[-1]
    elif names[0] != "flax.linen.scan" or len(decorator.args) != 1:
        return None
    else:
        shared, splits = given.pop("variable_broadcast", None), given.pop("split_rngs", None)
        if (
            shared not in ("params", ("params",))
            or splits != {"params": False}
            or {*given} - {*_KEPT_OPTIONS}
        ):
            return None
    axes: tuple[Any, ...] = in_axes if isinstance(in_axes, tuple) else (in_axes,) * (len(spec.args) - 2)
    if len(axes) != len(spec.args) - 2 or type(out_axes) is not int:
        return None
    if not all(axis is None or type(axis) is int for axis in axes):
        return None
    return ScannedMethod(
        decorator, axes, out_axes, tuple(k for k in decorator.keywords if k.arg in _KEPT_OPTIONS)
    )


def _literal(cls: ModuleClass, node: ast.expr) -> object:
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(_literal(cls, item) for item in node.elts)
    if cls.index.external_name(node, cls.file).endswith(".broadcast"):
        return None
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return node
