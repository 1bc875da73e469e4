"""Dicts whose keys are members of a plain `Enum`. NNX sorts the keys of any dict that a module stores, and those have no order."""

from __future__ import annotations

import ast

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.flows import Flows
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Definition, Index
from nnx_codemod.project.nodes import descendants


def has_enum_keys(node: ast.expr, file: File, index: Index) -> bool:
    keys = _keys(node)
    for binding in file.scope_of(node).lookup(node.id) if isinstance(node, ast.Name) else ():
        keys += _keys(binding.value)
        users = map(file.parent, binding.scope.uses(ast.unparse(node)))
        items = (part for part in users if isinstance(part, ast.Subscript))
        keys += [
            i.slice for i in items if isinstance(i.ctx, ast.Store) and ast.dump(i.value) == ast.dump(node)
        ]
    return any(
        _is_plain_enum(key.value if isinstance(key, ast.Attribute) else key, file, index) for key in keys
    )


def field_has_enum_keys(flows: Flows, cls: ModuleClass, name: str) -> bool:
    spec = cls.fields[name]
    for part in descendants(spec.annotation) if spec.annotation else ():
        match part:
            case ast.Subscript(value=kind, slice=ast.Tuple(elts=[key, _])):
                if ast.unparse(kind).lower().endswith(("dict", "mapping")):
                    return _is_plain_enum(key, spec.file, cls.index)
    return any(has_enum_keys(node, file, cls.index) for node, file in flows.given_to(cls, name))


def _keys(node: ast.expr | None) -> list[ast.expr]:
    """For `{kind: ... for kind in Kind}`, the class itself."""
    if isinstance(node, ast.DictComp):
        return [each.iter for each in node.generators if ast.unparse(each.target) == ast.unparse(node.key)]
    return [key for key in node.keys if key] if isinstance(node, ast.Dict) else []


def _is_plain_enum(node: ast.expr, file: File, index: Index) -> bool:
    target = index.resolve(node, file)
    if not isinstance(target, Definition) or not isinstance(target.node, ast.ClassDef):
        return False
    return [index.external_name(base, target.file) for base in target.node.bases] in (
        ["enum.Enum"],
        ["enum.Flag"],
    )
