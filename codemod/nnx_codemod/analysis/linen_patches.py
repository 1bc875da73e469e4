"""Assignments to Linen's own classes, such as `nn.Module.param = ...`, which NNX code would not see."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from nnx_codemod.analysis.classes import Classes, ModuleClass
from nnx_codemod.analysis.eligibility import FUNCTIONAL_API, NORMALIZE
from nnx_codemod.analysis.interceptors import with_holders
from nnx_codemod.analysis.problems import reason
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Index
from nnx_codemod.project.nodes import descendants
from nnx_codemod.report.model import Reason
from nnx_codemod.rules.linen_names import MODULE_API, MODULE_CLASSES, linen_name

_CANDIDATE = re.compile(rb"(?m)^\s*([\w.]*[A-Z]\w*\.\w+ *=[^=]|setattr\([\w.]*[A-Z])")
_USED_BY_LAYERS = ("param", "variable", "make_rng")


def patched_linen(classes: Classes) -> Iterator[tuple[ModuleClass, Reason]]:
    """The classes that use a patched method. Layers that do are noted in `classes.watched_layers`."""
    for owner, name, node, file in _patches(classes.index):
        is_scoped = owner == "Module" and name in MODULE_API - FUNCTIONAL_API
        layers = (
            MODULE_CLASSES
            if is_scoped and name in _USED_BY_LAYERS
            else with_holders({owner} & MODULE_CLASSES)
        )
        for cls in classes.linen:
            classes.watched_layers[cls] |= layers
            if is_scoped and _uses(cls, name):
                message = f"it uses `self.{name}`, which {file.path.name} replaces in `linen.Module`"
                yield cls, reason("changed-from-outside", message, node, file)


def _patches(index: Index) -> Iterator[tuple[str, str, ast.AST, File]]:
    paths = (path for path in index.paths_with(b"linen") if _CANDIDATE.search(index.sources.raw(path)))
    for file in index.files(paths):
        for mention in (node for name in ("Module", *MODULE_CLASSES) for node in file.mentions.get(name, ())):
            user, owner = file.parent(mention), linen_name(index.external_name(mention, file))
            if owner and isinstance(user, ast.Attribute) and isinstance(user.ctx, ast.Store):
                yield owner, user.attr, user, file
            elif owner and isinstance(user, ast.Call) and ast.unparse(user.func) == "setattr":
                if len(user.args) == 3 and user.args[0] is mention:
                    yield owner, str(getattr(user.args[1], "value", "")), user, file


def _uses(cls: ModuleClass, name: str) -> bool:
    """Itself, or through a function that it hands `self`."""
    for member in cls.mro:
        for node in descendants(member.node):
            if isinstance(node, ast.Attribute) and node.attr == name:
                return True
            if isinstance(node, ast.Call) and name == "param":
                callee = cls.index.external_name(node.func, member.file)
                is_handed = not callee and any(getattr(arg, "id", "") == "self" for arg in node.args)
                if is_handed or callee == NORMALIZE or callee.endswith(".param_with_axes"):
                    return True
    return False
