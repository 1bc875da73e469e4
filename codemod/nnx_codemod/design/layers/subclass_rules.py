"""The rule by which a parent builds a subclass of one of Flax's layers."""

from __future__ import annotations

from dataclasses import replace

from nnx_codemod.discover.layer_subclasses import HOOK, base_rule, new_defaults
from nnx_codemod.interpret.trace.summary import Summary
from nnx_codemod.interpret.trace.trace import FEATURES, ClassTrace, input_shape
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.rules.layers.rule import LayerCall, LayerRule
from nnx_codemod.symbolic.arithmetic import same
from nnx_codemod.symbolic.spans import unknown_shape
from nnx_codemod.symbolic.symbols import Value
from nnx_codemod.symbolic.values import Array, Opaque, as_size


def check_subclass(trace: ClassTrace, base: LayerRule) -> None:
    """It is built from the width of its input, and holds nothing but its own weights."""
    why = "runs other modules" if trace.sites or trace.fields.calls else ""
    why = "may give it another width than it gets" if trace.resized_base_calls else why
    if why:
        node = next(iter(trace.resized_base_calls), trace.cls.node)
        raise Unsupported("linen-base", f"it extends `nn.{base.linen}`, and {why}", node, trace.cls.file)


def rule_of_subclass(trace: ClassTrace) -> LayerRule | None:
    cls, base, call = trace.cls, base_rule(trace.cls), trace.results.get("__call__")
    if base is None:
        return None
    if call is None or HOOK in cls.own_methods:
        return base
    node, result, geometry = call
    given, shape = input_shape(cls, geometry), result.shape if isinstance(result, Array) else unknown_shape()
    has_features = same(geometry.dim(shape, -1), FEATURES)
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


def as_layer(trace: ClassTrace, summary: Summary) -> Summary:
    """`summary`, with the rule and the defaults if the class extends one of Flax's layers."""
    if rule := rule_of_subclass(trace):
        values = {
            name: trace.fields.defaults.get(spec.name) for name, spec in new_defaults(trace.cls, rule).items()
        }
        summary.layer, summary.layer_defaults = rule, {name: value for name, value in values.items() if value}
    return summary
