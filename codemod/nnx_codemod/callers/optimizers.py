"""Checks that an Optax transformation treats all weights alike, whatever their names."""

from __future__ import annotations

import ast

from nnx_codemod.callers.lookup import is_spread, literal, own_nodes
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import Flow
from nnx_codemod.project.linen_names import TREE_MAPS

_BY_NAME = frozenset(["masked", "multi_transform", "partition", "freeze", "selective_transform"])
#: These take user code or change what the parameters are.
_OPAQUE = frozenset(
    [
        "GradientTransformation",
        "GradientTransformationExtraArgs",
        "stateless",
        "lookahead",
        "named_chain",
        "lbfgs",
        "polyak_sgd",
    ]
)
#: The number of leading arguments that are transformations; `None` is all.
_COMBINATORS = {
    "chain": None,
    "MultiSteps": 1,
    "apply_if_finite": 1,
    "flatten": 1,
    "with_extra_args_support": 1,
}
#: Optimizers that take a mask by position, with the number of arguments before it.
_MASK_POSITIONS = {"add_decayed_weights": 1, "lars": 2} | dict.fromkeys(
    ["adadelta", "adafactor", "adamaxw", "adamw", "adan", "lamb", "lion", "nadamw"], 4
)


def check_transformation(t: Tracer, flow: Flow, node: ast.expr) -> None:
    pending = t.callables.origins(node)
    for origin in pending:
        name = _optax_name(t, origin)
        if not name or not isinstance(origin, ast.Call) or is_spread(origin) or name in _OPAQUE:
            t.block([flow], origin, "unknown-optimizer", "{} is not a plain Optax transformation")
            continue
        masks = [keyword.value for keyword in origin.keywords if "mask" in (keyword.arg or "")]
        has_mask = len(origin.args) > _MASK_POSITIONS.get(name, len(origin.args))
        if name in _BY_NAME or has_mask or not all(_ignores_names(t, mask) for mask in masks):
            t.block([flow], origin, "weights-by-name", "{} treats some weights differently")
        if name in _COMBINATORS:
            inner = origin.args[: _COMBINATORS[name]] or [keyword.value for keyword in origin.keywords]
            pending += [o for part in inner for o in t.callables.origins(part) if o not in pending]


def _optax_name(t: Tracer, node: ast.expr) -> str:
    name = t.lookup.called(node)
    if (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Call)
        and node.func.args
        and t.lookup.called(node.func).endswith(".inject_hyperparams")
    ):
        name = t.lookup.external(node.func.args[0])
    library, _, member = name.partition(".")
    return member.removeprefix("transforms.") if library == "optax" and "contrib" not in member else ""


def _ignores_names(t: Tracer, mask: ast.expr) -> bool:
    """True for no mask, and for a function that is just `jax.tree.map(test, params)`."""
    callee = t.callables.callee(mask)
    if not callee or len(callee.function.args.args) != 1:
        return literal(mask) is None
    function = callee.function
    results: list[object] = [n.value for n in own_nodes(function) if isinstance(n, ast.Return)]
    results = results or [function.body]
    result, parameter = results[0], function.args.args[0].arg
    reads = t.lookup.reads((t.lookup.file(function).scope_in(function), parameter))
    is_map = isinstance(result, ast.Call) and t.lookup.called(result) in TREE_MAPS and not result.keywords
    return len(results) == 1 and is_map and isinstance(result, ast.Call) and result.args[1:] == reads
