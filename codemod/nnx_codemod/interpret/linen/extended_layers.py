"""Subclasses of Flax's layers: what their calls of the base return, and the rule by which their parents build them."""

from __future__ import annotations

import ast

from nnx_codemod.discover.layer_subclasses import base_rule
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.frames import Arguments
from nnx_codemod.interpret.trace.trace import FEATURES, input_shape
from nnx_codemod.symbolic.arithmetic import same
from nnx_codemod.symbolic.spans import unknown_shape
from nnx_codemod.symbolic.symbols import Field, Value
from nnx_codemod.symbolic.values import Array, Opaque


def inherited_field(m: Machine, name: str) -> Value | None:
    rule = base_rule(m.cls)
    if rule and name in ("features", "out_features") and "features" in rule.fields:
        return FEATURES
    return Field(name) if rule and name in rule.fields and name not in m.cls.fields else None


def call_base(m: Machine, name: str, arguments: Arguments, node: ast.Call) -> Value:
    rule = base_rule(m.cls)
    if rule is None or name != "__call__" or m.at.entry != "__call__" or not arguments.values:
        return Opaque()
    m.effects += 1
    shape = m.geometry.of_array(arguments.values[0])
    width, given = (m.geometry.dim(each, -1) for each in (shape, input_shape(m.cls, m.geometry)))
    if rule.needs_sizes and not same(width, given):
        m.resized_base_calls.append(node)
    return Array(shape if rule.keeps_shape else (*unknown_shape(), FEATURES))
