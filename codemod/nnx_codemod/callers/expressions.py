"""Traces expressions, and hands each call to the rule that knows it."""

from __future__ import annotations

import ast
from dataclasses import replace

from nnx_codemod.callers import functions, models, saving, training, trees
from nnx_codemod.callers.callables import Function
from nnx_codemod.callers.lookup import Variable, literal
from nnx_codemod.callers.statements import branch, loop, store
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import (
    PARAMS,
    STATS,
    Ambiguous,
    Key,
    Lost,
    Module,
    Part,
    Plain,
    Record,
    Value,
    flows,
    is_lost,
    outline,
    tuple_of,
)
from nnx_codemod.project.file import COMPREHENSIONS

_EAGER_CONSUMERS = frozenset(
    [
        "all",
        "any",
        "dict",
        "list",
        "max",
        "min",
        "set",
        "sorted",
        "sum",
        "tuple",
        "math.fsum",
        "statistics.mean",
    ]
)
_SAME_WEIGHTS = frozenset(
    f"flax.core.{module}{name}"
    for module in ("", "frozen_dict.")
    for name in ("freeze", "unfreeze", "FrozenDict")
)


def evaluate(t: Tracer, node: ast.expr) -> Value:
    match node:
        case ast.Name():
            return _name(t, node)
        case ast.Constant(value):
            return Plain(t.term(type(value), value))
        case ast.Call():
            return _call(t, node)
        case ast.Attribute(owner):
            return attribute(t, node, t.evaluate(owner))
        case ast.Subscript():
            return _subscript(t, node)
        case ast.Tuple(elements):
            return _tuple(t, node, [t.evaluate(element) for element in elements])
        case ast.Dict():
            return _dict(t, node)
        case ast.IfExp(test, body, orelse):
            t.plain(test)
            branch(t, [lambda: bool(t.plain(body)), lambda: bool(t.plain(orelse))])
            return Plain()
        case ast.NamedExpr(target, source):
            store(t, target, t.plain(source))
            return Plain()
        case ast.Lambda(arguments):
            for default in filter(None, (*arguments.defaults, *arguments.kw_defaults)):
                t.plain(default)
            return Plain()
    if isinstance(node, COMPREHENSIONS):
        return _comprehension(t, node)
    children = list(ast.iter_child_nodes(node))
    terms = [t.plain(child).term if isinstance(child, ast.expr) else type(child) for child in children]
    return Plain() if isinstance(node, ast.Yield | ast.Await) else Plain(t.term(type(node), *terms))


def _is_text(node: ast.expr | None) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _name(t: Tracer, node: ast.Name) -> Value:
    variable = t.lookup.variable(node)
    if variable and t.lookup.is_set_elsewhere(variable) and not flows(t.memory.variables.get(variable)):
        return Plain()
    value = t.memory.variables.get(variable) or _global_module(t, variable)
    if not variable or not value:
        # Left out of `reads`, since this may be a flow's variable that some other run of the code has set.
        return Plain(t.term(t.lookup.resolve(node) or variable or node.id))
    if isinstance(value, Ambiguous):
        code = "several-configurations" if value.is_module else "several-weight-sets"
        return t.block(value, node, code, "{} holds different things on different paths")
    if not is_lost(value):
        t.plan.reads.put(node, outline(value), flows(value))
    is_local = variable[0] is t.frame.scope or isinstance(variable[0].node, COMPREHENSIONS)
    if flows(value) and not is_local and not _global_module(t, variable):
        # A closure may outlive the function that set the variable, and then only it depends on that.
        scopes = [frame.scope for frame in t.frames]
        for scope in scopes[scopes.index(variable[0]) + 1 if variable[0] in scopes else -1 :]:
            if isinstance(scope.node, Function):
                t.plan.dependents[scope.node] |= flows(value)
    return value


def _global_module(t: Tracer, variable: Variable | None) -> Value | None:
    source = variable[0].bindings[variable[1]][0].value if variable else None
    flow = t.constructions.get(source) if isinstance(source, ast.Call) else None
    return models.module_of(t, flow) if flow and t.is_global(flow) else None


def attribute(t: Tracer, node: ast.Attribute, owner: Value) -> Value:
    if isinstance(owner, Plain):
        if (name := t.lookup.external(node)) and not t.lookup.is_assigned_anywhere(node.attr):
            return Plain(t.term(name))
        return _member(t, owner, node.attr)
    if isinstance(owner, Module) and not owner.is_apply:
        return replace(owner, is_apply=True) if node.attr == "apply" else models.field(t, node, owner)
    if isinstance(owner, Record) and owner.kind == "state":
        return training.field(t, node, owner)
    return t.escape(owner, node.value)


def _member(t: Tracer, owner: Plain, name: str) -> Plain:
    return Plain() if t.lookup.is_assigned_anywhere(name) else Plain(t.term("member", owner.term, name))


def _subscript(t: Tracer, node: ast.Subscript) -> Value:
    owner, index, key = t.evaluate(node.value), t.plain(node.slice), literal(node.slice)
    if isinstance(owner, Plain) and isinstance(key, str):
        return _member(t, owner, key)
    if isinstance(owner, Plain | Key):
        return replace(owner, term=t.term("item", owner.term, key if isinstance(key, int) else (index.term,)))
    if (
        isinstance(owner, Record)
        and owner.kind in ("tuple", "variables")
        and (item := owner.get(key))
        and (t.vanishes(owner) or owner.kind == "tuple" and not t.shrinks(owner))
    ):
        return item
    if isinstance(owner, Record) and owner.kind == "variables" and key != PARAMS:
        return t.block(
            owner, node, "other-collections", "{} is not a collection that the model is known to have"
        )
    return t.escape(owner, node.value)


def _tuple(t: Tracer, node: ast.Tuple, items: list[Value]) -> Value:
    value = tuple_of(*items)
    if not flows(value) and not is_lost(value):
        return Plain(t.term(tuple, *(getattr(item, "term", None) for item in items)))
    if any(isinstance(element, ast.Starred) for element in node.elts):
        return t.escape(value, node)
    return value


def _dict(t: Tracer, node: ast.Dict) -> Value:
    """Understands `{"params": ..., "batch_stats": ...}` and `{**variables, **updates}`."""
    items: list[tuple[object, Value]] = []
    for key, source in zip(node.keys, node.values):
        name = key and (literal(key) if _is_text(key) else t.plain(key))
        value = t.evaluate(source)
        is_merged = not key and isinstance(value, Record) and value.kind == "variables"
        items += [item for item in value.items if item[0]] if is_merged else [(name, value)]  # type: ignore[union-attr]
    values = tuple_of(*(value for _, value in items))
    if is_lost(values):
        return Lost()
    if not flows(values):
        return Plain(t.term(dict, *items))
    if not all(key in (PARAMS, STATS) for key, _ in items):
        has_variables = any(isinstance(value, Part) and value.name == key for key, value in items)
        code = (
            "other-collections"
            if has_variables and isinstance(t.lookup.parent(node), ast.Call)
            else "flow-escapes"
        )
        return t.block(values, node, code, "{} holds more than the model's own collections")
    found = {key: value for key, value in items if isinstance(value, Part) and value.name == key}
    if not all(isinstance(value, Part) and value.name == key for key, value in items):
        return t.block(values, node, "several-weight-sets", "{} holds other weights than the model's own")
    if len({part.instance for part in found.values()}) > 1:
        return t.block(values, node, "several-weight-sets", "{} mixes the variables of two models")
    return Record("variables", tuple((name, found[name]) for name in (PARAMS, STATS) if name in found))


def _comprehension(t: Tracer, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Value:
    t.plain(node.generators[0].iter)
    if isinstance(node, ast.GeneratorExp) and t.lookup.called(t.lookup.parent(node)) not in _EAGER_CONSUMERS:
        return Plain()  # runs at some later time, so any use of a flow in it counts as not followed

    def once() -> bool:
        for generator in node.generators:
            if generator is not node.generators[0]:
                t.plain(generator.iter)
            store(t, generator.target, Plain())
            for test in generator.ifs:
                t.plain(test)
        for element in (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,):
            t.plain(element)
        return True

    loop(t, lambda: None, once, [])
    return Plain()


def _call(t: Tracer, node: ast.Call) -> Value:
    if node in t.constructions:
        return models.construct(t, t.constructions[node])
    name = t.lookup.called(node)
    if name in _SAME_WEIGHTS and len(node.args) == 1:
        t.plan.erased.add(node)
        value = t.evaluate(node.args[0])
        return value if t.vanishes(value) else t.as_plain(value, node.args[0])
    for rule in (models.transformed_method, training.library_call, trees.library_call, saving.library_call):
        if (result := rule(t, node, name)) is not None:
            return result
    if isinstance(node.func, ast.Attribute):
        owner = t.evaluate(node.func.value)
        for method_rule in (models.method, training.method, saving.method):
            if (result := method_rule(t, node, node.func.attr, owner)) is not None:
                return result
        function = attribute(t, node.func, owner)
    else:
        function = t.evaluate(node.func)
    if (result := models.call(t, node, function)) is not None:
        return result
    t.as_plain(function, node.func)
    result = functions.call(t, node, name)
    return Lost() if is_lost(function) else result
