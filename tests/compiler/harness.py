"""Converts a Linen program in this process, and runs both versions side by side."""

import contextlib
import importlib
import inspect
import math
import re
import sys
import tempfile
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx, traverse_util

from nnx_codemod.pipeline.convert import Options, convert
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.environment import search_path
from nnx_codemod.project.outcomes import ClassId, ClassReport
from nnx_runtime import LinenToNNX, lazy_init, load_linen_variables, to_linen_variables
from tests.generated.on_numpy import on_numpy
from tests.runtime.parity import assert_same, data, perturbed

STREAMS = ("params", "dropout", "noise")


@dataclass
class Converted:
    files: dict[str, str]
    classes: dict[str, ClassReport]

    @property
    def outcomes(self):
        return {name: str(report.outcome) for name, report in self.classes.items()}

    @property
    def reasons(self):
        return [reason for report in self.classes.values() for reason in report.reasons]


@contextlib.contextmanager
def _folder(files):
    with tempfile.TemporaryDirectory() as name:
        for file, text in files.items():
            Path(name, file).parent.mkdir(parents=True, exist_ok=True)
            Path(name, file).write_bytes(text.encode())
        yield Path(name).resolve()


def converted(files, only=None, **options):
    with _folder(files) as folder:
        sources = DiskSources(folder, root=folder)
        options["only"] = only and frozenset(ClassId(folder / "program.py", name) for name in only)
        conversion = convert(
            sources, Options(is_skipped=sources.is_skipped, search_path=search_path(folder), **options)
        )
        assert not conversion.errors
        changes = sources.changes(conversion.texts)
        texts = {change.path.relative_to(folder).as_posix(): change.after.decode() for change in changes}
    return Converted(files | texts, {report.id.qualname: report for report in conversion.classes})


@contextlib.contextmanager
def imported(files):
    names = {Path(file).parts[0].removesuffix(".py") for file in files}
    with _folder(files) as folder:
        sys.path.insert(0, str(folder))
        try:
            yield importlib.import_module("program")
        finally:
            sys.path.remove(str(folder))
            for name in [name for name in sys.modules if name.partition(".")[0] in names]:
                del sys.modules[name]


class Runner:
    """Runs the versions of one case on the same input."""

    def __init__(self, case):
        self.case = case
        #: The paths of the tree from each `init`, before JAX sorts them.
        self.orders = []
        self.x = np.asarray(data(*case.shape)).astype(jnp.dtype(case.dtype))
        self.is_float32 = "float16" not in "".join([case.dtype, *case.program.values()])

    def evaluate(self, function, *args):
        if self.is_float32:
            return on_numpy(function, *args)
        with jax.disable_jit():  # XLA may skip the roundings that narrow dtypes are here to test
            return function(*jax.device_put(args))

    def assert_same(self, actual, expected):
        assert_same(actual, expected, 2e-4 if self.is_float32 else 1e-6)

    def inputs(self, x):
        return eval(f"({self.case.inputs},)", {"x": x, "jnp": jnp})

    def init(self, model, flags):
        def init(x):
            variables = model.init(linen_keys(0), *self.inputs(x), **flags)
            self.orders.append(list(traverse_util.flatten_dict(variables)))
            return variables

        return self.evaluate(init, self.x)

    def observe(self, apply, variables):
        """The outputs, new state and gradients of `apply(variables, *inputs)`."""

        def step(variables, x):
            def forward(params, x):
                outputs, state = apply(variables | params, *self.inputs(x))
                leaves = jax.tree.leaves(outputs)
                weights = (np.random.default_rng(3).normal(size=jnp.shape(leaf)) for leaf in leaves)
                return sum(map(jnp.vdot, leaves, weights)), {"outputs": outputs, "state": state}

            params = {name: tree for name, tree in variables.items() if name == "params"}
            if not self.is_float32:
                return forward(params, x)[1]
            gradients, results = jax.grad(forward, (0, 1), has_aux=True)(params, x)
            return results | {"gradients": gradients}

        return self.evaluate(step, variables, self.x)

    def build(self, program, report, variables, inputs, flags):
        model = self.construct(program, report, inputs, flags)
        load_linen_variables(model, variables)
        return model

    def construct(self, program, report, inputs, flags):
        """The NNX model as its users will make it: by its constructor, with no adapter."""
        call = inspect.signature(program.Model.__call__).bind(None, *inputs, **flags)
        call.apply_defaults()
        sizes = {name: _size(source, call.arguments) for name, source in report.new_arguments}
        constructor = eval(f"partial(Model, {self.case.arguments})", vars(program) | {"partial": partial})
        model = constructor(**sizes, rngs=nnx.Rngs(0))
        _assert_arrays_are_data(model)
        if any(isinstance(module, LinenToNNX) for _, module in nnx.iter_modules(model)):
            lazy_init(model, *inputs, **flags)
        return model


def _assert_arrays_are_data(model):
    """NNX refuses an unmarked container of arrays, but not one of tracers, and the cases run under a trace."""
    data = set(map(id, jax.tree.leaves(model)))
    for path, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            arrays = [
                leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.Array) and leaf is not value
            ]
            assert data.issuperset(map(id, arrays)), (*path, name)


def _size(source, arguments):
    try:
        return eval(source, {"prod": math.prod}, dict(arguments))
    except AttributeError:  # of an argument that is `None`
        return None


def linen_keys(seed):
    return {stream: jax.random.key(seed + number) for number, stream in enumerate(STREAMS)}


def _functional(model, flags, seed=10):
    return lambda variables, *inputs: model.apply(
        variables, *inputs, **flags, rngs=linen_keys(seed), mutable=linen.DenyList("params")
    )


def modes_of(model):
    has_flag = "train" in inspect.signature(model.__call__).parameters
    return [{"train": True}, {"train": False}] if has_flag else [{}]


def assert_valid(case):
    runner = Runner(case)
    with imported(case.program) as program:
        flags = modes_of(program.model)[0]
        jax.eval_shape(lambda x: program.model.init(linen_keys(0), *runner.inputs(x), **flags), runner.x)


def assert_computes_the_same(case, result):
    runner = Runner(case)
    with imported(case.program) as program, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        modes = modes_of(program.model)
        initial = runner.init(program.model, modes[0])
        variables = perturbed(initial)
        expected = [runner.observe(_functional(program.model, flags), variables) for flags in modes]
        draws_keys = [is_random(runner, program.model, variables, flags) for flags in modes]
    assert all(np.isfinite(np.asarray(leaf, float)).all() for leaf in jax.tree.leaves(expected))

    with warnings.catch_warnings():
        warnings.simplefilter("error", DeprecationWarning)
        warnings.filterwarnings("ignore", "lazy_init did not reach")
        with imported(result.files) as program:
            runner.assert_same(runner.init(program.model, modes[0]), initial)
            assert runner.orders[-1] == runner.orders[0] or not case.keeps_order
            for flags, wanted, draws in zip(modes, expected, draws_keys):
                runner.assert_same(runner.observe(_functional(program.model, flags), variables), wanted)
                if not case.model and issubclass(program.Model, nnx.Module):
                    build = partial(runner.build, program, result.classes["Model"], flags=modes[0])
                    if draws:
                        _assert_fresh_noise(runner, build, variables, flags)
                    else:
                        _assert_direct_call(runner, build, variables, flags, wanted)


def is_random(runner, model, variables, flags):
    if not re.search("ropout|make_rng", "".join(runner.case.program.values())):
        return False
    first, second = runner.evaluate(
        lambda v, x: [_functional(model, flags, seed)(v, *runner.inputs(x))[0] for seed in (10, 20)],
        variables,
        runner.x,
    )
    return differ(first, second)


def differ(first, second):
    return not jax.tree.all(jax.tree.map(np.array_equal, first, second))


def without_sown(variables):
    flat = traverse_util.flatten_dict(variables)
    return traverse_util.unflatten_dict(
        {path: leaf for path, leaf in flat.items() if type(leaf) is not tuple}
    )


def _assert_direct_call(runner, build, variables, flags, expected):
    variables = without_sown(variables)
    collections = [name for name in variables if name != "params"]

    def apply(variables, *inputs):
        model = build(variables, inputs)
        outputs = nnx.jit(lambda model, *inputs: model(*inputs, **flags))(model, *inputs)
        after = without_sown(to_linen_variables(model))
        assert jax.tree.structure(after) == jax.tree.structure(variables)
        return outputs, {name: after[name] for name in collections}

    state = {name: expected["state"][name] for name in collections}
    runner.assert_same(runner.observe(apply, variables), expected | {"state": state})


def _assert_fresh_noise(runner, build, variables, flags):
    """A model with streams of its own cannot draw Linen's numbers, but must draw new ones for each call."""

    def call_twice(variables, x):
        model = build(variables, runner.inputs(x))
        call = nnx.jit(lambda model, *inputs: model(*inputs, **flags))
        return [call(model, *runner.inputs(x)) for _ in range(2)]

    assert differ(*runner.evaluate(call_twice, variables, runner.x))


def _on_one_line(code):
    code = re.sub(r"([(\[{])\n\s*", r"\1", code)
    return re.sub(r"\s+", " ", re.sub(r",?\n\s*([)\]}])", r"\1", code))


def check(case):
    """Assert all that the case states, and all that must hold of any conversion."""
    result = converted(case.program)
    text = "\n".join(result.files.values())
    print(text, *result.reasons, sep="\n")  # pytest shows this on a failure

    if result.files == case.program:
        assert_valid(case)
    else:
        assert_computes_the_same(case, result)
        assert converted(result.files).files == result.files, "a second run changes the code"
    for comment in re.findall(r"(?m)(?:^| )(# .*)", "\n".join(case.program.values())):
        assert text.count(comment) == 1

    assert result.classes
    assert {
        name: outcome for name, outcome in result.outcomes.items() if outcome != "native"
    } == case.outcomes
    assert {reason.code for reason in result.reasons} == set(case.reasons)
    by_example = {name for name, report in result.classes.items() if report.construction == "example"}
    assert not case.by_example or by_example == set(case.by_example)
    assert {note.code for report in result.classes.values() for note in report.notes} >= set(case.notes)
    assert [code for code in case.shows if _on_one_line(code) not in _on_one_line(text)] == []
    assert [code for code in case.hides if code in text] == []
    return result
