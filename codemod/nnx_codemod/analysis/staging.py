"""Splits one class into what `__init__` does and what its methods do."""

from __future__ import annotations

import ast
from collections import defaultdict
from dataclasses import dataclass, field, replace

from nnx_codemod.analysis import (
    call_edits,
    example_checks,
    fixed_inputs,
    linen_order,
    site_code,
    variable_code,
    wrapped_code,
)
from nnx_codemod.analysis.call_edits import CallEdit
from nnx_codemod.analysis.classes import FieldSpec, ModuleClass
from nnx_codemod.analysis.dependencies import Dependencies
from nnx_codemod.analysis.dry_calls import dry_call
from nnx_codemod.analysis.factories import Refused
from nnx_codemod.analysis.factory_code import native_factory
from nnx_codemod.analysis.frozen_fields import freeze_arguments
from nnx_codemod.analysis.interpreter import names
from nnx_codemod.analysis.interpreter.assignment import DATA
from nnx_codemod.analysis.interpreter.dry_run import STATE
from nnx_codemod.analysis.interpreter.extended_layers import rule_of_subclass
from nnx_codemod.analysis.interpreter.quoting import needing
from nnx_codemod.analysis.interpreter.run import Interpreter
from nnx_codemod.analysis.lifted_children import stack_given_layers, wrap_jitted_children
from nnx_codemod.analysis.loop_names import name_by_iteration
from nnx_codemod.analysis.mixed_calls import common_edit
from nnx_codemod.analysis.problems import Unsupported, reason
from nnx_codemod.analysis.program import Loop, Step, owners
from nnx_codemod.analysis.property_staging import detach_properties
from nnx_codemod.analysis.schedule import Cycle, schedule
from nnx_codemod.analysis.site import Guessed, Site, Use
from nnx_codemod.analysis.size_arguments import SizeArguments, describe, input_facts
from nnx_codemod.analysis.sizing import choose_sizes, is_unused, size_at_first_call, sizes_at
from nnx_codemod.analysis.summarise import summarise
from nnx_codemod.analysis.summary import Summary
from nnx_codemod.analysis.symbols import NONE, Library, Sym, call, resolved
from nnx_codemod.project.file import File, defaults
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
    #: The default of each field and example input that has one.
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
        return [*notes, *self.lost_writes]

    @property
    def lost_writes(self) -> list[Reason]:
        """What Linen's `init` wrote to variables that the constructor makes, and the constructor does not."""
        writes = self.m.found.writes_during_init.items()
        return [note for note, sites in writes if not all(site.is_late for site in sites)]

    @property
    def probes_guess(self) -> bool:
        return any(Guessed() in self.dependencies.parts(step) for step in self.live)

    @property
    def probes(self) -> int:
        """How many calls of `eval_shape` the constructor has."""
        return sum(part in _EVAL_SHAPES for step in self.live for part in self.dependencies.parts(step))


def split(m: Interpreter) -> Staged:
    if m.by_example:
        example_checks.check_entries(m)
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
        freeze_arguments(site, _changed_after(m, site), m.flows)
    wrap_jitted_children(layers)
    stack_given_layers(layers)
    for site in layers:
        choose_sizes(m, site, [use for _, use in staged.sites[site]])
        fixed_inputs.wrap_if_varying(m, site, [use for _, use in staged.sites[site]])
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
    staged.sizes = SizeArguments(m, facts)
    if m.by_example:
        _read_example_defaults(staged)
    for site in () if m.by_example else layers:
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
    if m.by_example:
        example_checks.check_values(staged)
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


def _read_example_defaults(staged: Staged) -> None:
    """An example that a call may leave out has the method's default."""
    m, found = staged.m, staged.cls.method("__call__")
    assert found is not None
    default = defaults(found[0].args)
    for argument in staged.sizes.arguments:
        name = describe(argument.sources["__call__"])
        if name in default:
            code = names.default_code(m, default[name], found[1].file)
            if code is None:
                raise Unsupported(
                    "unusual-code", f"the default of `{name}` cannot be moved", default[name], found[1].file
                )
            staged.defaults[argument.name] = code
        elif name in m.context.call_fields(m.cls):
            staged.defaults[argument.name] = NONE
        argument.is_optional = argument.name in staged.defaults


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
        site.is_absorbed = False
        for step in (site.step, *site.builds):
            step.value = NONE
        if site.partial and site.partial.native:
            site.partial.native.value = NONE
    while m.found.native_partials:
        m.found.native_partials.pop().value = NONE
    dry_calls = [
        (use.dry_call.step, site, use) for site in m.found.sites for use in site.uses if use.dry_call
    ]
    for step, site, use in dry_calls:
        step.value = dry_call(site, use)
    dependencies = Dependencies(m.program, m.found.size_inputs, by_example=m.by_example)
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
                variable_code.parameter(m, site, dependencies)
                if site.kind == "param"
                else variable_code.variable(m, site, dependencies)
            )
        site.step.value = linen_order.with_name(m, site, code or NONE)
        _build_at_calls(m, site, [use for _, use in staged.sites[site]], dependencies)
        for step in (site.step, *site.builds):
            step.touches |= m.touched_by(step.reads)
    for step, site, use in dry_calls:
        step.value = dry_call(site, use)
    if decisions() != before:
        return False
    staged.dependencies = dependencies = Dependencies(m.program, m.found.size_inputs, by_example=m.by_example)
    roots = [site.step for site in staged.sites if not (site.in_setup or site.is_dead or site.is_late)]
    roots += (step for site in staged.sites if not site.lazy for step in site.builds)
    writes = [step for step, sites in m.found.writes.items() if not (sites and all(s.is_late for s in sites))]
    staged.live = _with_earlier_changes(
        m, dependencies, [*roots, *writes, *(s for s in dependencies.steps if s.keep)]
    )
    for needed in (step for step in dependencies.steps if step in staged.live):
        if why := dependencies.gap_of_step(needed):
            node, file = needed.origin or (m.cls.node, m.cls.file)
            kind = "not-build-time" if needed.keep else "branch-on-unknown"
            raise Unsupported(kind, f"`__init__` would need this statement, but {why}", node, file)
    try:
        schedule(dependencies, staged.live)
    except Cycle as cycle:
        within = {
            inner for step in cycle.steps for inner in (step, *(s for b in step.blocks for s in b.walk()))
        }
        culprit = next(
            (s for s in layers if not within.isdisjoint((s.step, *s.builds)) and s.sizes and not s.lazy), None
        )
        if culprit is None:
            raise Unsupported(
                "unusual-code", "its statements cannot be ordered", m.cls.node, m.cls.file
            ) from None
        culprit.wrap("unknown-size", "its size depends on layers that are built after it")
        return False
    return True


def _build_at_calls(m: Interpreter, site: Site, uses: list[Use], dependencies: Dependencies) -> None:
    """Where a dry run builds a layer just before a call, its first step only makes room for it."""
    if not site.builds or site.lazy:
        for step in site.builds:
            step.value = site.ref
        return
    previous = site.ref
    for step, use in site.builds.items():
        site.sizes = sizes_at(use)
        code = linen_order.with_name(m, site, site_code.native_layer(m, site, uses, dependencies) or NONE)
        is_marked = not site.in_setup or site.ref.name == step.target.name
        step.value, previous = needing(code if is_marked else call(DATA, code), previous), step.target
    site.step.value = call(DATA, NONE) if is_marked else NONE


def _with_earlier_changes(m: Interpreter, dependencies: Dependencies, roots: list[Step]) -> set[Step]:
    """The slice, with every step that may have changed an object before a step of the slice uses it."""
    live = dependencies.slice(roots)
    touching = [step for step in dependencies.steps if step.touches - {(m.root.node, STATE)}]

    def precedes(step: Step, other: Step) -> bool:
        loops = {owner for owner in owners(other) if isinstance(owner, Loop)}
        return step.turn < other.turn or not loops.isdisjoint(owners(step))

    while more := [
        s for s in touching if s not in live and any(o in live and precedes(s, o) for o in touching)
    ]:
        live |= dependencies.slice(more, known=live)
    return live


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


def _changed_after(m: Interpreter, site: Site) -> set[str]:
    """The variables whose objects may change once the layer has been made."""
    return {
        name
        for node, change in m.found.changes.items()
        if site.levels or getattr(node, "lineno", 0) >= site.node.lineno
        for name in change.names
    }
