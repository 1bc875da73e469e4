"""Facts about the inputs, such as `x.shape[-1]`, and the notation of `linen_sizes` for them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.stored_data import declared, table
from nnx_codemod.interpret.trace.dependencies import settled
from nnx_codemod.interpret.trace.summary import SizeArgument, example_name
from nnx_codemod.symbolic.symbols import Axis, Input, Op, Query, Span, Sym, Unknown


def input_facts(sym: Sym) -> Iterator[Sym]:
    """The largest parts of `sym` that say something about one input."""
    sym = settled(sym)
    if source_of(sym):
        yield sym
    else:
        for part in sym.parts:
            yield from input_facts(part)


def source_of(sym: Sym) -> Input | None:
    if isinstance(sym, Op) and sym.name in ("prod", "len") and isinstance(settled(sym.args[0]), Span):
        sym = settled(sym.args[0])
    if isinstance(sym, Axis | Span):
        sym = settled(sym.base)
    return sym.source if isinstance(sym, Query) else None


def describe(fact: Sym) -> str:
    """A fact in the notation of `linen_sizes`."""
    source = source_of(fact)
    if isinstance(fact, Axis):
        return f"{source}.shape[{fact.index}]"
    if isinstance(fact, Span):
        return f"{source}.shape" + (
            f"[{fact.front or ''}:{-fact.back or ''}]" if fact.front or fact.back else ""
        )
    if isinstance(fact, Op):
        return f"{source}.ndim" if fact.name == "len" else f"prod({describe(settled(fact.args[0]))})"
    assert isinstance(fact, Query)
    forms = {
        "given": "{} is not None",
        "len": "len({})",
        "widths": "widths({})",
        "dtype": "{}.dtype",
        "shape": "{}.shape",
        "value": "{}",
        "example": "{}",
    }
    return forms[fact.kind].format(source)


def declared_sizes(cls: ModuleClass) -> list[SizeArgument]:
    if (examples := declared(cls, "linen_examples")) is not None:
        names = {name: name.removeprefix("example_") for name in ast.literal_eval(examples)}
        names = {name: own if example_name(cls, own) == name else name for name, own in names.items()}
        return [
            SizeArgument(
                name, {"__call__": Query(Input("__call__", own), "example")}, not cls.fields[name].is_required
            )
            for name, own in names.items()
        ]
    stored = table(cls, "linen_sizes")
    found, spec = cls.method("__call__"), cls.fields.get("in_features")
    if not stored and found and spec and spec.keyword_only and len(found[0].args.args) > 1:
        stored = {"in_features": f"{found[0].args.args[1].arg}.shape[-1]"}
    sizes = []
    for name, given in stored.items():
        sources = {}
        for entry in map(str, given if isinstance(given, tuple) else [given]):
            method, _, expression = entry.rpartition(": ")
            sources[method or "__call__"] = _fact(
                ast.parse(expression, mode="eval").body, method or "__call__"
            )
        sizes.append(SizeArgument(name, sources, name in cls.fields and not cls.fields[name].is_required))
    return sizes


def _fact(node: ast.expr, method: str) -> Sym:
    if isinstance(node, ast.Compare):
        return Query(_input(node.left, method), "given")
    if isinstance(node, ast.Call) and node.args:
        kind = ast.unparse(node.func)
        return (
            Query(_input(node.args[0], method), kind)
            if kind in ("len", "widths")
            else Op("prod", (_fact(node.args[0], method),))
        )
    if isinstance(node, ast.Attribute) and node.attr in ("shape", "ndim", "dtype"):
        whole = Span(Query(_input(node.value, method), "shape"))
        return {"shape": whole, "ndim": Op("len", (whole,))}.get(node.attr) or Query(
            _input(node.value, method), "dtype"
        )
    if (
        isinstance(node, ast.Subscript)
        and isinstance(node.value, ast.Attribute)
        and node.value.attr == "shape"
    ):
        base = Query(_input(node.value.value, method), "shape")
        if isinstance(node.slice, ast.Slice):
            front, back = (
                ast.literal_eval(part) if part else 0 for part in (node.slice.lower, node.slice.upper)
            )
            return Span(base, front, -back) if front >= 0 >= back else Unknown()
        return Axis(base, ast.literal_eval(node.slice))
    return Query(_input(node, method), "value")


def _input(node: ast.expr, method: str) -> Input:
    if isinstance(node, ast.Attribute):
        return _input(node.value, method).step(".", node.attr)
    if isinstance(node, ast.Subscript):
        return _input(node.value, method).step("[]", ast.literal_eval(node.slice))
    return Input(method, ast.unparse(node))
