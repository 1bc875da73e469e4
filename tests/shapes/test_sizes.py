"""How sizes are written, and what expressions alone cannot show: loops, convolutions and comparisons."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import is_unknown
from nnx_codemod.symbolic.geometry import spatial
from nnx_codemod.symbolic.symbols import (
    FALSE,
    TRUE,
    Axis,
    Const,
    Field,
    Input,
    Op,
    Query,
    Unknown,
    Var,
    constant,
)
from nnx_codemod.symbolic.values import Array, Each, Rest, Seq
from tests.shapes.symbolic import Rules, evaluate

H, K = Field("h"), Field("k")
WIDTH = Axis(Query(Input("__call__", "x"), "shape"), -1)


@pytest.mark.parametrize(
    ("source", "size"),
    [
        ("jnp.concatenate([x, x], -1)", arithmetic.multiply(WIDTH, Const(2))),
        ("jnp.concatenate([x[..., :h], x[..., h:]], -1)", WIDTH),
        ("x[..., h:]", arithmetic.subtract(WIDTH, H)),
        ("x[..., :1]", Const(1)),
        ("x[..., : x.shape[-1] // 2]", Op("//", (WIDTH, Const(2)))),
        ("dense(x, h + k)[..., :h]", H),
        ("jnp.split(dense(x, 3 * h), 3, -1)[0]", H),
        ("dense(x, h * k).reshape(*x.shape[:-1], h, -1)", K),
        ("dense(x.reshape(-1, x.shape[-1]), h).reshape(*x.shape[:-1], -1)", H),
        ("jnp.concatenate([x, jnp.ones((1, h))], axis=0)", H),
    ],
)
def test_sizes_are_written_as_a_person_would(source, size):
    assert Rules().last_size(source) == size


def test_a_reshape_sees_through_variables_and_keeps_their_names():
    rules = Rules()
    rules.names["depth"] = depth = Var("depth", Op("//", (WIDTH, H)))
    rules.names["batch"] = Var("batch", rules.run("x.shape[0]"))
    assert rules.last_size("dense(x, h * depth).reshape(*x.shape[:-1], h, -1)") == depth
    assert rules.last_size("jnp.ones((x.shape[0], 2, k)).reshape(batch, -1)") == arithmetic.multiply(
        Const(2), K
    )


def test_a_field_beside_an_axis_of_one_may_be_a_table():
    assert is_unknown(Rules().last_size("x[..., None] * h"))
    assert is_unknown(Rules().last_size("x[..., h]"))
    assert is_unknown(Rules().last_size("jnp.asarray(h)"))


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("jnp.concatenate(parts, axis=-1)", "sum"),
        ("jnp.stack(parts)", "[]"),
        ("jnp.stack(parts, -1)", "len"),
        ("jnp.concatenate(parts, -2)", "[]"),
    ],
)
def test_a_list_of_unknown_length_gives_its_widths(source, name):
    rules, widths = Rules(), Var("widths")
    rules.names["parts"] = Seq((Rest(),), "list", widths)
    size = rules.last_size(source)
    assert (size.name, size.args[0]) == (name, widths)
    rules.names["parts"] = Seq((Rest(),), "list")
    assert is_unknown(rules.last_size(source))


def test_a_loops_variables_do_not_leave_it():
    rules = Rules()
    rules.names["same"] = Seq((Each(None, Array((Unknown(), H))),), "list")
    rules.names["varied"] = Seq((Each(None, Array((Unknown(), Var("width")))),), "list")
    assert rules.last_size("jnp.stack(same, axis=1)") == H
    assert is_unknown(rules.last_size("jnp.stack(varied, axis=1)"))
    assert is_unknown(rules.last_size("jnp.concatenate(same, axis=-1)"))


def test_a_split_into_a_symbolic_count_can_be_joined_again():
    size = Rules().last_size("jnp.concatenate(jnp.split(x, h + 1, -1), -1)")
    assert evaluate(size, (2, 12), {"h": 2}) == 12


@pytest.mark.parametrize("rank", [None, 4])
def test_a_residual_differs_when_the_stride_or_the_width_does(rank):
    rules = Rules(rank)
    geometry, before = rules.geometry, rules.shape("x")
    after = spatial(geometry, rules.shape("dense(x, h)"), 2, Op("!=", (K, Const(1))))
    test = geometry.differs(before, after)
    outcomes = [evaluate(test, (1, 8, 8, 3), {"h": h, "k": k}) for h, k in [(3, 1), (4, 1), (3, 2)]]
    assert outcomes == [False, True, True]
    assert geometry.lowest_rank(before) >= 3
    assert constant(geometry.differs(before, spatial(geometry, before, 2, FALSE))) == FALSE
    assert is_unknown(geometry.differs(before, spatial(geometry, before, 2, TRUE)))


terms = st.recursive(
    st.sampled_from([H, K]) | st.integers(1, 4).map(Const),
    lambda inner: st.builds(Op, st.sampled_from("+-*"), st.tuples(inner, inner))
    | st.builds(Op, st.just("//"), st.tuples(inner, st.sampled_from([H, Const(2), Const(3)]))),
    max_leaves=5,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(terms, terms, st.integers(1, 9), st.integers(1, 9))
def test_arithmetic_agrees_with_python(left, right, h, k):
    def value(sym):
        return evaluate(sym, (), {"h": h, "k": k})

    a, b = value(left), value(right)
    assert value(arithmetic.subtract(left, right)) == a - b
    assert value(arithmetic.floor_divide(left, Const(2))) == a // 2
    assert value(arithmetic.smaller(left, right)) == min(a, b)
    if b:
        assert value(arithmetic.divide_exactly(arithmetic.multiply(left, right), [right])) == a
