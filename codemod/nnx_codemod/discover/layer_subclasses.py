"""Classes that extend one of Linen's layers, and can extend its NNX form instead.

Such a class may add fields, change defaults, and override either `__call__` or `param`. It keeps the NNX layer's constructor.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nnx_codemod.discover.classes import SETUP_METHODS, FieldSpec, ModuleClass
from nnx_codemod.discover.flows import Flows
from nnx_codemod.project.file import is_docstring
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.problems import Unsupported, quoted
from nnx_codemod.rules.layers import EXTENSIBLE
from nnx_codemod.rules.layers.rule import LayerRule

#: What an override of `param` becomes.
HOOK = "adjust_param"

#: With these, the width of the input no longer tells the adapter the sizes.
_AXIS_OPTIONS = ("axis", "feature_axes", "reduction_axes")
#: NNX's layers drop these fields, or keep them in another form.
_NOT_KEPT = ("kernel_size", "kernel_init", "bias_init", "scale_init", "embedding_init")
_NNX_LAYER_NAMES = (
    "in_features",
    "out_features",
    "num_features",
    "kernel_shape",
    "mean",
    "var",
    "attend",
    HOOK,
)


def base_rule(cls: ModuleClass) -> LayerRule | None:
    """The layer that it extends. An NNX class counts only if it is built as that layer is."""
    rule = EXTENSIBLE.get(cls.linen_layer)
    if rule is None or len(cls.node.bases) > 1 or cls.bases:
        return None
    if cls.framework == "nnx" and (constructor := cls.own_methods.get("__init__")):
        leading = tuple(arg.arg for arg in constructor.args.args[1:])
        return rule if constructor.args.kwarg and leading == rule.positional else None
    return rule


def new_defaults(cls: ModuleClass, rule: LayerRule) -> dict[str, FieldSpec]:
    """By Linen's names."""
    linen = {new: old for old, new in rule.renamed.items()}
    fields = {linen.get(name, name): spec for name, spec in cls.fields.items()}
    return {name: spec for name, spec in fields.items() if name in rule.fields and spec.default}


def weight_declaration(method: ast.FunctionDef) -> tuple[ast.Assign, str] | None:
    """The opening `weight = super().param(...)` of an override of `param`, if it passes all its arguments on."""
    arguments = method.args
    passed = [arg.arg for arg in arguments.args[1:]]
    passed += [f"*{arguments.vararg.arg}"] if arguments.vararg else []
    passed += [f"{arg.arg}={arg.arg}" for arg in arguments.kwonlyargs]
    passed += [f"**{arguments.kwarg.arg}"] if arguments.kwarg else []
    match [statement for statement in method.body if not is_docstring(statement)]:
        case [ast.Assign(targets=[ast.Name(id=weight)], value=ast.Call() as call) as first, *rest]:
            given = [ast.unparse(argument) for argument in (*call.args, *call.keywords)]
            dropped = {code.lstrip("*").partition("=")[0] for code in passed[1:]}
            used = {node.id for line in rest for node in descendants(line) if isinstance(node, ast.Name)}
            is_plain = given == passed and len(arguments.args) > 1 and weight != passed[0]
            if is_plain and rest and _calls_base(call, "param") and not dropped & used:
                return first, weight
    return None


def _calls_base(node: ast.AST | None, method: str) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Call(func=ast.Name(id="super")), attr=name)):
            return name == method
    return False


def check(cls: ModuleClass, rule: LayerRule, flows: Flows) -> None:
    for why, node in (*_in_fields(cls, rule), *_in_methods(cls, rule, flows)):
        raise Unsupported("linen-base", f"it extends `nn.{rule.linen}`, and {why}", node, cls.file)
    if any(rule.linen in layers for layers in flows.classes.watched_layers.values()):
        message = f"an interceptor or a patch of Linen may change `nn.{rule.linen}`"
        raise Unsupported("changed-from-outside", message, cls.node, cls.file)
    _check_constructions(cls, rule, flows)


def linen_only_options(rule: LayerRule) -> set[str]:
    return {*rule.linen_only, *_AXIS_OPTIONS}.intersection(rule.fields)


def _in_fields(cls: ModuleClass, rule: LayerRule) -> Iterator[tuple[str, ast.AST]]:
    if cls.node.decorator_list:
        yield "has a decorator", cls.node
    for name, spec in cls.fields.items():
        is_plain = spec.is_argument and not (spec.keyword_only or spec.default_factory)
        if name in linen_only_options(rule) or (name in rule.fields and not is_plain):
            yield f"redefines `{name}`", spec.node
    members = {*cls.own_methods, *cls.own_constants}
    for name in sorted(
        (members & {*rule.fields}) | ({*members, *cls.fields} & {*_NNX_LAYER_NAMES, *rule.weights})
    ):
        yield f"defines `{name}`, which that layer needs for itself", cls.node


def _in_methods(cls: ModuleClass, rule: LayerRule, flows: Flows) -> Iterator[tuple[str, ast.AST]]:
    call, param = cls.own_methods.get("__call__"), cls.own_methods.get("param")
    if call and (rule.flag or param or len(call.args.args) < 2):
        yield "overrides `__call__` in a way that the NNX layer cannot follow", call
    if param and (
        rule.flag or len(rule.methods) > 1 or param.decorator_list or not weight_declaration(param)
    ):
        yield "overrides `param` to do more than change the weight that it returns", param
    elif param and cls.file.comments_between(cls.file.span(param)[0], cls.file.span(param.args.args[-1])[1]):
        yield "has comments on the arguments of `param`", param
    readable = {*rule.fields, *cls.fields, *cls.own_methods, *cls.own_constants}
    readable -= {*_NOT_KEPT, *rule.linen_only, "param"}
    for method in cls.own_methods.values():
        decorators = set(cls.decorators(method)) - {"flax.linen.compact", "staticmethod", "property"}
        if method.name in SETUP_METHODS or decorators:
            yield f"has a `{method.name}` that cannot be kept as it is", method
        if any(flows.builds_layers(statement, cls.file) for statement in method.body):
            yield "builds other layers", method
        for node in descendants(method):
            user = cls.file.parent(node) or node
            if getattr(node, "id", "") == "self" and not ast.unparse(user).startswith("super("):
                if not (isinstance(user, ast.Attribute) and user.attr in readable):
                    yield f"uses {quoted(user)}, which the NNX layer lacks or keeps in another form", node
            elif getattr(node, "id", "") == "super" and not _is_plain_base_call(cls, method, user):
                yield f"uses `super()` in `{method.name}` for more than passing on the call", node


def _is_plain_base_call(cls: ModuleClass, method: ast.FunctionDef, base: ast.AST) -> bool:
    call = cls.file.parent(cls.file.parent(base) or base)
    if not isinstance(call, ast.Call) or not _calls_base(call, method.name):
        return False
    if method.name == "param":
        return (declaration := weight_declaration(method)) is not None and declaration[0].value is call
    has_one_input = len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)
    return method.name == "__call__" and has_one_input


def _check_constructions(cls: ModuleClass, rule: LayerRule, flows: Flows) -> None:
    """Code that stays Linen gets the adapter, which can only build what the NNX layer can."""
    for file in flows.classes.files.values():
        for node in file.mentions.get(cls.name, ()):
            call = file.parent(node)
            if flows.classes.of(node, file) is not cls:
                continue
            given: set[str | None] = set()
            if isinstance(call, ast.Call):
                given |= {k.arg for k in call.keywords} | {
                    *rule.fields[: len(call.args) - (node in call.args)]
                }
            if not isinstance(call, ast.Call) or call.func is not node:
                given |= flows.keywords_for_factories
            if options := sorted(linen_only_options(rule).intersection(given)):
                message = f"it extends `nn.{rule.linen}`, and may be given `{options[0]}`"
                raise Unsupported("linen-base", message, node, file)
