"""The code that reads a factory field, and might tell an NNX class there from the Linen one."""

from __future__ import annotations

import ast
import re

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.flows import Flows
from nnx_codemod.project.file import File
from nnx_codemod.project.index import External, Package
from nnx_codemod.project.nodes import descendants

_SETTINGS = re.compile(r"(?i)(\b|_)(cfg|conf|configs?|args|flags|hparams|opts|options|settings)\b")


def borrowers(family: list[ModuleClass], name: str, flows: Flows) -> tuple[ModuleClass, ...] | None:
    """The other classes that call the field. `None` if any code does more than that, as far as syntax shows."""
    nodes = {cls.node for member in family for cls in member.mro}
    found = []
    for file in flows.classes.files.values():
        for node in file.mentions.get(name, ()):
            if not isinstance(node, ast.Attribute) or isinstance(flows.index.resolve(node, file), External):
                continue
            if ast.unparse(node.value) == "self":
                if not nodes.isdisjoint(file.ancestors(node)) and not _is_called_or_passed(node, file):
                    return None
            elif not _is_something_else(node.value, file, flows, nodes):
                owner = next((n for n in file.ancestors(node) if isinstance(n, ast.ClassDef)), None)
                if owner is None or not _is_borrowed(node, file, flows):
                    return None
                found.append(flows.classes.get(owner, file))
    return tuple(found)


def _is_called_or_passed(node: ast.Attribute, file: File) -> bool:
    user = file.parent(node)
    is_none_test = isinstance(user, ast.Compare) and ast.unparse(user.comparators[0]) == "None"
    is_test = node is getattr(user, "test", None) or isinstance(user, ast.UnaryOp | ast.BoolOp)
    return is_none_test or is_test or isinstance(user, ast.Call | ast.keyword | ast.Assign)


def _is_something_else(owner: ast.expr, file: File, flows: Flows, classes: set[ast.ClassDef]) -> bool:
    """Whether an attribute's owner is a configuration, a module of Python or an instance of another class."""
    flow = flows.of(owner, file)
    if any(held.node in classes or held.name.startswith("nnx_runtime.") for held in flow):
        return False
    if _SETTINGS.search(ast.unparse(owner)) or isinstance(flows.index.resolve(owner, file), Package):
        return True
    return bool(flow) and all(held.kind in ("instance", "library") for held in flow)


def _is_borrowed(node: ast.Attribute, file: File, flows: Flows) -> bool:
    """Whether it is `layer = child.field`, where the method built the child and only calls the variable."""
    statement, scope = file.parent(node), file.scope_of(node)
    if not isinstance(statement, ast.Assign) or not isinstance(node.value, ast.Name):
        return False
    makers = [getattr(binding.value, "func", None) for binding in scope.lookup(node.value.id)]
    kinds = {held.kind for maker in makers if maker for held in flows.of(maker, file)} - {"unknown"}
    variable, *others = statement.targets
    if None in makers or kinds != {"class"} or others or not isinstance(variable, ast.Name):
        return False
    uses = (n for n in descendants(scope.node) if getattr(n, "id", "") == variable.id and n is not variable)
    return all(getattr(file.parent(use), "func", None) is use for use in uses)
