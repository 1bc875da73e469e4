"""Turns a module and the arguments of its `init` into a call of the NNX constructor."""

from __future__ import annotations

import ast
from collections.abc import Hashable

from nnx_codemod.callers.callables import bind, parameter_names
from nnx_codemod.callers.code import Code, Library, String, atom, call, nnx
from nnx_codemod.callers.lookup import is_spread, literal
from nnx_codemod.callers.sizes import Sizes, UnknownSize
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import Flow, Module, Plain
from nnx_codemod.project.file import defaults
from nnx_codemod.project.linen_names import RENAMED, linen_name
from nnx_codemod.project.names import free_name


def check_arguments(t: Tracer, flow: Flow) -> None:
    """Blocks a flow whose class or arguments need the adapter."""
    model_class, lookup = flow.model_class, t.lookup
    if place := model_class.other_state:
        t.block([flow], place, "other-collections", "the model uses {}")
    if model_class.extends_a_layer:
        t.block(
            [flow], flow.call, "constructor-arguments", "{} has the arguments of Linen's layer, not of NNX's"
        )
    fields = {field.arg: field for field in model_class.fields}
    factories = literal(model_class.data("linen_factories"), {})
    for name, argument in zip([*fields, *[""] * len(flow.arguments)], flow.arguments):
        value = argument.value if isinstance(argument, ast.keyword | ast.Starred) else argument
        name = (argument.arg or "") if isinstance(argument, ast.keyword) else name
        annotation = fields[name].annotation if name in fields else None
        is_hidden = value is not argument and not getattr(argument, "arg", None)
        if name in ("name", "parent") and name not in fields:
            t.block([flow], argument, "constructor-arguments", "{} means nothing to an NNX module")
        elif isinstance(factories, dict) and (name in factories or factories and is_hidden):
            t.block([flow], argument, "constructor-arguments", "the adapter translates {} to an NNX layer")
        elif annotation and "Module" in ast.unparse(annotation) and literal(value) is not None:
            t.block([flow], argument, "constructor-arguments", "{} is a module")
        for node in lookup.reach(t.callables.origins(value)):
            used = lookup.external(node) if isinstance(node, ast.Name | ast.Attribute) else ""
            head = linen_name(used).partition(".")[0]
            if (
                used.startswith("nnx_runtime.")
                or (head[:1].isupper() or "partition" in head)
                and head not in RENAMED
            ):
                t.block([flow], argument, "constructor-arguments", f"{{}} is made with `{used}`")


def configuration(t: Tracer, flow: Flow) -> Hashable:
    """Equal for two modules only if they are surely the same."""
    terms = []
    for name, argument in zip(
        [f.arg for f in flow.model_class.fields] + [""] * len(flow.arguments), flow.arguments
    ):
        is_keyword = isinstance(argument, ast.keyword)
        value = argument.value if isinstance(argument, ast.keyword) else argument
        terms.append((getattr(argument, "arg", None) if is_keyword else name, t.plain(value).term))
    return flow.model_class.node, frozenset(terms)


def constructor(
    t: Tracer, module: Module, receiver: ast.expr, inputs: ast.Call, key: ast.expr, method: str
) -> tuple[list[Code], Code, list[Code]] | None:
    """The statements to run first, the constructor call, and the example arguments for a dry run.

    `inputs` is a call that holds just the arguments for `method`.
    """
    flow, model_class = module.flow, module.flow.model_class
    signature = model_class.method(method)
    if not signature or model_class.sizes is None:
        return None
    first: list[Code] = []
    known: dict[str, ast.expr | str] = {}
    if not is_spread(inputs):
        constants = {n: d for n, d in defaults(signature.args).items() if isinstance(d, ast.Constant)}
        known |= {name: ast.unparse(default) for name, default in constants.items()}
    stand_ins: dict[ast.AST, str] = {}
    for name, argument in bind(inputs, signature, skip=1).items():
        known[name] = argument
        if not t.lookup.is_pure(argument):  # it must run once, however many sizes it gives
            known[name] = stand_ins[argument] = _unused_name(t, argument, f"example_{name}")
            first.append((stand_ins[argument], " = ", argument))
    rest = [a for a in (*inputs.args, *(k.value for k in inputs.keywords)) if a not in known.values()]
    if not all(argument in stand_ins or t.lookup.is_pure(argument) for argument in rest):
        return None
    reader = Sizes(t.callables, method, {n: v for n, v in known.items() if n in parameter_names(signature)})
    try:
        added: list[Code] = [(f"{name}=", reader.of(sources)) for name, sources in model_class.sizes.items()]
    except UnknownSize:
        return None
    if model_class.takes_rngs:
        added.append(("rngs=", call(nnx("Rngs"), _seed(t, key))))
    elif not t.lookup.is_pure(key):
        first.insert(0, key)
    examples: list[Code] = [stand_ins.get(argument, argument) for argument in inputs.args]
    examples += [(f"{k.arg}=", stand_ins[k.value]) if k.value in stand_ins else k for k in inputs.keywords]
    if (rival := t.plan.arrivals.setdefault(receiver, flow)) is not flow:
        t.plan.factories |= {flow, rival}
    if flow in t.factories:
        return first, call(receiver, *added), examples
    if not _can_move(t, module, receiver):
        t.plan.factories.add(flow)
    return first, call(flow.class_name, *flow.arguments, *added), examples


def _unused_name(t: Tracer, node: ast.AST, name: str) -> str:
    return free_name(name, t.lookup.file(node).mentions)


def _seed(t: Tracer, key: ast.expr) -> Code:
    """The default stream serves every other, so the key for `params` is all that the constructor needs."""
    if isinstance(key, ast.Dict):
        keys = dict(zip(map(literal, key.keys), key.values))
        if "params" in keys and all(t.lookup.is_pure(v) for name, v in keys.items() if name != "params"):
            return _seed(t, keys["params"])
    if _is_dict(t, key):
        return (atom(key), "[", String("params"), "]")
    if (
        isinstance(key, ast.Call)
        and t.lookup.called(key) in ("jax.random.key", "jax.random.PRNGKey")
        and len(key.args) == 1
        and not key.keywords
        and isinstance(literal(key.args[0]), int)
    ):
        return key.args[0]
    return key


def _is_dict(t: Tracer, node: ast.expr) -> bool:
    origins = t.callables.origins(node)
    if isinstance(node, ast.Attribute):  # such as `self.rngs`, which another method sets
        stores = (t.lookup.parent(mention) for mention in t.lookup.file(node).mentions[node.attr])
        origins = [
            s.value
            for s in stores
            if isinstance(s, ast.Assign) and ast.unparse(s.targets[0]) == ast.unparse(node)
        ] or origins
    return all(isinstance(o, ast.Dict | ast.DictComp) or t.lookup.called(o) == "dict" for o in origins)


def _can_move(t: Tracer, module: Module, place: ast.expr) -> bool:
    """Whether the construction's arguments mean the same when they are evaluated at `place`."""
    flow, lookup = module.flow, t.lookup
    is_only_use = t.plan.destinations.setdefault(flow, place) is place
    if place is flow.call:
        return True
    if not t.encloses(lookup.scope(flow.call)):
        return False
    between = _statements_between(t, flow.call, place)
    if not all(map(lookup.is_pure, flow.arguments)):
        return between == [] and is_only_use
    nodes = [node for part in (flow.class_name, *flow.arguments) for node in ast.walk(part)]
    for node in nodes:
        if isinstance(node, ast.Name) and lookup.scope(node) is lookup.scope(flow.call):
            bindings = lookup.scope(node).lookup(node.id)
            if lookup.scope(place).lookup(node.id) != bindings:
                return False
    if between is not None and _leaves_alone(t, between, {getattr(node, "id", None) for node in nodes}):
        return True
    # Any other code may change an object that an argument looks into.
    looks_inside = (n for n in nodes if isinstance(n, ast.Attribute | ast.Subscript | ast.Call | ast.Starred))
    if any(not isinstance(node, ast.Attribute) or not lookup.resolve(node) for node in looks_inside):
        return False
    is_constant = all(len(lookup.scope(n).lookup(n.id)) <= 1 for n in nodes if isinstance(n, ast.Name))
    now = configuration(t, flow)
    return is_constant and now == configuration(t, flow) if t.is_global(flow) else module.configuration == now


def _statements_between(t: Tracer, first: ast.AST, second: ast.AST) -> list[ast.stmt] | None:
    """`None` unless both nodes are in simple statements of one block, in this order."""
    file = t.lookup.file(first)
    start, end = file.statement_of(first), file.statement_of(second)
    block = file.block_of(end)
    return block[block.index(start) + 1 : block.index(end)] if start in block[: block.index(end)] else None


def _leaves_alone(t: Tracer, statements: list[ast.stmt], names: set[str | None]) -> bool:
    """Whether the statements only give pure values to other names."""
    targets = (n for s in statements for n in ast.walk(s) if isinstance(getattr(n, "ctx", None), ast.Store))
    are_others = all(
        isinstance(n, ast.Tuple) or isinstance(n, ast.Name) and n.id not in names for n in targets
    )
    return are_others and all(isinstance(s, ast.Assign) and t.lookup.is_pure(s) for s in statements)


def factory(flow: Flow) -> Code:
    if not flow.arguments:
        return flow.class_name
    return call(Library("functools.partial"), flow.class_name, *flow.arguments)


def evaluate_inputs(t: Tracer, inputs: ast.Call) -> list[Plain]:
    return [t.plain(node) for node in (*inputs.args, *(keyword.value for keyword in inputs.keywords))]
