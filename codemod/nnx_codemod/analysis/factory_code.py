"""The NNX form of what is given to a factory field, and the check that no Linen code gets one."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import replace

from nnx_codemod.analysis.availability import is_call_time, leaves
from nnx_codemod.analysis.factories import Refused, is_like_a_norm, kind_of, size_signature, stand_in_rule
from nnx_codemod.analysis.initializers import may_give_box
from nnx_codemod.analysis.interpreter.construction import factory_field, factory_of
from nnx_codemod.analysis.interpreter.extended_layers import default_values
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import ClassCode, Site, Use
from nnx_codemod.analysis.summary import FLAG, Factory, Summary
from nnx_codemod.analysis.symbols import (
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
from nnx_codemod.analysis.twin_choice import named_twin
from nnx_codemod.analysis.values import (
    Arguments,
    Choice,
    Layer,
    Outside,
    Partial,
    ProjectClass,
    code_of,
    holds,
    members,
)
from nnx_codemod.rules.layers import LAYERS
from nnx_codemod.rules.layers.rule import LayerRule, NoTwin
from nnx_codemod.rules.linen_names import linen_name


def native_factory(m: Machine, value: Value, wanted: Factory) -> Sym:
    """Raises `NoTwin` if `value` has no NNX form. A flag is left out if the receiver takes it with each call."""
    if constant(value) == NONE:
        return NONE
    if isinstance(value, Choice) and not is_call_time(value.test):
        arms = (native_factory(m, arm, wanted) for arm in (value.then, value.otherwise))
        return cond(value.test, *arms)
    target, arguments = value, Arguments()
    while isinstance(target, Partial):
        arguments = target.arguments.followed_by(arguments)
        target = target.function
    callee, rule, summaries = _native_class(m, target, wanted)
    if arguments.positional or arguments.is_open or {"name", "parent"} & arguments.keywords.keys():
        raise NoTwin("its `partial` has a name, or arguments without keywords")
    values = {name: given.value for name, given in arguments.keywords.items()}
    codes = {}
    for name, given in values.items():
        inner = [summary.factories.get(name) for summary in summaries]
        if name == FLAG and wanted.has_flag:
            continue
        if inner and inner[0] and all(each and each.kind == inner[0].kind for each in inner):
            code: Sym | None = native_factory(m, given, replace(inner[0], has_flag=False))
        else:
            code = None if any(inner) or holds(given, Layer) or factory_field(m, given) else code_of(given)
        if code is None or is_call_time(code) or (rule and name in rule.linen_only):
            raise NoTwin(f"the `{name}` in its `partial` has no NNX form")
        if rule and name.endswith("_init") and may_give_box(m, code):
            raise NoTwin(f"the `{name}` in its `partial` may give a partition box of Linen's")
        codes[name] = code
    if rule:
        if isinstance(target, ProjectClass):
            values = default_values(m, m.flows.classes.get(target.node, target.file), rule) | values
        rule.adjust(codes, values)
        if isinstance(target, Outside):
            callee, added = named_twin(m, rule)
            codes |= added
    if wanted.kind == "norm" and summaries:
        return _as_norm(m, callee, summaries[0], codes, takes_flag=wanted.has_flag and FLAG in values)
    if "promote_dtype" in codes and (own := factory_of(m, target)) and own.may_be_own:
        raise NoTwin("its `partial` has a dtype, and the norm may not be one of Flax's")
    code = call(Library("functools.partial"), callee, **codes) if codes else callee
    if not isinstance(value, Partial) or value.native is None or value.native.block is None or not codes:
        return code
    if value.native.value not in (NONE, code) and value.native in m.found.native_partials:
        return code  # another receiver needed it in another form
    m.found.native_partials.add(value.native)
    value.native.value = code
    return value.native.target


def _as_norm(m: Machine, callee: Sym, summary: Summary, codes: dict[str, Sym], *, takes_flag: bool) -> Sym:
    """A class of the project with the signature of NNX's norms, which take their width by position."""
    if takes_flag and FLAG not in summary.call_fields | summary.merged_fields:
        if FLAG in summary.possible_call_fields:
            m.found.wanted_call_fields.add((summary.cls, FLAG))
        raise NoTwin(f"`{summary.cls.name}` cannot take its `{FLAG}` with each call")
    if takes_flag and must_be_unset(summary, FLAG):
        codes = codes | {FLAG: NONE}
    parts = [part for code in codes.values() for part in leaves(code)]
    taken = {getattr(getattr(part, "source", part), "name", "") for part in parts}
    width, options = (name + "_" * (name in taken) for name in ("dim", "kwargs"))
    if codes and m.flows.keywords_for_factories & {None, *codes}:  # the receiver may override them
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
    m: Machine, value: Value, wanted: Factory
) -> tuple[Sym, LayerRule | None, tuple[Summary, ...]]:
    code: Sym | None = None
    if isinstance(value, Outside) and kind_of(name := linen_name(value.name)) == wanted.kind:
        return Library(LAYERS[name].twin), LAYERS[name], ()
    variants: tuple[Summary, ...] = ()
    if (field := factory_field(m, value)) and (own := m.factory_fields[field.name]).kind == wanted.kind:
        if own.rule:
            return field, own.rule, ()
        code, variants = field, own.variants
    elif isinstance(value, ProjectClass) and isinstance(
        spelling := definition_of(code_of(value) or NONE), ClassCode
    ):
        summary = m.context.summary(spelling.cls, m.cls) if m.context.is_converted(spelling.cls) else None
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
    raise NoTwin("it is given a factory that has no NNX form")


def check_factories(m: Machine, sites: Iterable[tuple[Site, list[Use]]]) -> None:
    """Raise `Refused` unless each factory field only ever meets NNX code."""
    refused = (m.found.escaped_fields | m.found.field_attributes.keys()) & m.factory_fields.keys()
    for site, uses in sites:
        given = {
            name: value
            for name, value in site.values.items()
            if site.lazy or not (site.summary and name in site.summary.factories)
        }
        values = [
            *given.values(),
            *(a.value for a in (*site.arguments.starred, *site.arguments.double_starred)),
        ]
        codes = [site.callee] if site.lazy else []
        for value in values if not site.is_dead else ():
            refused |= _fields_in(m, value)
        refused |= {p.name for code in codes if code for p in leaves(code) if isinstance(p, Field)} & {
            *m.factory_fields
        }
        if site.forwards_flag and not site.lazy and not all(_sees_flag(m, use) for use in uses):
            refused.add(FLAG)
    if refused:
        raise Refused(frozenset(refused))


def _fields_in(m: Machine, value: Value) -> set[str]:
    """The factory fields that `value` is or holds. A test of one, as in `use_bias=not self.norm`, holds none."""
    return {field.name for member in members(value) if (field := factory_field(m, member))}


def _sees_flag(m: Machine, use: Use) -> bool:
    frame, found = use.frame, m.cls.method("__call__")
    while frame.closure:
        frame = frame.closure
    is_entry = found is not None and frame.node is found[0] and frame.caller is m.root
    return use.method != "__call__" or (use.node is not None and is_entry)
