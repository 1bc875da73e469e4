"""Splits one class into what `__init__` does and what its methods do."""

from __future__ import annotations

import ast
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nnx_codemod.analysis import (
    call_edits,
    eligibility,
    layer_subclasses,
    linen_order,
    site_code,
    variable_code,
    wrapped_code,
)
from nnx_codemod.analysis.availability import is_unknown
from nnx_codemod.analysis.call_edits import CallEdit
from nnx_codemod.analysis.classes import FieldSpec, ModuleClass
from nnx_codemod.analysis.dependencies import Dependencies
from nnx_codemod.analysis.factories import Refused
from nnx_codemod.analysis.factory_code import check_factories, native_factory
from nnx_codemod.analysis.frozen_fields import freeze_inner_lists
from nnx_codemod.analysis.interpreter import names
from nnx_codemod.analysis.interpreter.extended_layers import check_subclass, rule_of_subclass
from nnx_codemod.analysis.interpreter.run import Interpreter, interpret
from nnx_codemod.analysis.interpreter.state import Context
from nnx_codemod.analysis.lift_checks import check_lifted_code
from nnx_codemod.analysis.lifted_children import stack_given_layers, wrap_jitted_children
from nnx_codemod.analysis.loop_names import name_by_iteration
from nnx_codemod.analysis.mixed_calls import common_edit
from nnx_codemod.analysis.problems import Unsupported, reason
from nnx_codemod.analysis.program import Step
from nnx_codemod.analysis.property_staging import detach_properties
from nnx_codemod.analysis.schedule import Cycle, schedule
from nnx_codemod.analysis.site import Site, Use
from nnx_codemod.analysis.size_arguments import SizeArguments, input_facts
from nnx_codemod.analysis.sizing import choose_sizes, is_unused, size_at_first_call
from nnx_codemod.analysis.summarise import summarise
from nnx_codemod.analysis.summary import Summary
from nnx_codemod.analysis.symbols import NONE, Library, Op, Sym, call, resolved
from nnx_codemod.project.file import File
from nnx_codemod.report.model import Reason
from nnx_codemod.rules.layers.rule import NoTwin

_EVAL_SHAPES = (Library("jax.eval_shape"), Library("flax.nnx.eval_shape"))


@dataclass(eq=False)
class Staged:
    m: Interpreter
    #: Each construction once, with the calls of it from all methods.
    sites: dict[Site, list[tuple[Site, Use]]]
    dependencies: Dependencies = field(init=False)
    live: set[Step] = field(init=False)
    sizes: SizeArguments = field(init=False)
    summary: Summary = field(init=False)
    call_edits: dict[ast.Call, tuple[CallEdit, File]] = field(default_factory=dict)
    #: The default of each field that has one.
    defaults: dict[str, Sym] = field(default_factory=dict)

    @property
    def cls(self) -> ModuleClass:
        return self.m.cls

    @property
    def wrapped(self) -> list[Site]:
        return [site for site in self.sites if site.lazy and not site.is_dead and not site.is_absorbed]

    @property
    def helpers(self) -> set[ast.AST]:
        """The functions outside the class that build layers and call them."""
        frames = (frame for site in self.sites if not site.in_setup for frame in site.anchor_frame.chain())
        return {frame.node for frame in frames if not frame.is_editable and frame.compact}

    @property
    def notes(self) -> list[Reason]:
        """The assumptions that it rests on. One about a size only counts if some size is computed."""
        notes = [
            note
            for note in self.m.found.notes
            if note.code != "keeps-width" or any(s.sizes for s in self.sites)
        ]
        for name in self.m.factory_fields:
            spec = self.cls.fields[name]
            notes.append(reason("factory-field", f"`{name}` now builds NNX layers", spec.node, spec.file))
        for source, rank in self.m.context.ranks(self.cls).items():
            message = f"`{source}` is taken to have {rank} axes, as it has wherever the project shows it"
            notes.append(reason("assumed-rank", message, self.cls.node, self.cls.file))
        return notes

    @property
    def is_short_of_sizes(self) -> bool:
        """Whether knowing more about its inputs might give better code, here or in a parent."""
        lacks_result = any(
            is_unknown(outlet.closed) and outlet.inner is None for outlet in self.summary.outlets
        )
        has_rank = any(
            isinstance(fact, Op) and fact.name == "len"
            for a in self.sizes.arguments
            for fact in a.sources.values()
        )
        return bool(self.wrapped) or self.m.probing or lacks_result or has_rank

    @property
    def uses_eval_shape(self) -> bool:
        return any(part in _EVAL_SHAPES for step in self.live for part in self.dependencies.parts(step))


def stage(cls: ModuleClass, context: Context) -> Staged:
    """Raises `Unsupported` if the class has to stay Linen, and `Refused` if it should be tried again."""
    eligibility.check(cls)
    if base := layer_subclasses.base_rule(cls):
        layer_subclasses.check(cls, base, context.flows)
    try:
        staged = _best_staging(cls, context)
    except Unsupported:
        if fields := context.factory_fields(cls):
            raise Refused(frozenset(fields)) from None
        raise
    if base:
        check_subclass(staged.m, base)
    check_lifted_code(staged)
    check_factories(staged.m, ((site, [use for _, use in pairs]) for site, pairs in staged.sites.items()))
    return staged


def _best_staging(cls: ModuleClass, context: Context) -> Staged:
    try:
        plain = _stage(interpret(cls, context))
    except Unsupported as problem:
        if problem.reason.code not in (
            "unknown-size",
            "wrapped-holder",
            "branch-on-unknown",
            "wrapped-and-inspected",
        ):
            raise
        with suppress(Unsupported):
            return _stage(interpret(cls, context, probing=True))
        # A child's width may have been read from an attribute, which it lacks once it is wrapped.
        with suppress(Unsupported):
            return _stage(interpret(cls, context, reads_exports=False))
        raise
    if any(site.lazy and site.lazy.code == "unknown-size" for site in plain.wrapped):
        try:
            probed = _stage(interpret(cls, context, probing=True))
        except Unsupported:
            return plain
        probed.m.geometry.wanted |= plain.m.geometry.wanted
        if probed.m.found.called_fields:  # a parent knows what these return without a probe
            probed.summary.methods = plain.summary.methods
            for outlet in plain.summary.outlets:
                outlet.inner = None
        return probed if len(probed.wrapped) < len(plain.wrapped) else plain
    return plain


def _stage(m: Interpreter) -> Staged:
    detach_properties(m)
    staged = Staged(m, {site: [] for site in m.found.sites if site.twin is None})
    for site in m.found.sites:
        staged.sites[site.real] += [(site, use) for use in site.uses]
    _read_defaults(staged)
    for site, pairs in staged.sites.items():
        if site.kind == "layer" and is_unused(m, site, [use for _, use in pairs]):
            site.is_dead = True
            message = f"`{site.ref.name}` is never used, so it had no weights and is not built"
            m.found.notes[reason("unused-layer", message, site.anchor, site.anchor_frame.file)] = None
    layers = [site for site in staged.sites if site.kind == "layer" and not site.is_dead]
    for site in staged.sites:
        name_by_iteration(site)
        freeze_inner_lists(site)
    wrap_jitted_children(layers)
    stack_given_layers(layers)
    for site in layers:
        choose_sizes(m, site, [use for _, use in staged.sites[site]])
    while not _settle(staged, layers):
        pass
    linen_order.check_names(staged.sites)
    facts = [
        fact
        for step in staged.dependencies.steps
        if step in staged.live
        for sym in step.reads
        for fact in input_facts(sym)
    ]
    staged.sizes = SizeArguments(m, [*facts, *m.context.shared_sizes(m.cls)])
    for site in layers:
        for sight, use in staged.sites[site]:
            for name in set(use.sizes) & set(site.sizes):
                first = [
                    size_at_first_call(m, s, u, resolved(u.sizes[name]))
                    for s, u in [staged.sites[site][0], (sight, use)]
                    if name in u.sizes
                ]
                staged.sizes.also_from(*(linen_order.at_start(m, size) for size in (first[0], first[-1])))
    for known, other in m.same_sizes:
        staged.sizes.also_from(known, other)
    staged.summary = summarise(staged)
    staged.summary.stacked_fields = m.found.stacked_fields
    staged.summary.layer = rule_of_subclass(m)
    return staged


def _read_defaults(staged: Staged) -> None:
    m = staged.m
    m.entry = "setup"
    for name, spec in m.cls.fields.items():
        if node := spec.default or spec.default_factory:
            is_body = spec.default_factory is not None and isinstance(node, ast.Lambda)
            code = names.default_code(
                m, node.body if is_body and isinstance(node, ast.Lambda) else node, spec.file
            )
            if name in m.factory_fields:
                code = _native_default(m, name, spec)
            if code is None:
                raise Unsupported("unusual-code", f"the default of `{name}` cannot be moved", node, spec.file)
            staged.defaults[name] = call(code) if spec.default_factory and not is_body else code


def _native_default(m: Interpreter, name: str, spec: FieldSpec) -> Sym:
    try:
        if spec.default is None:
            raise NoTwin("its default comes from a function")
        value = names.outside_methods(m, spec.default, spec.file)
        return native_factory(m, value, replace(m.factory_fields[name], has_flag=False))
    except NoTwin:
        raise Refused(frozenset([name])) from None


def _settle(staged: Staged, layers: list[Site]) -> bool:
    """Write each construction. Returns `False` if a layer had to be wrapped, which may affect others."""
    m = staged.m

    def decisions() -> list[tuple[bool, bool]]:
        return [(bool(site.lazy), site.keeps_flag) for site in layers]

    before = decisions()
    for site in staged.sites:
        site.step.value, site.is_absorbed = NONE, False
        if site.partial and site.partial.native:
            site.partial.native.value = NONE
    while m.found.native_partials:
        m.found.native_partials.pop().value = NONE
    dependencies = Dependencies(m.program, m.found.size_inputs)
    native = {
        site: site_code.native_layer(m, site, [use for _, use in staged.sites[site]], dependencies)
        for site in layers
    }
    _agree_on_calls(staged)
    if decisions() != before:
        return False
    for site in (site for site in staged.sites if not site.is_dead):
        code: Sym | None
        if site.kind == "layer":
            code = native[site] or wrapped_code.wrapped_layer(m, site, dependencies)
        else:
            code = (
                variable_code.parameter(site, dependencies)
                if site.kind == "param"
                else variable_code.variable(m, site, dependencies)
            )
        site.step.value = linen_order.with_name(m, site, code or NONE)
    staged.dependencies = dependencies = Dependencies(m.program, m.found.size_inputs)
    roots = [site.step for site in staged.sites if not (site.in_setup or site.is_dead or site.is_late)]
    staged.live = dependencies.slice([*roots, *(step for step in dependencies.steps if step.keep)])
    for step in (step for step in dependencies.steps if step in staged.live):
        if why := dependencies.gap_of_step(step):
            node, file = step.origin or (m.cls.node, m.cls.file)
            kind = "not-build-time" if step.keep else "branch-on-unknown"
            raise Unsupported(kind, f"`__init__` would need this statement, but {why}", node, file)
    try:
        schedule(dependencies, staged.live)
    except Cycle as cycle:
        within = {
            inner for step in cycle.steps for inner in (step, *(s for b in step.blocks for s in b.walk()))
        }
        culprit = next(
            (site for site in layers if site.step in within and site.sizes and not site.lazy), None
        )
        if culprit is None:
            raise Unsupported(
                "unusual-code", "its statements cannot be ordered", m.cls.node, m.cls.file
            ) from None
        culprit.wrap("unknown-size", "its size depends on layers that are built after it")
        return False
    return True


def _agree_on_calls(staged: Staged) -> None:
    """One call may be of different layers in different configurations, but it can be edited in only one way."""
    wishes: dict[ast.Call, list[tuple[Site, CallEdit]]] = defaultdict(list)
    files = {}
    for pairs in staged.sites.values():
        for site, use in pairs:
            if use.node and not site.is_dead:
                wishes[use.node].append((site.real, call_edits.edit_for(site, use)))
                files[use.node] = use.frame.file
    staged.call_edits, kept_flags = {}, {site for site in staged.sites if site.keeps_flag}
    for node, pairs_of_node in wishes.items():
        if len({call_edits.signature(edit) for _, edit in pairs_of_node}) == 1:
            staged.call_edits[node] = (pairs_of_node[0][1], files[node])
            continue
        if common := common_edit(node, pairs_of_node):
            staged.call_edits[node] = (common, files[node])
            continue
        for site, edit in pairs_of_node:
            if edit.added and site.rule and site not in kept_flags:
                site.keeps_flag = True
            elif edit:
                site.wrap("layer-escapes", "the same call is also made of a layer that takes other arguments")
