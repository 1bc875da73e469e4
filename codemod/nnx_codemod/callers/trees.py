"""Rules for code that treats the weights as a tree and cares for neither names nor order."""

from __future__ import annotations

import ast

from nnx_codemod.callers.code import MODEL, Code, call, nnx
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import (
    OPT_STATE,
    PARAMS,
    Instance,
    Lost,
    Part,
    Plain,
    Record,
    Tree,
    Value,
    bare_params,
    flows,
    is_lost,
    is_record,
    like,
    parts,
    tuple_of,
)
from nnx_codemod.project.linen_names import TREE_MAPS

_LEAVES = frozenset({"jax.tree.leaves", "jax.tree_util.tree_leaves", "jax.tree_leaves"})
_NORMS = frozenset(
    {"optax.global_norm", "optax.tree.norm", "optax.tree_utils.tree_norm", "optax.tree_utils.tree_l2_norm"}
)
_REDUCTIONS = frozenset({"jax.tree.reduce", "jax.tree_util.tree_reduce"})
_ANY_ORDER = frozenset(["sum", "max", "min", "any", "all", "jax.numpy.sum", "numpy.sum"])


def library_call(t: Tracer, node: ast.Call, name: str) -> Value | None:
    if node.keywords or any(isinstance(argument, ast.Starred) for argument in node.args):
        return None
    if name in TREE_MAPS and len(node.args) > 1:
        t.plain(node.args[0])
        return _map(t, node, {argument: t.evaluate(argument) for argument in node.args[1:]})
    if name in ("print", "pprint.pprint"):
        for argument in node.args:
            _as_tree(t, argument, t.evaluate(argument))
        return Plain()
    is_sum = name in _REDUCTIONS and len(node.args) > 1 and _is_addition(t, node.args[0])
    if is_sum or len(node.args) == 1 and (name in _NORMS or name in _LEAVES and _ignores_order(t, node)):
        for position, argument in enumerate(node.args):
            if position != is_sum:
                t.plain(argument)
            elif instance := _as_tree(t, argument, t.evaluate(argument)):
                t.plan.note(
                    instance.flow, node, "all-layers-counted", f"{t.lookup.quote(node)} covers all layers"
                )
        return Plain()
    return None


def _is_addition(t: Tracer, node: ast.expr) -> bool:
    if not isinstance(node, ast.Lambda) or len(node.args.args) != 2:
        return t.lookup.external(node) in ("operator.add", "jax.numpy.add")
    body, total = node.body, node.args.args[0].arg
    names = [part for part in ast.walk(body) if isinstance(part, ast.Name) and part.id == total]
    return (
        isinstance(body, ast.BinOp) and isinstance(body.op, ast.Add) and names in ([body.left], [body.right])
    )


def _ignores_order(t: Tracer, node: ast.AST) -> bool:
    parent = t.lookup.parent(node)
    if isinstance(parent, ast.comprehension) and parent.iter is node:
        parent = t.lookup.parent(t.lookup.parent(parent) or parent)
    if t.lookup.called(parent) in ("jax.numpy.array", "jax.numpy.stack", "numpy.array") and parent:
        parent = t.lookup.parent(parent)
    return t.lookup.called(parent) in _ANY_ORDER or t.lookup.called(parent) == "len"


def _as_tree(t: Tracer, node: ast.expr, value: Value) -> Instance | None:
    """Puts the model's state in the place of its weights. Returns the model that the tree is shaped like."""
    if isinstance(value, Tree):
        return value.instance
    found = parts(value)
    if (
        not found
        or found[0].name == OPT_STATE
        or not (isinstance(value, Part) or is_record(value, "variables"))
    ):
        t.as_plain(value, node)
        return None
    t.check_current(value, node)
    filters = [nnx("Param" if part.name == PARAMS else "BatchStat") for part in found]
    chosen: Code = filters[0] if len(filters) == 1 else ("(", filters[0], ", ", filters[1], ")")
    t.plan.replacements.put(
        node, call(nnx("state"), t.holder(found[0].instance, MODEL, node), chosen), flows(value)
    )
    return found[0].instance


def _map(t: Tracer, node: ast.Call, values: dict[ast.expr, Value]) -> Value:
    everything = tuple_of(*values.values())
    if not flows(everything):
        return Lost() if is_lost(everything) else Plain()
    instances = {_as_tree(t, argument, value) for argument, value in values.items()}
    instance = instances.pop()
    if instances or not instance:
        return t.block(everything, node, "several-weight-sets", "{} combines the weights with another tree")
    weights = [value for value in values.values() if not isinstance(value, Tree)]
    if weights and bare_params(weights[0]) and _replaces_weights(t, node, weights[0]):
        model = t.holder(instance, MODEL, node, changes=True)
        t.plan.hoist(node, [instance.flow], call(nnx("update"), model, node))
        return like(weights[0], t.memory.renew(instance, PARAMS))
    if not all(map(bare_params, weights)) and not isinstance(t.lookup.parent(node), ast.Call):
        return t.block(everything, node, "several-weight-sets", "{} makes a second set of variables")
    return Tree(instance)


def _replaces_weights(t: Tracer, node: ast.Call, weights: Value | Record) -> bool:
    """Whether this is a step by hand: `params = map(f, params, grads)`, or the same after `return`."""
    parent = t.lookup.parent(node)
    if isinstance(parent, ast.Assign) and isinstance(target := parent.targets[0], ast.Name):
        return t.memory.variables.get(t.lookup.variable(target)) == weights
    statement = t.lookup.parent(parent) if isinstance(parent, ast.Tuple) else parent
    return isinstance(statement, ast.Return) and len(node.args) > 2
