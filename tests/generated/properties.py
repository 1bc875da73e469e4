"""Converts a generated program and checks what must hold of every conversion."""

import contextlib
import gc
import importlib
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.errors import InvalidRngError
from flax.traverse_util import flatten_dict

from nnx_codemod.pipeline.convert import Options, convert
from nnx_codemod.project.disk import DiskSources
from tests.generated.on_numpy import on_numpy
from tests.generated.render import render

TOLERANCE = 1e-3
#: Relative. Two results that are all but equal may round to neighbouring values.
BFLOAT16_STEP = 2**-7


class Fault(Exception):
    """`symptom` is the same for faults that probably have one cause."""

    def __init__(self, symptom, details=""):
        super().__init__(f"{symptom}\n{details}")
        self.symptom = symptom


class InvalidProgram(Exception):
    """Linen itself refuses the program."""


@dataclass
class Result:
    before: dict[str, str]
    after: dict[str, str] = field(default_factory=dict)
    outcomes: Counter = field(default_factory=Counter)
    constructions: Counter = field(default_factory=Counter)
    reasons: Counter = field(default_factory=Counter)
    fault: Fault | None = None
    invalid: InvalidProgram | None = None


def _general(message):
    """A message without the names and numbers of one program."""
    return re.sub(r"'[^']*'|\"[^\"]*\"|`[^`]*`|\([^()]*\)|\d+", "_", message.strip().partition("\n")[0])[:90]


@contextlib.contextmanager
def _stage(name):
    try:
        yield
    except (Fault, InvalidProgram):
        raise
    except Exception as error:
        details = "".join(traceback.format_exception(error, limit=-6))
        raise Fault(f"{name}: {type(error).__name__}: {_general(str(error))}", details) from error


@contextlib.contextmanager
def _folder(files):
    with tempfile.TemporaryDirectory() as name:
        for file, text in files.items():
            Path(name, file).write_bytes(text.encode())
        yield Path(name).resolve()


def _convert(files):
    with _folder(files) as folder:
        sources = DiskSources(folder, root=folder)
        conversion = convert(sources, Options())
        changed = {change.path.name: change.after.decode() for change in sources.changes(conversion.texts)}
    if conversion.errors:
        raise Fault("file error", conversion.errors[0].message)
    for reason in (reason for report in conversion.classes for reason in report.reasons):
        if reason.code == "internal-error":
            raise Fault(f"internal-error: {_general(reason.message)[:36]}", reason.message)
    return files | changed, conversion.classes


@contextlib.contextmanager
def imported(files):
    with _folder(files) as folder:
        sys.path.insert(0, str(folder))
        try:
            yield importlib.import_module("program")
        finally:
            sys.path.remove(str(folder))
            for file in files:
                sys.modules.pop(Path(file).stem, None)


def _randomised(variables, inputs):
    """Every weight moved, so that zeros and ones hide nothing. Variances stay positive."""
    generator = np.random.default_rng(1)

    def moved(path, x):
        dtype = jnp.bfloat16 if inputs.casts_weights and path[0].key == "params" else x.dtype
        return np.asarray(x + generator.uniform(-0.3, 0.3, np.shape(x))).astype(dtype)

    return jax.tree.map_with_path(moved, variables)


def _init(program, inputs):
    """The variables, and their paths in the order of the dicts, which leaving a trace would sort."""
    order = []

    def init(key, x, keywords):
        variables = program.init(key, x, **keywords)
        order.extend(flatten_dict(variables))
        return variables

    return on_numpy(init, jax.random.key(0), *inputs.arrays(for_init=True), rounds=False), order


def _train(program, variables, inputs):
    def step(variables, x, keywords):
        def forward(params, x):
            return program.run({**variables, "params": params}, x, True, jax.random.key(2), **keywords)

        output, backward, state = jax.vjp(forward, variables.get("params", {}), x, has_aux=True)
        cotangent = np.random.default_rng(3).normal(size=output.shape).astype(output.dtype)
        return {"training output": output, "state": state, "gradients": backward(cotangent)}

    return on_numpy(step, variables, *inputs.arrays(resized=inputs.resized), rounds=False)


def _evaluate(program, variables, inputs):
    def evaluate(variables, x, keywords):
        key = jax.random.key(2) if inputs.always_draws else None
        return program.run(variables, x, False, key, **keywords)[0]

    return on_numpy(evaluate, variables, *inputs.arrays(), rounds=False)


def _call_directly(program, variables, inputs):
    """The NNX model as its users will call it, with no adapter around it."""

    def call(variables, x, keywords):
        model = nnx.clone(program.model.to_nnx(variables, x, True, **keywords))
        # Twice, as the first call may use up or change what the constructor made.
        return [model(x, False, **keywords) for _ in range(2)]

    return on_numpy(call, variables, *inputs.arrays(), rounds=False)


def _compare(what, expected, actual, *, values=True):
    want, got = (
        {jax.tree_util.keystr(p): np.asarray(x) for p, x in jax.tree.leaves_with_path(t)}
        for t in (expected, actual)
    )
    layouts = [{path: (x.shape, str(x.dtype)) for path, x in leaves.items()} for leaves in (want, got)]
    if layouts[0] != layouts[1]:
        raise Fault(f"{what}: another tree", f"expected {layouts[0]}\ngot {layouts[1]}")
    if not values:
        return
    steps = {path: BFLOAT16_STEP if x.dtype == jnp.bfloat16 else 0 for path, x in want.items()}
    want, got = ({path: x.astype(float) for path, x in leaves.items()} for leaves in (want, got))
    scale = max([1.0, *(np.abs(x).max(initial=0) for x in want.values())])
    for path, value in want.items():
        if not np.allclose(got[path], value, rtol=steps[path], atol=TOLERANCE * scale):
            raise Fault(
                f"{what}: other values", f"{path} is off by {np.abs(got[path] - value).max()} in {scale}"
            )


def _observe_original(files, inputs):
    try:
        with imported(files) as program:
            initial, order = _init(program, inputs)
            variables = _randomised(initial, inputs)
            try:
                trained = _train(program, variables, inputs)
            except Exception:  # its weights may fit only one length
                inputs = replace(inputs, resized=None)
                trained = _train(program, variables, inputs)
            try:
                output = _evaluate(program, variables, inputs)
            except InvalidRngError:
                inputs = replace(inputs, always_draws=True)
                output = _evaluate(program, variables, inputs)
            expected = {"init": initial, **trained, "output": output}
    except Exception as error:
        raise InvalidProgram(f"{type(error).__name__}: {_general(str(error))}") from error
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected)):
        raise InvalidProgram("it overflows")
    return inputs, variables, expected, order


def compare_runs(before, after, inputs):
    with jax.enable_x64(inputs.precision == "float64"):
        _compare_with(after, *_observe_original(before, inputs))


def _compare_with(after, inputs, variables, expected, expected_order):
    with _stage("import"), warnings.catch_warnings(), imported(after) as program:
        warnings.simplefilter("error", DeprecationWarning)
        with _stage("init"):
            initial, order = _init(program, inputs)
            _compare("init", expected["init"], initial)
        with _stage("apply"):
            _compare("output", expected["output"], _evaluate(program, variables, inputs))
            actual = _train(program, variables, inputs)
            for what in ("training output", "state", "gradients"):
                _compare(what, expected[what], actual[what])
        if "nnx_class" in vars(type(program.model)):  # not a Linen subclass of a converted class
            with _stage("direct call"):
                outputs = _call_directly(program, variables, inputs)
                # `nnx.Rngs` gives other numbers than Linen's keys.
                _compare("direct call", [expected["output"]] * 2, outputs, values=not inputs.always_draws)
    # Last, so that it hides no worse fault.
    if order != expected_order:
        raise Fault("init: another order", f"expected {expected_order}\ngot {order}")


def clear_caches():
    jax.clear_caches()
    gc.collect()


def check(program, *, run=True):
    """Convert a program. With `run`, also run both versions, which takes most of the time."""
    source = render(program)
    result = Result(source.files)
    try:
        with _stage("convert"):
            result.after, reports = _convert(source.files)
        result.outcomes.update(str(report.outcome) for report in reports)
        forms = (getattr(report, "construction", None) for report in reports)
        result.constructions.update(str(form) for form in forms if form)
        result.reasons.update(reason.code for report in reports for reason in report.reasons)
        if len(reports) != source.class_count:
            raise Fault("a class is missing from the report")
        for text in source.kept:
            if not any(text in after for after in result.after.values()):
                raise Fault("a comment is lost" if text.startswith("#") else "other code changed", text)
        with _stage("second run"):
            if _convert(result.after)[0] != result.after:
                raise Fault("a second run changes the code")
        if run and result.after != result.before:
            compare_runs(result.before, result.after, source.inputs)
    except Fault as fault:
        result.fault = fault
    except InvalidProgram as invalid:
        result.invalid = invalid
    return result
