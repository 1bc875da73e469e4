"""The NNX form of what is given to a factory field, and the check that no Linen code gets one."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import replace

from nnx_codemod.design.layers.initializers import may_give_box
from nnx_codemod.design.layers.precision import nnx_class
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.interpret.trace.declarations import factory_field, factory_of
from nnx_codemod.interpret.trace.factories import (
    Refused,
    is_like_a_norm,
    kind_of,
    size_signature,
    stand_in_rule,
)
from nnx_codemod.interpret.trace.frames import Arguments, Partial, ProjectClass
from nnx_codemod.interpret.trace.sites import ClassCode, Layer, Site, Use
from nnx_codemod.interpret.trace.summary import FLAG, Factory, Summary
from nnx_codemod.interpret.trace.trace import ClassTrace
from nnx_codemod.project.linen_names import linen_name
from nnx_codemod.rules.layers import LAYERS
from nnx_codemod.rules.layers.rule import LayerRule, NoNnxForm
from nnx_codemod.symbolic.availability import is_call_time, leaves
from nnx_codemod.symbolic.symbols import (
    LOOSE,
    NONE,
    Field,
    Library,
    Sym,
    Text,
    Value,
    call,
    cond,
    constant,
    definition_of,
    text,
)
from nnx_codemod.symbolic.values import Choice, Outside, code_of, holds, members


def native_factory(trace: ClassTrace, value: Value, wanted: Factory) -> Sym:
    """Raises `NoNnxForm` if `value` has no NNX form. A flag is left out if the receiver takes it with each call."""
    if constant(value) == NONE:
        return NONE
    if isinstance(value, Choice) and not is_call_time(value.test):
        arms = (native_factory(trace, arm, wanted) for arm in (value.then, value.otherwise))
        return cond(value.test, *arms)
    target, arguments = value, Arguments()
    while isinstance(target, Partial):
        arguments = target.arguments.followed_by(arguments)
        target = target.function
    callee, rule, summaries = _native_class(trace, target, wanted)
    if arguments.positional or arguments.is_open or {"name", "parent"} & arguments.keywords.keys():
        raise NoNnxForm("its `partial` has a name, or arguments without keywords")
    values = {name: given.value for name, given in arguments.keywords.items()}
    codes = {}
    for name, given in values.items():
        inner = [summary.factories.get(name) for summary in summaries]
        if name == FLAG and wanted.has_flag:
            continue
        if inner and inner[0] and all(each and each.kind == inner[0].kind for each in inner):
            code: Sym | None = native_factory(trace, given, replace(inner[0], has_flag=False))
        else:
            code = (
                None if any(inner) or holds(given, Layer) or factory_field(trace, given) else code_of(given)
            )
        if code is None or is_call_time(code) or (rule and name in rule.linen_only):
            raise NoNnxForm(f"the `{name}` in its `partial` has no NNX form")
        if rule and name.endswith("_init") and may_give_box(trace, code):
            raise NoNnxForm(f"the `{name}` in its `partial` may give a partition box of Linen's")
        codes[name] = code
    if rule:
        if isinstance(target, ProjectClass):
            values = _layer_defaults(trace, trace.flows.classes.get(target.node, target.file)) | values
        rule.adjust(codes, values)
        if isinstance(target, Outside):
            callee, added = nnx_class(trace, rule)
            codes |= added
    if wanted.kind == "norm" and summaries:
        return _as_norm(trace, callee, summaries[0], codes, takes_flag=wanted.has_flag and FLAG in values)
    if "promote_dtype" in codes and (own := factory_of(trace, target)) and own.may_be_own:
        raise NoNnxForm("its `partial` has a dtype, and the norm may not be one of Flax's")
    code = call(Library("functools.partial"), callee, **codes) if codes else callee
    if not isinstance(value, Partial) or value.native is None or value.native.block is None or not codes:
        return code
    if value.native.value not in (NONE, code) and value.native in trace.fields.native_partials:
        return code  # another receiver needed it in another form
    trace.fields.native_partials.add(value.native)
    value.native.value = code
    return value.native.target


def _as_norm(
    trace: ClassTrace, callee: Sym, summary: Summary, codes: dict[str, Sym], *, takes_flag: bool
) -> Sym:
    """A class of the project with the signature of NNX's norms, which take their width by position."""
    if takes_flag and FLAG not in summary.call_fields | summary.merged_fields:
        if FLAG in summary.possible_call_fields:
            trace.fields.wanted_with_calls.add((summary.cls, FLAG))
        raise NoNnxForm(f"`{summary.cls.name}` cannot take its `{FLAG}` with each call")
    if takes_flag and must_be_unset(summary, FLAG):
        codes = codes | {FLAG: NONE}
    parts = [part for code in codes.values() for part in leaves(code)]
    taken = {getattr(getattr(part, "source", part), "name", "") for part in parts}
    width, options = (name + "_" * (name in taken) for name in ("dim", "kwargs"))
    if codes and trace.flows.keywords_for_factories & {None, *codes}:  # the receiver may override them
        callee, codes = call(Library("functools.partial"), callee, **codes), {}
    given = [text(f"{name}=", code) for name, code in codes.items()]
    body = call(callee, *given, *[f"in_features={width}"] * bool(summary.sizes), f"rngs=rngs, **{options}")
    return Text((f"lambda {width}, rngs, **{options}: ", body), LOOSE)


def must_be_unset(summary: Summary, name: str) -> bool:
    """Whether the constructor needs `None` for a field that comes with each call."""
    spec = summary.cls.fields[name]
    is_none = spec.default is not None and ast.unparse(spec.default) == "None"
    return spec.is_required or (name not in summary.call_fields and not is_none)


def _native_class(
    trace: ClassTrace, value: Value, wanted: Factory
) -> tuple[Sym, LayerRule | None, tuple[Summary, ...]]:
    code: Sym | None = None
    if isinstance(value, Outside) and kind_of(name := linen_name(value.name)) == wanted.kind:
        return Library(LAYERS[name].nnx), LAYERS[name], ()
    variants: tuple[Summary, ...] = ()
    if (field := factory_field(trace, value)) and (
        own := trace.factory_fields[field.name]
    ).kind == wanted.kind:
        if own.rule:
            return field, own.rule, ()
        code, variants = field, own.variants
    elif isinstance(value, ProjectClass) and isinstance(
        spelling := definition_of(code_of(value) or NONE), ClassCode
    ):
        summary = (
            trace.context.summary(spelling.cls, trace.cls)
            if trace.context.is_converted(spelling.cls)
            else None
        )
        if (rule := stand_in_rule(summary)) and kind_of(rule.linen) == wanted.kind:
            return spelling.spelling, rule, ()
        summary = None if summary and summary.layer else summary
        code, variants = spelling.spelling, (summary,) if summary else ()
        if wanted.kind == "norm" and summary and is_like_a_norm(summary):
            return code, None, variants
    if (
        code
        and variants
        and wanted.variants
        and size_signature(variants[0]) == size_signature(wanted.variants[0])
    ):
        return code, None, variants
    raise NoNnxForm("it is given a factory that has no NNX form")


def check_factories(trace: ClassTrace, sites: Iterable[tuple[Site, list[Use]]]) -> None:
    """Raise `Refused` unless each factory field only ever meets NNX code."""
    refused = (trace.fields.escaped | trace.fields.attributes.keys()) & trace.factory_fields.keys()
    for site, uses in sites:
        given = {
            name: value
            for name, value in site.values.items()
            if site.why_wrapped or not (site.target.summary and name in site.target.summary.factories)
        }
        values = [
            *given.values(),
            *(a.value for a in (*site.given.arguments.starred, *site.given.arguments.double_starred)),
        ]
        codes = [site.target.callee] if site.why_wrapped else []
        for value in values if not site.at.is_dead else ():
            refused |= _fields_in(trace, value)
        refused |= {p.name for code in codes if code for p in leaves(code) if isinstance(p, Field)} & {
            *trace.factory_fields
        }
        if (
            site.given.forwards_flag
            and not site.why_wrapped
            and not all(_sees_flag(trace, use) for use in uses)
        ):
            refused.add(FLAG)
    if refused:
        raise Refused(frozenset(refused))


def _fields_in(trace: ClassTrace, value: Value) -> set[str]:
    """The factory fields that `value` is or holds. A test of one, as in `use_bias=not self.norm`, holds none."""
    return {field.name for member in members(value) if (field := factory_field(trace, member))}


def _sees_flag(trace: ClassTrace, use: Use) -> bool:
    frame, found = use.frame, trace.cls.method("__call__")
    while frame.closure:
        frame = frame.closure
    is_entry = found is not None and frame.node is found[0] and len(list(frame.chain())) == 2
    return use.method != "__call__" or (use.node is not None and is_entry)


def _layer_defaults(trace: ClassTrace, cls: ModuleClass) -> dict[str, Value]:
    summary = trace.context.summary(cls, trace.cls)
    return summary.layer_defaults if summary else {}
