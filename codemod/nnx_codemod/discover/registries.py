"""Code that gets a class as it is defined, and needs nothing of Linen: it registers the class, or reads its labels."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Definition
from nnx_codemod.project.nodes import descendants

_LABELS = ("__name__", "__qualname__", "__module__", "__doc__")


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


def only_documents(decorator: ast.expr, cls: ModuleClass) -> bool:
    """Whether the decorator returns the class, having at most changed its docstring."""
    target = cls.index.resolve(getattr(decorator, "func", decorator), cls.file)
    if not isinstance(target, Definition) or not isinstance(function := target.node, ast.FunctionDef):
        return False
    file, functions = target.file, [function]
    if isinstance(decorator, ast.Call):
        functions = [node for node in function.body if isinstance(node, ast.FunctionDef)]
        if function.decorator_list or not _results(function, file) <= {node.name for node in functions}:
            return False
    return all(_only_uses_labels(f, file) and _results(f, file) == {f.args.args[0].arg} for f in functions)


def is_plain_subclass_hook(method: ast.FunctionDef, cls: ModuleClass) -> bool:
    """Whether it is an `__init_subclass__` that does the same for an NNX class. It does not run for the adapter."""
    arguments = method.args
    takes_options = len(arguments.args) > 1 or arguments.kwonlyargs
    return (
        method.name == "__init_subclass__"
        and not takes_options
        and _only_uses_labels(method, cls.file, cls.own_constants)
    )


def _only_uses_labels(function: ast.FunctionDef, file: File, constants: Iterable[str] = ()) -> bool:
    """Of the class that is its first argument."""
    if function.decorator_list or not function.args.args:
        return False
    users = (file.parent(use) for use in file.scope_in(function).uses(function.args.args[0].arg))
    return all(
        isinstance(user, ast.Return)
        or isinstance(user, ast.Attribute)
        and user.attr in ((*_LABELS, *constants) if isinstance(user.ctx, ast.Load) else ["__doc__"])
        for user in users
    )
