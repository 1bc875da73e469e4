"""Writes the constructor's new arguments in terms of the example input that `init` was given."""

from __future__ import annotations

import ast
from collections.abc import Mapping

from nnx_codemod.callers.callables import Callables
from nnx_codemod.callers.code import Code, Library, String, atom, call, joined
from nnx_codemod.callers.lookup import keywords, literal

#: Functions that make an array of a given shape, with the position of that argument.
_MAKERS = {
    **{
        f"{library}.{name}": 0
        for library in ("jax.numpy", "numpy")
        for name in ("ones", "zeros", "empty", "full")
    },
    **{f"jax.random.{name}": 1 for name in ("normal", "uniform", "randint")},
    "jax.ShapeDtypeStruct": 0,
}
#: One of the user's expressions, the known dimensions of a shape, or new code.
_Partial = ast.expr | list[ast.expr] | tuple[Code, ...] | str


class UnknownSize(Exception):
    pass


class Sizes:
    def __init__(self, callables: Callables, method: str, arguments: Mapping[str, ast.expr | str]):
        """An argument is the user's expression, or the text that stands for it."""
        self._callables = callables
        self._method = method
        self._arguments = arguments

    def of(self, sources: tuple[str, ...]) -> Code:
        for source in sources:
            method, colon, expression = source.partition(": ")
            if not colon or not method.isidentifier():
                method, expression = "__call__", source
            if method == self._method:
                return _code(self._read(ast.parse(expression, mode="eval").body))
        raise UnknownSize

    def _read(self, path: ast.expr) -> _Partial:
        match path:
            case ast.Name(name) if name in self._arguments:
                return self._arguments[name]
            case ast.Compare(left, [ast.IsNot()]):
                return self._is_given(self._read(left))
            case ast.Attribute(owner) | ast.Subscript(owner) | ast.Call(_, [owner]):
                value = self._read(owner)
                if self._is_given(value) == "False":
                    return "None"
                if isinstance(value, ast.expr) and self._may_be_none(value):
                    raise UnknownSize
                if isinstance(path, ast.Attribute):
                    return self._attribute(value, path.attr)
                return _item(value, path) if isinstance(path, ast.Subscript) else _reduced(value, path)
        raise UnknownSize

    def _may_be_none(self, node: ast.expr) -> bool:
        return any(literal(origin) is None for origin in self._callables.origins(node))

    def _is_given(self, value: _Partial) -> _Partial:
        if value == "None" or isinstance(value, ast.expr) and literal(value) is None:
            return "False"
        if not isinstance(value, ast.expr | str):
            return "True"
        is_array = isinstance(value, ast.expr) and self._callables.lookup.called(value) in _MAKERS
        return "True" if is_array else (_atom(value), " is not None")

    def _attribute(self, value: _Partial, name: str) -> _Partial:
        if isinstance(value, ast.Call) and name in ("shape", "ndim"):
            position = _MAKERS.get(self._callables.lookup.called(value), len(value.args))
            shape = value.args[position] if position < len(value.args) else None
            if self._callables.lookup.called(value) in _MAKERS:
                shape = shape or keywords(value).get("shape")
            if isinstance(shape, ast.Constant):
                return [shape] if name == "shape" else "1"
            if isinstance(shape, ast.Tuple | ast.List) and (name == "shape" or not _is_open(shape.elts)):
                return list(shape.elts) if name == "shape" else str(len(shape.elts))
            if (
                shape
                and name == "shape"
                and all(isinstance(o, ast.Tuple) for o in self._callables.origins(shape))
            ):
                return (atom(shape),)
        return (_atom(value), f".{name}")


def _item(value: _Partial, path: ast.Subscript) -> _Partial:
    index = path.slice
    key = literal(index)
    if isinstance(index, ast.Slice):
        key = slice(*(literal(bound, None) for bound in (index.lower, index.upper, index.step)))
    if isinstance(value, ast.Dict) and key in (keys := [literal(k) for k in value.keys]) and ... not in keys:
        return value.values[keys.index(key)]
    items = (
        value if isinstance(value, list) else value.elts if isinstance(value, ast.Tuple | ast.List) else None
    )
    if (
        items
        and isinstance(key, int)
        and -len(items) <= key < len(items)
        and not _is_open(items[key:] if key < 0 else items[: key + 1])
    ):
        return items[key]
    if isinstance(value, list) and isinstance(key, slice):
        skips_known = (
            key.stop is key.step is None and (key.start or 0) >= 0 and not _is_open(value[: key.start or 0])
        )
        if skips_known or not _is_open(value):
            return value[key]
    return (_atom(value), "[", String(key) if isinstance(key, str) else ast.unparse(index), "]")


def _reduced(value: _Partial, path: ast.Call) -> _Partial:
    is_known = isinstance(value, list) and not _is_open(value)
    if ast.unparse(path.func) == "widths":
        return ("tuple(array.shape[-1] for array in ", _atom(value), ")")
    if ast.unparse(path.func) == "len":
        items = value.elts if isinstance(value, ast.Tuple | ast.List) else value
        return (
            str(len(items))
            if isinstance(items, list) and not _is_open(items)
            else (call("len", _code(value)),)
        )
    if is_known and isinstance(value, list):
        factors = [atom(size) if len(value) > 1 else size for size in value if literal(size) != 1]
        return (joined(factors, " * ") or "1",)
    return (call(Library("math.prod"), _code(value)),)


def _is_open(items: list[ast.expr]) -> bool:
    return any(isinstance(item, ast.Starred) for item in items)


def _code(value: _Partial) -> Code:
    if isinstance(value, list):
        return ("(", joined([*value]), "," if len(value) == 1 else "", ")")
    return value


def _atom(value: _Partial) -> Code:
    return atom(value) if isinstance(value, ast.expr) else _code(value)
