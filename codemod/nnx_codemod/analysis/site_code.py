"""The code that builds each layer as an NNX one."""

from __future__ import annotations

from collections.abc import Mapping

from nnx_codemod.analysis import call_edits, lifting, twin_choice
from nnx_codemod.analysis.availability import is_call_time
from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.dependencies import Dependencies
from nnx_codemod.analysis.factory_code import must_be_unset, native_factory
from nnx_codemod.analysis.initializers import unboxed
from nnx_codemod.analysis.interpreter.callables import may_use_linen
from nnx_codemod.analysis.interpreter.construction import is_size_field
from nnx_codemod.analysis.interpreter.lifts import LENGTH
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import ClassCode, Site, Use
from nnx_codemod.analysis.summary import FLAG, Summary
from nnx_codemod.analysis.symbols import (
    NONE,
    RNGS,
    Cond,
    Global,
    Input,
    Library,
    Query,
    Sym,
    Value,
    call,
    constant,
    definition_of,
    text,
)
from nnx_codemod.analysis.values import (
    Argument,
    Layer,
    as_size,
    code_of,
    members,
)
from nnx_codemod.rules.layers.recurrent import OWN_CELL_RNN
from nnx_codemod.rules.layers.rule import LayerRule, NoTwin, is_given


def _code(value: Value, *, is_size: bool = False) -> Sym | None:
    return Query(value, "value") if is_size and isinstance(value, Input) else code_of(value)


def _gap(m: Machine, site: Site, name: str, code: Sym | None, dependencies: Dependencies) -> str | None:
    """An example's value may size a layer, or give it its initial weights. Any other option has to suit every call."""
    if (
        name != "param_dtype"
        and not name.endswith("_init")
        and twin_choice.follows_weights(m, code, dependencies)
    ):
        return "it follows the weights of earlier layers, which may be cast later"
    is_used_once = is_size_field(site, name) or (site.rule is not None and name.endswith("_init"))
    return dependencies.gap(code) if is_used_once else dependencies.gap_of_option(code)


def _check_dtypes(m: Machine, site: Site, dependencies: Dependencies) -> None:
    for name, size in site.sizes.items() if site.summary else ():
        assert site.summary is not None
        code = text(size, ".dtype") if site.summary.reads_dtypes else size
        if name in site.summary.fixed and twin_choice.follows_weights(m, code, dependencies):
            site.wrap(
                "call-time-argument",
                f"its `{name}` follows the weights of earlier layers, which may be cast later",
            )


def native_layer(m: Machine, site: Site, uses: list[Use], dependencies: Dependencies) -> Sym | None:
    """The NNX construction, or `None` after deciding to wrap the layer."""
    _check_dtypes(m, site, dependencies)
    if site.lazy:
        return None
    try:
        if site.lifts:
            lifting.check_lifts(site, uses)
        if site.rule:
            call_edits.check_calls(site, site.rule, uses)
        code = (
            _flax_layer(m, site, site.rule, uses, dependencies)
            if site.rule
            else _child(m, site, uses, dependencies)
        )
        code = lifting.lifted_construction(site, code)
    except NoTwin as why:
        site.wrap("lifted-transform" if site.lifts else "layer-option", str(why))
        return None
    code = Cond(site.condition, code, NONE) if site.condition else code
    if why_not := dependencies.gap(code):
        site.wrap("unknown-size", why_not)
    if m.context.passed_fields(site.anchor) is not None:
        site.wrap("shared-line", "the same line also builds a layer that has to be wrapped")
    return None if site.lazy else code


def _flax_layer(m: Machine, site: Site, rule: LayerRule, uses: list[Use], dependencies: Dependencies) -> Sym:
    arguments: dict[str, Sym] = {}
    site.call_fields = ()
    for name, given in site.fields.items():
        code = _code(given.value, is_size=is_size_field(site, name))
        known = constant(given.value)
        if name in rule.linen_only:
            if known is None or known.value not in (None, (), name == "force_float32_reductions"):
                raise NoTwin(f"NNX's layer lacks `{name}`, or treats it differently")
        elif site.factory and name == FLAG and (site.forwards_flag or not rule.flag):
            raise NoTwin("its flag is given in two places")
        elif name == rule.flag and _moves_to_calls(site, rule, uses, given):
            site.call_fields = (name,) if is_given(given.value) else ()
        elif rule.renamed.get(name) in site.sizes:
            continue  # a cell is as wide as its carry
        elif why := _gap(m, site, name, code, dependencies):
            site.wrap("call-time-argument", f"its `{name}` is not known at construction, as {why}")
        elif code is not None:
            code = unboxed(m, site, code, dependencies) if name.endswith("_init") else code
            arguments[rule.renamed.get(name, name)] = code
    if (function := site.fields.get("attention_fn")) and may_use_linen(m, function):
        raise NoTwin("its `attention_fn` may build layers")
    has_own_cell = rule.linen == "RNN" and _is_plain_cell(site.fields["cell"].value)
    if rule.holds and rule.linen != "Sequential" and not has_own_cell:
        for name in rule.holds:
            inner = site.fields[name].value
            if not isinstance(inner, Layer) or inner.site.lazy or not inner.site.rule or inner.site.lifts:
                raise NoTwin(f"its `{name}` is not one of Flax's own layers")
    if site.lazy:
        return NONE
    arguments |= {name: size for name, size in site.sizes.items() if name != LENGTH}
    rule.adjust(arguments, site.values)
    if site.factory and site.factory.may_be_own:
        if "promote_dtype" in arguments or any(len(use.arguments.values) > 1 for use in uses):
            raise NoTwin("it is given what only Flax's own norms are known to take")
    site.settings = rule.after(arguments)
    site.settings |= twin_choice.carry_settings(site, uses, dependencies)
    twin, added = twin_choice.named_twin(m, rule, site)
    if site.subclass or site.factory:  # which bring their own corrections
        added = {}
    if site.subclass:
        twin, site.settings = _class_code(site, site.subclass), {}
    elif has_own_cell:
        twin = Library(OWN_CELL_RNN)
    arguments |= {name: code for name, code in added.items() if name not in arguments}
    callee: Sym = site.callee if site.factory and site.callee else twin
    shared = (
        {}
        if rule.holds or rule.linen == "Einsum"
        else _shared_arguments(site, rule.fields, rule.renamed, arguments)
    )
    shared = shared and shared | {name: arguments[name] for name in rule.other_precisions if name in added}
    positional = []
    for name in rule.positional:
        if name not in arguments or name in shared:
            break
        positional.append(arguments.pop(name))
    ordered = {name: arguments[name] for name in (*rule.positional, *arguments) if name in arguments}
    return _call(site, callee, positional, ordered, shared, rule.takes_rngs)


def _is_plain_cell(cell: Value) -> bool:
    """Whether it is a class of the project that is the same at each step, under either kind of scan."""
    if not isinstance(cell, Layer) or cell.path or cell.site.lazy or cell.site.lifts:
        return False
    summary = cell.site.summary
    return bool(
        summary and summary.is_eager and not (summary.collections or summary.draws_keys or summary.sows)
    )


def _moves_to_calls(site: Site, rule: LayerRule, uses: list[Use], flag: Argument) -> bool:
    if not is_given(flag.value):
        return True
    return (
        not site.keeps_flag
        and not call_edits.passes_flag_itself(rule, uses)
        and call_edits.can_pass(site, uses, rule.flag or "")
    )


def _shared_arguments(
    site: Site, fields: tuple[str, ...], renamed: Mapping[str, str], arguments: dict[str, Sym]
) -> dict[str, Sym]:
    """The arguments that an NNX `partial` can hold, as the Linen one did."""
    partial = site.partial
    if partial is None or partial.native is None or partial.native.block is None or site.lifts:
        return {}
    given = partial.arguments.bound(fields)
    flag = site.rule.flag if site.rule else None
    codes = {
        renamed.get(name, name): code_of(a.value) for name, a in given.items() if name not in ("name", flag)
    }
    shared = {name: code for name, code in codes.items() if code is not None and not is_call_time(code)}
    is_worth_it = len(shared) > 1 and len(shared) == len(codes) and set(shared) <= set(arguments)
    return shared if is_worth_it else {}


def _call(
    site: Site,
    callee: Sym,
    positional: list[Sym],
    keywords: dict[str, Sym],
    shared: dict[str, Sym],
    takes_rngs: bool,
) -> Sym:
    if shared and site.partial and site.partial.native:
        if site.partial.native.value == NONE:
            site.partial.native.value = call(Library("functools.partial"), callee, **shared)
        callee = site.partial.native.target
        keywords = {name: code for name, code in keywords.items() if shared.get(name) != code}
    named = [text(f"{name}=", code) for name, code in keywords.items()]
    spread = [text("**", as_size(given.value)) for given in site.arguments.double_starred]
    return call(callee, *positional, *spread, *named, *[text("rngs=", RNGS)] * takes_rngs)


def _child(m: Machine, site: Site, uses: list[Use], dependencies: Dependencies) -> Sym:
    child, summary = site.child, site.summary
    assert child is not None and summary is not None
    arguments: dict[str, Sym] = {}
    moved = []
    variants = site.factory.variants if site.factory else (summary,)
    for name, given in site.fields.items():
        code = _code(given.value, is_size=is_size_field(site, name))
        for variant in variants:
            if name not in variant.cls.fields:
                raise NoTwin(f"`{variant.cls.name}` has no field `{name}`")
            if _interface(variant, name) != _interface(summary, name):
                raise NoTwin(f"the classes that it may be take `{name}` in different ways")
        if name in summary.factories:
            code = native_factory(m, given.value, summary.factories[name])
        if not (why := _gap(m, site, name, code, dependencies)) and code is not None:
            arguments[name] = code
        elif name in summary.call_fields | summary.merged_fields and call_edits.can_pass(site, uses, name):
            moved.append(name)
            arguments |= {name: NONE} if must_be_unset(summary, name) else {}
        else:
            if name in summary.possible_call_fields and call_edits.can_pass(site, uses, name):
                m.found.wanted_call_fields.update((variant.cls, name) for variant in variants)
            site.wrap("call-time-argument", f"its `{name}` is not known at construction, as {why}")
        if name in summary.probed_fields and not (
            isinstance(given.value, Layer) and given.value.site.is_eager
        ):
            site.wrap("unknown-size", f"it measures its `{name}`, which may only be built by its first call")
        for inner in (member.site for member in members(given.value) if isinstance(member, Layer)):
            if inner.rule and summary.field_attributes.get(name, set()) - {
                "num_embeddings",
                "dtype",
                "attend",
                "embedding",
            }:
                if inner.rule.linen != "Embed":
                    inner.wrap("layer-escapes", f"`{child.name}` reads its Linen fields")
    if site.flag and not call_edits.can_pass(site, uses, FLAG):
        site.wrap("call-time-argument", f"the `{FLAG}` in its `partial` cannot be passed with each call")
    site.call_fields = (*moved, *[FLAG] * bool(site.flag))
    bound = site.partial.arguments.bound(child.positional_fields) if site.partial else {}
    binds_factory = not summary.factories.keys().isdisjoint(bound)
    shared = {} if binds_factory else _shared_arguments(site, child.positional_fields, {}, arguments)
    positional = []
    for name in child.positional_fields[: len(site.arguments.positional)]:
        if name not in arguments or name in moved or name in shared:
            break
        positional.append(arguments.pop(name))
    sizes = {name: size for name, size in site.sizes.items() if name != LENGTH}
    callee = definition_of(site.plain_callee or NONE) if site.factory else _class_code(site, child)
    callee = lifting.lifted_class(site, callee, lambda name: call_edits.can_pass(site, uses, name))
    return _call(site, callee, positional, arguments | sizes, shared, True)


def _class_code(site: Site, cls: ModuleClass) -> Sym:
    spelling = definition_of(site.plain_callee or NONE)
    return spelling.spelling if isinstance(spelling, ClassCode) else Global(cls.name, cls.file)


def _interface(summary: Summary, name: str) -> object:
    factory = summary.factories.get(name)
    return factory and (factory.kind, factory.has_flag)
