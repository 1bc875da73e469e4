"""What a constructor takes from the inputs besides the shapes of its weights: a stride, a dtype, which layers exist.

Linen worked these out for each call. A class can only be built once if they are the same for all its calls.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from nnx_codemod.analysis import arithmetic
from nnx_codemod.analysis.dependencies import settled
from nnx_codemod.analysis.interpreter.homes import is_local
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Site, Use
from nnx_codemod.analysis.size_arguments import input_facts, source_of
from nnx_codemod.analysis.symbols import NONE, Sym, resolved, text, walk
from nnx_codemod.analysis.values import Layer, code_of, holds

if TYPE_CHECKING:
    from nnx_codemod.analysis.staging import Staged

#: Options of Flax's layers that Linen, too, could not change once the weights existed.
_SHAPE_WEIGHTS = frozenset(
    "features num_embeddings kernel_size shape num_heads qkv_features out_features feature_group_count "
    "param_dtype".split()
)


def fixed_arguments(staged: Staged) -> frozenset[str]:
    decisive: list[Sym] = []
    for site in (site for site in staged.sites if not site.is_dead):
        guards = (*site.guards, *(guard for use in site.builds.values() for guard in use.guards))
        decisive += (guard.test for guard in guards if guard.staged)
        decisive += (level.loop.iterable for level in site.levels if level.loop)
        decisive += filter(None, [site.condition])
        for name, value in site.values.items():
            if (
                name not in site.call_fields
                and not (name.endswith("_init") and staged.m.by_example)
                and not holds(value, Layer)
            ):
                decisive += filter(None, [code_of(value)] * (not site.rule or name not in _SHAPE_WEIGHTS))
        if site.summary and not site.lazy:
            decisive += (size for name, size in site.sizes.items() if name in site.summary.fixed)
    return _arguments_behind(staged, decisive) - pinned_arguments(staged)


def pinned_arguments(staged: Staged) -> frozenset[str]:
    """Those that are the size of some weight. A call for which they differ failed in Linen as well."""
    sizes = (
        settled(size)
        for site, pairs in staged.sites.items()
        if not site.lazy and any(not use.guards for _, use in pairs) and not site.levels
        for name, size in site.sizes.items()
        if (site.rule and site.rule.weights) or (site.summary and name in site.summary.pinned)
    )
    return frozenset(name for size in sizes if source_of(size) and (name := staged.sizes.exact_name(size)))


def _arguments_behind(staged: Staged, syms: list[Sym]) -> frozenset[str]:
    steps = staged.dependencies.slice(syms=syms)
    reads = (*syms, *(sym for step in steps for sym in step.reads))
    codes = (staged.sizes.code(fact) for sym in reads for fact in input_facts(sym))
    used = {part for code in codes if code for part in walk(code)}
    return frozenset(argument.name for argument in staged.sizes.arguments if text(argument.name) in used)


def wrap_if_varying(m: Machine, site: Site, uses: list[Use]) -> None:
    """The adapter builds a wrapped child anew for each call, as Linen did."""
    summaries = site.factory.variants if site.factory else filter(None, [site.summary])
    for summary in summaries:
        for argument in summary.sizes:
            is_needed_by_some = argument.is_optional and not summary.is_by_example
            if is_needed_by_some and m.by_example:  # only its first call sizes it
                sizes = [use.sizes[argument.name] for use in uses if argument.name in use.sizes]
                varies = len({getattr(size, "test", size == NONE) for size in sizes}) > 1
            else:
                varies = argument.name in summary.fixed and not is_needed_by_some
                varies = varies and (site.escaped or _varies(m, site, uses, argument.name))
            if varies:
                why = f"its `{argument.name}` decides more than sizes, and may differ from call to call"
                site.wrap("call-time-argument", why)


def _varies(m: Machine, site: Site, uses: list[Use], name: str) -> bool:
    own = {level.loop.final for level in site.levels if level.loop}
    first: dict[str, Sym] = {}
    for use in (use for use in uses if name in use.sizes):
        size = resolved(use.sizes[name])
        loops = (level.loop for level in use.levels if level.loop and level.loop.final not in own)
        if not arithmetic.same(size, first.setdefault(use.entry, size)) or any(
            is_local(m, size, x) for x in loops
        ):
            return True
    return False
