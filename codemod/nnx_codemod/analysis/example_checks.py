"""When a class cannot be built by example."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING

from nnx_codemod.analysis.availability import dependence
from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.interpreter.run import Interpreter
from nnx_codemod.analysis.lifted_methods import scanned
from nnx_codemod.analysis.problems import Unsupported
from nnx_codemod.analysis.program import Step
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.size_arguments import input_facts
from nnx_codemod.analysis.symbols import Dependence
from nnx_codemod.analysis.values import Layer, Variable, Weight, code_of, holds
from nnx_codemod.project.file import FUNCTIONS, File

if TYPE_CHECKING:
    from nnx_codemod.analysis.staging import Staged

_KEEP_ARGUMENTS = ("flax.linen.compact", "flax.linen.nowrap", "flax.linen.remat", "flax.linen.jit")


def takes_examples(cls: ModuleClass) -> bool:
    found = cls.method("__call__")
    if found is None or not found[1].framework or cls.linen_layer:
        return False
    return bool(scanned(found[1], found[0])) or not any(
        name.startswith(("jax.vmap", "flax.linen.")) and name not in _KEEP_ARGUMENTS
        for name in found[1].decorators(found[0])
    )


def check_entries(m: Interpreter) -> None:
    """Only a call of `__call__` gives the adapter examples, so nothing else may lead to the layers."""
    cls, found = m.cls, m.found
    entries = {site.entry for site in found.sites} | {use.entry for site in found.sites for use in site.uses}
    outside = entries - {"setup", "__call__"}
    layers = {
        name.removeprefix("self.")
        for name, value in m.attributes.items()
        if holds(value, Layer, Weight, Variable)
    }
    frames = {frame.node for site in found.sites for each in (site, *site.uses) for frame in each.frame.chain()}  # type: ignore[attr-defined]
    methods = {name for name, node in found.other_entries.items() if node in frames and name[0] != "_"}
    outside |= {
        name for name in layers | methods if _is_reached_from_outside(m, name, is_method=name in methods)
    }
    if outside:
        message = f"`{min(outside)}` may be used without `__call__`, and then there are no example inputs"
        raise Unsupported("unknown-size", message, cls.node, cls.file)


def _is_reached_from_outside(m: Interpreter, name: str, *, is_method: bool) -> bool:
    """By `method=`, through `bind`, or by a parent, which may be one that stays Linen."""
    family = {cls.node for cls in m.flows.classes.family_of(m.cls)}
    for file in m.flows.classes.files.values():
        if is_method and "method" in file.text and re.search(rf"""["']{name}["']""", file.text):
            return True
        for node in file.mentions.get(name, ()):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "super()"):
                if any(held.node in family for held in m.flows.of(node.value, file)) or _may_be_bound(
                    node.value, file
                ):
                    return True
    return False


def _may_be_bound(node: ast.expr, file: File) -> bool:
    """Whether it starts at the result of `bind`, or at the module that a function given as `method=` gets."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    if not isinstance(node, ast.Name):
        return isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "bind"
    for binding in file.scope_of(node).lookup(node.id):
        function = binding.scope.node
        if isinstance(binding.value, ast.Call) and _may_be_bound(binding.value, file):
            return True
        if isinstance(function, FUNCTIONS) and function.args.args[:1] == [binding.node] and node.id != "self":
            uses = file.mentions.get(getattr(function, "name", ""), [function])
            users = (file.parent(use) for use in uses)
            if any(
                getattr(user, "arg", "") == "method"
                or isinstance(user, ast.Return | ast.Call)
                and _applies(user, file)
                for user in users
            ):
                return True
    return False


def _applies(user: ast.Return | ast.Call, file: File) -> bool:
    if isinstance(user, ast.Return):
        return "method=" in file.text
    return getattr(user.func, "attr", "") in ("apply", "init", "init_with_output")


def reads_data(staged: Staged) -> bool:
    """Whether the values of the examples decide what some variable starts as."""
    steps: list[Step] = [
        site.step for site in staged.sites if site.kind != "layer" and site.step in staged.live
    ]
    steps += (step for step in staged.m.found.writes if step in staged.live)
    given = (
        code_of(value)
        for site in staged.sites
        for name, value in site.values.items()
        if "init" in name and name not in site.call_fields
    )
    every = (*(sym for step in steps for sym in step.reads), *filter(None, given))
    syms = [sym for sym in every if dependence(sym) is Dependence.VALUE]
    reads = (sym for step in staged.dependencies.slice(syms=syms) for sym in step.reads)
    return any(next(input_facts(sym), None) for sym in reads) or any(
        site.summary and site.summary.reads_data and not site.lazy for site in staged.sites
    )


def check_values(staged: Staged) -> None:
    """A wrapped layer has no weights yet in the dry run, which then gives right shapes but not right values."""
    called = (
        site
        for site, pairs in staged.sites.items()
        for _, use in pairs
        if use.dry_call and use.dry_call.step in staged.live
    )
    is_exact = not (staged.m.found.runs_given_modules or staged.probes_guess) and all(
        map(_runs_as_in_init, called)
    )
    if staged.summary.reads_data and not is_exact:
        message = (
            "an initial value depends on the data, which passes through code that a dry run cannot repeat"
        )
        raise Unsupported("data-dependent-init", message, staged.cls.node, staged.cls.file)


def _runs_as_in_init(site: Site) -> bool:
    if site.summary and site.summary.builds_eagerly and site.summary.module_fields and not site.lazy:
        given = [site.values.get(name) for name in site.summary.module_fields]
        return not site.forwards_flag and all(
            isinstance(held, Layer) and _runs_as_in_init(held.site) for held in given
        )
    return site.is_eager and not site.forwards_flag
