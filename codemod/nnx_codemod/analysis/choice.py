"""Chooses the constructor's form: from sizes where every size is proved, and otherwise by example."""

from __future__ import annotations

import math
from typing import Any

from nnx_codemod.analysis import eligibility, example_checks, layer_subclasses
from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.converted import summarise_linen
from nnx_codemod.analysis.factories import Refused
from nnx_codemod.analysis.factory_code import check_factories
from nnx_codemod.analysis.interpreter.extended_layers import check_subclass
from nnx_codemod.analysis.interpreter.run import interpret
from nnx_codemod.analysis.interpreter.state import Context
from nnx_codemod.analysis.lift_checks import check_lifted_code
from nnx_codemod.analysis.plan import ClassPlan, ConstructorPlan, MethodPlan, Requests
from nnx_codemod.analysis.problems import Unsupported
from nnx_codemod.analysis.staging import Staged, split
from nnx_codemod.analysis.stored_functions import as_methods
from nnx_codemod.analysis.summary import Summary
from nnx_codemod.report.model import Construction

#: The reasons for a fallback that a dry run may remove.
_WANT_AN_EXAMPLE = frozenset(
    "unknown-size wrapped-holder wrapped-and-inspected branch-on-unknown not-build-time data-dependent-init "
    "call-time-argument call-time-name call-time-loop late-variable automatic-names never-called".split()
)
_WANT_A_PROBE = ("unknown-size", "wrapped-holder", "branch-on-unknown", "wrapped-and-inspected")
#: With more calls of `eval_shape` than this, a dry run reads better.
_MOST_PROBES = 2


def plan_class(cls: ModuleClass, context: Context) -> ClassPlan:
    """Raises `Unsupported` if the class has to stay Linen, and `Refused` if it should be tried again."""
    eligibility.check(cls)
    if base := layer_subclasses.base_rule(cls):
        layer_subclasses.check(cls, base, context.flows)
    try:
        staged = _best(cls, context)
    except Unsupported:
        if fields := context.factory_fields(cls):
            raise Refused(frozenset(fields)) from None
        raise
    if base:
        check_subclass(staged.m, base)
    check_lifted_code(staged)
    check_factories(staged.m, ((site, [use for _, use in pairs]) for site, pairs in staged.sites.items()))
    return _frozen(staged)


def _frozen(staged: Staged) -> ClassPlan:
    m, found = staged.m, staged.m.found
    constructor = ConstructorPlan(
        program=m.program,
        dependencies=staged.dependencies,
        live=frozenset(staged.live),
        homes=m.homes,
        sizes=staged.sizes,
        defaults=staged.defaults,
        attributes=m.attributes,
        stored_functions=as_methods(staged),
        captured=tuple(found.captured),
        integral=frozenset(found.integral),
        uses_eval_shape=bool(staged.probes),
    )
    methods = MethodPlan(
        entries=len(m.results),
        rewrites=found.rewrites,
        call_edits=staged.call_edits,
        custom_gradients=found.custom_gradients,
        layer_fields=tuple(found.layer_fields),
        weight_reads=found.weight_reads,
        dropped=found.dropped,
        builders=found.builders,
        effectful_calls=frozenset(found.effectful_calls),
        changes=found.changes,
        calls=frozenset(found.calls),
        calls_of=found.calls_of,
        callees=found.callees,
        tested_variables=frozenset(found.tested_variables),
        helpers=frozenset(staged.helpers),
    )
    return ClassPlan(
        cls=m.cls,
        flows=m.flows,
        construction=Construction.EXAMPLE if m.by_example else Construction.SIZES,
        summary=staged.summary,
        sites=staged.sites,
        sightings=tuple(found.sites),
        wrapped=tuple(staged.wrapped),
        members=tuple(found.members),
        shared_fields=tuple(found.shared_fields),
        calls_fields=bool(found.field_calls),
        lifts_fields=bool(found.runs_transforms and staged.summary.module_fields),
        constructor=constructor,
        methods=methods,
        requests=Requests(frozenset(found.wanted_call_fields), frozenset(found.short_of_axes)),
        notes=tuple(staged.notes),
    )


def _attempt(cls: ModuleClass, context: Context, **options: Any) -> Staged | Unsupported:
    try:
        return split(interpret(cls, context, **options))
    except Unsupported as problem:
        return problem


def _reasons(result: Staged | Unsupported) -> set[str]:
    if isinstance(result, Unsupported):
        return {result.reason.code}
    return {site.lazy.code for site in result.wrapped if site.lazy}


def _cost(result: Staged | Unsupported) -> float:
    """A write that `init` made and the constructor does not counts for less than any wrapped layer."""
    if isinstance(result, Unsupported):
        return math.inf
    return len(result.wrapped) + 0.5 * bool(result.lost_writes)


def _best(cls: ModuleClass, context: Context) -> Staged:
    plain = sized = _attempt(cls, context)
    if not _reasons(plain).isdisjoint(_WANT_A_PROBE):
        sized = _with_probes(cls, context, plain)
    is_proved = isinstance(sized, Staged) and not sized.lost_writes
    if isinstance(sized, Staged) and sized.m.probing:
        is_proved &= sized.probes <= _MOST_PROBES
    if example_checks.takes_examples(cls) and not (
        is_proved and _WANT_AN_EXAMPLE.isdisjoint(_reasons(sized))
    ):
        example = _attempt(cls, context, by_example=True)
        is_as_good = _cost(example) < _cost(sized) or (_cost(example) == _cost(sized) and not is_proved)
        if isinstance(example, Staged) and is_as_good:
            known = plain.summary if isinstance(plain, Staged) else summarise_linen(cls, context)
            _take_results(example.summary, known)
            if isinstance(plain, Staged):
                example.m.found.short_of_axes |= plain.m.found.short_of_axes
                example.summary.pooled_inputs = plain.summary.pooled_inputs
            return example
    if isinstance(sized, Unsupported):
        raise sized
    return sized


def _with_probes(cls: ModuleClass, context: Context, plain: Staged | Unsupported) -> Staged | Unsupported:
    probed = _attempt(cls, context, probing=True)
    if isinstance(plain, Unsupported):
        # A child's width may have been read from an attribute, which it lacks once it is wrapped.
        other = probed if isinstance(probed, Staged) else _attempt(cls, context, reads_exports=False)
        return other if isinstance(other, Staged) else plain
    return probed if _cost(probed) < _cost(plain) else plain


def _take_results(summary: Summary, known: Summary | None) -> None:
    """What arithmetic shows of the methods' results, with no attribute of the class to read it from."""
    if known:
        summary.methods = summary.methods | known.methods
        for outlet in known.outlets:
            outlet.inner = None
