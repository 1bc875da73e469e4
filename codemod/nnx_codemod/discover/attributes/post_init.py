"""A `__post_init__` that changes fields stays a method, so that the adapter can run it too and show the same fields.

Linen runs it again for each copy of a module, so it has to give the same result when repeated.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.flows import Flows, returned
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Definition
from nnx_codemod.project.linen_names import MODULE_API, stored_name
from nnx_codemod.project.nodes import child_nodes, descendants

NAME = "__post_init__"
_IDEMPOTENT = frozenset("tuple list dict frozenset sorted int float bool str abs max min".split())


def keeps_post_init(cls: ModuleClass, flows: Flows) -> bool:
    """The same for all of a family, whose methods call each other."""
    family = flows.classes.family_of(cls)
    owners = {base for member in family for base in member.lineage if NAME in base.own_methods}
    return any(map(changed_fields, family)) and all(_is_plain(owner, flows) for owner in owners)


def changed_fields(cls: ModuleClass) -> set[str]:
    methods = (owner.own_methods[NAME] for owner in cls.lineage if NAME in owner.own_methods)
    return {name for method in methods for name, _ in _stores(method) if name in cls.fields}


def call_of_linens(cls: ModuleClass) -> list[ast.stmt]:
    """The statements of its own method that only call that of `linen.Module`."""
    method = cls.own_methods.get(NAME)
    if method is None or any(NAME in base.own_methods for base in cls.lineage[1:]):
        return []
    statements = (node for node in descendants(method) if isinstance(node, ast.Expr))
    return [node for node in statements if ast.unparse(node) == f"super().{NAME}()"]


def _stores(method: ast.FunctionDef) -> Iterator[tuple[str, ast.AST]]:
    """Each attribute that it sets, with the statement or call."""
    for node in descendants(method):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign):
            for part in descendants(node):
                if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store):
                    yield (part.attr if ast.unparse(part.value) == "self" else ""), node
        elif (
            isinstance(node, ast.Call)
            and ast.unparse(node.func).endswith("setattr__")
            and len(node.args) == 3
        ):
            yield str(getattr(node.args[1], "value", "")), node


def _is_repeatable(name: str, store: ast.AST, cls: ModuleClass) -> bool:
    """Whether a second run leaves the field as the first one did."""
    method, own = cls.own_methods[NAME], f"self.{name}"
    value = store.args[2] if isinstance(store, ast.Call) else getattr(store, "value", None)
    if isinstance(store, ast.AugAssign) or value is None:
        return False
    changed = {f"self.{other}" for other, _ in _stores(method)}

    def is_steady(node: ast.AST, seen: frozenset[str] = frozenset(), but: str = "") -> bool:
        """Whether it reads nothing that the method changes, through local variables either."""
        names = {part.id for part in descendants(node) if isinstance(part, ast.Name)} - seen - {"self"}
        local = cls.file.scope_in(method).bindings
        sources = (cls.file.statement_of(b.node) for variable in names for b in local.get(variable, ()))
        reads = {ast.unparse(part) for part in descendants(node) if isinstance(part, ast.Attribute)}
        return reads & changed <= {but} and all(is_steady(source, seen | names) for source in sources)

    def settles(node: ast.expr) -> bool:
        match node:
            case ast.Call(func=ast.Name(id=function), args=parts, keywords=[]) if function in _IDEMPOTENT:
                return all(ast.unparse(part) == own or is_steady(part) for part in parts)
            case ast.BoolOp(op=ast.Or(), values=[first, second]) if ast.unparse(first) == own:
                return is_steady(second)
            case ast.IfExp():
                return _is_about(node.test, own) and settles(node.body) and settles(node.orelse)
        return ast.unparse(node) == own or is_steady(node) or _is_filled_in(node, own, cls)

    tests = [outer.test for outer in cls.file.ancestors(store) if isinstance(outer, ast.If)]
    is_only = sum(other == name for other, _ in _stores(method)) == 1
    if (
        is_only
        and len(tests) == 1
        and _ends_the_test(tests[0], value, own)
        and _is_under(ast.unparse(tests[0]), store, cls.file)
    ):
        return True
    # A second run that gets past a test of this field alone stores what the first one did.
    if is_only and is_steady(value) and all(is_steady(test, but=own) for test in tests):
        return True
    return settles(value) and all(is_steady(test) or (is_only and _is_about(test, own)) for test in tests)


def _ends_the_test(test: ast.expr, value: ast.expr, attribute: str) -> bool:
    """Whether it is `isinstance(attribute, int)` or the like, and the new value is a tuple or a list."""
    is_display = isinstance(value.left if isinstance(value, ast.BinOp) else value, ast.Tuple | ast.List)
    return is_display and ast.unparse(test) in [
        f"isinstance({attribute}, {kind})" for kind in ("int", "float", "str")
    ]


def _is_filled_in(value: ast.expr, attribute: str, cls: ModuleClass) -> bool:
    """Whether `value` comes from a function that gives the attribute back, unless that is `None`."""
    position = None
    if isinstance(value, ast.Name) and len(bindings := cls.file.scope_of(value).lookup(value.id)) == 1:
        target = bindings[0].node
        if isinstance(unpacked := cls.file.parent(target), ast.Tuple):
            position, target = list(map(ast.unparse, unpacked.elts)).index(value.id), unpacked
        value = assignment.value if isinstance(assignment := cls.file.parent(target), ast.Assign) else value
    callee = cls.index.resolve(value.func, cls.file) if isinstance(value, ast.Call) else None
    if not isinstance(value, ast.Call) or not isinstance(callee, Definition):
        return False
    if not isinstance(function := callee.node, ast.FunctionDef) or function.decorator_list:
        return False
    given = [
        *zip((arg.arg for arg in function.args.args), value.args),
        *((k.arg, k.value) for k in value.keywords),
    ]
    name = next((name for name, node in given if name and ast.unparse(node) == attribute), "")
    results = {
        ast.unparse(node if position is None else getattr(node, "elts", [node] * (position + 1))[position])
        for node in returned(function)
    }
    stores = callee.file.scope_in(function).bindings.get(name, [])[1:]
    return results == {name} and all(
        _is_under(f"{name} is None", store.node, callee.file) for store in stores
    )


def _is_under(test: str, node: ast.AST, file: File) -> bool:
    for inner, outer in itertools.pairwise([node, *file.ancestors(node)]):
        if isinstance(outer, ast.If) and inner in outer.body:
            is_conjunction = isinstance(outer.test, ast.BoolOp) and isinstance(outer.test.op, ast.And)
            if test in map(ast.unparse, child_nodes(outer.test) if is_conjunction else [outer.test]):
                return True
    return False


def _is_about(test: ast.expr, attribute: str) -> bool:
    """Whether it only asks if the attribute is there."""
    forms = ("{}", "not {}", "{} is None", "{} is not None")
    return ast.unparse(test) in [form.format(attribute) for form in forms]


def _is_plain(cls: ModuleClass, flows: Flows) -> bool:
    method = cls.own_methods[NAME]
    for name, node in _stores(method):
        if name not in cls.fields or stored_name(name) != name or not _is_repeatable(name, node, cls):
            return False
    for node in descendants(method):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            if node.attr not in cls.fields or node.attr in MODULE_API or stored_name(node.attr) != node.attr:
                return False
        elif isinstance(node, ast.Call) and cls.index.external_name(node.func, cls.file).startswith(
            ("jax.", "numpy.")
        ):
            return False  # NNX refuses an array in an attribute that first held none
    return not flows.builds_layers(method, cls.file) and "Module." not in ast.unparse(method)
