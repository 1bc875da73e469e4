"""Subclasses of Flax's layers: what their calls of the base return, and the rule by which their parents build them."""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import TYPE_CHECKING

from nnx_codemod.analysis.arithmetic import same
from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.geometry import Geometry
from nnx_codemod.analysis.interpreter import names
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.layer_subclasses import HOOK, base_rule, new_defaults
from nnx_codemod.analysis.problems import Unsupported
from nnx_codemod.analysis.spans import unknown_shape
from nnx_codemod.analysis.symbols import Field, Input, Value
from nnx_codemod.analysis.values import Arguments, Array, Opaque, Shape, as_size
from nnx_codemod.rules.layers.rule import LayerCall, LayerRule

if TYPE_CHECKING:
    from nnx_codemod.analysis.interpreter.run import Interpreter

_FEATURES = Field("features", True)


def inherited_field(m: Machine, name: str) -> Value | None:
    rule = base_rule(m.cls)
    if rule and name in ("features", "out_features") and "features" in rule.fields:
        return _FEATURES
    return Field(name) if rule and name in rule.fields and name not in m.cls.fields else None


def default_values(m: Machine, cls: ModuleClass, rule: LayerRule) -> dict[str, Value]:
    specs = new_defaults(cls, rule).items()
    return {name: names.outside_methods(m, spec.default, spec.file) for name, spec in specs if spec.default}


def call_base(m: Machine, name: str, arguments: Arguments, node: ast.Call) -> Value:
    rule = base_rule(m.cls)
    if rule is None or name != "__call__" or m.entry != "__call__" or not arguments.values:
        return Opaque()
    m.effects += 1
    shape = m.geometry.of_array(arguments.values[0])
    width, given = (m.geometry.dim(each, -1) for each in (shape, _input(m.cls, m.geometry)))
    if rule.needs_sizes and not same(width, given):
        m.found.resized_base_calls.append(node)
    return Array(shape if rule.keeps_shape else (*unknown_shape(), _FEATURES))


def _input(cls: ModuleClass, geometry: Geometry) -> Shape:
    return geometry.of_array(Input("__call__", cls.own_methods["__call__"].args.args[1].arg))


def check_subclass(m: Machine, base: LayerRule) -> None:
    """It is built from the width of its input, and holds nothing but its own weights."""
    why = "runs other modules" if m.found.sites or m.found.field_calls else ""
    why = "may give it another width than it gets" if m.found.resized_base_calls else why
    if why:
        node = next(iter(m.found.resized_base_calls), m.cls.node)
        raise Unsupported("linen-base", f"it extends `nn.{base.linen}`, and {why}", node, m.cls.file)


def rule_of_subclass(m: Interpreter) -> LayerRule | None:
    cls, base, call = m.cls, base_rule(m.cls), m.results.get("__call__")
    if base is None:
        return None
    if call is None or HOOK in cls.own_methods:
        return base
    node, result, geometry = call
    given, shape = _input(cls, geometry), result.shape if isinstance(result, Array) else unknown_shape()
    has_features = same(geometry.dim(shape, -1), _FEATURES)
    has_same_width = same(geometry.dim(shape, -1), geometry.dim(given, -1))

    def output(call: LayerCall) -> Value:
        if call.method != "__call__":
            return base.output(call)
        if shape == given:
            return Array(call.shape)
        if has_features or has_same_width:
            return Array(
                (*unknown_shape(), as_size(call.fields["features"]) if has_features else call.last())
            )
        return Opaque()

    return replace(
        base,
        output=output,
        inputs=(node.args.args[1].arg,),
        linen_only=tuple(name for name in base.linen_only if name in base.fields),
        keeps_shape=shape == given,
        keeps_width=has_same_width if base.keeps_shape else has_features,
    )
