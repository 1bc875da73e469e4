"""Follows a call into a function of the project, through `jit` and `grad`."""

from __future__ import annotations

import ast
from dataclasses import replace

from nnx_codemod.callers.callables import Callee, Function, Transform, bind, parameter_names, positional_names
from nnx_codemod.callers.classes import makes_arrays
from nnx_codemod.callers.code import MODEL, OPTIMIZER, Holder, joined
from nnx_codemod.callers.lookup import is_spread, literal, own_nodes
from nnx_codemod.callers.statements import RESULT, finish, returned_objects, set_variable
from nnx_codemod.callers.tracer import Frame, Tracer
from nnx_codemod.callers.values import (
    Instance,
    Key,
    Lost,
    Part,
    Plain,
    Record,
    Tree,
    Value,
    bare_params,
    flows,
    fresh,
    is_lost,
    join,
    leaves,
    outline,
    parts,
    tuple_of,
    with_parts,
)
from nnx_codemod.project.file import defaults

_MAX_CALLS = 20_000
_OPTIONS = {
    "jit": {"static_argnums", "static_argnames", "donate_argnums", "donate_argnames"},
    "grad": {"argnums", "has_aux"},
    "value_and_grad": {"argnums", "has_aux"},
}


class TooLarge(Exception):
    """The code has more paths than can be traced in reasonable time."""


def call(t: Tracer, node: ast.Call, library_name: str) -> Value:
    expressions = [*node.args, *(keyword.value for keyword in node.keywords)]
    values = {expression: t.evaluate(expression) for expression in expressions}
    everything = tuple_of(*values.values())
    if is_lost(everything):
        return Lost()
    callee = t.callables.callee(node.func)
    if (
        callee
        and (flows(everything) or _reaches_flow(t, callee.function))
        and _can_follow(t, callee.function)
    ):
        return _follow(t, node, callee, values)
    keys = [value for value in values.values() if isinstance(value, Key)]
    if keys and library_name.startswith("jax.random.") and library_name.endswith(("split", "fold_in")):
        for expression, value in values.items():
            if not isinstance(value, Key):
                t.as_plain(value, expression)
                t.drop(expression, flows(*keys))
        return Key(keys[0].flow, t.term(library_name, *(getattr(v, "term", None) for v in values.values())))
    terms = [t.as_plain(value, expression).term for expression, value in values.items()]
    if flows(everything):
        return Lost()
    names = [keyword.arg for keyword in node.keywords]
    return Plain(t.term(library_name, *terms, *names)) if t.lookup.is_pure_call(node) else Plain()


def _reaches_flow(t: Tracer, function: Function) -> bool:
    """Whether the function, or one that it calls, constructs a model or reads a variable that holds one."""
    if function in t.leads_to_flow:
        return True
    outer = t.callables.outer_variables(function)
    return any(flows(t.memory.variables.get(variable)) for variable in outer)


def _can_follow(t: Tracer, function: Function) -> bool:
    is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(function))
    return not is_generator and all(frame.scope.node is not function for frame in t.frames)


def _follow(t: Tracer, node: ast.Call, callee: Callee, values: dict[ast.expr, Value]) -> Value:
    t.calls_followed += 1
    if t.calls_followed > _MAX_CALLS:
        raise TooLarge
    function = callee.function
    arguments = bind(node, function)
    for expression, value in values.items():
        if expression not in arguments.values() or t.shrinks(value):
            values[expression] = t.as_plain(value, expression)
    given = {name: values[expression] for name, expression in arguments.items()}
    owners = flows(*given.values())
    for name in defaults(function.args):
        if name in given and t.vanishes(given[name]):
            return t.block(
                owners, arguments[name], "unsupported-form", "{} goes to a parameter with a default"
            )
    gradients = [transform for transform in callee.transforms if transform.kind != "jit"]
    wrt = _differentiated(gradients[0], function) if gradients else None
    if len(gradients) > 1 or gradients and wrt not in given:
        t.block(owners, node, "raw-transform", "the gradient in {} is not that of one plain argument")
        return Lost() if owners else Plain()

    frame = Frame(t.lookup.file(function).scope_in(function), node, bool(callee.transforms))
    _find_holders(frame, given)
    result = _under_transforms(t, callee, frame, given, wrt)
    if is_lost(result):
        return Lost()
    if gradients:
        result = _gradient(t, node, gradients[0], frame, wrt or "", given[wrt or ""], result)
    t.plan.followed.add(node)
    _plan_signature(t, node, callee, frame, given, result)
    return _receive(t, node, result)


def _differentiated(transform: Transform, function: Function) -> str | None:
    position = literal(transform.options.get("argnums"), None) if "argnums" in transform.options else 0
    names = positional_names(function)
    return names[position] if isinstance(position, int) and 0 <= position < len(names) else None


def _find_holders(frame: Frame, given: dict[str, Value]) -> None:
    """Each object takes the place of the first argument that holds part of it, or of its bare parameters."""
    function = frame.scope.node
    assert isinstance(function, Function)
    names = [name for name in parameter_names(function) if name in given]
    for name in sorted(names, key=lambda name: not bare_params(given[name])):
        for part in parts(given[name]):
            frame.holders.setdefault((part.instance, part.role), Holder(frame.scope, name, part.role))


def _under_transforms(
    t: Tracer, callee: Callee, frame: Frame, given: dict[str, Value], wrt: str | None
) -> Value:
    """A transform's arguments are not the same weights as those in its closure: the first are traced."""
    traced = [wrt] if wrt else []
    if any(transform.kind == "jit" for transform in callee.transforms):
        traced = list(given)
    inner: dict[tuple[Instance, str], int] = {}
    outer = dict(t.memory.versions)
    for part in (part for name in traced for part in parts(given[name])):
        is_gradient_only = traced == [wrt] and len(callee.transforms) == 1
        inner |= {
            k: fresh() for k in outer if k[0] is part.instance and (k[1] == part.name or not is_gradient_only)
        }

    def enter(part: Part) -> Part:
        key = (part.instance, part.name)
        return replace(part, version=inner[key]) if key in inner and part.version == outer[key] else part

    def leave(part: Part) -> Part:
        key = (part.instance, part.name)
        return replace(part, version=outer[key]) if inner.get(key) == part.version else part

    differentiated = {(part.instance, part.name) for part in parts(given[wrt])} if wrt else set()
    inside = {}
    for name, value in given.items():
        inside[name] = with_parts(
            value, lambda p, name=name: p if name != wrt and (p.instance, p.name) in differentiated else enter(p)  # type: ignore[misc]
        )
    t.memory.versions |= inner
    t.steps |= {version: t.steps.get(outer[key], outer[key]) for key, version in inner.items()}
    result = _run(t, frame, inside)
    for key, version in inner.items():
        if t.memory.versions[key] == version:
            t.memory.versions[key] = outer[key]
        elif key in differentiated and frame.call:
            t.block([key[0].flow], frame.call, "raw-transform", "{} updates the weights under `grad`")
    return with_parts(result, leave)


def _run(t: Tracer, frame: Frame, given: dict[str, Value]) -> Value:
    function = frame.scope.node
    assert isinstance(function, Function) and frame.call
    _forget(t, frame)
    fallbacks = {} if is_spread(frame.call) else defaults(function.args)
    for name in parameter_names(function):
        omitted = Plain(t.term(fallbacks[name])) if name in fallbacks else Plain()
        set_variable(t, (frame.scope, name), given.get(name, omitted))
    t.frames.append(frame)
    if isinstance(function, ast.Lambda):
        finish(t, function.body, function.body)
    elif t.run(function.body):
        finish(t, function, None)
    t.frames.pop()
    if not frame.returns:
        return Plain()
    t.memory = join(frame.returns)
    if not any(isinstance(node, Function) for node in own_nodes(function)):
        _forget(t, frame)
    return t.memory.variables.pop(RESULT)


def _forget(t: Tracer, frame: Frame) -> None:
    for name in frame.scope.bindings:
        t.memory.variables.pop((frame.scope, name), None)


def _gradient(
    t: Tracer, node: ast.Call, transform: Transform, frame: Frame, wrt: str, argument: Value, result: Value
) -> Value:
    gradient: Value = Plain()
    if params := bare_params(argument):
        holder = frame.holders[params.instance, MODEL]
        if holder.source != wrt:
            return t.block(argument, node, "several-weight-sets", "{} is given the same weights twice")
        frame.used.add(holder)
        gradient = Tree(params.instance)
    elif flows(argument):
        return t.block(
            argument, node, "raw-transform", "{} differentiates something other than the parameters"
        )
    has_aux = literal(transform.options.get("has_aux"), None) if "has_aux" in transform.options else False
    loss, aux = result.values if isinstance(result, Record) and len(result.items) == 2 else (result, Plain())
    if flows(loss) or returned_objects(aux) or (flows(aux) and has_aux is not True):
        return t.block(result, node, "raw-transform", "the result of {} is not a loss with auxiliary values")
    if transform.kind == "value_and_grad":
        value = tuple_of(result, gradient)
    elif has_aux is None:
        return t.block(argument, node, "unsupported-form", "`has_aux` of {} is not a literal")
    else:
        value = tuple_of(gradient, aux) if has_aux else gradient  # type: ignore[assignment]
    return value if flows(value) else Plain()


def _plan_signature(
    t: Tracer, node: ast.Call, callee: Callee, frame: Frame, given: dict[str, Value], result: Value
) -> None:
    function, owners = callee.function, flows(*given.values(), result)
    parameters: dict[str, list[Holder]] = {name: [] for name, value in given.items() if t.vanishes(value)}
    arguments: dict[str, list[Holder]] = {name: [] for name in parameters}
    for (instance, role), holder in sorted(frame.holders.items(), key=lambda item: item[0][1] == OPTIMIZER):
        if isinstance(holder.source, str) and holder in frame.used:
            t.use(holder, instance, frame.scope)
            parameters[holder.source].append(holder)
            arguments[holder.source].append(t.holder(instance, role, node, changes=holder in frame.changed))
    shape = sorted((name, outline(value)) for name, value in given.items() if flows(value))
    t.plan.inputs.put(function, tuple(shape), owners)
    t.plan.parameters.put(function, _frozen(parameters), owners)
    t.plan.arguments.put(node, (function, _frozen(arguments)), owners)
    if not owners:
        return
    t.plan.dependents[function] |= owners
    for transform in callee.transforms:
        t.plan.transforms[transform] = function
        literals = [transform.chosen(prefix, function) for prefix in ("static_", "donate_")]
        if not transform.options.keys() <= _OPTIONS[transform.kind] or None in literals:
            message = "{} has options that cannot be carried over"
            t.block(owners, transform.call or transform.name, "raw-transform", message)
    is_hot = any(f.loops for f in t.frames) and not any(f.is_transformed for f in t.frames)
    if is_hot and any(parameters.values()) and callee.transforms and callee.transforms[0].kind == "jit":
        t.plan.hot_steps[function] = (owners, _why_unbound(t, callee, given))


def _frozen(holders: dict[str, list[Holder]]) -> tuple[tuple[str, tuple[Holder, ...]], ...]:
    return tuple(sorted((name, tuple(items)) for name, items in holders.items()))


def _why_unbound(t: Tracer, callee: Callee, given: dict[str, Value]) -> str:
    if any(isinstance(leaf, Tree) for value in given.values() for leaf in leaves(value)):
        return "it takes gradients as an argument"
    donated = [given.get(name) for name in callee.transforms[0].chosen("donate_", callee.function) or ()]
    for flow in flows(*given.values()) if flows(*donated) else ():
        if flow.model_class.may_hold_arrays or any(makes_arrays(t.lookup, a) for a in flow.arguments):
            return "it donates a model that may hold plain arrays"
    return ""


def _receive(t: Tracer, node: ast.Call, result: Value) -> Value:
    if t.vanishes(result):
        is_discarded = isinstance(t.lookup.parent(node), ast.Expr)
        names = [t.create(*pair, node) for pair in returned_objects(result) if not is_discarded]
        t.plan.hoist(node, flows(result), (joined([*names]), " = ", node) if names else node)
        return with_parts(result, lambda part: replace(part, is_returned=False))
    return unpacked_at_once(t, node, result)


def unpacked_at_once(t: Tracer, node: ast.Call, result: Value) -> Value:
    if t.shrinks(result) and not isinstance(
        t.lookup.parent(node), ast.Assign | ast.Return | ast.Expr | ast.Lambda
    ):
        return t.block(result, node, "unsupported-form", "the result of {} is not unpacked at once")
    return result
