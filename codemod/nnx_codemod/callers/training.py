"""Rules for `TrainState` and for plain Optax, which both become an `nnx.Optimizer`."""

from __future__ import annotations

import ast

from nnx_codemod.callers import models
from nnx_codemod.callers.code import MODEL, OPTIMIZER, call, nnx
from nnx_codemod.callers.lookup import Lookup, keywords, named_arguments
from nnx_codemod.callers.optimizers import check_transformation
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import (
    OPT_STATE,
    PARAMS,
    STATS,
    Instance,
    Key,
    Lost,
    Module,
    Part,
    Plain,
    Record,
    Tree,
    Updates,
    Value,
    bare_params,
    flows,
    is_lost,
    like,
    outline,
    parts,
    tuple_of,
)

_TRAIN_STATE = "flax.training.train_state.TrainState"
#: Places where it makes no difference that `nnx.Optimizer` counts in unsigned integers.
_ANY_INTEGER = ("jax.random.fold_in", "int", "float", "print", "str")


def library_call(t: Tracer, node: ast.Call, name: str) -> Value | None:
    if name == "optax.apply_updates" and (arguments := named_arguments(node, "params", "updates")):
        values = {key: t.evaluate(argument) for key, argument in arguments.items()}
        params, updates = bare_params(values.get("params")), values.get("updates")
        if (
            params
            and isinstance(updates, Updates)
            and (params.instance, params.version) == (updates.instance, updates.before)
        ):
            t.plan.erased.add(node)
            return like(values["params"], Part(params.instance, PARAMS, updates.after))
        return _refuse(
            t, node, values, "several-weight-sets", "{} is not the step that the optimizer just computed"
        )
    if (
        isinstance(node.func, ast.Attribute)
        and node.func.attr == "create"
        and (subclasses := train_state_classes(t.lookup, node.func.value)) is not None
        and not node.args
    ):
        return _create(t, node, subclasses)
    return None


def _refuse(t: Tracer, node: ast.AST, values: dict, code: str, message: str) -> Value:
    everything = tuple_of(*values.values())
    return t.block(everything, node, code, message) if flows(everything) or is_lost(everything) else Plain()


def train_state_classes(lookup: Lookup, node: ast.expr) -> list[ast.ClassDef] | None:
    """The project's classes between `node` and Flax's `TrainState`. `None` if it is no train state."""
    found: list[ast.ClassDef] = []
    while (meaning := _meaning(lookup, node)) != _TRAIN_STATE:
        if not isinstance(meaning, ast.ClassDef) or len(meaning.bases) != 1 or meaning in found:
            return None
        found.append(meaning)
        node = meaning.bases[0]
    return found


def _meaning(lookup: Lookup, node: ast.expr) -> ast.AST | str:
    """Also sees through `class TrainState(TrainState)`, where one name is first an import and then a class."""
    match [binding.node for binding in lookup.scope(node).lookup(getattr(node, "id", ""))]:
        case [ast.alias() as alias, ast.ClassDef() as subclass] if [
            ast.unparse(b) for b in subclass.bases
        ] == [subclass.name]:
            module = getattr(lookup.parent(alias), "module", "")
            return f"{module}.{alias.name}" if node in subclass.bases else subclass
    return lookup.definition(node) or lookup.external(node)


def _create(t: Tracer, node: ast.Call, subclasses: list[ast.ClassDef]) -> Value:
    sources = keywords(node)
    values = {name: t.evaluate(source) for name, source in sources.items()}
    params, module = bare_params(values.get("params")), values.get("apply_fn")
    if not params or None in values or "tx" not in values:
        return _refuse(
            t, node, values, "no-init", "the `params` of {} are not the parameters from one `init`"
        )
    instance, owners = params.instance, flows(params)
    methods = (s for subclass in subclasses for s in subclass.body if isinstance(s, ast.FunctionDef))
    if method := next(methods, None):
        t.plan.block(owners, method, "custom-train-state", f"the train state defines `{method.name}`")
    fields: dict[str | int, Value] = {"params": values["params"]}
    if isinstance(module, Module) and module.is_apply:
        fields["apply_fn"] = module if models.describes(t, node, module, instance) else Lost()
    elif module:
        t.as_plain(module, sources["apply_fn"])
        t.drop(sources["apply_fn"], owners)
    for name in sorted(filter(None, values.keys() - {"params", "apply_fn", "tx"})):
        fields[name] = _extra_field(t, instance, name, sources[name], values[name])
    t.check_current(tuple_of(*fields.values()), node)
    fields[OPT_STATE] = _new_optimizer(t, node, instance, sources["tx"])
    t.as_plain(values["tx"], sources["tx"])
    return Lost() if is_lost(*fields.values(), *values.values()) else Record("state", tuple(fields.items()))


def _extra_field(t: Tracer, instance: Instance, name: str, source: ast.expr, value: Value) -> Value:
    if isinstance(value, Part) and (value.instance, value.name) == (instance, STATS):
        return value
    if isinstance(value, Plain | Key):
        t.drop(source, [instance.flow])
        return Key(instance.flow, value.term)
    owners = tuple_of(Tree(instance), value)
    return t.block(owners, source, "several-weight-sets", f"the train state also holds {{}}, as `{name}`")


def _new_optimizer(t: Tracer, node: ast.Call, instance: Instance, tx: ast.expr) -> Part:
    check_transformation(t, instance.flow, tx)
    if instance.optimizer and instance.optimizer[0] is not node:
        t.block([instance.flow], node, "several-weight-sets", "{} gives the model a second optimizer")
    instance.optimizer = (node, t.callables.origins(tx))
    optimizer = call(nnx("Optimizer"), t.holder(instance, MODEL, node), tx, ("wrt=", nnx("Param")))
    t.plan.hoist(node, [instance.flow], (t.create(instance, OPTIMIZER, node), " = ", optimizer))
    if isinstance(tx, ast.Name) and (variable := t.lookup.variable(tx)):
        t.plan.transformations.add(variable)
    return t.memory.renew(instance, OPT_STATE)


def field(t: Tracer, node: ast.Attribute, state: Record) -> Value:
    opt_state = state.get(OPT_STATE)
    if node.attr != "step" or not isinstance(opt_state, Part):
        return state.get(node.attr) or t.block(state, node, "custom-train-state", "{} has no counterpart")
    t.check_current(opt_state, node)
    parent = t.lookup.parent(node)
    is_remainder = isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Mod)
    as_is = is_remainder or isinstance(parent, ast.FormattedValue) or t.lookup.called(parent) in _ANY_INTEGER
    step = (
        t.holder(opt_state.instance, OPTIMIZER, node),
        ".step[...]" if as_is else ".step[...].astype(int)",
    )
    t.plan.replacements.put(node, step, flows(state))
    return Plain(t.term("step", t.steps.get(opt_state.version, opt_state.version)))


def method(t: Tracer, node: ast.Call, name: str, owner: Value) -> Value | None:
    if isinstance(owner, Record) and owner.kind == "state" and name in ("apply_gradients", "replace"):
        return _change_state(t, node, owner, name)
    assert isinstance(node.func, ast.Attribute)
    tx = node.func.value
    if (
        isinstance(owner, Plain)
        and name == "init"
        and len(node.args) == 1
        and not node.keywords
        and any(t.lookup.called(origin).startswith("optax.") for origin in t.callables.origins(tx))
    ):
        value = t.evaluate(node.args[0])
        if not (params := bare_params(value)):
            return Lost() if is_lost(value) else t.as_plain(value, node.args[0])
        t.check_current(params, node)
        return _new_optimizer(t, node, params.instance, tx)
    if isinstance(owner, Plain) and name == "update" and len(node.args) + len(node.keywords) > 1:
        arguments = named_arguments(node, "updates", "state", "params")
        if arguments and not t.callables.callee(node.func):
            return _update(t, node, tx, arguments)
    return None


def _step(t: Tracer, node: ast.Call, source: ast.expr, gradients: Value, opt_state: Part) -> Part:
    instance = opt_state.instance
    if gradients != Tree(instance):
        t.block(tuple_of(gradients, opt_state), source, "flow-escapes", "{} are not the model's gradients")
    optimizer, model = (t.holder(instance, role, node, changes=True) for role in (OPTIMIZER, MODEL))
    t.plan.hoist(node, [instance.flow], call((optimizer, ".update"), model, source))
    return t.memory.renew(instance, OPT_STATE)


def _update(t: Tracer, node: ast.Call, tx: ast.expr, arguments: dict[str, ast.expr]) -> Value:
    """`tx.update(grads, opt_state, params)`. The weights change here already, one statement early."""
    values = {name: t.evaluate(argument) for name, argument in arguments.items()}
    opt_state, params = values.get("state"), bare_params(values.get("params"))
    if not isinstance(opt_state, Part) or opt_state.name != OPT_STATE or "updates" not in values:
        for name, value in values.items():
            t.as_plain(value, arguments[name])
        return Lost() if is_lost(*values.values()) else Plain()
    instance = opt_state.instance
    origins = instance.optimizer[1] if instance.optimizer else []
    if set(t.callables.origins(tx)) != set(origins) or len(origins) > 1 and not _is_one_variable(t, tx):
        return _refuse(t, node, values, "unknown-optimizer", "{} may use another optimizer than `init` did")
    if len(values) != (3 if params and params.instance is instance else 2):
        return _refuse(
            t, node, values, "unknown-optimizer", "{} has other arguments than the model's parameters"
        )
    t.check_current(tuple_of(*values.values()), node)
    t.drop(tx, [instance.flow])
    before = t.memory.versions[instance, PARAMS]
    opt_state = _step(t, node, arguments["updates"], values["updates"], opt_state)
    return tuple_of(Updates(instance, before, t.memory.renew(instance, PARAMS).version), opt_state)


def _is_one_variable(t: Tracer, tx: ast.expr) -> bool:
    variable = t.lookup.variable(tx) if isinstance(tx, ast.Name) else None
    return variable in t.plan.transformations


def _change_state(t: Tracer, node: ast.Call, state: Record, name: str) -> Value:
    sources = keywords(node)
    values = {key: t.evaluate(source) for key, source in sources.items()}
    fields, opt_state = dict(state.items), state.get(OPT_STATE)
    if is_lost(*values.values()) or not isinstance(opt_state, Part):
        return Lost()
    if node.args or None in values or ("grads" in values) != (name == "apply_gradients"):
        return t.block(state, node, "unsupported-form", "the arguments of {} are not written out")
    instance = opt_state.instance
    if "grads" in values:
        t.check_current(tuple_of(fields["params"], opt_state), node)
        fields[OPT_STATE] = _step(t, node, sources["grads"], values.pop("grads"), opt_state)
        fields["params"] = like(fields["params"], t.memory.renew(instance, PARAMS))
    else:
        t.plan.erased.add(node)
    for key, value in values.items():
        old = fields.get(key or "")
        if isinstance(old, Key):
            value = _extra_field(t, instance, key or "", sources[key], value)
        if not old or outline(old) != outline(value) or any(p.instance is not instance for p in parts(value)):
            code = "several-weight-sets" if old and parts(old) else "custom-train-state"
            return t.block(tuple_of(state, value), sources[key], code, f"{{}} replaces the state's `{key}`")
        if isinstance(value, Module) and not models.describes(t, node, value, instance):
            return Lost()
        fields[key or ""] = value
    return Record("state", tuple(fields.items()))
