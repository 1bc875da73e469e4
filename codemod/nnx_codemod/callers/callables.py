"""Which function a call runs, seen through `jit` and `grad`, and from where a function is called."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from nnx_codemod.callers.lookup import Lookup, Variable, is_spread, keywords, literal, own_nodes
from nnx_codemod.project.file import Binding, defaults, parameters

Function = ast.FunctionDef | ast.Lambda

_TRANSFORMS = {
    f"{library}.{kind}": kind for library in ("jax", "flax.nnx") for kind in ("jit", "grad", "value_and_grad")
}


@dataclass(frozen=True)
class Transform:
    kind: str
    #: The expression `jax.jit`.
    name: ast.expr
    #: The call whose keywords are its options, which may be a `partial`.
    call: ast.Call | None

    @property
    def options(self) -> dict[str | None, ast.expr]:
        return keywords(self.call) if self.call else {}

    def chosen(self, prefix: str, function: Function) -> list[str] | None:
        """The parameters that `PREFIXargnums` and `PREFIXargnames` choose. `None` if they are not literal."""
        positional, names = positional_names(function), []
        for option in (f"{prefix}argnums", f"{prefix}argnames"):
            value = literal(self.options[option]) if option in self.options else None
            for item in value if isinstance(value, tuple | list) else () if value is None else (value,):
                if isinstance(item, int) and 0 <= item < len(positional):
                    names.append(positional[item])
                elif isinstance(item, str):
                    names.append(item)
                else:
                    return None
        return names


@dataclass(frozen=True)
class Callee:
    function: Function
    #: Outermost first.
    transforms: tuple[Transform, ...] = ()


@dataclass(frozen=True)
class Uses:
    calls: tuple[ast.Call, ...]
    #: References that are not calls, so that the function may be called from anywhere.
    others: tuple[ast.AST, ...]


def positional_names(function: Function) -> list[str]:
    return [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)]


def bind(call: ast.Call, function: Function, skip: int = 0) -> dict[str, ast.expr]:
    """The arguments whose parameter is certain. `skip` leading parameters are given otherwise."""
    bound = {}
    for name, argument in zip(positional_names(function)[skip:], call.args):
        if isinstance(argument, ast.Starred):
            break
        bound[name] = argument
    named = {arg.arg for arg in (*function.args.args, *function.args.kwonlyargs)}
    return bound | {k.arg: k.value for k in call.keywords if k.arg in named}


class Callables:
    def __init__(self, lookup: Lookup):
        self.lookup = lookup
        self._callees: dict[ast.expr, Callee | None] = {}
        self._uses: dict[Function, Uses] = {}
        self._outer: dict[Function, set[Variable]] = {}

    def callee(self, node: ast.expr) -> Callee | None:
        if node not in self._callees:
            self._callees[node] = None  # ends cycles
            self._callees[node] = self._callee(node)
        return self._callees[node]

    def _callee(self, node: ast.expr) -> Callee | None:
        if isinstance(node, ast.Lambda):
            return Callee(node)
        if isinstance(node, ast.Call):
            if transform := self.applied(node):
                inner = self.callee(node.args[0])
                return inner and Callee(inner.function, (transform, *inner.transforms))
            factory = self.callee(node.func)
            product = factory and self._product(factory.function)
            return self.callee(product) if product else None
        target = self.lookup.resolve(node)
        if isinstance(target, Binding):
            return self.callee(target.value) if target.value else None
        function = self.lookup.definition(node)
        if not isinstance(function, ast.FunctionDef) or isinstance(
            self.lookup.parent(function), ast.ClassDef
        ):
            return None
        transforms = [t for decorator in function.decorator_list if (t := self._decorator(decorator))]
        return (
            Callee(function, tuple(transforms)) if len(transforms) == len(function.decorator_list) else None
        )

    def applied(self, call: ast.Call) -> Transform | None:
        """The transform in `jax.jit(function, ...)`."""
        kind = _TRANSFORMS.get(self.lookup.called(call))
        return (
            Transform(kind, call.func, call) if kind and len(call.args) == 1 and not is_spread(call) else None
        )

    def _decorator(self, node: ast.expr) -> Transform | None:
        name, call = node, None
        if isinstance(node, ast.Call):
            is_partial = self.lookup.called(node) == "functools.partial"
            if len(node.args) != is_partial or is_spread(node):
                return None
            name, call = node.args[0] if is_partial else node.func, node
        kind = _TRANSFORMS.get(self.lookup.external(name))
        return Transform(kind, name, call) if kind else None

    def _product(self, factory: Function) -> ast.expr | None:
        """What a function returns, if it has one `return` and one caller, so that its closure is one thing."""
        returns = [node for node in own_nodes(factory) if isinstance(node, ast.Return)]
        uses = self.uses(factory)
        return returns[0].value if len(returns) == len(uses.calls) == 1 and not uses.others else None

    def uses(self, function: Function) -> Uses:
        if function not in self._uses:
            self._uses[function] = Uses((), (function,))  # ends cycles
            self._uses[function] = self._find_uses(function)
        return self._uses[function]

    def _find_uses(self, function: Function) -> Uses:
        if isinstance(function, ast.Lambda):
            pending: list[ast.expr] = [function]
        elif isinstance(self.lookup.parent(function), ast.ClassDef):
            return Uses((), (function,))
        else:
            pending = self.lookup.references((self.lookup.scope(function), function.name))
        calls, others = [], []
        for node in pending:
            parent, callee = self.lookup.parent(node), self.callee(node)
            if not callee or callee.function is not function:
                others.append(node)
            elif isinstance(parent, ast.Call) and parent.func is node:
                calls.append(parent)
            elif (onward := self._onward(node)) is None:
                others.append(node)
            else:
                pending += [reference for reference in onward if reference not in pending]
        return Uses(tuple(calls), tuple(others))

    def _onward(self, node: ast.expr) -> list[ast.expr] | None:
        """The expressions that a function value goes on to."""
        parent = self.lookup.parent(node)
        if isinstance(parent, ast.Call) and self.applied(parent):
            return [parent]
        if isinstance(parent, ast.Assign) and len(parent.targets) == 1:
            target = parent.targets[0]
            variable = self.lookup.variable(target) if isinstance(target, ast.Name) else None
            if variable and not isinstance(variable[0].node, ast.ClassDef):
                return self.lookup.references(variable)
        factory = self.lookup.scope(node).node
        if isinstance(factory, ast.FunctionDef) and self._product(factory) is node:
            return list(self.uses(factory).calls)
        return None

    def outer_variables(self, function: Function) -> set[Variable]:
        """The variables of enclosing scopes that a function reads, itself or through those that it calls."""
        if function not in self._outer:
            found: set[Variable] = set()
            reached = [function]
            for caller in reached:
                own = self.lookup.file(caller).scope_in(caller)
                for node in ast.walk(caller):
                    if isinstance(node, ast.Name) and (variable := self.lookup.variable(node)):
                        found |= {variable} if own.parent and own.parent.lookup(node.id) else set()
                    elif isinstance(node, ast.Call) and (callee := self.callee(node.func)):
                        reached += [callee.function] if callee.function not in reached else []
            self._outer[function] = found
        return self._outer[function]

    def origins(self, node: ast.expr) -> list[ast.expr]:
        """The expressions that may give `node` its value. Where the trail is lost, its last step stands."""
        found, pending = [], [node]
        for step in pending:
            if earlier := self._earlier(step):
                pending += [source for source in earlier if source not in pending]
            else:
                found.append(step)
        return found or [node]

    def _earlier(self, node: ast.expr) -> list[ast.expr]:
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.Call):
            callee = self.callee(node.func)
            returns = own_nodes(callee.function) if callee and not callee.transforms else ()
            return [r.value for r in returns if isinstance(r, ast.Return) and r.value]
        target = self.lookup.resolve(node)
        bindings = [target] if isinstance(target, Binding) else []
        if not target and isinstance(node, ast.Name):
            bindings = self.lookup.scope(node).lookup(node.id)
        sources = [self._sources(binding) for binding in bindings]
        return [source for group in sources for source in group] if all(sources) else []

    def _sources(self, binding: Binding) -> list[ast.expr]:
        parent, function = self.lookup.parent(binding.node), binding.scope.node
        if isinstance(parent, ast.withitem):
            return [parent.context_expr]
        if not isinstance(binding.node, ast.arg) or not isinstance(function, Function):
            return [binding.value] if binding.value else []
        name, uses = binding.node.arg, self.uses(function)
        default = defaults(function.args).get(name)
        given = [bind(call, function).get(name, None if is_spread(call) else default) for call in uses.calls]
        return [source for source in given if source] if all(given) and not uses.others else []


def parameter_names(function: Function) -> list[str]:
    return [arg.arg for arg in parameters(function.args)]
