"""The code that builds each layer, parameter and variable."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import replace

from nnx_codemod.analysis import call_edits, lifting
from nnx_codemod.analysis.dependencies import Dependencies
from nnx_codemod.analysis.factory_code import native_factory
from nnx_codemod.analysis.interpreter import callables
from nnx_codemod.analysis.interpreter.construction import is_size_field, written_call
from nnx_codemod.analysis.interpreter.library import PARTITIONED
from nnx_codemod.analysis.interpreter.lifts import LENGTH
from nnx_codemod.analysis.interpreter.module_api import KEY
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.problems import Unsupported
from nnx_codemod.analysis.site import ClassCode, Site, Use
from nnx_codemod.analysis.summary import FLAG, Summary
from nnx_codemod.analysis.symbols import (
    LOOSE,
    NONE,
    RNGS,
    Axis,
    Cond,
    Const,
    Field,
    Global,
    Input,
    Library,
    Op,
    Query,
    Span,
    Sym,
    Text,
    Value,
    call,
    constant,
    definition_of,
    is_call_time,
    leaves,
    text,
)
from nnx_codemod.analysis.values import (
    Argument,
    Arguments,
    Function,
    Layer,
    Weight,
    as_size,
    code_of,
    holds,
    members,
)
from nnx_codemod.project.nodes import child_nodes, descendants
from nnx_codemod.rules.layers.rule import LayerRule, NoTwin, is_given
from nnx_codemod.rules.linen_names import BUILT_IN_COLLECTIONS

WRAPPER = Library("nnx_runtime.LinenToNNX")
_ONLY_SHOWS = re.compile(r"^print$|^log\w*\.|^warnings\.|\.debug\.|\.named_scope$")


def variable_type(collection: str) -> Sym:
    known = BUILT_IN_COLLECTIONS.get(collection)
    return Library(f"flax.nnx.{known}" if known else f"<collection>.{collection}")


def _refuse(site: Site, code: str, message: str, node: ast.AST | None = None) -> Unsupported:
    return Unsupported(code, message, node or site.anchor, site.anchor_frame.file)


def _code(value: Value, *, is_size: bool = False) -> Sym | None:
    return Query(value, "value") if is_size and isinstance(value, Input) else code_of(value)


def native_layer(m: Machine, site: Site, uses: list[Use], dependencies: Dependencies) -> Sym | None:
    """The NNX construction, or `None` after deciding to wrap the layer."""
    if site.lazy:
        return None
    try:
        if site.lifts:
            lifting.check_lifts(site, uses)
        if site.rule:
            call_edits.check_calls(site, site.rule, uses)
        code = (
            _flax_layer(site, site.rule, uses, dependencies)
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


def _flax_layer(site: Site, rule: LayerRule, uses: list[Use], dependencies: Dependencies) -> Sym:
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
        elif why := dependencies.gap(code):
            site.wrap("call-time-argument", f"its `{name}` is not known at construction, as {why}")
        elif code is not None:
            arguments[rule.renamed.get(name, name)] = code
    if rule.holds and rule.linen != "Sequential":
        for name in rule.holds:
            inner = site.fields[name].value
            if not isinstance(inner, Layer) or inner.site.lazy or not inner.site.rule or inner.site.lifts:
                raise NoTwin(f"its `{name}` is not one of Flax's own layers")
    if site.lazy:
        return NONE
    arguments |= {name: size for name, size in site.sizes.items() if name != LENGTH}
    rule.adjust(arguments, site.values)
    site.settings = rule.after(arguments)
    callee: Sym = site.callee if site.factory and site.callee else Library(rule.twin)
    shared = (
        {}
        if rule.holds or rule.linen == "Einsum"
        else _shared_arguments(site, rule.fields, rule.renamed, arguments)
    )
    positional = []
    for name in rule.positional:
        if name not in arguments or name in shared:
            break
        positional.append(arguments.pop(name))
    ordered = {name: arguments[name] for name in (*rule.positional, *arguments) if name in arguments}
    return _call(site, callee, positional, ordered, shared, rule.takes_rngs)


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
    for name, given in site.fields.items():
        code = _code(given.value, is_size=is_size_field(site, name))
        for variant in site.factory.variants if site.factory else [summary]:
            if name not in variant.cls.fields:
                raise NoTwin(f"`{variant.cls.name}` has no field `{name}`")
            if _interface(variant, name) != _interface(summary, name):
                raise NoTwin(f"the classes that it may be take `{name}` in different ways")
        if name in summary.factories:
            code = native_factory(m, given.value, summary.factories[name])
        if not (why := dependencies.gap(code)) and code is not None:
            arguments[name] = code
        elif name in summary.call_fields | summary.merged_fields and call_edits.can_pass(site, uses, name):
            moved.append(name)
            arguments |= {name: NONE} if child.fields[name].is_required else {}
        else:
            if name in summary.possible_call_fields and call_edits.can_pass(site, uses, name):
                variants = site.factory.variants if site.factory else [summary]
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
    shared = {} if summary.factories else _shared_arguments(site, child.positional_fields, {}, arguments)
    positional = []
    for name in child.positional_fields[: 0 if shared else len(site.arguments.positional)]:
        if name not in arguments or name in moved:
            break
        positional.append(arguments.pop(name))
    sizes = {name: size for name, size in site.sizes.items() if name != LENGTH}
    spelling = definition_of(site.plain_callee or NONE)
    callee = spelling.spelling if isinstance(spelling, ClassCode) else Global(child.name, child.file)
    callee = spelling if site.factory else callee
    callee = lifting.lifted_class(site, callee, lambda name: call_edits.can_pass(site, uses, name))
    return _call(site, callee, positional, arguments | sizes, shared, True)


def _interface(summary: Summary, name: str) -> object:
    factory = summary.factories.get(name)
    return factory and (factory.kind, factory.has_flag)


def wrapped_layer(m: Machine, site: Site, dependencies: Dependencies) -> Sym:
    if site.must_be_native:
        why = site.lazy.message if site.lazy else ""
        raise _refuse(site, "wrapped-and-inspected", f"{why}; but {site.must_be_native[0]}")
    module = _linen_construction(m, site, dependencies)
    wrapper = Library(f"{WRAPPER.name}.of") if site.is_uncertain else WRAPPER
    site.settings = {}
    if (
        site.summary
        and site.lazy
        and site.lazy.code == "child-is-linen"
        and not (site.call_fields or site.lifts or site.summary.factories)
    ):
        # It will be converted in a later step, which can then drop the wrapper without touching anything else.
        entries = [text(Const(name), ": ", size) for name, size in site.sizes.items()]
        sizes = text("{", Op("arguments", tuple(entries)), "}")
        if entries and not site.condition and not dependencies.gap(sizes):
            return call(wrapper, module, sizes=sizes, rngs=RNGS)
    return call(wrapper, module, rngs=RNGS)


def _linen_construction(m: Machine, site: Site, dependencies: Dependencies) -> Sym:
    agreed = m.context.passed_fields(site.anchor) or ()
    late = [
        name
        for name, given in site.fields.items()
        if name in agreed or dependencies.gap(code_of(given.value))
    ]
    is_passable = not site.in_setup and site.holder is None and not site.lifts and set(late) <= site.in_reach
    is_passable &= not (site.rule and site.rule.holds) and not any(
        holds(site.fields[n].value, Layer) for n in late
    )
    if late and (not is_passable or any(name.startswith("#") for name in late)):
        message = f"the `{late[0]}` of `{site.label}` is only known during a call, and cannot be passed with the call"
        raise _refuse(site, "call-time-argument", message)
    site.call_fields = tuple(late)
    replaced = {id(site.fields[name]): Argument(NONE) for name in late}
    for given in site.fields.values():
        if id(given) not in replaced:
            replaced[id(given)] = _linen_argument(m, site, given, dependencies)
    arguments = replace(
        site.arguments,
        positional=tuple(replaced.get(id(given), given) for given in site.arguments.positional),
        keywords={name: replaced.get(id(given), given) for name, given in site.arguments.keywords.items()},
    )
    if asked := _position_read_by(site):
        if asked == "name" and site.name:
            arguments = arguments.followed_by(Arguments((), {"name": site.name}))
        else:
            message = (
                f"`{site.label}` reads its own `{asked}`, which it only has when Linen code is the caller"
            )
            raise _refuse(site, "reads-own-path", message)
    callee = definition_of(site.callee) if site.callee else None
    callee = callee if isinstance(callee, ClassCode | Library) else site.callee
    code = callee and written_call(callee, arguments)
    if why := dependencies.gap(code):
        raise _refuse(site, "not-build-time", f"`{site.label}` cannot be built in `__init__`, as {why}")
    assert code is not None
    if PARTITIONED in leaves(code) and not (site.child and m.context.is_converted(site.child)):
        raise _refuse(
            site, "partitioning", f"`{site.label}` has to be wrapped, and is given a partitioned initializer"
        )
    return code


def _position_read_by(site: Site) -> str:
    """The attribute by which a Linen child asks where it is in the model, if any."""
    nodes: list[ast.AST] = [cls.node for cls in (site.child.mro if site.child else ())]
    for node in nodes:
        callee = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if not isinstance(node, ast.Raise | ast.Assert) and not _ONLY_SHOWS.search(callee):
            nodes += child_nodes(node)
    read = {
        ast.unparse(node)
        for node in nodes
        if isinstance(node, ast.Attribute) and node.attr in ("path", "name", "parent")
    }
    found = [code for code in ("self.path", "self.scope.path", "self.parent", "self.name") if code in read]
    return found[0].removeprefix("self.") if found else ""


def _linen_argument(m: Machine, site: Site, given: Argument, dependencies: Dependencies) -> Argument:
    """A Linen module cannot hold NNX ones, so layers that it is given have to stay Linen with it."""
    value = given.value
    field = definition_of(value) if isinstance(value, Sym) else None
    is_module_field = isinstance(field, Field) and callables.holds_modules(m, field.name)
    if not holds(value, Layer) and not is_module_field:
        return given
    inner = value.site if isinstance(value, Layer) and not value.path else None
    if (
        inner is None
        or not inner.in_setup
        or inner.is_stored
        or inner.name
        or inner.holder is not site
        or not inner.ref.generated
    ):
        why = site.lazy.message if site.lazy else f"`{site.label}` is wrapped"
        raise _refuse(site, "wrapped-holder", f"{why}; but it is given a layer that belongs to this class")
    inner.is_absorbed = True
    return Argument(_linen_construction(m, inner, dependencies))


def parameter(site: Site, dependencies: Dependencies) -> Sym:
    if why := dependencies.gap(site.initial):
        raise _refuse(site, "unknown-size", f"a parameter cannot be made in `__init__`, as {why}")
    assert site.initial is not None
    return call(Library("flax.nnx.Param"), _without_lambda(site, site.initial))


def _without_lambda(site: Site, code: Sym) -> Sym:
    """`(lambda key: body)(rngs.params())` as just the body."""
    given = site.arguments.positional
    function = given[0].value
    if (
        not isinstance(function, Function)
        or not isinstance(node := function.node, ast.Lambda)
        or not isinstance(code, Text)
    ):
        return code
    quoted, names = code.pieces[0], [arg.arg for arg in node.args.args]
    values = [KEY] * (site.kind == "param") + [code_of(argument.value) for argument in given[1:]]
    inner = [
        part
        for part in descendants(node.body)
        if isinstance(part, ast.Lambda | ast.comprehension | ast.JoinedStr)
        or (isinstance(part, ast.Constant) and any(name in str(part.value) for name in names))
    ]
    if (
        not isinstance(quoted, Text)
        or not str(quoted.pieces[0]).startswith("lambda")
        or len(names) != len(values)
        or site.arguments.keywords
        or inner
        or any(holds(a.value, Weight) for a in given)
    ):
        return code
    uses = [part.id for part in descendants(node.body) if isinstance(part, ast.Name)]
    if site.kind == "param" and uses.count(names[0]) > 1:
        return code
    bound = dict(zip(names, values))
    pieces: list[str | Sym] = []
    for position, piece in enumerate(quoted.pieces):
        if isinstance(piece, Sym):
            pieces.append(piece)
            continue
        piece = piece.partition(":")[2].lstrip() if position == 0 else piece
        for i, chunk in enumerate(_NAME.split(piece)):
            pieces.append(bound[chunk] or chunk if i % 2 and chunk in bound else chunk)
    return Text(tuple(piece for piece in pieces if piece != ""), LOOSE)


#: A name that is not an attribute, a keyword or inside a simple string.
_NAME = re.compile(r"""(?<![\w.'"])([A-Za-z_]\w*)\b(?!\s*=[^=]|=$|['"])""")


def variable(m: Machine, site: Site, dependencies: Dependencies) -> Sym | None:
    """A variable's construction, or `None` if a method has to allocate it."""
    known = constant(site.name.value) if site.name else None
    is_tested = known is not None and (site.collection, known.value) in m.found.tested_variables
    gap = dependencies.gap(site.initial)
    parts = list(leaves(site.initial)) if site.initial else []
    reads_batch = any(
        isinstance(p, Span) or (isinstance(p, Axis) and p.index >= 0) or getattr(p, "kind", "") == "dtype"
        for p in parts
    )
    if not (gap or is_tested or (reads_batch and not site.in_setup)):
        assert site.initial is not None
        return call(variable_type(site.collection), _without_lambda(site, site.initial))
    statement = site.frame.file.parent(site.node)
    if site.in_setup or site.levels or known is None or not isinstance(statement, ast.Assign | ast.Expr):
        raise _refuse(
            site,
            "late-variable",
            "a variable's first value is only known during a call, and cannot be set there",
        )
    site.is_late = True
    return None
