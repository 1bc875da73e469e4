"""Assignments, and changes to lists and dicts."""

from __future__ import annotations

import ast
from dataclasses import replace

from nnx_codemod.discover.attributes import freezing
from nnx_codemod.discover.attributes.array_containers import makes_data
from nnx_codemod.discover.attributes.enum_keys import has_enum_keys
from nnx_codemod.discover.attributes.freezing import Container
from nnx_codemod.discover.effects import root_name, variable_name
from nnx_codemod.interpret.linen import dry_run, probes, variable_access
from nnx_codemod.interpret.linen.frozen_fields import frozen_code
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python import mutation
from nnx_codemod.interpret.python.branches import widths_name
from nnx_codemod.interpret.python.sequences import (
    holds_module_class,
    key_code,
    unpacked,
    width_of,
    with_width,
)
from nnx_codemod.interpret.trace.frames import Function, Partial
from nnx_codemod.interpret.trace.sites import ClassCode, Layer, Variable, Weight, is_structural, stored_code
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.nnx_names import DATA
from nnx_codemod.symbolic.availability import dependence
from nnx_codemod.symbolic.program import Assign, Line
from nnx_codemod.symbolic.symbols import (
    NONE,
    Axis,
    Const,
    Dependence,
    DuringInit,
    Example,
    Field,
    Global,
    Input,
    Library,
    Op,
    Query,
    Span,
    Sym,
    Text,
    Unknown,
    Value,
    Var,
    call,
    constant,
    definition_of,
    during_init,
    text,
)
from nnx_codemod.symbolic.values import (
    Array,
    Map,
    Opaque,
    Rest,
    Seq,
    code_of,
    holds,
    members,
    options,
    with_code,
)

_DICT_ATTRIBUTES = frozenset(dir(dict)) | {"train", "eval", "sow", "perturb"}


def rebound(value: Value, var: Sym) -> Value:
    return with_code(value, Op("weight", (var,)) if holds(value, Weight) else var)


def assign(m: Machine, target: ast.expr, value: Value, source: ast.expr | None = None) -> None:
    if name := variable_name(target):
        if name.startswith("self."):
            _set_attribute(m, name, value, target, source)
        else:
            mutation.check_iterator(m, name, source, m.file, m.file.scope_of(target))
            bind(m, name, value)
            probes.shadow(m, name, value, None if (m.at.frame.node, name) in m.unmodelled else source)
    elif isinstance(target, ast.Tuple | ast.List):
        _unpack(m, target, value, source)
    elif isinstance(target, ast.Attribute) and holds(owner := m.evaluate(target.value), Variable):
        variable_access.variable_write(m, target, owner, value)
    elif isinstance(target, ast.Subscript | ast.Attribute):
        _set_part(m, target, value)


def bind(m: Machine, name: str, value: Value) -> None:
    if (m.at.frame.node, name) in m.unmodelled:
        m.locals[name] = mutation.unmodelled_value(m, (m.at.frame.node, name), value)
        return
    if m.is_dry and not isinstance(value, DuringInit) and not is_structural(value):
        if (code := code_of(value)) and dependence(code) and during_init(code) is None:
            m.locals[name] = dry_run.bound(m, name, value, code)
            return
    keep = (
        m.at.frame.keeps
        and not holds_module_class(m, value)
        and not (isinstance(value, Partial) and value.native)
    )
    code = stored_code(value)
    if isinstance(value, Axis) and len(name) > 2:
        m.inputs.axis_names.setdefault(value, name.lower())
    if isinstance(value, Input) and value.path and type(value.path[-1][1]) is int:
        if len(name) > 1 or (len(value.path) > 1 and name != "_"):
            m.inputs.names.setdefault(value, name.strip("_").lower())
    if (
        isinstance(value, Layer | Weight | Variable)
        and not getattr(value, "path", ())
        and not value.site.usage.variable
    ):
        value.site.usage.variable = name
    if code is None:
        if m.at.frame.keeps and keep and not isinstance(value, Function | Partial):
            m.emit(
                Assign(Var(name), Unknown(f"`{name}` cannot be computed there"), keep=True, origin=m.origin)
            )
    elif _is_fresh_site(m, value) and m.in_setup:
        value = _adopt(m, name, value)
    elif m.at.frame.keeps or not (_is_trivial(code) or isinstance(value, Layer)):
        var = m.define(name, code, keep=keep)
        if isinstance(value, Partial) and value.native and value.native.block is None:
            value.native.target.name, value.native.origin = name, m.origin
            m.emit(value.native)
        value = rebound(value, var)
    m.locals[name] = value


def _is_trivial(code: Sym) -> bool:
    """Not worth a variable of its own in `__init__`."""
    if isinstance(code, Op) and code.name == "weight":
        return True
    return isinstance(code, Field | Var | Query | Axis | Span | Unknown | Global | ClassCode | Library)


def _is_fresh_site(m: Machine, value: Value) -> bool:
    if not isinstance(value, Layer | Weight | Variable) or (isinstance(value, Layer) and value.path):
        return False
    ref = value.site.ref
    return ref.generated and stored_code(value) is ref and value.site.step.block is m.program.block


def _adopt(m: Machine, name: str, value: Value) -> Value:
    """Let the construction assign to this name directly."""
    assert isinstance(value, Layer | Weight | Variable)
    site = value.site
    site.ref.name, site.ref.generated = name, False
    site.step.origin, site.step.keep = m.origin, name.startswith("self.")
    return value


def _set_attribute(m: Machine, name: str, value: Value, node: ast.expr, source: ast.expr | None) -> None:
    if not m.in_setup and m.cls.framework == "nnx":
        return
    if not m.in_setup:
        m.refuse("unusual-code", f"it sets `{name}` outside `setup`", node)
    if (
        name.removeprefix("self.") in m.cls.fields
        and m.cls.framework == "linen"
        and m.cls.fields[name[5:]].is_argument
    ):
        m.refuse("post-init", f"it changes its own field `{name}`", node)
    m.effects += 1
    for member in members(value):
        if isinstance(member, Layer) and not member.path:
            if (
                member.site.usage.holder
                and not member.site.usage.is_stored
                and member.site.given.name is None
            ):
                m.refuse(
                    "shared-layer",
                    "a layer is given to a child before it is stored, so the child names it",
                    node,
                )
            member.site.usage.is_stored = True
    _allow_data_later(m, name, value)
    code = stored_code(value)
    if code is None:
        m.refuse("not-build-time", f"`{name}` cannot be computed in `__init__`", node)
    if _is_fresh_site(m, value):
        m.attributes[name] = _adopt(m, name, value)
        return
    if frozen := _to_freeze(m, name, source):
        code = frozen_code(code, frozen, is_list=isinstance(value, Seq))
        value = _as_frozen(value) if holds(value, Layer, Weight, Variable, Array) else code
    var = m.define(name, code, keep=True)
    step = m.program.block.steps[-1]
    assert isinstance(step, Assign)
    step.value = code if m.cls.framework == "nnx" else _as_attribute(value, code, is_frozen=bool(frozen))
    if step.value is code and m.cls.framework == "linen" and source and makes_data(source, m.file, m.cls):
        step.value = call(DATA, code)
    if source and m.cls.framework == "linen" and has_enum_keys(source, m.file, m.index):
        if step.value is not code:
            m.refuse("unusual-code", f"`{name}` holds layers or arrays under keys that NNX cannot sort", node)
        step.value = call(Library("types.MappingProxyType"), code)
    if (m.root.node, name) in m.unmodelled:
        m.escape(value)
        var.definition, value = None, Opaque()
    m.attributes[name] = rebound(value, var)


def _to_freeze(m: Machine, name: str, source: ast.expr | None) -> set[Container]:
    if m.cls.framework == "nnx" or source is None:
        return set()
    if (m.root.node, name) in m.unmodelled:  # Linen's was a copy, which later changes did not reach
        return freezing.in_value(m.flows, source, m.file)
    return freezing.in_attribute(m.flows, m.cls, name.removeprefix("self."), source, m.file)


def _as_frozen(value: Value) -> Value:
    return (
        replace(value, items=tuple(map(_as_frozen, value.items)), kind="tuple")
        if isinstance(value, Seq)
        else value
    )


def _allow_data_later(m: Machine, name: str, value: Value) -> None:
    """NNX refuses a layer or an array in an attribute that was first set to a plain `None`."""
    earlier = m.attributes.get(name)
    if earlier is None or not holds(value, Layer, Array, Variable):
        return
    for step in m.program.root.walk():
        if isinstance(step, Assign) and step.target.name == name and step.value == NONE:
            step.value = call(DATA, NONE)


def _as_attribute(value: Value, code: Sym, *, is_frozen: bool) -> Sym:
    """NNX wants containers of layers or arrays marked."""
    containers = [option for option in options(value) if isinstance(option, Seq | Map)]
    if not any(holds(container, Layer, Array, Variable) for container in containers):
        return code
    is_flat = not any(isinstance(m, Seq | Map) for c in containers for m in list(members(c))[1:])
    if len(containers) == len(options(value)) and is_flat and holds(value, Layer, Weight) and not is_frozen:
        if all(isinstance(container, Seq) and container.kind != "dict" for container in containers):
            return call(Library("flax.nnx.List"), code)
        if isinstance(value, Map) and not value.is_open:
            if all(isinstance(key, str) and key not in _DICT_ATTRIBUTES for key, _ in value.entries):
                return call(Library("flax.nnx.Dict"), code)
    return call(DATA, code)


def _unpack(m: Machine, target: ast.Tuple | ast.List, value: Value, source: ast.expr | None) -> None:
    star = next((i for i, part in enumerate(target.elts) if isinstance(part, ast.Starred)), None)
    parts = [part.value if isinstance(part, ast.Starred) else part for part in target.elts]
    values = unpacked(m, value, len(parts), star)
    code, names = stored_code(value), [variable_name(part) for part in parts]
    is_whole = code is not None and not holds(value, Layer, Weight) and None not in names
    is_iterator = code is not None and bool(m.program.touched_by([code]))  # for all that is known
    is_whole &= is_iterator or not any((m.at.frame.node, name) in m.unmodelled for name in names)
    level = dependence(code) if m.is_dry else Dependence.NONE
    if (
        code is not None
        and is_whole
        and (m.at.frame.keeps or level or is_iterator or not all(map(code_of, values)))
    ):
        if not any(
            holds(part, Array) and name.startswith("self.") for part, name in zip(values, names) if name
        ):
            variables = [Var(name or "", code_of(part)) for name, part in zip(names, values)]
            is_read = any(
                isinstance(node, ast.Name) and node.id == "_" and isinstance(node.ctx, ast.Load)
                for node in descendants(m.at.frame.node)
            )
            shown = [text("_") if var.name == "_" and not is_read else var for var in variables]
            left = Op("arguments", tuple(Op("star", (v,)) if i == star else v for i, v in enumerate(shown)))
            comma = "," if len(variables) == 1 else ""
            m.emit(
                Line(
                    text(left, f"{comma} = ", code), tuple(variables), keep=m.at.frame.keeps, origin=m.origin
                )
            )
            for var, held in zip(variables, values):
                var.definition = None if level or is_iterator else var.definition
                (m.attributes if var.name.startswith("self.") else m.locals)[var.name] = with_code(
                    held, Example(var, level) if level else var
                )
            m.effects += any(var.name.startswith("self.") for var in variables)
            return
    for i, (part, item) in enumerate(zip(parts, values)):
        if code is not None and code_of(item) is None and star is None:
            item = with_code(item, Op("[]", (code, Const(i))))
        is_spelt_out = isinstance(source, ast.Tuple) and len(source.elts) == len(parts)
        assign(m, part, item, source.elts[i] if isinstance(source, ast.Tuple) and is_spelt_out else None)
        if not is_spelt_out and star is None and isinstance(part, ast.Name):
            probes.shadow(m, part.id, item, source, position=i)


def _set_part(m: Machine, target: ast.Subscript | ast.Attribute, value: Value) -> None:
    owner = m.evaluate(target.value)
    key = m.evaluate(target.slice) if isinstance(target, ast.Subscript) else None
    if holds(owner, Layer) and key is None:
        if (
            m.cls.framework == "nnx"
            and m.in_setup
            and getattr(target, "attr", "") in ("dtype", "hidden_features")
        ):
            return  # as `LayerRule.after` and `carry_settings` have it
        m.refuse("unusual-code", "it sets an attribute of a child", target)
    mutation.note_added(m, target.value, filter(None, [getattr(m.at.statement, "value", None)]))
    is_modelled = mutation.is_modelled(m, target.value, Seq((value, key or NONE)))
    changed: Value = Opaque()
    if isinstance(owner, Map) and key is not None and (known := constant(key)):
        changed = Map(tuple((dict(owner.entries) | {known.value: value}).items()), owner.kind, owner.is_open)
    elif (
        isinstance(owner, Map)
        and owner.kind == "dict"
        and (holds(value, Array) or (isinstance(value, Map) and value.is_open and not m.in_setup))
        and not holds(Seq((owner, value)), Layer, Weight)
    ):
        changed = Map((), is_open=True)  # any entry may have been replaced
    elif isinstance(owner, Seq) and owner.kind == "dict":
        changed = Seq((*owner.items, value), "dict")
    elif isinstance(owner, Array):
        changed = owner
    else:
        m.escape(Seq((owner, value)))
    index, code = key_code(key) if key else None, stored_code(value)
    suffix: list[str | Sym] = (
        [f".{target.attr}"] if isinstance(target, ast.Attribute) else ["[", index or Unknown(), "]"]
    )
    change = text(*suffix, " = ", code or Unknown())
    if is_modelled:
        mutate(m, target.value, owner, changed, change)
    else:
        change_unmodelled(m, target.value, owner, change)


def change_unmodelled(
    m: Machine, node: ast.expr, owner: Value, suffix: Text, result: Var | None = None
) -> None:
    if (code := code_of(owner)) is not None:
        line = text(result, " = ", code, *suffix.pieces) if result else text(code, *suffix.pieces)
        m.emit(step := Line(line, (result,) if result else (), keep=m.at.frame.keeps, origin=m.origin))
        step.touches |= {mutation.identity(m, root_name(node) or "")}


def mutate(
    m: Machine, node: ast.expr, old: Value, new: Value, suffix: Text, result: Var | None = None
) -> None:
    """Record a change in place: the statement is the container's name followed by `suffix`."""
    name, code = variable_name(node), stored_code(old)
    names = m.scope_holding(name) if name else None
    if name is None or names is None:
        _mutate_part(m, node, code, suffix)
        return
    if code is not None:
        var = Var(
            code.name if isinstance(code, Var) else name, generated=isinstance(code, Var) and code.generated
        )
        line = text(result, " = ", var, *suffix.pieces) if result else text(var, *suffix.pieces)
        keep = m.at.frame.keeps and not var.generated
        m.emit(Line(line, (result,) if result else (), ((var, code),), keep=keep, origin=m.origin))
        new = rebound(new, var)
    for other in m.at.path.variables.values():
        for alias in [key for key, held in other.items() if held is old and isinstance(old, Seq | Map | Var)]:
            other[alias] = new
            other.pop(f"~{alias}", None)  # what a probe knew of it
    names[name] = new


def _mutate_part(m: Machine, node: ast.expr, code: Sym | None, suffix: Text) -> None:
    """A change deep inside something: `setup` repeats it, and elsewhere the whole becomes unknown."""
    if m.at.frame.keeps:
        m.emit(Line(text(code or Unknown(), *suffix.pieces), keep=True, origin=m.origin))
    while isinstance(node, ast.Subscript | ast.Attribute) and not variable_name(node):
        node = node.value
    name = variable_name(node)
    if name and (names := m.scope_holding(name)) and not isinstance(names[name], Input):
        m.escape(names[name])
        kept = code_of(names[name]) if m.at.frame.keeps else None
        if kept and isinstance(definition_of(kept), Op) and isinstance(kept, Var):
            kept.definition = None
        names[name] = kept or Opaque()


def change_list(
    m: Machine, node: ast.Call, owner: Seq, method: str, values: list[Value]
) -> tuple[Value, Value]:
    """The list after one of its methods, and that method's result."""
    assert isinstance(node.func, ast.Attribute)
    name = widths_name(variable_name(node.func.value) or "list")
    if method == "append" and len(values) == 1:
        widths = None
        if owner.widths and isinstance(values[0], Array | Input | Opaque):
            widths = _changed_widths(m, name, owner.widths, text(".append(", width_of(m, values[0]), ")"))
        return Seq((*owner.items, values[0]), owner.kind, widths), NONE
    if method == "extend" and len(values) == 1 and isinstance(values[0], Seq):
        return Seq((*owner.items, *values[0].items), owner.kind), NONE
    position = constant(values[0]) if values else Const(-1)
    if method == "pop" and position and owner.is_fixed and owner.items:
        items = list(owner.items)
        popped = items.pop(position.value)
        return Seq(tuple(items), owner.kind), popped
    m.escape(Seq((owner, *values)))
    if method == "pop" and position and owner.widths:
        width = Var("skip_features", generated=True)
        suffix = text(".pop(", position, ")") if values else text(".pop()")
        return Seq((Rest(),), owner.kind, _changed_widths(m, name, owner.widths, suffix, width)), with_width(
            width
        )
    return replace(owner, items=(Rest(),), widths=None, code=None), Opaque()


def _changed_widths(m: Machine, name: str, old: Sym, suffix: Text, result: Var | None = None) -> Var:
    var = Var(name)
    line = text(result, " = ", var, *suffix.pieces) if result else text(var, *suffix.pieces)
    m.emit(Line(line, (result,) if result else (), ((var, old),)))
    return var
