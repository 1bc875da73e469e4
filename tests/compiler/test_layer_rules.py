"""The layer rules agree with the installed Flax."""

import dataclasses
import inspect
import pkgutil

import pytest
from flax import linen, nnx

from nnx_codemod.project.linen_names import MODULE_API, MODULE_CLASSES, NNX_MODULE_API, RENAMED
from nnx_codemod.rules.layers import LAYERS

each_rule = pytest.mark.parametrize("rule", LAYERS.values(), ids=LAYERS)

#: Defaults that differ, and that a rule makes up for.
ADJUSTED = {"decode", "deterministic", "use_running_average", "attention_fn"}


def linen_fields(rule):
    fields = dataclasses.fields(getattr(linen, rule.linen))
    return {field.name: field for field in fields if field.name not in ("parent", "name")}


def nnx_parameters(rule):
    return dict(list(inspect.signature(pkgutil.resolve_name(rule.nnx).__init__).parameters.items())[1:])


def test_every_layer_that_nnx_has_too_has_a_rule():
    assert {name for name in MODULE_CLASSES if hasattr(nnx, name)} <= set(LAYERS) <= MODULE_CLASSES


@each_rule
def test_fields_are_in_linens_order(rule):
    assert rule.fields == tuple(linen_fields(rule))


@each_rule
def test_call_arguments_are_in_linens_order(rule):
    parameters = list(inspect.signature(getattr(linen, rule.linen).__call__).parameters.values())[1:]
    if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        assert rule.inputs == tuple(parameter.name for parameter in parameters)[: len(rule.inputs)]
        assert {p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD} <= set(rule.inputs)


@each_rule
def test_the_nnx_layer_takes_every_field_that_is_forwarded(rule):
    parameters = nnx_parameters(rule)
    assert ("rngs" in parameters) >= rule.takes_rngs
    if len(rule.holds) == 1:  # what it holds goes first and by position, whatever NNX calls it
        parameters = dict(zip([*rule.holds, *list(parameters)[1:]], parameters.values()))
    assert rule.positional == tuple(parameters)[: len(rule.positional)]
    forwarded = {rule.renamed.get(name, name) for name in rule.fields if name not in rule.linen_only}
    assert forwarded - set(parameters) == ({"use_bias"} if rule.linen == "Einsum" else set())


@each_rule
def test_plain_defaults_are_the_same(rule):
    parameters = nnx_parameters(rule)
    differing = {
        name
        for name, field in linen_fields(rule).items()
        if name in parameters and name not in {*rule.linen_only, *ADJUSTED}
        if isinstance(field.default, bool | int | float | str | tuple | None)
        if field.default != parameters[name].default
    }
    assert differing == {"SimpleCell": {"dtype"}, "Einsum": {"einsum_str"}}.get(rule.linen, set())


def test_renamed_functions_exist():
    for target in RENAMED.values():
        pkgutil.resolve_name(target)


def test_the_module_apis_are_complete():
    def public(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    assert public(linen.Module) - {"setup"} <= MODULE_API
    assert public(pkgutil.resolve_name("flax.nnx.Module")) <= NNX_MODULE_API
