"""Chooses the cases of a class that are worth compiling, and adds the ones that nobody recorded."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnx_codemod.verify.cases import Case, merge
from nnx_codemod.verify.worker import guess
from nnx_codemod.verify.worker.errors import explain
from nnx_codemod.verify.worker.original import Original
from nnx_codemod.verify.worker.worlds import Unusable, Version

MAX_TRACED = 24
MAX_COMPARED = 8


def select(version: Version, cases: Sequence[Case], notes: list[str]) -> list[Original]:
    """One case for each method, mode and sequence of operations, and one more of another size."""
    chosen: dict[object, Original] = {}
    other_size: list[Original] = []
    seen: set[str] = set()
    refused: dict[str, str] = {}
    cases = _varied_first(cases)

    def consider(original: Original) -> None:
        kind = (original.case.method, _flags(original.case), original.operations, original.precision)
        known = chosen.setdefault(kind, original)
        if not original.frozen and not other_size and known.weight_shapes != original.weight_shapes:
            other_size.append(original)

    for case in cases[:MAX_TRACED]:
        if case.identity in seen:
            continue
        try:
            original = accepted(version, case, cases)
        except Exception as error:
            if not case.inner:
                why = (
                    str(error)
                    if isinstance(error, Unusable)
                    else f"the original raises {explain(error, version)}"
                )
                refused[case.identity] = f"{why}, in {case.describe()}"
            continue
        for variant in [original, *_other_mode(version, original, cases)]:
            if variant.case.identity not in seen:
                seen.add(variant.case.identity)
                consider(variant)
                if variant.asking:
                    with contextlib.suppress(Exception):
                        consider(Original(variant.world, variant.case, variant.builders, frozen=True))
    # A call that only `init` accepts, such as the one that sizes a cache, has served its purpose.
    builders = {call.identity for original in chosen.values() for call in original.builders}
    notes += [note for identity, note in refused.items() if identity not in builders]
    if chosen:
        first = next(iter(chosen.values()))
        for candidates in guess.other_methods(first, {case.method for case in cases}):
            for case in candidates:
                with contextlib.suppress(Exception):
                    consider(Original(first.world, case, [*first.builders, case]))
                    break
    # The first case of every method comes before the second of any.
    kept = [*chosen.values(), *other_size]
    ranks = [sum(o.case.method == original.case.method for o in kept[:i]) for i, original in enumerate(kept)]
    kept = [original for _, original in sorted(zip(ranks, kept), key=lambda pair: pair[0])]
    limit = max(MAX_COMPARED, ranks.count(0))
    if left := len(kept[limit:]) + len(cases[MAX_TRACED:]):
        notes.append(f"{left} further cases were not compared")
    return kept[:limit]


def accepted(version: Version, case: Case, siblings: Sequence[Case]) -> Original:
    """With variables for the class's other methods too, where they fit together, since NNX builds them all."""
    world = version.world(case.file, case.import_paths)
    original = Original(world, case, [case])
    alike = [other for other in siblings if _setting(other) == _setting(case)]
    if any(path.startswith("cache/") for path in original.shapes):
        # A cache is made for the whole sequence, and then filled step by step.
        longest = max((other for other in alike if other.method == case.method), key=_size, default=case)
        with contextlib.suppress(Exception):
            original = Original(world, case, [longest])
    for other in alike:
        if all(other.method != builder.method for builder in original.builders):
            with contextlib.suppress(Exception):
                original = Original(world, case, [*original.builders, other])
    return original


def _other_mode(version: Version, original: Original, siblings: Sequence[Case]) -> Iterator[Original]:
    """The case in evaluation mode if it was seen in training mode, and the reverse."""
    case = original.case
    parameters = inspect.signature(getattr(original.cls, case.method)).parameters.values()
    arguments = {parameter.name: parameter.default for parameter in parameters} | case.arguments
    fields = {
        field.name: getattr(original.module, field.name) for field in dataclasses.fields(original.module)
    }

    def flipped(values: dict[str, object]) -> dict[str, bool]:
        return {name: not v for name, v in values.items() if isinstance(v, bool) and guess.is_mode(name)}

    flags = flipped(arguments)
    other = replace(
        case,
        fields=case.fields | flipped(fields),
        args=[flags.pop(name, value) for name, value in zip(case.parameters, case.args)]
        + case.args[len(case.parameters) :],
        kwargs=case.kwargs | flags,
    )
    if other != case:
        with contextlib.suppress(Exception):
            yield accepted(version, other, [other, *siblings])


def _varied_first(cases: Sequence[Case]) -> list[Case]:
    cases = sorted(merge(cases), key=lambda case: (case.inner, _size(case), case.identity))
    kinds = [(case.method, _flags(case)) for case in cases]
    return [
        case for _, case in sorted(enumerate(cases), key=lambda pair: kinds[: pair[0]].count(kinds[pair[0]]))
    ]


def _flags(case: Case) -> str:
    values = case.fields | case.arguments
    return json.dumps(
        {n: v for n, v in values.items() if isinstance(v, bool) and guess.is_mode(n)}, sort_keys=True
    )


def _setting(case: Case) -> tuple[object, ...]:
    return case.fields, case.enclosing, case.import_paths


def _size(case: Case) -> int:
    return sum(math.prod(array["shape"]) for array in case.arrays)
