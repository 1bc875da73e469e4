"""Follows the gradient of a module through the code that gets it.

In Linen that gradient is a tree of dicts, and in NNX it is a module. Code that only passes it on, or maps over its
leaves, cannot tell the two apart.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from nnx_codemod.interpret.trace.findings import CustomGradient
from nnx_codemod.interpret.trace.frames import Function
from nnx_codemod.project.file import FUNCTIONS, File, Scope
from nnx_codemod.project.index import Index
from nnx_codemod.project.linen_names import TREE_MAPS
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.problems import Unsupported, quoted

#: With these, the result of a map would depend on the order of the leaves.
_STATEFUL = ("next", "pop", "popleft", "append", "make_rng")


@dataclass(frozen=True)
class _Held:
    """The pullback that `nn.vjp` returned, or the module's gradient from it, inside tuples at `path`."""

    is_gradient: bool
    path: tuple[int, ...] = ()

    def at(self, position: int) -> _Held:
        return replace(self, path=(position, *self.path))

    @property
    def inner(self) -> _Held:
        return replace(self, path=self.path[1:])


_PULLBACK, _GRADIENT = _Held(is_gradient=False), _Held(is_gradient=True)


def check_gradient_uses(vjps: dict[ast.Call, File], customs: Sequence[CustomGradient], index: Index) -> None:
    """Raise `Unsupported` if any code could see how the gradient of a module is laid out."""
    tracer = _Tracer(customs, index)
    for node, file in vjps.items():
        tracer.origin = node
        tracer.follow(node, _PULLBACK.at(1), file)
    tracer.check_variables()
    tracer.check_maps()
    for custom in customs:
        tracer.check_results(custom.backward)


def _refusal(node: ast.AST, file: File) -> Unsupported:
    message = f"{quoted(node)} may rely on the gradient of a module being Linen's tree of variables"
    return Unsupported("linen-transform", message, node, file)


def _reads(scope: Scope, name: str) -> list[ast.Name]:
    return [use for use in scope.uses(name) if isinstance(use.ctx, ast.Load)]


def _has_star(nodes: Iterable[ast.expr]) -> bool:
    return any(isinstance(node, ast.Starred) for node in nodes)


class _Tracer:
    """It ignores the order of statements, so all that is assigned to one variable has to be of one kind."""

    origin: ast.Call

    def __init__(self, customs: Sequence[CustomGradient], index: Index):
        self.customs, self.index = customs, index
        self.held: dict[ast.AST, set[_Held]] = defaultdict(set)
        self.followed: set[tuple[ast.AST, _Held, ast.Call]] = set()
        self.variables: dict[tuple[Scope, str], None] = {}
        self.maps: dict[ast.Call, File] = {}

    def follow(self, node: ast.AST, held: _Held, file: File) -> None:
        if (node, held, self.origin) in self.followed:
            return
        if len(held.path) > 8:  # a variable that is packed into itself
            raise _refusal(node, file)
        self.followed.add((node, held, self.origin))
        self.held[node].add(held)
        parent = file.parent(node)
        match parent:
            case ast.Assign(targets=[target]):
                self._bind(target, held, file)
            case ast.Tuple(elts=items) if node in items and not _has_star(items[: items.index(node)]):
                self.follow(parent, held.at(items.index(node)), file)
            case ast.Subscript(slice=ast.Constant(value=int(position)), ctx=ast.Load()) if held.path:
                if position == held.path[0]:
                    self.follow(parent, held.inner, file)
            case ast.Call(func=callee) if callee is node and held == _PULLBACK:
                self.follow(parent, _GRADIENT.at(0), file)
            case ast.Call() if held == _GRADIENT and self._maps_over(parent, node, file):
                self.maps[parent] = file
                self.follow(parent, _GRADIENT, file)
            case ast.Return() | ast.Lambda():
                self._return(node, held, file)
            case _:
                raise _refusal(parent if isinstance(parent, ast.expr) else node, file)

    def _bind(self, target: ast.AST, held: _Held, file: File) -> None:
        if isinstance(target, ast.Tuple) and held.path and not _has_star(target.elts[: held.path[0] + 1]):
            if held.path[0] < len(target.elts):
                return self._bind(target.elts[held.path[0]], held.inner, file)
        if isinstance(target, ast.arg):
            function = next(node for node in file.ancestors(target) if isinstance(node, FUNCTIONS))
            name, scope = target.arg, file.scope_in(function)
        elif isinstance(target, ast.Name) and target.id in file.scope_of(target).bindings:
            name, scope = target.id, file.scope_of(target)
        else:
            raise _refusal(target, file)
        self.held[target].add(held)
        for read in _reads(scope, name):
            self.variables[scope, name] = None
            self.follow(read, held, file)

    def _maps_over(self, call: ast.Call, tree: ast.AST, file: File) -> bool:
        is_map = self.index.external_name(call.func, file) in TREE_MAPS
        return is_map and tree in call.args[1:] and not call.keywords

    def _return(self, node: ast.AST, held: _Held, file: File) -> None:
        function = file.scope_of(node).node
        if held == _GRADIENT.at(0) and any(custom.backward.node is function for custom in self.customs):
            return
        customs = [custom for custom in self.customs if custom.forward.node is function]
        if not customs or held.path[:1] != (1,) or not self._is_used_only_as_a_rule(function, file):
            raise _refusal(node, file)
        for custom in customs:
            if ast.unparse(self.origin.args[1]) != custom.forward.node.args.args[0].arg:
                raise _refusal(self.origin, file)
            self._bind(custom.backward.node.args.args[-2], held.inner, custom.backward.file)

    def _is_used_only_as_a_rule(self, function: ast.AST, file: File) -> bool:
        rules = {node for custom in self.customs for node in custom.rules}
        if not isinstance(function, ast.FunctionDef):
            return function in rules
        bindings = file.scope_of(function).lookup(function.name)
        return len(bindings) == 1 and rules.issuperset(_reads(bindings[0].scope, function.name))

    def check_variables(self) -> None:
        for scope, name in self.variables:
            bindings = scope.bindings[name]
            kinds = set().union(*(self.held[binding.node] for binding in bindings))
            for binding in (binding for binding in bindings if self.held[binding.node] != kinds):
                raise _refusal(binding.node, scope.file)

    def check_maps(self) -> None:
        for call, file in self.maps.items():
            leaf_function = call.args[0]
            code: list[ast.AST] = [leaf_function]
            if isinstance(leaf_function, ast.Name):
                bindings = file.scope_of(leaf_function).lookup(leaf_function.id)
                code += (binding.value or binding.node for binding in bindings)
            is_stateful = any(
                isinstance(node, ast.Nonlocal | ast.Global)
                or getattr(node, "attr", getattr(node, "id", "")) in _STATEFUL
                for root in code
                for node in descendants(root)
            )
            if is_stateful or any(self.held[tree] != {_GRADIENT} for tree in call.args[1:]):
                raise _refusal(call, file)

    def check_results(self, backward: Function) -> None:
        """Its first result has to be such a gradient, or `None`, which stands for zeros in both."""
        function, file = backward.node, backward.file
        returns = (node for node in descendants(function) if isinstance(node, ast.Return))
        results = [node.value or node for node in returns if file.scope_of(node).node is function]
        for result in [function.body] if isinstance(function, ast.Lambda) else results:
            is_zero = isinstance(result, ast.Tuple) and [*map(ast.unparse, result.elts[:1])] == ["None"]
            if not is_zero and self.held[result] != {_GRADIENT.at(0)}:
                raise _refusal(result, file)
