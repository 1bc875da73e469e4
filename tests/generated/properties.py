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
from dataclasses import dataclass, field
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from nnx_codemod.convert import Options, convert
from nnx_codemod.project.disk import DiskSources
from tests.generated.on_numpy import on_numpy
from tests.generated.render import render

EXAMPLE = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
TOLERANCE = 1e-3


class Fault(Exception):
    """`kind` is the same for faults that probably have one cause."""

    def __init__(self, kind, details=""):
        super().__init__(f"{kind}\n{details}")
        self.kind = kind


class InvalidProgram(Exception):
    """Linen itself refuses the program."""


@dataclass
class Result:
    before: dict[str, str]
    after: dict[str, str] = field(default_factory=dict)
    outcomes: Counter = field(default_factory=Counter)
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


def _randomised(variables):
    """Every weight moved, so that zeros and ones hide nothing. Variances stay positive."""
    generator = np.random.default_rng(1)
    return jax.tree.map(lambda x: (x + generator.uniform(-0.3, 0.3, np.shape(x))).astype(x.dtype), variables)


def _init(program):
    return on_numpy(program.init, jax.random.key(0), EXAMPLE)


def _train(program, variables):
    def step(variables, x):
        def forward(params, x):
            return program.run({**variables, "params": params}, x, True, jax.random.key(2))

        output, backward, state = jax.vjp(forward, variables.get("params", {}), x, has_aux=True)
        cotangent = np.random.default_rng(3).normal(size=output.shape).astype(output.dtype)
        return {"training output": output, "state": state, "gradients": backward(cotangent)}

    return on_numpy(step, variables, EXAMPLE)


def _evaluate(program, variables):
    return on_numpy(lambda v, x: program.run(v, x, False, jax.random.key(2))[0], variables, EXAMPLE)


def _call_directly(program, variables):
    """The NNX model as its users will call it, with no adapter around it."""
    return on_numpy(lambda v, x: nnx.clone(program.model.to_nnx(v, x, True))(x, False), variables, EXAMPLE)


def _compare(what, expected, actual):
    want, got = (
        {jax.tree_util.keystr(p): np.asarray(x) for p, x in jax.tree.leaves_with_path(t)}
        for t in (expected, actual)
    )
    layouts = [{path: (x.shape, str(x.dtype)) for path, x in leaves.items()} for leaves in (want, got)]
    if layouts[0] != layouts[1]:
        raise Fault(f"{what}: another tree", f"expected {layouts[0]}\ngot {layouts[1]}")
    scale = max([1.0, *(np.abs(x).max(initial=0) for x in want.values())])
    for path, value in want.items():
        if not np.allclose(got[path], value, rtol=0, atol=TOLERANCE * scale):
            raise Fault(
                f"{what}: other values", f"{path} is off by {np.abs(got[path] - value).max()} in {scale}"
            )


def _observe_original(files):
    try:
        with imported(files) as program:
            initial = _init(program)
            variables = _randomised(initial)
            expected = {
                "init": initial,
                **_train(program, variables),
                "output": _evaluate(program, variables),
            }
    except Exception as error:
        raise InvalidProgram(f"{type(error).__name__}: {_general(str(error))}") from error
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(expected)):
        raise InvalidProgram("it overflows")
    return variables, expected


def compare_runs(before, after):
    variables, expected = _observe_original(before)
    with _stage("import"), warnings.catch_warnings(), imported(after) as program:
        warnings.simplefilter("error", DeprecationWarning)
        with _stage("init"):
            _compare("init", expected["init"], _init(program))
        with _stage("apply"):
            _compare("output", expected["output"], _evaluate(program, variables))
            actual = _train(program, variables)
            for what in ("training output", "state", "gradients"):
                _compare(what, expected[what], actual[what])
        if "nnx_class" in vars(type(program.model)):  # not a Linen subclass of a converted class
            with _stage("direct call"):
                _compare("direct call", expected["output"], _call_directly(program, variables))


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
            compare_runs(result.before, result.after)
    except Fault as fault:
        result.fault = fault
    except InvalidProgram as invalid:
        result.invalid = invalid
    return result
