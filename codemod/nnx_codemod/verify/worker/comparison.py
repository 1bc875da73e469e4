"""All the checks of one class, case by case."""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from nnx_codemod.verify.cases import Case
from nnx_codemod.verify.results import Failure, MeshRun
from nnx_codemod.verify.worker import draws, keys, placement
from nnx_codemod.verify.worker.converted import Converted
from nnx_codemod.verify.worker.devices import Devices
from nnx_codemod.verify.worker.divergence import first_divergence
from nnx_codemod.verify.worker.draws import Point
from nnx_codemod.verify.worker.errors import explain
from nnx_codemod.verify.worker.initial import check_initial
from nnx_codemod.verify.worker.numerics import Mismatch, Results, check_values, distance, is_sound
from nnx_codemod.verify.worker.original import Original
from nnx_codemod.verify.worker.program import Placement, Program
from nnx_codemod.verify.worker.selection import select
from nnx_codemod.verify.worker.worlds import Unusable, Version

#: Factors for weights and inputs. Small values bring out an epsilon, and large ones a clip or a cap.
SCALES = ((1 / 128, 1 / 128), (2, 16))
STEPS = 2
#: The most that the compiled cost may grow: a factor, and an allowance that matters only to tiny models.
FLOPS_LIMIT = (1.1, 20_000)
MEMORY_LIMIT = (1.25, 2**17)
#: Weights and gradients of both versions, several draws of them, and copies in float64.
_COPIES = 16


@dataclass
class Report:
    cases: list[str] = field(default_factory=list)
    failure: Failure | None = None
    notes: list[str] = field(default_factory=list)
    error: float = 0.0
    mesh_runs: list[MeshRun] = field(default_factory=list)
    ran: list[tuple[str, str]] = field(default_factory=list)
    reached: list[tuple[str, int]] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)


class _Raised(Mismatch):
    """The converted code raised an exception."""


def compare_class(before: Version, after: Version, cases: Sequence[Case], devices: Devices) -> Report:
    report = Report()
    doubts: list[Failure] = []
    done: set[object] = set()
    for original in select(before, cases, report.notes):
        case = original.case
        report.ran = sorted({*report.ran, *original.ran})
        after.reached.clear()
        comparison = _Comparison(original, after, devices, report)
        try:
            comparison.run(done)
        except Unusable as why:
            if not (case.inner or original.frozen):
                report.notes.append(f"{why}, in {case.describe()}")
        except Mismatch as mismatch:
            failure = comparison.describe(mismatch)
            # A made-up input may break what the conversion rightly assumed, such as a rank. That is loud.
            if not (isinstance(mismatch, _Raised) and case.origin == "guess"):
                report.failure = failure
                break
            doubts.append(failure)
        else:
            report.cases.append(case.describe() + " with no mutable collection" * original.frozen)
            report.reached = sorted({*report.reached, *after.reached})
    if doubts and not report.cases:
        report.failure = report.failure or doubts[0]
    elif doubts:
        report.notes += [f"only the original accepts the made-up {d.case}: {d.message}" for d in doubts]
    report.imported = sorted(
        {f for case in cases for f in after.world(case.file, case.import_paths).imported}
    )
    return report


class _Comparison:
    """Raises `Mismatch` for what the converted class does wrong, and `Unusable` for what the original does."""

    def __init__(self, original: Original, after: Version, devices: Devices, report: Report) -> None:
        self.original = original
        self.after = after
        self.devices = devices
        self.report = report
        self.differentiate = True
        #: The converted class and the point under comparison, for finding where a difference starts.
        self._scene: tuple[Converted, Point] | None = None

    def run(self, done: set[object]) -> None:
        """`done` holds what the class's earlier cases have covered."""
        original = self.original
        with self._in_original():
            try:
                expected = self._compile(original, None)
            except Unusable:
                raise
            except Exception:
                self.differentiate = False
                expected = self._compile(original, None)
                self.report.notes.append(f"the original {original.case.method} has no gradients to compare")
            initial = functools.cache(original.initial)
            point = self._sound_point(original, initial(None), expected)
        with self._in_converted():
            converted = Converted(original, self.after)
            self._scene = (converted, point)
            actual = self._compile(converted, None)
            self._compare(converted, expected, actual, point, SCALES)
            self._scene = None
            if (setting := repr((original.case.fields, original.shapes))) not in done:
                done.add(setting)
                check_initial(initial, functools.cache(converted.initial), original.rewritten)
            placement.check_annotations(original.annotations, converted.annotations(), original.shapes)
            if original.is_random:
                self._check_fresh_keys(converted, point)
        if self.devices.axes != () and not original.frozen and original.operations not in done:
            try:
                self._on_mesh(converted)
                done.add(original.operations)
            except Unusable as why:
                self.report.notes.append(f"not run on the mesh: {why}")
            except Mismatch as mismatch:
                mismatch.check += " on the mesh"
                raise

    def describe(self, mismatch: Mismatch) -> Failure:
        message = str(mismatch)
        # A variable's path is its collection, its module's path, its name and perhaps an index.
        variable = re.sub(r"(/\d+)+$", "", mismatch.path).split("/")
        submodule = "" if mismatch.check.startswith("outputs") else "/".join(variable[1:-1])
        if self._scene and mismatch.check == "outputs":
            with contextlib.suppress(Exception):
                if found := first_divergence(*self._scene):
                    submodule, message = found[0], f"{message}; {found[1]}"
        return Failure(mismatch.check, message, self.original.case.describe(), submodule)

    def _compile(self, side: Original | Converted, where: Placement | None) -> Program:
        original = side if isinstance(side, Original) else side.original
        arrays = _COPIES * _bytes(original.shapes, original.inputs)
        self.devices.check_room(arrays)
        program = Program(side, Point(original.shapes, original.inputs), where, self.differentiate)
        self.devices.check_room(arrays + 2 * (program.temporary_bytes or 0))
        return program

    def _sound_point(self, original: Original, initial: dict[str, Any], expected: Program) -> Point:
        for caution in draws.CAUTIONS:
            point = draws.draw(original.case, initial, caution)
            if is_sound(expected(point)):
                return point
        raise Unusable("the original gives NaN for every input that was tried")

    def _compare(
        self, converted: Converted, expected: Program, actual: Program, start: Point, scales: Sequence[Any]
    ) -> None:
        precision = converted.original.precision

        def at(
            point: Point, converted_point: Point, when: str, is_large: bool = False
        ) -> tuple[Results, Results]:
            with self._in_original():
                want = expected(point)
            if not is_sound(want):
                raise Unusable("the original gives NaN")
            self._scene = (converted, point)
            got = actual(converted_point)
            try:
                error = check_values(
                    want,
                    got,
                    precision,
                    lambda: [expected(point.jittered(precision.rounding, s)) for s in range(4)],
                    is_saturated=is_large,
                )
            except Mismatch as mismatch:
                raise Mismatch(mismatch.check, f"{mismatch}{when}", mismatch.path) from None
            self.report.error = max(self.report.error, error)
            return want, got

        points = (start, start)
        results = at(*points, "")
        with contextlib.suppress(Unusable):
            for step in range(1, STEPS + 1):
                points = (points[0].stepped(results[0]), points[1].stepped(results[1]))
                results = at(*points, f" after optimizer step {step}")
        for weights, inputs in scales:
            with contextlib.suppress(Unusable):
                point = start.scaled(weights, inputs)
                at(point, point, f" with {'small' if inputs < 1 else 'large'} weights and inputs", inputs > 1)

    def _check_fresh_keys(self, converted: Converted, point: Point) -> None:
        """Pinned keys would hide a mask that never changes, or that two layers share."""
        with keys.sampled_keys() as drawn:
            first, second = converted.call_twice(point)
        repeats = len(drawn) - len(set(drawn))
        varies = any(distance(first[path], second[path]) for path in first)
        if varies and not repeats:
            return
        original = self.original
        with self._in_original(), original.running(), keys.sampled_keys() as expected:
            call = jax.jit(lambda seed: original.call(point.variables, point.inputs, seed)["outputs"])
            first, second = call(0), call(1)
        if repeats > len(expected) - len(set(expected)):
            raise Mismatch("randomness", f"{repeats} of the {len(drawn)} samples of two calls reuse a key")
        # A few tiny masks may be equal by chance, but then their keys differ.
        if not varies and not drawn and any(distance(first[path], second[path]) for path in first):
            raise Mismatch("randomness", "two calls give the same outputs, and the original's differ")

    def _on_mesh(self, converted: Converted) -> None:
        with self._in_original():
            mesh = self.devices.mesh(placement.needed_axes(self.original))
            original, inputs = placement.with_split_batch(self.original, mesh)
        with self._in_converted():
            if original is not self.original:
                converted = Converted(original, self.after)
            where = Placement(mesh, placement.weight_specs(converted, mesh), inputs)
        with self._in_original():
            expected = self._compile(original, where)
            point = self._sound_point(original, original.initial(), expected)
        with self._in_converted():
            actual = self._compile(converted, where)
            self._compare(converted, expected, actual, point, ())
        self._scene = None
        self.report.mesh_runs.append(
            MeshRun(
                ",".join(f"{axis}={size}" for axis, size in mesh.shape.items()),
                sum(map(any, (*where.variables.values(), *where.inputs))),
                _cost_ratio("flops", expected.flops, actual.flops, *FLOPS_LIMIT),
                _cost_ratio("memory", expected.temporary_bytes, actual.temporary_bytes, *MEMORY_LIMIT),
            )
        )

    @contextlib.contextmanager
    def _in_original(self) -> Iterator[None]:
        try:
            yield
        except (Mismatch, Unusable):
            raise
        except Exception as error:
            raise Unusable(f"the original raises {explain(error, self.original.world.version)}") from error

    @contextlib.contextmanager
    def _in_converted(self) -> Iterator[None]:
        try:
            yield
        except (Mismatch, Unusable):
            raise
        except (Exception, SystemExit) as error:
            raise _Raised("run", explain(error, self.after)) from error


def _bytes(*trees: Any) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(trees))


def _cost_ratio(
    name: str, was: float | None, now: float | None, factor: float, allowance: int
) -> float | None:
    if was is None or now is None:
        return None
    if now > was * factor + allowance:
        raise Mismatch(name, f"the compiled step needs {now:.4g}, and needed {was:.4g}")
    return now / was if was > 0 else None
