"""Class decorators that only put the class into a registry, and so can be given its adapter instead."""

from __future__ import annotations

import ast

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Definition
from nnx_codemod.project.nodes import descendants


def registration(cls: ModuleClass) -> ast.expr | None:
    """The class's only decorator, if it is of that kind."""
    if len(cls.node.decorator_list) != 1:
        return None
    decorator = cls.node.decorator_list[0]
    target = cls.index.resolve(getattr(decorator, "func", decorator), cls.file)
    if not isinstance(target, Definition) or not isinstance(target.node, ast.FunctionDef):
        return None
    function, file = target.node, target.file
    inner = [node for node in function.body if isinstance(node, ast.FunctionDef)]
    keepers = {node.name for node in inner if _only_registers(node, file, set())}
    if isinstance(decorator, ast.Call) and _results(function, file) <= keepers:
        return None if function.decorator_list else decorator
    # One function often serves as both `@register` and `@register(name=...)`.
    return (
        decorator
        if not getattr(decorator, "args", None) and _only_registers(function, file, keepers)
        else None
    )


def _only_registers(function: ast.FunctionDef, file: File, keepers: set[str]) -> bool:
    """Whether it returns the class, having only stored it and read its name. It may leave that to `keepers`."""
    if function.decorator_list or not function.args.args:
        return False
    name = function.args.args[0].arg
    for use in file.scope_in(function).uses(name):
        match file.parent(use):
            case ast.Return() | ast.Attribute(attr="__name__", ctx=ast.Load()):
                pass
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                pass
            case ast.Assign(targets=[ast.Subscript()]) | ast.Call(func=ast.Attribute(attr="append")):
                pass
            case ast.Call(func=ast.Name(id=callee)) if callee in keepers:
                pass
            case _:
                return False
    return _results(function, file) <= {name, *keepers, *(f"{keeper}({name})" for keeper in keepers)}


def _results(function: ast.FunctionDef, file: File) -> set[str]:
    returns = (node for node in descendants(function) if isinstance(node, ast.Return))
    values = [node.value for node in returns if file.scope_of(node).node is function]
    for value in values:
        values += [value.body, value.orelse] if isinstance(value, ast.IfExp) else []
    return {
        ast.unparse(value) if value else "" for value in values or [None] if not isinstance(value, ast.IfExp)
    }
