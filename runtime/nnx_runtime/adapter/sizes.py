"""Read a constructor's sizes from the arguments of a call, as `linen_sizes` describes."""

import ast
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from nnx_runtime.migration_data import migration_data


def _widths(arrays: Any) -> tuple[int, ...]:
    if hasattr(arrays, "shape"):  # stacked
        return (arrays.shape[1:][-1],) * arrays.shape[0]
    return tuple(array.shape[-1] for array in arrays)


_FUNCTIONS: dict[str, Callable[[Any], Any]] = {"prod": math.prod, "len": len, "widths": _widths}


@dataclasses.dataclass(frozen=True)
class Rule:
    method: str
    expression: ast.expr

    @functools.cached_property
    def field_call(self) -> str:
        """`field` or `field.method`, if the size is read from what that returns."""
        calls = (node for node in ast.walk(self.expression) if isinstance(node, ast.Call) and not node.args)
        return next((ast.unparse(call.func) for call in calls), "")

    @property
    def kind(self) -> Literal["flag", "dtype", "shape", "number"]:
        match self.expression:
            case ast.Compare():
                return "flag"
            case ast.Attribute(attr="dtype"):
                return "dtype"
            case (
                ast.Attribute(attr="shape")
                | ast.Subscript(slice=ast.Slice())
                | ast.Call(func=ast.Name(id="widths"))
            ):
                return "shape"
        return "number"


@functools.cache
def parse(text: str) -> Rule:
    prefix = re.match(r"(\w+):\s*", text)
    try:
        expression = ast.parse(text[prefix.end() :] if prefix else text, mode="eval").body
    except SyntaxError:
        raise ValueError(f"linen_sizes cannot read {text!r}.") from None
    return Rule(prefix[1] if prefix else "__call__", expression)


def _evaluate(node: ast.expr | None, arguments: Mapping[str, Any]) -> Any:
    def value(part: ast.expr | None) -> Any:
        return _evaluate(part, arguments)

    match node:
        case None:
            return None
        case ast.Name(id=name):
            return arguments[name]
        case ast.Constant() | ast.UnaryOp():
            return ast.literal_eval(node)
        case ast.Attribute(value=holder, attr=name) if not name.startswith("__"):
            found = value(holder)
            if isinstance(found, (int, float, complex)) and name in ("shape", "ndim", "size"):
                return {"shape": (), "ndim": 0, "size": 1}[name]
            return None if found is None else getattr(found, name)
        case ast.Subscript(value=holder, slice=index):
            return None if (found := value(holder)) is None else found[value(index)]
        case ast.Slice():
            return slice(value(node.lower), value(node.upper), value(node.step))
        case ast.Call(func=callee, args=[]):
            return arguments[f"{ast.unparse(callee)}()"]
        case ast.Call(func=ast.Name(id=name), args=[argument]) if name in _FUNCTIONS:
            return None if (found := value(argument)) is None else _FUNCTIONS[name](found)
        case ast.Compare(
            left=left, ops=[ast.Is() | ast.IsNot() as test], comparators=[ast.Constant(value=None)]
        ):
            return (value(left) is None) == isinstance(test, ast.Is)
    raise ValueError(f"linen_sizes cannot read {ast.unparse(node)!r}.")


@functools.cache
def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function)


def _arguments(cls: type, method: str, function: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    """By the names of the function called, and of the one that the rules were written for."""
    arguments: dict[str, Any] = {}
    for candidate in (getattr(migration_data(cls).owner, method, None), function):
        if not inspect.isfunction(candidate):
            continue
        try:
            bound = _signature(candidate).bind(None, *args, **kwargs)
        except TypeError as error:
            if candidate is function:
                raise TypeError(f"{cls.__name__}.{method}(): {error}") from None
            continue
        bound.apply_defaults()
        arguments.update({**bound.kwargs, **bound.arguments})
    return arguments


def from_call(
    module: Any, cls: type, method: str, function: Any, args: tuple, kwargs: dict
) -> dict[str, Any]:
    """The sizes that this call gives. A field of the module stands in for the argument that could replace it."""
    rules = [(name, rule) for name, rule in _rules(cls) if rule.method == method and not rule.field_call]
    arguments = _arguments(cls, method, function, args, kwargs) if rules else {}
    left_out = [name for name in migration_data(cls).fields if arguments.get(name, ...) is None]
    return _read(cls, rules, arguments | {name: vars(module).get(name) for name in left_out})


def field_calls(cls: type, method: str) -> frozenset[str]:
    return frozenset(rule.field_call for _, rule in _rules(cls) if rule.method == method and rule.field_call)


def from_result(cls: type, field_call: str, result: Any) -> dict[str, Any]:
    rules = [(name, rule) for name, rule in _rules(cls) if rule.field_call == field_call]
    return _read(cls, rules, {f"{field_call}()": result})


def _rules(cls: type) -> list[tuple[str, Rule]]:
    return [(name, rule) for name, texts in migration_data(cls).sizes.items() for rule in map(parse, texts)]


def _read(cls: type, rules: list[tuple[str, Rule]], arguments: Mapping[str, Any]) -> dict[str, Any]:
    data = migration_data(cls)
    sizes: dict[str, Any] = {}
    for name, rule in rules:
        if sizes.get(name) is None:
            try:
                sizes[name] = _evaluate(rule.expression, arguments)
            except (AttributeError, LookupError, TypeError):
                # The input has another form, which an optional size allows for.
                if name in data.parameters and data.parameters[name].default is None:
                    sizes[name] = None
    return sizes
