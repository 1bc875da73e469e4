"""Compare a Linen module with the adapter of its NNX form."""

import jax
import numpy as np

KEY = jax.random.key(0)
DROPOUT = {"dropout": jax.random.key(7)}


def data(*shape, seed=1):
    return jax.numpy.asarray(np.random.default_rng(seed).standard_normal(shape, dtype=np.float32))


def assert_same(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        got, want = np.asarray(got), np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=tolerance, atol=tolerance)


def perturbed(variables):
    """Every float moved, so that zeros and ones hide nothing."""
    rng = np.random.default_rng(0)

    def move(leaf):
        leaf = np.asarray(leaf)
        if not jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating):
            return leaf
        return (leaf + 0.2 * rng.random(leaf.shape)).astype(leaf.dtype)

    return jax.device_put(jax.tree.map(move, variables))


def check(linen, adapter, *args, init_rngs=KEY, rngs=None, mutable=False, **kwargs):
    """Same seed, same variables; same variables, same results. Returns the variables."""
    expected = linen.init_with_output(init_rngs, *args, **kwargs)
    assert_same(adapter.init_with_output(init_rngs, *args, **kwargs), expected)
    variables = perturbed(expected[1])
    options = dict(rngs=rngs, mutable=mutable, **kwargs)
    assert_same(adapter.apply(variables, *args, **options), linen.apply(variables, *args, **options))
    return variables
