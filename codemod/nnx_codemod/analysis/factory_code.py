"""The NNX form of what is given to a factory field, and the check that no Linen code gets one."""

from __future__ import annotations

from collections.abc import Iterable

from nnx_codemod.analysis.availability import is_call_time, leaves
from nnx_codemod.analysis.factories import Refused, kind_of, size_signature
from nnx_codemod.analysis.interpreter.construction import factory_field
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import ClassCode, Site, Use
from nnx_codemod.analysis.summary import FLAG, Factory, Summary
from nnx_codemod.analysis.symbols import NONE, Field, Library, Sym, Value, call, cond, constant, definition_of
from nnx_codemod.analysis.values import Choice, Layer, Outside, Partial, ProjectClass, code_of, holds, members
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
    if not isinstance(value, Partial):
        return _native_class(m, value, wanted)[0]
    target, arguments = value.function, value.arguments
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
            code: Sym | None = native_factory(m, given, _without_flag(inner[0]))
        else:
            code = None if any(inner) or holds(given, Layer) or factory_field(m, given) else code_of(given)
        if code is None or is_call_time(code) or (rule and name in rule.linen_only):
            raise NoTwin(f"the `{name}` in its `partial` has no NNX form")
        codes[name] = code
    if rule:
        rule.adjust(codes, values)
    code = call(Library("functools.partial"), callee, **codes) if codes else callee
    if value.native is None or value.native.block is None or not codes:
        return code
    if value.native.value not in (NONE, code) and value.native in m.found.native_partials:
        return code  # another receiver needed it in another form
    m.found.native_partials.add(value.native)
    value.native.value = code
    return value.native.target


def _without_flag(factory: Factory) -> Factory:
    return Factory(factory.kind, factory.rule, factory.variants)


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
        code, variants = spelling.spelling, (summary,) if summary else ()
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
