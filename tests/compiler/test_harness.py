"""The harness notices slips in names, initial values, state, flags, gradients and deprecated calls."""

import dataclasses

import pytest

from tests.compiler.case import Case
from tests.compiler.harness import assert_computes_the_same, converted

CASE = Case(body="x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Dense(4)(x))")


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"Dense_#"', '"other"', AssertionError),
        ("4, rngs=rngs)", "4, bias_init=nnx.initializers.ones, rngs=rngs)", AssertionError),
        ("momentum=0.5", "momentum=0.6", AssertionError),
        ("not train", "False", AssertionError),
        ("return x", "return jax.lax.stop_gradient(x)", AssertionError),
        ("return x", "return x + 0 * self.linear.bias.value", DeprecationWarning),
    ],
)
def test_a_slip_is_noticed(old, new, error):
    result = converted(CASE.program)
    text = result.files["program.py"]
    assert old in text
    with pytest.raises(error):
        assert_computes_the_same(
            CASE, dataclasses.replace(result, files={"program.py": text.replace(old, new)})
        )
