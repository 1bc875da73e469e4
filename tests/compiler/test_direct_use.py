"""Converted models that need the runtime's help, used without the adapter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from nnx_runtime import LinenToNNX, lazy_init
from tests.compiler.case import CASES
from tests.compiler.harness import converted, imported

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")


@pytest.mark.parametrize(
    "name", ["vmap-stacks-a-field-from-functional-code", "scan-over-a-cell-from-functional-code"]
)
def test_to_nnx_gives_a_plain_model_for_a_lifted_field(name):
    with imported(converted(CASES[f"lifted_functions/{name}"].program).files) as program:
        variables = program.model.init(jax.random.key(0), X)
        model = program.model.to_nnx(variables, X)
        outputs = nnx.jit(lambda model: model(X))(model)
        assert jax.tree.all(jax.tree.map(jnp.allclose, outputs, program.model.apply(variables, X)))
        assert not any(isinstance(module, LinenToNNX) for _, module in nnx.iter_modules(model))


def test_a_wrapper_that_needs_its_path_waits_for_lazy_init():
    with imported(converted(CASES["names/wrapped-child-keeps-its-path"].program).files) as program:
        model = program.Model(rngs=nnx.Rngs(0))
        with pytest.raises(Exception, match="lazy_init"):
            model(X)
        np.testing.assert_allclose(lazy_init(model, X)(X), X * len("Inner_0/Old_0") + len("Old_0"))
