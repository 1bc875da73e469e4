"""A quick, seeded run over generated programs. `python -m tests.generated.run` does a long one."""

import ast
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner

from tests.generated import properties, run
from tests.generated.inputs import Inputs
from tests.generated.on_numpy import on_numpy
from tests.generated.programs import CONSTRUCTS, Class, Program, Step, draw_program, with_construct
from tests.generated.properties import Fault, check, compare_runs
from tests.generated.render import render
from tests.generated.shrink import choices_of, kind_of, shrink

RUN, ONLY_CONVERTED = 32, 20
EXAMPLE, _ = Inputs().arrays()


def assert_sound(result):
    assert result.invalid is None
    assert result.fault is None, "\n".join([*result.before.values(), *result.after.values()])


@pytest.mark.parametrize("number", range(RUN + ONLY_CONVERTED))
def test_a_generated_program_survives_conversion(number):
    assert_sound(check(draw_program(0, number), run=number < RUN))


@pytest.mark.parametrize("name", CONSTRUCTS)
def test_each_construct_survives_conversion(name):
    assert_sound(check(with_construct(name), run=False))


def test_the_grammar_writes_python():
    for number in range(300):
        for text in render(draw_program(1, number)).files.values():
            ast.parse(text)


def program_of(*constructs):
    return Program((Class(tuple(map(Step, constructs))),))


@pytest.mark.parametrize(
    ("old", "new", "symptom"),
    [
        ("nn.Dense(4)", "nn.Dense(4, name='other')", "init: another tree"),
        ("nn.Dense(4)", "nn.Dense(4, bias_init=nn.initializers.ones)", "init: other values"),
        ("return x", "return x * 1.01", "output: other values"),
        ("Dropout(0.3)", "Dropout(0.2)", "training output: other values"),
        ("momentum=0.8", "momentum=0.9", "state: other values"),
        ("return x", "return jax.lax.stop_gradient(x)", "gradients: other values"),
        ("return x", "return x.astype(jnp.bfloat16)", "output: another tree"),
        ("model.init(", "jax.jit(model.init, static_argnums=2)(", "init: another order"),
        ("return x", "return y", "init: NameError"),
    ],
)
def test_a_slip_is_noticed(old, new, symptom):
    files = render(program_of("layer", "batch-norm", "dropout")).files
    with pytest.raises(Fault, match=f"^{symptom}"):
        compare_runs(files, {name: text.replace(old, new) for name, text in files.items()}, Inputs())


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


def test_numpy_convolves_as_jax_does():
    def convolve(image, kernel):
        return jax.lax.conv_general_dilated(
            image, kernel, (2, 1), [(1, 0), (2, 1)], (1, 2), (2, 1), ("NHWC", "HWIO", "NHWC")
        )

    generator = np.random.default_rng(0)
    arrays = [generator.normal(size=shape).astype(np.float32) for shape in ((2, 5, 3, 4), (2, 3, 4, 2))]
    np.testing.assert_allclose(on_numpy(convolve, *arrays), convolve(*arrays), atol=1e-5)


@pytest.mark.parametrize(("rounds", "expected"), [(True, 0), (False, 1)])
def test_numpy_rounds_bfloat16_only_if_asked(rounds, expected):
    result = on_numpy(lambda x: x + 1024 - 1024, np.ones((), jnp.bfloat16), rounds=rounds)
    assert (result.dtype, result) == (jnp.bfloat16, expected)


def test_numpy_draws_what_jax_does():
    draw, keys = jax.vmap(lambda key: jax.random.normal(key, (3, 2))), jax.random.split(jax.random.key(5))
    np.testing.assert_allclose(on_numpy(draw, keys), draw(keys), rtol=1e-4)


def test_shrinking_keeps_only_what_fails():
    large = dataclasses.replace(program_of("layer", "gate", "heads"), format_seed=7)
    smallest = shrink(large, lambda program: "jnp.split" in render(program).files["program.py"])
    assert render(smallest).files == render(program_of("gate")).files


def test_shrinking_keeps_only_the_choices_that_fail():
    def fails(program):
        return ".setdefault('more', 6)" in render(program).files["program.py"].replace('"', "'")

    smallest = shrink(
        next(filter(fails, (with_construct("mutated-dict", seed) for seed in range(999)))), fails
    )
    assert kind_of(smallest) == "mutated-dict"
    assert choices_of(smallest).endswith("change-dict:setdefault")


def test_a_program_can_be_checked_by_its_number():
    result = CliRunner().invoke(run.main, ["--seed", "0", "--number", "3", "--no-run"])
    assert result.exit_code == 0
    assert render(draw_program(0, 3)).files["program.py"].replace("\r", "") in result.output
