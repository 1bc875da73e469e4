"""Built-ins and a few library functions that work on sequences, sizes and layers."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable

from nnx_codemod.interpret.linen import construction
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python import sequences
from nnx_codemod.interpret.python.branches import given, join
from nnx_codemod.interpret.trace.frames import Arguments, ProjectClass, Self
from nnx_codemod.interpret.trace.sites import Layer, Source
from nnx_codemod.project.linen_names import linen_name
from nnx_codemod.rules import arrays
from nnx_codemod.rules.nnx_names import FIRST_FROM, MODES
from nnx_codemod.symbolic.facts import either
from nnx_codemod.symbolic.geometry import is_integer
from nnx_codemod.symbolic.symbols import (
    NONE,
    Const,
    Field,
    Input,
    Library,
    Op,
    Sym,
    Unknown,
    Value,
    all_of,
    call,
    constant,
)
from nnx_codemod.symbolic.values import (
    Array,
    Choice,
    Each,
    Iteration,
    Map,
    Opaque,
    Outside,
    Rest,
    Seq,
    as_sequence,
    as_size,
    code_of,
    holds,
    members,
)

Handler = Callable[[Machine, list[Value], Arguments, ast.Call], Value | None]
_ELEMENTWISE_PAIRS = ("operator.add", "operator.mul", "jax.numpy.add", "jax.numpy.multiply")


def _sequence(kind: str) -> Handler:
    def handler(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
        value = as_sequence(values[0]) if values else Seq(())
        if isinstance(value, Seq) and value.kind != "dict":
            code = code_of(value)
            is_shape = sequences.is_shape(value) and kind == "tuple"
            return Seq(
                value.items,
                kind,
                value.widths,
                code=code if is_shape else code and call(kind, code) if values else None,
            )
        return None

    return handler


def _reversed(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    value = as_sequence(values[0])
    if isinstance(value, Seq) and holds(value, Layer, Array, Rest):
        return sequences.item(m, value, arrays.Slice(None, None, Const(-1)))
    return None


def _iteration(kind: str) -> Handler:
    def handler(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
        if kind == "range":
            sizes = tuple(map(as_size, values))
            construction.note_size_inputs(m, sizes)
            return Iteration(kind, sizes, code=call("range", *sizes))
        start = [arguments.keywords["start"].value] if "start" in arguments.keywords else []
        return Iteration(kind, (*values, *start))

    return handler


def _map(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    lists = [as_sequence(value) for value in values[1:]]
    if (
        lists
        and all(isinstance(each, Seq) and each.is_fixed for each in lists)
        and holds(lists[0], Array, Input, Opaque)
    ):
        rows = zip(*(each.items for each in lists if isinstance(each, Seq)))
        return Seq(tuple(m.apply(values[0], Arguments.of(row), node) for row in rows), "list")
    return None


def _sum(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    if width := sequences.common_width(values[0]):
        return sequences.with_width(width)
    items = [each.item if isinstance(each, Each) else each for each in getattr(values[0], "items", ())]
    if items and isinstance(values[0], Seq) and all(isinstance(item, Array) for item in items):
        return Array(
            functools.reduce(functools.partial(m.geometry.broadcast, is_sum=True), map(m.geometry.of, items))
        )
    return None


def _reduce(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    is_elementwise = bool(values) and isinstance(values[0], Outside) and values[0].name in _ELEMENTWISE_PAIRS
    return _sum(m, values[1:], arguments, node) if is_elementwise and len(values) == 2 else None


def _product(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    value = as_sequence(values[0]) if values else None
    if (
        isinstance(value, Seq)
        and not arguments.keywords
        and all(isinstance(item, Sym) for item in value.items)
    ):
        if not value.is_fixed or any(isinstance(item, Sym) and is_integer(item) for item in value.items):
            return m.geometry.size(m.geometry.sizes(value))
    return None


def _extreme(name: str) -> Handler:
    def handler(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
        codes = tuple(value for value in values if isinstance(value, Sym))
        return Op(name, codes) if len(codes) == len(values) > 1 and not arguments.keywords else None

    return handler


def _int(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    return values[0] if values and isinstance(values[0], Sym) and is_integer(values[0]) else None


def _dict(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    if not all(isinstance(value, Map) and not value.is_open for value in values):
        return None
    entries = dict(values[0].entries) if values and isinstance(values[0], Map) else {}
    m.entries.update({id(given.value): given for given in arguments.keywords.values()})
    return Map(tuple((entries | {key: given.value for key, given in arguments.keywords.items()}).items()))


def _isinstance(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    if len(values) != 2:
        return None
    kinds = [kind for kind in members(values[1]) if not isinstance(kind, Seq)]
    names = {kind.name if isinstance(kind, Outside) else "" for kind in kinds}
    if any(linen_name(name) for name in names):
        m.refuse("module-api", "it tests whether something is one of Linen's classes", node)

    def check(value: Value) -> Sym:
        if isinstance(value, Choice):
            return either(value.test, check(value.then), check(value.otherwise))
        if (
            isinstance(value, Layer)
            and all(isinstance(kind, ProjectClass) for kind in kinds)
            and not value.path
        ):
            value.site.original.usage.must_be_native = ("its class is tested", node)
            child, nodes = value.site.target.child, [getattr(kind, "node", None) for kind in kinds]
            return Const(child is not None and any(cls.node in nodes for cls in child.mro))
        if sequences.holds_module_class(m, values[1]) and value != NONE:
            m.refuse("module-api", "it tests the class of a module that it did not build", node)
        if isinstance(value, Seq | Array) and names <= {"tuple", "list", "dict", "int", "float"}:
            return Const(isinstance(value, Seq) and value.kind in names)
        code, types = code_of(value), code_of(values[1])
        return call("isinstance", code, types) if code and types and isinstance(value, Sym) else Unknown()

    return check(values[0])


def _merge_param(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    """The one of two values that is not `None`."""
    if len(values) != 3:
        return None
    modes = [i for i in (1, 2) if isinstance(field := values[i], Field) and field.name in MODES]
    if len(modes) == 1 and len(node.args) == 3 and m.at.frame.is_editable and m.cls.framework == "linen":
        # `eval()` sets the field, and the call's flag then has to win.
        message = Const(f"Pass `{ast.unparse(node.args[modes[0]]).removeprefix('self.')}`.")
        ordered = (Source(node.args[3 - modes[0]]), Source(node.args[modes[0]]))
        m.rewrite(node, call(Library(FIRST_FROM), *ordered, error_msg=message))
    return _first_from(m, values[1:], arguments, node)


def _first_from(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    if len(values) != 2:
        return None
    first, second = values if isinstance(values[0], Sym) else values[::-1]
    return join(m, given(m, first), first, second)


def _has_attribute(m: Machine, values: list[Value], arguments: Arguments, node: ast.Call) -> Value | None:
    name = (
        constant(values[1]) if len(values) == 2 and isinstance(values[0], Self) and not m.in_setup else None
    )
    if name and isinstance(layer := m.attributes.get(f"self.{name.value}"), Layer) and not layer.path:
        if (
            layer.code is layer.site.ref and layer.site.ref.name == f"self.{name.value}"
        ):  # it is set just there
            return all_of(*(guard.test for guard in layer.site.at.guards))
    if values and (isinstance(values[0], Self) or holds(values[0], Layer)):
        for member in members(values[0]):
            if isinstance(member, Layer):
                member.site.original.usage.must_be_native = ("its attributes are tested", node)
        return Unknown()
    return None


BUILT_INS: dict[str, Handler] = {
    "len": lambda m, values, arguments, node: sequences.length(m, values[0]) if values else None,
    "tuple": _sequence("tuple"),
    "list": _sequence("list"),
    "reversed": _reversed,
    "range": _iteration("range"),
    "enumerate": _iteration("enumerate"),
    "zip": _iteration("zip"),
    "map": _map,
    "sum": _sum,
    "functools.reduce": _reduce,
    "max": _extreme("max"),
    "min": _extreme("min"),
    "int": _int,
    "dict": _dict,
    "isinstance": _isinstance,
    "hasattr": _has_attribute,
    "math.prod": _product,
    "numpy.prod": _product,
    "flax.linen.merge_param": _merge_param,
    FIRST_FROM: lambda m, values, *call: _first_from(m, values[::-1], *call),
}
