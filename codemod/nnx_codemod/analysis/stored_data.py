"""Reads the migration data that an earlier run left in a class."""

from __future__ import annotations

import ast

from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.summary import SizeArgument, example_name
from nnx_codemod.analysis.symbols import Axis, Input, Op, Query, Span, Sym, Unknown


def _declared(cls: ModuleClass, name: str) -> ast.expr | None:
    found = cls.method("__init__")
    return found[1].own_constants.get(name) if found else None


def table(cls: ModuleClass, name: str) -> dict[str, object]:
    """The entries of one of the dicts, other than those that are functions."""
    node = _declared(cls, name)
    pairs = zip(node.keys, node.values) if isinstance(node, ast.Dict) else ()
    return {
        str(key.value): ast.literal_eval(value)
        for key, value in pairs
        if isinstance(key, ast.Constant) and isinstance(value, ast.Constant | ast.Tuple)
    }


def is_by_example(cls: ModuleClass) -> bool:
    return _declared(cls, "linen_examples") is not None


def declared_sizes(cls: ModuleClass) -> list[SizeArgument]:
    if (examples := _declared(cls, "linen_examples")) is not None:
        names = {name: name.removeprefix("example_") for name in ast.literal_eval(examples)}
        names = {name: own if example_name(cls, own) == name else name for name, own in names.items()}
        return [
            SizeArgument(
                name, {"__call__": Query(Input("__call__", own), "example")}, not cls.fields[name].is_required
            )
            for name, own in names.items()
        ]
    declared = table(cls, "linen_sizes")
    found, spec = cls.method("__call__"), cls.fields.get("in_features")
    if not declared and found and spec and spec.keyword_only and len(found[0].args.args) > 1:
        declared = {"in_features": f"{found[0].args.args[1].arg}.shape[-1]"}
    sizes = []
    for name, given in declared.items():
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
