"""Constructions of layers."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable
from dataclasses import replace

from nnx_codemod.analysis.availability import dependence, is_call_time, leaves
from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.factories import Refused, common_summary
from nnx_codemod.analysis.interpreter import closures, dry_run, names
from nnx_codemod.analysis.interpreter.borrowed_factories import borrowed_factory
from nnx_codemod.analysis.interpreter.branches import decide, given_facts
from nnx_codemod.analysis.interpreter.extended_layers import default_values
from nnx_codemod.analysis.interpreter.mutation import stays_in_call
from nnx_codemod.analysis.interpreter.quoting import in_reach
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.interpreter.zero_carries import number_after_spares
from nnx_codemod.analysis.program import Assign
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.summary import FLAG, Factory
from nnx_codemod.analysis.symbols import (
    NONE,
    Axis,
    Field,
    Op,
    Query,
    Sym,
    Unknown,
    Value,
    Var,
    call,
    constant,
    definition_of,
    negated,
    text,
)
from nnx_codemod.analysis.twin_arguments import as_linen_arguments
from nnx_codemod.analysis.values import (
    Arguments,
    Layer,
    Opaque,
    Outside,
    Partial,
    ProjectClass,
    Seq,
    Transformed,
    as_size,
    code_of,
    holds,
    members,
)
from nnx_codemod.rules.layers import LAYERS
from nnx_codemod.rules.linen_names import linen_name

_WIDTH_WORDS = r"features|filters|channels|dim$|width|units|hidden"


def new_site(m: Machine, kind: str, node: ast.Call, identity: object = None) -> Site:
    """A site here, or a second sight of one that another method has already shown."""
    root = m.frame.compact
    loops, guards = root.depths if root and not m.in_setup else (0, 0)
    step = Assign(Var(kind, generated=True), Unknown())
    site = Site(
        kind, node, m.frame, step, m.path.guards, m.levels[loops:], m.in_setup, m.entry, node, m.frame
    )
    site.is_dead, site.activation = m.is_dead, root
    m.effects += 1
    m.found.sites.append(site)
    if root and not m.in_setup:
        stack = tuple(
            frame.call or frame.node
            for frame in m.frame.chain()
            if frame.compact is root and frame is not root
        )
        turns = tuple(constant(level.index) for level in site.levels if level.loop is None)
        choices = tuple(guard.test for guard in m.path.guards[guards:] if guard.staged) if identity else ()
        first = m.first_sites.setdefault((node, identity, stack, turns), site)
        earlier = m.first_sites.setdefault((node, identity), site)
        if (
            first is site
            and earlier.activation is not root
            and root.node is not getattr(earlier.activation, "node", None)
        ):
            first = earlier if root.caller is m.root else site  # a compact method that another one calls
        if first is not site and first.activation is root and not _are_exclusive(first, choices):
            m.refuse(
                "unusual-code", "one line builds layers several times, in a way that cannot be numbered", node
            )
        if first is not site and first.activation is not root:
            site.twin = first
            site.ref.alias = first.ref if not first.levels else Unknown("it is built in a loop")
            _check_twin(m, site, first)
            return site
        if loops:
            m.refuse("unusual-code", "a compact method is first called from inside a loop", node)
    step.origin = m.origin if m.in_setup else None
    m.emit(step)
    return site


def _are_exclusive(first: Site, tests: tuple[Sym, ...]) -> bool:
    return any(guard.staged and negated(guard.test) in tests for guard in first.guards)


def _check_twin(m: Machine, site: Site, first: Site) -> None:
    outer = first.guards[: first.activation.depths[1]] if first.activation else ()
    is_narrower = any(guard.staged and guard not in site.guards for guard in outer)
    if is_narrower and first.entry == site.entry and site.kind != "variable":
        m.refuse("unusual-code", "a compact method is called from several branches", site.node)


def construct(
    m: Machine, target: Value, arguments: Arguments, node: ast.Call, partial: Partial | None
) -> Value:
    keywords = dict(arguments.keywords)
    is_native = m.cls.framework == "nnx" and keywords.pop("rngs", None) is not None
    parent, name = keywords.pop("parent", None), keywords.pop("name", None)
    if parent and constant(parent.value) != NONE:
        m.refuse("module-api", "it gives a layer an explicit `parent`", node)
    if parent or not (m.in_setup or m.frame.compact):
        # An unbound Linen module, used through `init` and `apply`.
        m.effects += 1
        if m.in_setup or holds(Seq(tuple(arguments.values)), Layer):
            m.refuse("module-api", "it keeps a Linen module that is not its child", node)
        return Opaque()
    callee = code_of(target)
    lifts: list[Transformed] = []
    while isinstance(target, Transformed):
        lifts.insert(0, target)
        target = target.target
    factory = None if lifts else factory_of(m, target)
    site = new_site(m, "layer", node, (getattr(target, "node", target), *(lift.node for lift in lifts)))
    site.callee, site.plain_callee, site.lifts, site.partial = callee, code_of(target), tuple(lifts), partial
    site.name = name if name and constant(name.value) != NONE else None
    keywords = {name: closures.as_field(m, name, stays_in_call(m, given)) for name, given in keywords.items()}
    positional = tuple(closures.as_field(m, "", stays_in_call(m, given)) for given in arguments.positional)
    # Unlike a named argument, these cannot be checked for what the next call may give otherwise.
    starred, double_starred = (
        tuple(replace(each, value=Opaque()) if dependence(code_of(each.value)) else each for each in spread)
        for spread in (arguments.starred, arguments.double_starred)
    )
    site.arguments = Arguments(positional, keywords, starred, double_starred)
    site.step.touches |= m.touched_by(filter(None, map(code_of, site.arguments.values)))
    fields: tuple[str, ...] = ()
    if isinstance(target, ProjectClass):
        fields = _from_class(m, site, m.flows.classes.get(target.node, target.file), is_native)
    elif isinstance(target, Outside) and (rule := LAYERS.get(linen_name(target.name))):
        site.rule, fields = rule, rule.fields
    elif factory:
        fields = _from_factory(m, site, factory)
    site.fields = site.arguments.bound(
        [*fields, *(f"#{i}" for i in range(len(fields), len(site.arguments.positional)))]
    )
    site.in_reach = in_reach(m, site.fields)
    _note_flags(m, site)
    number_after_spares(m, site)
    if site.rule and isinstance(width := site.values.get("features"), Axis):
        m.found.axis_names.setdefault(width, "hidden_features" if "Cell" in site.label else "features")
    _judge(m, site, target)
    note_size_inputs(m, [value for name, value in site.values.items() if is_size_field(site, name)])
    for member in (member for given in site.arguments.values for member in members(given)):
        if isinstance(member, Layer) and not member.path and member.site.holder is None:
            member.site.holder = site
    if m.is_dry:
        dry_run.build_regardless(m, site)
    return Layer(site, code=site.ref)


def _from_class(m: Machine, site: Site, cls: ModuleClass, is_native: bool) -> tuple[str, ...]:
    """Returns the names of the positional arguments. `is_native` says that they are NNX's already."""
    summary = m.context.summary(cls, m.cls)
    if summary is None or summary.layer is None:
        site.child, site.summary = cls, summary
        return cls.positional_fields
    if not m.context.is_converted(cls):
        site.child = cls
        return cls.positional_fields
    site.subclass, site.rule, site.defaults = cls, summary.layer, default_values(m, cls, summary.layer)
    site.arguments = as_linen_arguments(site.rule, site.arguments) if is_native else site.arguments
    return site.rule.fields


def is_size_field(site: Site, name: str) -> bool:
    """Whether an argument of the method that is given for this field would have to move to the constructor."""
    if site.summary is None:
        return site.rule is not None and name in ("features", "num_embeddings")
    spec, movable = (
        site.summary.cls.fields.get(name),
        site.summary.possible_call_fields | site.summary.call_fields,
    )
    is_integer = spec is not None and spec.annotation is not None and ast.unparse(spec.annotation) == "int"
    return is_integer and name not in movable and bool(re.search(_WIDTH_WORDS, name))


def factory_field(m: Machine, value: Value) -> Field | None:
    held = definition_of(value) if isinstance(value, Sym) else None
    return held if isinstance(held, Field) and held.name in m.factory_fields else None


def factory_of(m: Machine, value: Value) -> Factory | None:
    field = factory_field(m, value)
    return m.factory_fields[field.name] if field else borrowed_factory(m, value)


def _from_factory(m: Machine, site: Site, factory: Factory) -> tuple[str, ...]:
    """Returns the names of the positional arguments."""
    site.factory, site.rule, site.forwards_flag = factory, factory.rule, factory.has_flag
    if factory.rule or not factory.variants:
        return factory.rule.fields if factory.rule else ()
    site.summary = common_summary(factory.variants)
    site.child = site.summary.cls
    columns = zip(*(variant.cls.positional_fields for variant in factory.variants))
    return tuple(column[0] for column in itertools.takewhile(lambda names: len(set(names)) == 1, columns))


def _note_flags(m: Machine, site: Site) -> None:
    """Find the flag for a child that takes the one of its factory with each call."""
    for name, value in site.values.items():
        if site.summary and name in site.summary.factories and site.summary.factories[name].has_flag:
            while isinstance(value, Partial) and FLAG not in value.arguments.keywords:
                value = value.function
            if isinstance(value, Partial):
                site.flag = value.arguments.keywords[FLAG]
            elif field := factory_field(m, value):
                site.forwards_flag = m.factory_fields[field.name].has_flag
            elif holds(value, Partial, Field):
                site.wrap("call-time-argument", f"which flag its `{name}` has depends on the configuration")
        elif any(
            (f := factory_field(m, part)) and m.factory_fields[f.name].has_flag for part in members(value)
        ):
            raise Refused(frozenset([FLAG]))


def _judge(m: Machine, site: Site, target: Value) -> None:
    """Decide what can already be decided about wrapping."""
    if site.name and ((code := code_of(site.name.value)) is None or is_call_time(code)):
        m.refuse("call-time-name", "a layer's name depends on the call", site.node)
    if site.name and _may_be_none(m, site.name.value):
        m.refuse("automatic-names", "a layer's name may be `None`, and then Linen numbers it", site.node)
    if site.factory and not (site.rule or site.child):
        site.wrap("factory", "which class it builds is not known")
    elif site.child and (site.summary is None or not m.context.is_converted(site.child)):
        site.wrap("child-is-linen", "that class stays Linen")
    elif site.child is None and site.rule is None:
        is_flax = isinstance(target, Outside) and linen_name(target.name)
        site.wrap(
            *(
                ("no-twin", "NNX has no such layer")
                if is_flax
                else ("factory", "which class it builds is not known")
            )
        )
        site.is_uncertain = not is_flax
    elif _takes_any_keywords(m, site):
        return
    elif site.arguments.is_open or any(key.startswith("#") for key in site.fields):
        site.wrap("open-arguments", "it is given `*args` or `**kwargs` whose content is not known")


def _takes_any_keywords(m: Machine, site: Site) -> bool:
    """Whether `**options` can go to a converted class as they are, whichever fields they set."""
    summary, arguments = site.summary, site.arguments
    if summary is None or arguments.starred or not arguments.double_starred:
        return False
    has_unknown_positions = any(name.startswith("#") for name in site.fields)
    may_pass_modules = not summary.module_fields.union(summary.factories).issubset(site.fields)
    if has_unknown_positions or may_pass_modules:
        return False
    return all(
        isinstance(given.value, Sym)
        and not is_call_time(given.value)
        and (site.name is not None or not _may_hold_a_name(m, given.value))
        for given in arguments.double_starred
    )


def _may_hold_a_name(m: Machine, mapping: Sym) -> bool:
    """False for a field that the project only ever gives dicts that are written out, without such a key."""
    field = definition_of(mapping)
    if not isinstance(field, Field) or field.name not in m.cls.fields:
        return True
    return any(key in (None, "name", "parent") for key in m.flows.keys_of_field(m.cls, field.name))


def _may_be_none(m: Machine, name: Value) -> bool:
    if not isinstance(name, Sym):
        return names.may_be_none(m, name)
    name = given_facts(m.path.facts, name)
    return names.may_be_none(m, name) and not any(
        decide(m.path.facts, test) for test in (name, Op("is not", (name, NONE)))
    )


def note_size_inputs(m: Machine, values: Iterable[Value]) -> None:
    """An argument of the method that sizes something becomes an argument of the constructor too."""
    for value in values:
        for part in leaves(as_size(value)):
            if (
                isinstance(part, Query)
                and part.kind == "value"
                and part.source.name not in m.context.call_fields(m.cls)
            ):
                if not isinstance(getattr(m.defaults.get(part.source), "value", 0), bool | float | str):
                    m.found.size_inputs.add(part.source)


def written_call(function: Sym, arguments: Arguments) -> Sym | None:
    """A call with these arguments, if all are known at build time."""
    pieces: list[Sym | None] = [code_of(given.value) for given in arguments.positional]
    for given in arguments.starred:
        code = code_of(given.value)
        pieces.append(Op("star", (code,)) if code and isinstance(given.node, ast.Starred) else code)
    pieces += [
        (code := code_of(given.value)) and text(f"{key}=", code) for key, given in arguments.keywords.items()
    ]
    pieces += [(code := code_of(given.value)) and text("**", code) for given in arguments.double_starred]
    known = [piece for piece in pieces if piece is not None]
    return call(function, *known) if len(known) == len(pieces) else None


def native_partial(m: Machine, function: Value, arguments: Arguments) -> Assign | None:
    """A slot for the NNX form of a `partial` of a layer, so that its arguments need not be repeated."""
    is_layer = isinstance(function, Outside) and linen_name(function.name) in LAYERS
    is_layer = is_layer or factory_field(m, function) is not None
    if (is_layer or isinstance(function, ProjectClass)) and not arguments.is_open and m.frame.is_editable:
        return Assign(Var("layer"), NONE)
    return None
