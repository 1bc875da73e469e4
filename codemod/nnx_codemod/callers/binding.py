"""Binds the model to each jitted step ahead of its loop, with `nnx.jit_partial`.

Plain `nnx.jit` walks the model on every call, which makes a small model's step several times slower than
Linen's. See `benchmarks/jit_forms.py`.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from nnx_codemod.callers import signatures
from nnx_codemod.callers.callables import Callables, Transform, bind, positional_names
from nnx_codemod.callers.code import Code, call, nnx
from nnx_codemod.callers.emit import Step
from nnx_codemod.callers.writer import Writer, look_at
from nnx_codemod.project.file import COMPREHENSIONS, Scope
from nnx_codemod.project.sources import Sources

_LOOPS = (ast.For, ast.AsyncFor, ast.While, *COMPREHENSIONS)


@dataclass
class _Bindings:
    """Where one step is bound, and the functions that pass the bound step on to where it is called."""

    #: For a scope and the objects' names there: the name of the bound step, the function, and what needs it.
    places: dict[tuple[Scope, tuple[str, ...]], tuple[str, ast.expr, list[ast.Call]]] = field(
        default_factory=dict
    )
    #: For a function: the parameter before which it takes the step, and the argument that each call gives.
    passed: dict[ast.FunctionDef, tuple[str, dict[ast.Call, str]]] = field(default_factory=dict)


def bind_steps(
    sources: Sources, texts: dict[Path, str], steps: Iterable[Step]
) -> tuple[dict[Path, str], list[Step]]:
    """The new texts, and the steps that could not be bound."""
    failed = []
    for step in steps:
        binder = _Binder(Callables(look_at(sources, texts)), step)
        if binder.run():
            texts = texts | binder.writer.texts()
        else:
            failed.append(step)
    return texts, failed


class _Binder:
    def __init__(self, callables: Callables, step: Step):
        self.callables, self.lookup, self.step = callables, callables.lookup, step
        self.writer = Writer(self.lookup)
        self.bindings = _Bindings()

    def run(self) -> bool:
        (file,) = map(self.lookup.adopt, self.lookup.index.files([self.step.path]))
        found = [
            n
            for n in ast.walk(file.tree)
            if isinstance(n, ast.FunctionDef) and file.qualname(n) == self.step.qualname
        ]
        if len(found) != 1:
            return False
        function = self.function = found[0]
        objects = [name for name in positional_names(function) if name in self.step.objects]
        all_calls = self.callables.uses(function).calls
        # A call under another transform is traced into that, and costs nothing at run time.
        calls = [node for node in all_calls if not self._is_traced(node, set())]
        callees = {self.callables.callee(node.func) for node in calls}
        callee = callees.pop() if len(callees) == 1 else None
        if not callee or len(callee.transforms) != 1 or not objects:
            return False
        (transform,) = callee.transforms
        for node in calls:
            name = self._provide(node, node.args[: len(objects)], self._unjitted(node, transform))
            if not name:
                return False
            self.writer.replace(node, call(name, *node.args[len(objects) :], *node.keywords))
        self._write(self._options(transform, objects, calls))
        decorator = transform.call or transform.name
        if decorator in function.decorator_list and len(calls) == len(all_calls):
            lines = file.line_starts[decorator.lineno - 1], file.line_starts[decorator.end_lineno or 0]
            self.writer.edits(function).replace_span(*lines, "")
        return True

    def _is_traced(self, node: ast.AST, seen: set[ast.AST]) -> bool:
        function = next(
            (
                n
                for n in self.lookup.file(node).ancestors(node)
                if isinstance(n, ast.FunctionDef | ast.Lambda)
            ),
            None,
        )
        if not function or function in seen:
            return False
        calls = self.callables.uses(function).calls
        callees = filter(None, (self.callables.callee(c.func) for c in calls))
        return any(callee.transforms for callee in callees) or any(
            self._is_traced(c, seen | {function}) for c in calls
        )

    def _unjitted(self, node: ast.Call, transform: Transform) -> ast.expr:
        """`step` for a call of `jit(step)`, if that name means the same at the call."""
        inner = transform.call.args[0] if transform.call and self.callables.applied(transform.call) else None
        root = _root_name(inner) if inner else None
        if (
            inner
            and root
            and self.lookup.scope(root).lookup(root.id) == self.lookup.scope(node).lookup(root.id)
        ):
            return inner
        return node.func

    def _provide(self, user: ast.Call, objects: list[ast.expr], function: ast.expr) -> str | None:
        """The name by which `user` will know the bound step."""
        root = _root_name(function)
        names: list[ast.Name] = [node for node in (*objects, root) if isinstance(node, ast.Name)]
        places = [self.lookup.scope(user).lookup(name.id) for name in names]
        if len(names) != len(objects) + 1 or any(len(place) > 1 for place in places) or not all(places[:-1]):
            return None
        scope: Scope | None = self.lookup.scope(user)
        while scope and not any(place and place[0].scope is scope for place in places):
            scope = scope.parent
        assert scope
        ids = tuple(name.id for name in names[:-1])
        owner = scope.node
        are_parameters = all(isinstance(p[0].node, ast.arg) and p[0].scope is scope for p in places[:-1])
        is_local = places[-1] and places[-1][0].scope.parent and not self._is_global(function)
        if (
            isinstance(owner, ast.FunctionDef)
            and are_parameters
            and not is_local
            and self._runs_often(owner, ids)
        ):
            return self._pass_through(owner, ids, function)
        if (
            isinstance(owner, ast.Lambda)
            or scope.file is not self.lookup.file(function)
            and not self._is_global(function)
        ):
            return None
        if (scope, ids) not in self.bindings.places:
            is_second = any(other is scope for other, _ in self.bindings.places)
            self.bindings.places[scope, ids] = (
                self._name(scope, f"_{ids[0]}" if is_second else ""),
                function,
                [],
            )
        name, _, users = self.bindings.places[scope, ids]
        users.append(user)
        return name

    def _is_global(self, function: ast.expr) -> bool:
        is_top = self.function in self.lookup.file(self.function).tree.body
        return is_top and self.lookup.definition(function) is self.function

    def _runs_often(self, function: ast.FunctionDef, objects: tuple[str, ...]) -> bool:
        """Whether one model meets this function more than once. Binding there would compile each time."""
        calls = self.callables.uses(function).calls
        if len(calls) != 1:
            return bool(calls)
        ancestors = list(self.lookup.file(calls[0]).ancestors(calls[0]))
        caller = next((node for node in ancestors if isinstance(node, ast.FunctionDef)), None)
        if any(isinstance(node, _LOOPS) for node in ancestors[: ancestors.index(caller) if caller else None]):
            return True
        given = tuple(getattr(bind(calls[0], function).get(name), "id", "") for name in objects)
        if not caller:
            return False
        bindings = self.lookup.file(caller).scope_in(caller).bindings
        is_created_here = any(
            not isinstance(b.node, ast.arg) for name in given for b in bindings.get(name, ())
        )
        return not is_created_here and self._runs_often(caller, given)

    def _pass_through(
        self, owner: ast.FunctionDef, objects: tuple[str, ...], function: ast.expr
    ) -> str | None:
        name = self._name(self.lookup.file(owner).scope_in(owner), "")
        if owner in self.bindings.passed:
            return name if self.bindings.passed[owner][0] == objects[0] else None
        arguments: dict[ast.Call, str] = {}
        self.bindings.passed[owner] = (objects[0], arguments)
        for user in self.callables.uses(owner).calls:
            given = bind(user, owner)
            if not all(n in given for n in objects) or not (
                argument := self._provide(user, [given[n] for n in objects], function)
            ):
                return None
            arguments[user] = argument
        return name

    def _name(self, scope: Scope, suffix: str) -> str:
        name = f"jit_{self.function.name.strip('_')}{suffix}"
        while name in scope.file.mentions or scope.lookup(name):
            name += "_"
        return name

    def _options(self, transform: Transform, objects: list[str], calls: list[ast.Call]) -> list[Code]:
        """`jit_partial` counts all bound arguments as one, and cannot match positions with names itself."""
        rest = positional_names(self.function)[len(objects) :]
        options: list[Code | None] = []
        for prefix in ("static_", "donate_"):
            chosen = transform.chosen(prefix, self.function) or []
            by_name = {keyword.arg for node in calls for keyword in node.keywords}
            count = max(
                len(rest) if any(isinstance(a, ast.Starred) for a in n.args) else len(n.args) - len(objects)
                for n in calls
            )
            numbers = [0] if set(chosen) & set(objects) else []
            numbers += [i + 1 for i, name in enumerate(rest[:count]) if name in chosen]
            names = [name for name in chosen if name not in objects and (name in by_name or None in by_name)]
            options += [
                signatures.option(f"{prefix}argnums", numbers),
                signatures.option(f"{prefix}argnames", names),
            ]
        # Tree mode is a little faster, but refuses a layer that is held twice.
        return [*filter(None, options), "graph=False" if self.step.is_tree else "graph_updates=False"]

    def _write(self, options: list[Code]) -> None:
        for (scope, objects), (name, function, users) in self.bindings.places.items():
            code = (f"{name} = ", call(nnx("jit_partial"), self._spell(function, scope), *objects, *options))
            self._insert(scope, code, [*objects, getattr(_root_name(function), "id", "")], users)
        for owner, (first, arguments) in self.bindings.passed.items():
            name = self._name(self.lookup.file(owner).scope_in(owner), "")
            old = next(arg for arg in ast.walk(owner.args) if isinstance(arg, ast.arg) and arg.arg == first)
            change = signatures.Change(
                owner, {first: [name, first]}, annotations={first: old.annotation or ""}
            )
            signatures.rewrite_header(self.writer, change, owner.returns)
            for user, argument in arguments.items():
                signatures.rewrite_call(
                    self.writer, change, user, {first: [argument, bind(user, owner)[first]]}
                )

    def _spell(self, function: ast.expr, scope: Scope) -> str:
        if scope.file is self.lookup.file(function):
            return ast.unparse(function)
        name, home = self.function.name, self.lookup.file(self.function)
        if getattr(self.lookup.index.resolve_name(name, scope), "node", None) is self.function:
            return name
        return self.writer.imports(scope.node).add(
            self.lookup.index.import_path(home, scope.file), name, name
        )

    def _insert(self, scope: Scope, code: Code, needs: list[str], users: list[ast.Call]) -> None:
        """As late as possible, but outside the loop."""
        file = scope.file
        nodes = [
            b.node for name in needs for b in scope.bindings.get(name, ()) if not isinstance(b.node, ast.arg)
        ]
        latest = max(map(file.statement_of, nodes), key=file.span, default=None)
        block = file.block_of(latest) if latest else scope.node.body  # type: ignore[attr-defined]
        after = block[block.index(latest) + 1 :] if latest else block
        tops = [next((n for n in file.ancestors(user) if n in after), None) for user in users]
        if all(top and not isinstance(top, ast.FunctionDef | ast.ClassDef) for top in tops) or not latest:
            self.writer.insert_before(next(s for s in after if s in tops), code, above_comments=True)
        else:
            self.writer.insert_after(latest, code)


def _root_name(node: ast.expr) -> ast.Name | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node if isinstance(node, ast.Name) else None
