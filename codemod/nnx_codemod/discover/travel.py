"""Where a value may get to, from the expression that makes it.

`Flows` answers the opposite question. This one suits rare values, since it starts from the few places that make one.
It goes by syntax, and takes all attributes of one name for the same.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nnx_codemod.discover.classes import Classes, ModuleClass
from nnx_codemod.project.file import Binding, File, defaults, parameters
from nnx_codemod.project.index import Definition
from nnx_codemod.project.linen_names import LIFTS, linen_name
from nnx_codemod.project.nodes import descendants

ITEM, RESULT = "[", "("
_DEEPEST = 4
_SAME_ITEMS = frozenset("list tuple set dict sorted reversed iter enumerate zip".split())


@dataclass(frozen=True)
class Spot:
    """An expression that may give the value."""

    node: ast.AST
    file: File
    #: The steps from the expression to the value, each `ITEM` or `RESULT`.
    route: str = ""


class Travel:
    def __init__(self, classes: Classes):
        self.classes = classes
        self.index = classes.index

    def spots(self, starts: Iterable[Spot]) -> list[Spot]:
        found = list(dict.fromkeys(starts))
        seen = set(found)
        for spot in found:
            for later in self.onward(spot):
                if later not in seen and len(later.route) <= _DEEPEST:
                    seen.add(later)
                    found.append(later)
        return found

    def onward(self, spot: Spot) -> Iterator[Spot]:
        node, file, route = spot.node, spot.file, spot.route
        item = route.removeprefix(ITEM)
        match parent := file.parent(node):
            case ast.IfExp(test=test) if test is not node:
                yield Spot(parent, file, route)
            case ast.BoolOp():
                yield Spot(parent, file, route)
            case ast.BinOp() if item != route:
                yield Spot(parent, file, route)
            case ast.List() | ast.Tuple() | ast.Set() | ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                yield Spot(parent, file, ITEM + route)
            case ast.DictComp():
                yield Spot(parent, file, ITEM + route)
            case ast.Dict(keys=keys, values=values) if node in values:
                key = keys[values.index(node)]
                yield Spot(parent, file, ITEM + route if key else route)
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    yield from self._attributes(key.value, file, route)
            case ast.Starred(value=owner) | ast.Subscript(value=owner) if owner is node and item != route:
                yield Spot(parent, file, item)
            case ast.For(iter=source) | ast.comprehension(iter=source) if source is node and item != route:
                yield from self.stored(parent.target, file, item)
            case ast.Attribute(attr=method) if item != route:
                if method in ("items", "values", "copy", "get", "pop"):
                    yield Spot(parent, file, RESULT + (item if method in ("get", "pop") else route))
            case ast.Assign(targets=targets, value=value) if value is node:
                for target in targets:
                    yield from self.stored(target, file, route)
            case ast.AnnAssign(value=value) | ast.AugAssign(value=value) if value is node:
                yield from self.stored(parent.target, file, route)
            case ast.NamedExpr(target=target):
                yield Spot(parent, file, route)
                yield from self.stored(target, file, route)
            case ast.Lambda():
                yield Spot(parent, file, RESULT + route)
            case ast.Return() | ast.Yield():
                if isinstance(function := file.scope_of(node).node, ast.FunctionDef):
                    steps = RESULT + ITEM * isinstance(parent, ast.Yield)
                    yield from self.uses_of(function, file, steps + route)
            case ast.arguments():
                name = next(name for name, default in defaults(parent).items() if default is node)
                yield from self._variable(name, file.parent(parent), file, route)
            case ast.Call(func=callee) if callee is node:
                if route.startswith(RESULT):
                    yield Spot(parent, file, route[1:])
            case ast.Call():
                yield from self._passed(spot, parent, None)
            case ast.keyword(arg=name) if isinstance(call := file.parent(parent), ast.Call):
                yield from self._passed(spot, call, name or "**")

    def uses_of(self, definition: ast.FunctionDef | ast.ClassDef, file: File, route: str) -> Iterator[Spot]:
        if any(ast.unparse(decorator).endswith("property") for decorator in definition.decorator_list):
            route = route.removeprefix(RESULT)
        return self._variable(definition.name, file.scope_of(definition).node, file, route)

    def users(self, node: ast.AST, file: File) -> Iterator[ModuleClass]:
        """The Linen classes that evaluate an expression, themselves or through functions."""
        pending, seen = [(node, file)], set()
        for part, home in pending:
            user = home.parent(part)
            if isinstance(user, ast.Call) and ast.unparse(user.func) in ("isinstance", "issubclass"):
                continue
            outer = list(home.ancestors(part))
            owners = {self.classes.get(each, home) for each in outer if isinstance(each, ast.ClassDef)}
            found = [cls for cls in self.classes.linen if owners and not owners.isdisjoint(cls.mro)]
            yield from found
            function = next((each for each in reversed(outer) if isinstance(each, ast.FunctionDef)), None)
            if function and not found and function not in seen and not function.name.startswith("__"):
                seen.add(function)
                pending += ((use.node, use.file) for use in self.uses_of(function, home, RESULT))

    def stored(self, target: ast.expr, file: File, route: str) -> Iterator[Spot]:
        if isinstance(target, ast.Name):
            bindings = file.scope_of(target).lookup(target.id)
            yield from self._variable(target.id, bindings[0].scope.node if bindings else None, file, route)
        elif isinstance(target, ast.Attribute):
            yield from self._attributes(target.attr, file, route)
        elif isinstance(target, ast.Subscript):
            yield from self.stored(target.value, file, ITEM + route)
            if isinstance(target.slice, ast.Constant) and isinstance(target.slice.value, str):
                yield from self._attributes(target.slice.value, file, route)
        elif isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                yield from self.stored(part, file, route.removeprefix(ITEM))

    def _variable(self, name: str, owner: ast.AST | None, file: File, route: str) -> Iterator[Spot]:
        scope = file.scope_in(owner or file.tree)
        for node in file.mentions.get(name, ()):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                if file.scope_of(node).lookup(name) == scope.bindings.get(name, []):
                    yield Spot(node, file, route)
        if isinstance(owner, ast.ClassDef):
            yield from self._attributes(name, file, route)
        elif scope.parent is None:
            yield from self._imported(name, file, route)

    def _imported(self, name: str, home: File, route: str) -> Iterator[Spot]:
        index, target = self.index, self.index.resolve_name(name, home.scope)
        if not isinstance(target, Binding | Definition):
            return
        through = index.importers([home.path.stem, home.path.parent.name])
        uses = re.compile(rb"\.%b\b|import \*" % re.escape(name.encode()))
        paths = {
            path for path in through if name.encode() in (raw := index.sources.raw(path)) and uses.search(raw)
        }
        paths |= index.importers([name]).intersection([*through, *self.classes.files])
        for file in index.files(sorted(paths - {home.path})):
            renamed = (
                local
                for local, bindings in file.scope.bindings.items()
                if isinstance(bindings[0].node, ast.alias) and bindings[0].node.name == name
            )
            for spelling in dict.fromkeys([name, *renamed]):
                for node in file.mentions.get(spelling, ()):
                    if index.resolve(node, file) == target:
                        yield Spot(node, file, route)

    def _attributes(self, name: str, home: File, route: str) -> Iterator[Spot]:
        for file in dict.fromkeys([home, *self.classes.files.values()]):
            for node in file.mentions.get(name, ()):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    if self.index.resolve(node, file) is None or self._is_member(node, file):
                        yield Spot(node, file, route)

    def _is_member(self, node: ast.Attribute, file: File) -> bool:
        return isinstance(self.index.resolve(node.value, file), Definition)

    def _passed(self, spot: Spot, call: ast.Call, keyword: str | None) -> Iterator[Spot]:
        file, route = spot.file, spot.route
        callee, args = call.func, list[ast.AST](call.args)
        library = self.index.external_name(callee, file)
        if library in ("functools.partial", "nnx_runtime.NNXToLinen") and call.args:
            if args[0] is spot.node:
                yield Spot(call, file, route)
                return
            callee, args = call.args[0], args[1:]
        if linen_name(library) in LIFTS and args[:1] == [spot.node]:
            yield Spot(call, file, route)
        elif library == "dict" and keyword not in (None, "**"):
            yield Spot(call, file, ITEM + route)
        elif library in _SAME_ITEMS or library == "next":
            if route.startswith(ITEM):
                yield Spot(call, file, route[library == "next" :])
        elif library.endswith(".field") and keyword in ("default", "default_factory"):
            yield Spot(call, file, route if keyword == "default" else route.removeprefix(RESULT))
            return
        elif isinstance(callee, ast.Attribute) and callee.attr in ("append", "add", "extend", "update"):
            is_item = callee.attr in ("append", "add") or keyword not in (None, "**")
            yield from self.stored(callee.value, file, ITEM * is_item + route)
        target = self._definition(callee, file)
        names = self._parameter_names(target) if target else []
        name = keyword or next((name for name, arg in zip(names, args) if arg is spot.node), None)
        if name is None or name == "**":
            return
        function = target and _function_of(target)
        if target and function and name in (arg.arg for arg in parameters(function.args)):
            yield from self._variable(name, function, target.file, route)
        elif not self.index.external_name(callee, file).startswith(("flax.linen", "jax")):
            yield from self._attributes(name, target.file if target else file, route)

    def _definition(self, callee: ast.expr, file: File) -> Definition | None:
        if isinstance(target := self.index.resolve(callee, file), Definition):
            return target
        owner = next((outer for outer in file.ancestors(callee) if isinstance(outer, ast.ClassDef)), None)
        if owner and isinstance(callee, ast.Attribute) and getattr(callee.value, "id", "") in ("self", "cls"):
            if found := self.classes.get(owner, file).method(callee.attr):
                return Definition(found[0], found[1].file)
        return None

    def _parameter_names(self, target: Definition) -> list[str]:
        if function := _function_of(target):
            names = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)]
            return names[names[:1] in (["self"], ["cls"]) :]
        assert isinstance(target.node, ast.ClassDef)
        declared = (
            statement.target.id
            for cls in reversed(self.classes.get(target.node, target.file).mro)
            for statement in cls.node.body
            if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
        )
        return list(dict.fromkeys(declared))


def _function_of(target: Definition) -> ast.FunctionDef | None:
    """The function that gets the arguments of a call."""
    if isinstance(target.node, ast.FunctionDef):
        return target.node
    methods = (node for node in target.node.body if isinstance(node, ast.FunctionDef))
    return next((method for method in methods if method.name == "__init__"), None)


def code_behind(root: ast.AST, file: File, classes: Classes) -> Iterator[tuple[ast.AST, File]]:
    """Each node of some code, and of the functions and constants that it names."""
    pending, seen = [(root, file)], {root}
    for code, where in pending:
        for node in descendants(code):
            yield node, where
            target = (
                classes.index.resolve(node, where) if isinstance(node, ast.Name | ast.Attribute) else None
            )
            found: tuple[ast.AST, File] | None = None
            if isinstance(target, Definition) and isinstance(target.node, ast.FunctionDef):
                found = target.node, target.file
            elif isinstance(target, Binding) and target.value and target.scope.parent is None:
                found = target.value, target.scope.file
            if found and found[0] not in seen:
                seen.add(found[0])
                pending.append(found)
