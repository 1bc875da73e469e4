"""Takes the attributes that become properties out of the program for `__init__`."""

from __future__ import annotations

from nnx_codemod.discover.attributes.derived_attributes import properties_of
from nnx_codemod.discover.attributes.numpy_attributes import numpy_values_needed
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.sites import Site, Weight
from nnx_codemod.project.problems import Unsupported, quoted
from nnx_codemod.symbolic.spans import unknown_shape
from nnx_codemod.symbolic.symbols import Op, Unknown, Value
from nnx_codemod.symbolic.values import Choice, Opaque, holds


def detach_properties(m: Machine) -> None:
    """Their parameters get attributes of their own, and their statements stay only if something needs them."""
    names = set()
    for owner in m.cls.lineage:
        properties = properties_of(owner, m.flows)
        names |= {derived.name for derived in properties.derived}
        for name in sorted(properties.stuck):
            if isinstance(value := m.attributes.get(f"self.{name}"), Choice) and holds(value, Weight):
                message = f"`{name}` may be computed from a parameter, and cannot become a property"
                raise Unsupported("not-build-time", message, owner.node, owner.file)
        if not properties.derived:
            continue
        own = {f"self.{derived.name}" for derived in properties.derived}
        for step in m.program.root.walk():
            if step.origin and not properties.moved.isdisjoint(
                (step.origin[0], *step.origin[1].ancestors(step.origin[0]))
            ):
                step.keep = False
            for var in (var for var in step.writes if var.name in own):
                var.name = var.name.removeprefix("self.").strip("_")
        m.attributes.update({name: Opaque() for name in own if name in m.attributes})
        statements = {statement for derived in properties.derived for statement in derived.statements}
        for site in m.sites:
            if attribute := properties.attributes.get(site.at.node):
                site.ref.name, site.ref.generated = f"self.{attribute}", False
                site.step.keep, site.step.origin = True, None
                m.attributes[site.ref.name] = _with_earlier(m, site)
            elif any(
                statements.intersection(owner.file.ancestors(f.call or site.at.node))
                for f in site.at.frame.chain()
            ):
                raise site.problem(
                    "not-build-time", "a layer is given a value that is computed from a parameter"
                )
    for name, (node, file) in numpy_values_needed(m.cls).items():
        if name not in names:
            message = f"it needs the values of {quoted(node)} while tracing"
            raise Unsupported("numpy-attribute", message, node, file)


def _with_earlier(m: Machine, site: Site) -> Value:
    """Exclusive branches may each make a parameter of this name."""
    weight = Weight(unknown_shape(), site, code=Op("weight", (site.ref,)))
    earlier = m.attributes.get(site.ref.name)
    return Choice(Unknown(), earlier, weight) if earlier else weight
