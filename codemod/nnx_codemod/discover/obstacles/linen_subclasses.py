"""Subclasses that have to stay Linen, but can do so on top of the adapter of a converted base."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from nnx_codemod.discover.classes import SETUP_METHODS, Classes, ModuleClass
from nnx_codemod.discover.obstacles import eligibility
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.problems import Unsupported


def release_bases(classes: Classes) -> None:
    """Take each such subclass out of the family of its bases."""
    subclasses = [
        cls for cls in classes.linen if len(cls.lineage) > 1 and not (cls.linen_layer or _is_eligible(cls))
    ]
    for cls in subclasses:
        bases = [base for base in cls.lineage if not base.is_interface and _is_eligible(base)]
        if bases and not cls.method("__init_subclass__") and _only_calls_children(cls, bases):
            classes.release(cls, bases)


def _is_eligible(cls: ModuleClass) -> bool:
    try:
        eligibility.check(cls)
    except Unsupported:
        return False
    return True


def _only_calls_children(cls: ModuleClass, bases: list[ModuleClass]) -> bool:
    """Whether it builds nothing, overrides nothing that the bases use, and uses no more of them than they do."""
    inherited = {member for base in bases for member in base.mro}
    own = [member for member in cls.mro if member not in inherited]
    methods = [(member, method) for member in own for method in member.own_methods.values()]
    if any(method.name == "setup" or member.is_compact(method) for member, method in methods):
        return False
    defined = {name for member in own for name in (*member.own_methods, *member.own_constants)}
    used = _attributes(
        m for base in inherited for m in base.own_methods.values() if m.name not in SETUP_METHODS
    )
    children = {name for name in used if not cls.method(name)} & _attributes(
        m for base in inherited for m in base.own_methods.values() if m.name == "setup"
    )
    calls_base = any(
        isinstance(node, ast.Name) and node.id in ("super", *(base.name for base in bases))
        for _, method in methods
        for node in descendants(method)
        if method.name != "__post_init__"
    )
    return (
        not calls_base
        and not defined & _attributes(base.node for base in inherited)
        and _attributes(member.node for member in own) <= {*cls.fields, *defined, *children}
    )


def _attributes(roots: Iterable[ast.AST]) -> set[str]:
    nodes = (node for root in roots for node in descendants(root) if isinstance(node, ast.Attribute))
    return {node.attr for node in nodes if getattr(node.value, "id", "") == "self"}
