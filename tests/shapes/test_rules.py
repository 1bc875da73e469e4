"""The shape rules against `jax.eval_shape`."""

import importlib
import os

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nnx_codemod.rules import arrays
from nnx_codemod.rules.arrays.call import RULES
from nnx_codemod.symbolic.availability import is_unknown
from tests.shapes.cases import AT_ANY_RANK, AT_KNOWN_RANK, HARD, STEPS, WITH_TWO_AXES
from tests.shapes.symbolic import Rules, check, real_shape

#: Multiplies the number of examples, for a longer search than CI has time for.
EFFORT = int(os.environ.get("SHAPE_TEST_EFFORT", "1"))
CASES = AT_ANY_RANK + AT_KNOWN_RANK + HARD
#: One shape of each rank, with sizes that tell the axes apart and that the fields divide.
PLAIN_SHAPES = [(5, 4, 6), (4, 6), (6,), (4, 5, 2, 6)]

shapes = st.lists(st.sampled_from([6, 4, 2, 3, 5, 12]), min_size=1, max_size=5).map(tuple)
fields = st.integers(1, 7)


def examples(count):
    return settings(
        max_examples=count * EFFORT,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.mark.parametrize("source", CASES)
def test_claims_hold_at_every_rank(source):
    ran = [check(source, shape, 2, 3) for shape in PLAIN_SHAPES]
    assert any(ran), "JAX accepts this expression at no rank"


@pytest.mark.parametrize("source", WITH_TWO_AXES)
def test_claims_hold_within_the_rank(source):
    ran = [check(source, shape, 2, 3) for shape in PLAIN_SHAPES if len(shape) > 1]
    assert any(ran)
    assert not is_unknown(Rules().last_size(source))


@examples(250)
@given(st.sampled_from(CASES), shapes, fields, fields)
def test_claims_hold_for_any_sizes(source, shape, h, k):
    check(source, shape, h, k)


@examples(400)
@given(st.lists(st.sampled_from(STEPS), min_size=2, max_size=4), shapes, fields, fields)
def test_claims_hold_through_chains(steps, shape, h, k):
    source = "x"
    for step in steps:
        source = f"[x := {source}, {step}][1]"
        if not (real := real_shape(source, shape, h, k)) or 0 in real:
            return
    check(source, shape, h, k)


@pytest.mark.parametrize("source", AT_ANY_RANK)
def test_idioms_have_a_known_width(source):
    assert not is_unknown(Rules().last_size(source))


@pytest.mark.parametrize("source", AT_KNOWN_RANK)
def test_a_known_rank_settles_the_width(source):
    hidden = Rules()
    assert is_unknown(hidden.last_size(source))
    rank = next(len(s) for s in PLAIN_SHAPES if real_shape(source, s, 2, 3))
    assert not is_unknown(Rules(rank).last_size(source))


def functions():
    """Every function that has a rule, by each dotted name under which it exists."""
    for key in RULES:
        family, name = key.split(".")
        for module in arrays.FAMILIES.get(family, "").split():
            if name in dir(importlib.import_module(module)):
                yield key, f"{module}.{name}", importlib.import_module(module)


def test_every_rule_names_something_that_exists():
    methods = {f"method.{name}" for name in dir(jnp.ones(()))}
    assert set(RULES) - methods - {key for key, _, _ in functions()} <= {"jax.tree_map"}


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_functions_said_to_keep_a_shape_do():
    square = jax.ShapeDtypeStruct((2, 3, 3), jnp.float32)
    checked = set()
    for key, dotted, module in functions():
        if arrays.keeps_shape(dotted) and key not in checked and not dotted.startswith("numpy"):
            function = getattr(module, key.split(".")[1])
            try:
                result = jax.eval_shape(lambda x, function=function: function(x), square)
            except TypeError:  # it needs more arguments, or integers
                continue
            assert result.shape == square.shape, dotted
            checked.add(key)
    assert len(checked) > 150
