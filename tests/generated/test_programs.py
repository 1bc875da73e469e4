"""A quick, seeded run over generated programs. `python -m tests.generated.run` does a long one."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.generated import properties
from tests.generated.on_numpy import on_numpy
from tests.generated.programs import CONSTRUCTS, Class, Program, Step, draw_programs, one_of_each
from tests.generated.properties import EXAMPLE, Fault, check, compare_runs
from tests.generated.render import render
from tests.generated.shrink import shrink

RUN, ONLY_CONVERTED = 30, 40


@pytest.fixture(scope="module")
def drawn():
    return draw_programs(RUN + ONLY_CONVERTED, seed=0)


def assert_sound(result):
    assert result.invalid is None
    assert result.fault is None, "\n".join([*result.before.values(), *result.after.values()])


@pytest.mark.parametrize("number", range(RUN + ONLY_CONVERTED))
def test_a_generated_program_survives_conversion(drawn, number):
    assert_sound(check(drawn[number], run=number < RUN))


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_each_construct_survives_conversion(name):
    assert_sound(check(one_of_each()[name], run=False))


def program_of(*constructs):
    return Program((Class(tuple(map(Step, constructs))),))


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("nn.Dense(4)", "nn.Dense(4, name='other')", "init: another tree"),
        ("nn.Dense(4)", "nn.Dense(4, bias_init=nn.initializers.ones)", "init: other values"),
        ("return x", "return x * 1.01", "output: other values"),
        ("Dropout(0.3)", "Dropout(0.2)", "training output: other values"),
        ("momentum=0.8", "momentum=0.9", "state: other values"),
        ("return x", "return jax.lax.stop_gradient(x)", "gradients: other values"),
        ("return x", "return y", "init: NameError"),
    ],
)
def test_a_slip_is_noticed(old, new, kind):
    files = render(program_of("layer", "batch-norm", "dropout")).files
    with pytest.raises(Fault, match=f"^{kind}"):
        compare_runs(files, {name: text.replace(old, new) for name, text in files.items()})


def test_numpy_computes_what_jax_does():
    source = render(program_of("if-training", "recurrent", "padded", "gate", "heads", "every-other"))
    with properties.imported(source.files) as program:
        variables = on_numpy(program.init, jax.random.key(0), EXAMPLE)
        step = jax.value_and_grad(lambda v, x: program.run(v, x, True, jax.random.key(1))[0].var(), (0, 1))
        results = [
            jax.tree.leaves(r)
            for r in (on_numpy(step, variables, EXAMPLE), jax.jit(step)(variables, EXAMPLE))
        ]
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-7)


def test_numpy_draws_what_jax_does():
    draw, keys = jax.vmap(lambda key: jax.random.normal(key, (3, 2))), jax.random.split(jax.random.key(5))
    np.testing.assert_allclose(on_numpy(draw, keys), draw(keys), rtol=1e-4)


def test_shrinking_keeps_only_what_fails():
    large = dataclasses.replace(program_of("layer", "gate", "heads"), format_seed=7)
    assert shrink(large, lambda program: "jnp.split" in render(program).files["program.py"]) == program_of(
        "gate"
    )
