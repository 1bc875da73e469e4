"""What an NNX layer needs beyond its rule, judged by all the calls of it and by the project."""

from __future__ import annotations

from collections.abc import Mapping

from nnx_codemod.analysis import arithmetic
from nnx_codemod.analysis.availability import dependence
from nnx_codemod.analysis.dependencies import Dependencies
from nnx_codemod.analysis.interpreter.run import Interpreter
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Site, Use
from nnx_codemod.analysis.symbols import Dependence, Library, Sym, Text, call, walk
from nnx_codemod.analysis.values import as_size
from nnx_codemod.project.index import Index
from nnx_codemod.rules.layers.rule import LayerRule, NoTwin

_HALF = (b"float16", b"bf16", b"fp16", b"jmp", b".half")
_DOUBLE = (b"enable_x64", b"ENABLE_X64")
_COMPLEX = (b"complex64", b"complex128", b"lax.complex", b".fft", b"1j")


def named_twin(m: Machine, rule: LayerRule, site: Site | None = None) -> tuple[Sym, dict[str, Sym]]:
    """The class to name, and the arguments to add. Without a `site`, it is a factory for calls that are not seen."""
    if rule.linen == "BatchNorm":  # NNX's would round its statistics to float32
        is_exact = _mentions(m, (*_DOUBLE, *_COMPLEX))
    else:  # NNX's GroupNorm fails on a lone vector
        is_exact = rule.linen == "GroupNorm" and not (site and _has_several_axes(m, site))
    if rule.exact_twin and is_exact:
        return Library(rule.exact_twin), {}
    if rule.twin == "flax.nnx.LSTMCell":
        # With 64 bits enabled, NNX's default draws in float64, and so gives other numbers for a key.
        return Library(rule.twin), {
            "recurrent_kernel_init": call(Library("flax.nnx.initializers.orthogonal"))
        }
    return Library(rule.twin), dict(for_other_precisions(m.index, rule))


def for_other_precisions(index: Index, rule: LayerRule) -> Mapping[str, Sym]:
    """The arguments that only matter if the project may use another precision than float32."""
    is_needed = may_cast_down(index) or any(index.paths_with(word) for word in _DOUBLE)
    return rule.other_precisions if is_needed else {}


def may_cast_down(index: Index) -> bool:
    return any(index.paths_with(word) for word in _HALF)


def follows_weights(m: Machine, code: Sym | None, dependencies: Dependencies) -> bool:
    """Whether it reads a dtype that earlier layers' weights decide. Those may be cast after construction."""
    if code is None or not dependence(code) or not may_cast_down(m.index):
        return False
    steps = dependencies.slice(syms=[code])
    own = [
        part
        for step in steps
        if Dependence.VALUE not in map(dependence, step.reads)
        for part in dependencies.parts(step)
    ]
    parts = [*walk(code), *own]
    reads_dtype = any(
        isinstance(part, Text) and "dtype" in "".join(p for p in part.pieces if isinstance(p, str))
        for part in parts
    )
    return reads_dtype and any(site.step in steps for site in m.found.sites)


def _mentions(m: Machine, words: tuple[bytes, ...]) -> bool:
    return any(m.index.paths_with(word) for word in words)


def _has_several_axes(m: Machine, site: Site) -> bool:
    """Whether each input has, for this layer and those that share its `partial`. Later steps may show it."""
    alike = [s for s in m.found.sites if s.real is site or (site.partial and s.partial is site.partial)]
    uses = [use for each in alike for use in each.uses]
    if not uses or any(each.escaped or each.lifts or each.stacked_by for each in alike):
        return False
    return all(_lowest_rank(m, use) > 1 for use in uses)


def _lowest_rank(m: Machine, use: Use) -> int:
    given = use.arguments.bound(("x",)).get("x")
    if given is None or not isinstance(m, Interpreter) or use.entry not in m.results:
        return 0
    geometry = m.results[use.entry][2]
    return geometry.lowest_rank(geometry.of(given.value))


def carry_settings(site: Site, uses: list[Use], dependencies: Dependencies) -> dict[str, Sym]:
    """A cell's weights fit the carry that it is given, but the one that it makes has `features`."""
    width = site.sizes.get("hidden_features")
    if width is None or all(use.method != "initialize_carry" for use in uses):
        return {}
    features = as_size(site.values["features"])
    if arithmetic.same(width, features):
        return {}
    if site.condition or dependencies.gap(features):
        raise NoTwin("the width of the carry that it makes is not known at construction")
    return {"hidden_features": features}
