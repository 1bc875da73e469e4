"""Rules for the module itself: construction, `init`, `apply`, `bind` and `tabulate`."""

from __future__ import annotations

import ast
from collections.abc import Collection

from nnx_codemod.callers import construction
from nnx_codemod.callers.classes import makes_arrays
from nnx_codemod.callers.code import MODEL, Code, Library, String, nnx
from nnx_codemod.callers.code import call as call_of
from nnx_codemod.callers.functions import unpacked_at_once
from nnx_codemod.callers.lookup import keywords, literal
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import (
    PARAMS,
    STATS,
    Flow,
    Instance,
    Key,
    Lost,
    Module,
    Part,
    Plain,
    Record,
    Value,
    flows,
    is_lost,
    parts,
    tuple_of,
)

_TABLE_OPTIONS = frozenset(
    ["depth", "table_kwargs", "column_kwargs", "console_kwargs", "compute_flops", "compute_vjp_flops"]
)
_LINEN_OPTIONS = frozenset({"method", "mutable", "rngs", "capture_intermediates", "show_repeated"})


def construct(t: Tracer, flow: Flow) -> Value:
    if flow not in t.checked:
        t.checked.add(flow)
        construction.check_arguments(t, flow)
    if flow in t.factories:
        t.plan.replacements.put(flow.call, construction.factory(flow), [flow])
    t.plan.erased.add(flow.call)
    configuration = construction.configuration(t, flow)
    return module_of(t, flow) if t.is_global(flow) else Module(flow, configuration)


def module_of(t: Tracer, flow: Flow) -> Module:
    """The module of a construction that runs just once."""
    return Module(flow, (flow.call,))


def transformed_method(t: Tracer, node: ast.Call, name: str) -> Value | None:
    """`jax.jit(module.init)(...)` and `nn.tabulate(module, key)(...)`."""
    outer = node.func
    if not isinstance(outer, ast.Call) or not outer.args:
        return None
    first = outer.args[0]
    if (
        t.lookup.called(outer) == "jax.jit"
        and isinstance(first, ast.Attribute)
        and first.attr == "init"
        and all((option or "").startswith("static_") for option in keywords(outer))
    ):
        module = t.evaluate(first.value)
        if isinstance(module, Module) and not module.is_apply:
            return _init(t, node, first.value, module)
    if t.lookup.called(outer) == "flax.linen.tabulate" and isinstance(module := t.evaluate(first), Module):
        whole = ast.Call(outer.func, [*outer.args[1:], *node.args], [*node.keywords, *outer.keywords])
        return _tabulate(t, node, first, module, whole)
    return None


def method(t: Tracer, node: ast.Call, name: str, owner: Value) -> Value | None:
    assert isinstance(node.func, ast.Attribute)
    if isinstance(owner, Record) and owner.kind == "bound":
        return _bound_call(t, node, name, owner)
    if not isinstance(owner, Module) or owner.is_apply:
        return None
    if name in ("init", "init_with_output"):
        return _init(t, node, node.func.value, owner, with_output=name != "init")
    if name == "tabulate":
        return _tabulate(t, node, node.func.value, owner, node)
    if name == "bind" and len(node.args) == 1 and not node.keywords:
        t.plan.erased.add(node)
        variables = t.evaluate(node.args[0])
        return (
            Record("bound", (("variables", variables),)) if _instance(t, node, owner, variables) else Lost()
        )
    return None


def call(t: Tracer, node: ast.Call, function: Value) -> Value | None:
    if isinstance(function, Module) and function.is_apply:
        return _apply(t, node, function)
    if isinstance(function, Record) and function.kind == "bound":
        return _bound_call(t, node, "__call__", function)
    return None


def field(t: Tracer, node: ast.Attribute, module: Module) -> Value:
    instances = _visible_instances(t, module)
    if not module.flow.model_class.stores(node.attr):
        return t.block(module, node, "flow-escapes", "{} is neither a field nor a known use of a module")
    if not instances:
        return t.block(module, node, "flow-escapes", "{} is read where no model would have it")
    t.plan.replacements.put(node, (t.holder(instances[0], MODEL, node), f".{node.attr}"), [module.flow])
    return Plain(t.term("member", module.configuration, node.attr))


def _visible_instances(t: Tracer, module: Module) -> list[Instance]:
    held = (
        i
        for frame in reversed(t.frames)
        if t.encloses(frame.scope)
        for i, role in frame.holders
        if role == MODEL
    )
    return [i for i in held if i.configuration == module.configuration and (i, PARAMS) in t.memory.versions]


def _split(
    t: Tracer, node: ast.Call, call: ast.Call, module: Module, first: str, allowed: Collection[str]
) -> tuple[ast.expr, str, ast.Call] | None:
    """Linen's leading argument, the method that runs, and a call that holds just that method's arguments."""
    options = keywords(call)
    leading = call.args[0] if call.args else options.get(first)
    if not leading or isinstance(leading, ast.Starred) or None in options:
        t.block(module, node, "unsupported-form", "the arguments of {} are not written out")
        return None
    own = {"method", *allowed, *([] if call.args else [first])}
    if unknown := options.keys() & _LINEN_OPTIONS - own:
        t.block(module, node, "other-collections", f"{{}} passes `{unknown.pop()}`")
        return None
    name = _method_name(t, options.get("method"), module)
    if not name or not module.flow.model_class.method(name):
        t.block(
            module,
            options.get("method") or node,
            "unsupported-form",
            "{} does not name a method of the class",
        )
        return None
    return leading, name, ast.Call(call.func, call.args[1:], [k for k in call.keywords if k.arg not in own])


def _method_name(t: Tracer, node: ast.expr | None, module: Module) -> str | None:
    if not isinstance(node, ast.Attribute):
        name = (literal(node) if node else None) or "__call__"
        return name if isinstance(name, str) else None
    owner = node.value
    if isinstance(owner, ast.Call) and t.lookup.called(owner) == "nnx_runtime.NNXToLinen.of" and owner.args:
        t.plan.class_uses.add(owner)
        owner = owner.args[0]
    model_class = module.flow.model_class
    if t.lookup.definition(owner) is model_class.node:
        return node.attr
    other = t.evaluate(owner)
    if isinstance(other, Module) and other.flow.model_class is model_class:
        if other.flow is not module.flow:
            t.plan.followers[other.flow] = module.flow
        return node.attr
    return None


def _build(
    t: Tracer, node: ast.Call, receiver: ast.expr, module: Module, key: ast.expr, name: str, inputs: ast.Call
) -> tuple[list[Code], Code, list[Code]] | None:
    t.plain(key)
    construction.evaluate_inputs(t, inputs)
    built = construction.constructor(t, module, receiver, inputs, key, name)
    if not built:
        t.block(
            module, node, "constructor-arguments", "{} does not show every size that the constructor needs"
        )
    return built


def _init(
    t: Tracer, node: ast.Call, receiver: ast.expr, module: Module, *, with_output: bool = False
) -> Value:
    split = _split(t, node, node, module, "rngs", ())
    built = split and _build(t, node, receiver, module, *split)
    if not split or not built:
        return Lost()
    flow, (first, constructor, examples) = module.flow, built
    instance = t.instances.setdefault((flow, node, *(frame.call for frame in t.frames)), Instance(flow))
    instance.configuration = module.configuration
    for key in [key for key in t.memory.versions if key[0] is instance]:
        t.memory.renew(*key)
    model = t.create(instance, MODEL, node)
    statements = [*first, (model, " = ", constructor)]
    if flow.model_class.is_mixed:
        statements.append(call_of(Library("nnx_runtime.lazy_init"), _method_of(model, split[1]), *examples))
    t.plan.hoist(node, [flow], *statements)
    t.plan.initialized.add(flow)
    names = (PARAMS, STATS) if flow.model_class.has_statistics else (PARAMS,)
    variables = Record("variables", tuple((name, t.memory.renew(instance, name)) for name in names))
    if not with_output:
        return variables
    if flow.model_class.may_decode:
        return t.block(module, node, "other-collections", "{} may allocate a decoding cache")
    # `init` leaves the statistics as they start.
    target = call_of(nnx("clone"), model) if flow.model_class.has_statistics else model
    t.plan.replacements.put(node, call_of(_method_of(target, split[1]), *examples), [flow])
    return unpacked_at_once(t, node, tuple_of(Plain(), variables))


def _method_of(model: Code, name: str) -> Code:
    return model if name == "__call__" else (model, f".{name}")


def _tabulate(t: Tracer, node: ast.Call, receiver: ast.expr, module: Module, whole: ast.Call) -> Value:
    flow = module.flow
    if flow.model_class.is_mixed or flow.model_class.may_hold_arrays:
        return t.block(module, node, "flow-escapes", "`nnx.tabulate` may fail on this model, for {}")
    if any(makes_arrays(t.lookup, argument) for argument in flow.arguments):
        return t.block(
            module, node, "flow-escapes", "`nnx.tabulate` fails on a model that holds arrays, for {}"
        )
    if not (split := _split(t, node, whole, module, "rngs", _TABLE_OPTIONS)):
        return Lost()
    key, name, inputs = split
    options: list[Code] = [keyword for keyword in whole.keywords if keyword.arg in _TABLE_OPTIONS]
    for keyword in whole.keywords:
        if keyword.arg in _TABLE_OPTIONS:
            t.plain(keyword.value)
    options += [("method=", String(name))] if name != "__call__" else []
    if instances := _visible_instances(t, module):
        t.plain(key)
        t.drop(key, [flow])
        construction.evaluate_inputs(t, inputs)
        arguments: list[Code] = [t.holder(instances[0], MODEL, node), *inputs.args, *inputs.keywords]
    elif built := _build(t, node, receiver, module, key, name, inputs):
        if built[0]:
            t.plan.hoist(node, [flow], *built[0])
        arguments = [built[1], *built[2]]
        t.plan.initialized.add(flow)
    else:
        return Lost()
    t.plan.replacements.put(node, call_of(nnx("tabulate"), *arguments, *options), [flow])
    return Plain()


def _instance(t: Tracer, node: ast.AST, module: Module, variables: Value) -> Instance | None:
    """The model whose variables these are, if the module describes that model."""
    if is_lost(variables):
        return None
    params = (
        variables.get(PARAMS) if isinstance(variables, Record) and variables.kind == "variables" else None
    )
    if not isinstance(params, Part):
        code = "several-weight-sets" if flows(variables) or module.flow in t.plan.initialized else "no-init"
        t.block(
            tuple_of(module, variables), node, code, "{} is given weights that are not the result of `init`"
        )
        return None
    return params.instance if describes(t, node, module, params.instance) else None


def describes(t: Tracer, node: ast.AST, module: Module, instance: Instance) -> bool:
    if module.flow is not instance.flow and module.flow.model_class is instance.flow.model_class:
        t.plan.followers[module.flow] = instance.flow
    if module.configuration != instance.configuration:
        message = "the module in {} may differ from the one that initialised the weights"
        t.block([module.flow, instance.flow], node, "several-configurations", message)
    return module.configuration == instance.configuration


def _apply(t: Tracer, node: ast.Call, module: Module) -> Value:
    split = _split(t, node, node, module, "variables", ("mutable", "rngs"))
    if not split:
        return Lost()
    source, name, inputs = split
    variables = t.evaluate(source)
    construction.evaluate_inputs(t, inputs)
    options = keywords(node)
    instance = _instance(t, node, module, variables)
    if not instance:
        return Lost()
    t.check_current(variables, node)
    draws = "rngs" in options and _use_keys(t, instance, options["rngs"])
    mutable = literal(options.get("mutable"), ... if "mutable" in options else False)
    collections = [mutable] if isinstance(mutable, str) else [] if mutable is False else mutable
    if not isinstance(collections, list | tuple | set) or not set(collections) <= {STATS}:
        return t.block(variables, options["mutable"], "other-collections", "{} is mutable")
    updates = bool(collections) and instance.flow.model_class.has_statistics
    if updates and not any(part.name == STATS for part in parts(variables)):
        return t.block(variables, node, "several-weight-sets", "{} starts from new batch statistics")
    parent = t.lookup.parent(node)
    takes_output = mutable is not False and isinstance(parent, ast.Subscript) and literal(parent.slice) == 0
    # A copy leaves the statistics alone, but it would also leave the random streams where they were.
    on_copy = updates and not draws and (takes_output or _ignores_second(t, parent))
    model: Code = t.holder(instance, MODEL, node, changes=draws or updates and not on_copy)
    code = call_of(
        _method_of(call_of(nnx("clone"), model) if on_copy else model, name), *inputs.args, *inputs.keywords
    )
    t.plan.replacements.put(parent if takes_output and parent else node, code, flows(variables))
    changed = ((STATS, t.memory.renew(instance, STATS)),) if updates and not on_copy else ()
    if mutable is False or takes_output:
        return Plain()
    return unpacked_at_once(t, node, tuple_of(Plain(), Record("variables", changed or (("", module),))))


def _ignores_second(t: Tracer, statement: ast.AST | None) -> bool:
    match statement:
        case ast.Assign([ast.Tuple([_, ast.Name() as name])]):
            variable = t.lookup.variable(name)
            return bool(variable and not t.lookup.reads(variable))
    return False


def _use_keys(t: Tracer, instance: Instance, rngs: ast.expr) -> bool:
    """Drops `rngs=`, which is right if each key is new: the model's own streams give new keys too."""
    if literal(rngs) in (None, {}):
        return False
    sources = rngs.values if isinstance(rngs, ast.Dict) and all(rngs.keys) else [rngs]
    terms = set()
    for source in sources:
        key = t.evaluate(source)
        terms.add((instance, key.term if isinstance(key, Key) else t.as_plain(key, source).term))
        t.drop(source, [instance.flow])
    if terms & t.memory.used_keys:
        t.block([instance.flow], rngs, "repeated-key", "{} may hold a key that the model was given before")
    t.memory.used_keys |= terms
    return True


def _bound_call(t: Tracer, node: ast.Call, name: str, bound: Record) -> Value:
    instance = parts(bound)[0].instance
    if not instance.flow.model_class.method(name):
        return t.block(bound, node, "flow-escapes", "{} is not a method of the class")
    construction.evaluate_inputs(t, node)
    t.check_current(bound, node)
    t.plan.replacements.put(node.func, _method_of(t.holder(instance, MODEL, node), name), flows(bound))
    return Plain()
