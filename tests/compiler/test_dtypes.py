"""Converted layers follow Linen's dtypes when the weights are cast after `init`, or the inputs are not float32."""

import contextlib
import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from nnx_runtime import to_linen_variables
from tests.compiler.case import Case
from tests.compiler.harness import Runner, converted, imported
from tests.runtime.parity import perturbed

ATTEND = "embed = nn.Embed(7, 4)\nx = embed(x.argmax(-1)), embed.attend(x)"
TRAINING = "x = nn.BatchNorm(False, momentum=0.9)(x)"
WIDE = '# Runs with "jax_enable_x64".'
HALF = "# Runs in bfloat16."
BLOCK = """
class Block(nn.Module):
    norm: Callable = nn.BatchNorm

    @nn.compact
    def __call__(self, x):
        return self.norm(use_running_average=True)(x)
"""
TABLE = "class Table(nn.Embed):\n    pass"
FROZEN = "class Frozen(nn.BatchNorm):\n    use_running_average: bool = True"

#: The program, the dtype of its input, and the dtype that the collections are cast to.
CASTS = {
    "embed": (Case(ATTEND), "bfloat16", {"params": "bfloat16"}),
    "embed-wider-query": (Case(ATTEND), "float64", {"params": "float16"}),
    "embed-subclass": (Case("x = Table(7, 4)(x.argmax(-1))", source=TABLE), "float32", {"params": "float16"}),
    "batch-norm": (Case(TRAINING), "bfloat16", {"params": "bfloat16"}),
    "batch-norm-factory": (Case("x = Block()(x)", source=BLOCK), "bfloat16", {"params": "bfloat16"}),
    "batch-norm-subclass": (Case("x = Frozen()(x)", source=FROZEN), "float16", {"params": "float16"}),
    "batch-norm-half-statistics": (
        Case("x = nn.BatchNorm(True, dtype=jnp.float32)(x)"),
        "float32",
        {"batch_stats": "bfloat16"},
    ),
    "batch-norm-double": (Case(TRAINING, source=WIDE), "float64", {}),
    "batch-norm-double-factory": (Case("x = Block()(x)", source=WIDE + BLOCK), "float64", {}),
    "batch-norm-complex": (Case("x = jnp.fft.fft(x)\n" + TRAINING), "float32", {}),
    "norms": (
        Case("x = nn.LayerNorm()(x), nn.RMSNorm()(x), nn.GroupNorm(2)(x)"),
        "float16",
        {"params": "float16"},
    ),
    "attention": (Case("x = nn.MultiHeadAttention(2)(x)"), "bfloat16", {"params": "bfloat16"}),
    "attention-double": (Case("x = nn.MultiHeadAttention(2)(x)"), "float64", {}),
    "attention-normalised": (
        Case("x = nn.MultiHeadAttention(2, jnp.bfloat16, normalize_qk=True)(x)"),
        "float32",
        {},
    ),
    "lstm-double": (Case("x = nn.LSTMCell(4)((x, x), x)", source=WIDE), "float64", {}),
}


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for new, old in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert new.dtype == old.dtype
        np.testing.assert_allclose(np.asarray(new, complex), np.asarray(old, complex), rtol=1e-12)


def cast(variables, dtypes):
    return {
        name: jax.tree.map(lambda leaf, name=name: jnp.asarray(leaf, dtypes.get(name, "float32")), tree)
        for name, tree in perturbed(variables).items()
    }


@contextlib.contextmanager
def precision(dtype):
    with jax.enable_x64(dtype == "float64"), warnings.catch_warnings():
        warnings.simplefilter("error", FutureWarning)  # by which JAX reports a lossy write
        yield


@pytest.mark.parametrize("name", CASTS)
def test_dtypes_are_linens(name):
    case, dtype, dtypes = CASTS[name]
    # The adapter is exact whatever the source says. The class itself is if the project names the precision.
    unaware = converted(case.program)
    case = dataclasses.replace(case, source=f"{WIDE if dtype == 'float64' else HALF}\n{case.source}")
    result, runner = converted(case.program), Runner(case)
    assert set(result.outcomes.values()) == {"native"}
    assert converted(result.files).files == result.files
    with precision(dtype):
        x = jnp.asarray(runner.x, dtype)
        with imported(case.program) as program:
            initial = program.model.init(jax.random.key(0), x)
            variables = cast(initial, dtypes)
            expected = program.model.apply(variables, x, mutable="batch_stats")
        with imported(unaware.files) as program:
            assert_identical(program.model.apply(variables, x, mutable="batch_stats"), expected)
        with imported(result.files) as program:
            assert_identical(program.model.init(jax.random.key(0), x), initial)
            assert_identical(program.model.apply(variables, x, mutable="batch_stats"), expected)
            model = runner.build(program, result.classes["Model"], variables, (x,), {})
            model = nnx.clone(model)
            outputs = model(x)
            state = {name: tree for name, tree in to_linen_variables(model).items() if name != "params"}
            assert_identical((outputs, state), expected)


@pytest.mark.parametrize(
    ("body", "dtype", "dtypes"),
    [
        (TRAINING, "bfloat16", {"params": "bfloat16", "batch_stats": "bfloat16"}),
        ("x = nn.LayerNorm()((x * 999).astype(int))", "float32", {"params": "bfloat16"}),
    ],
)
def test_the_adapter_follows_casts_that_the_code_does_not_show(body, dtype, dtypes):
    case = Case(body)
    x = jnp.asarray(Runner(case).x, dtype)
    with imported(case.program) as program:
        variables = cast(program.model.init(jax.random.key(0), x), dtypes)
        expected = program.model.apply(variables, x, mutable="batch_stats")
    with imported(converted(case.program).files) as program:
        assert_identical(program.model.apply(variables, x, mutable="batch_stats"), expected)


@pytest.mark.parametrize(
    ("layer", "call"), [("nn.GRUCell(9)", "self.layer(x, x)[1]"), ("nn.GroupNorm(2)", "self.layer(x[0, 0])")]
)
def test_a_layer_in_a_field_takes_what_linens_did(layer, call):
    case = Case(f"x = {call}", fields="layer: nn.Module", model=f"Model({layer})")
    x = Runner(case).x
    with imported(case.program) as program:
        expected, variables = program.model.init_with_output(jax.random.key(0), x)
    with imported(converted(case.program).files) as program:
        assert_identical(program.model.apply(variables, x), expected)
        assert_identical(program.model.to_nnx(variables, x)(x), expected)
