"""Removes what the rewrite left unused: keys, example inputs, parameters and train state classes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from nnx_codemod.callers import signatures
from nnx_codemod.callers.callables import Callables, Function, bind, parameter_names
from nnx_codemod.callers.lookup import Lookup, is_spread
from nnx_codemod.callers.training import train_state_classes
from nnx_codemod.callers.writer import Writer, look_at
from nnx_codemod.project.file import File, Scope
from nnx_codemod.project.index import Definition
from nnx_codemod.project.sources import Sources

_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def prune(sources: Sources, texts: dict[Path, str], is_writable: Callable[[Path], bool]) -> dict[Path, str]:
    """What the author left unused stays."""
    before = Callables(look_at(sources, {}))
    unused_before: dict[Path, set[Hashable]] = {}
    while True:
        callables = Callables(look_at(sources, texts))
        writer = Writer(callables.lookup)
        for file in _files(callables.lookup, texts):
            if file.path not in unused_before:
                (old,) = _files(before.lookup, [file.path])
                unused_before[file.path] = {_identity(old, node) for node in _unused(before, old)}
            unused = [
                n for n in _unused(callables, file) if _identity(file, n) not in unused_before[file.path]
            ]
            _remove_statements(writer, callables, unused)
        # Parameters wait for a pass of their own, since their arguments may lie in the statements that go.
        changed = writer.texts() or _without_parameters(callables, texts, unused_before, is_writable)
        if not changed:
            return texts
        texts = texts | changed


def _files(lookup: Lookup, paths: Iterable[Path]) -> list[File]:
    return [lookup.adopt(file) for file in lookup.index.files(paths)]


def _identity(file: File, node: ast.AST) -> Hashable:
    """Tells a binding in the new text from the others, and finds it in the old."""
    outer = tuple(
        getattr(n, "name", "") for n in file.ancestors(node) if isinstance(n, Function | ast.ClassDef)
    )
    if isinstance(node, ast.Name):
        return outer, node.id, ast.unparse(getattr(file.statement_of(node), "value", node))
    return outer, getattr(node, "arg", None) or getattr(node, "name", "")


def _unused(callables: Callables, file: File) -> Iterator[ast.AST]:
    lookup = callables.lookup
    for node in ast.walk(file.tree):
        for name, binding in _removable(lookup, node):
            scope = file.scope_in(node) if isinstance(binding, ast.arg) else file.scope_of(node)
            is_own = name in scope.bindings and not isinstance(scope.node, ast.ClassDef)
            if is_own and not _is_read(lookup, scope, name, binding):
                yield binding


def _removable(lookup: Lookup, node: ast.AST) -> list[tuple[str, ast.AST]]:
    """The names that `node` binds, if it is of a kind that a rewrite can leave unused."""
    match node:
        case ast.FunctionDef(_, arguments):
            return [(arg.arg, arg) for arg in (*arguments.args, *arguments.kwonlyargs)]
        case ast.Assign([target]):
            return [
                (name.id, name) for name in getattr(target, "elts", [target]) if isinstance(name, ast.Name)
            ]
        case ast.ClassDef(name, [base]) if train_state_classes(lookup, base) is not None:
            return [(name, node)]
        case ast.alias(name, asname) if lookup.file(node).path.name != "__init__.py" and name != "*":
            meaning = lookup.index.resolve_name(asname or name, lookup.scope(node))
            return [(asname or name, node)] if isinstance(meaning, Definition) else []
    return []


def _is_read(lookup: Lookup, scope: Scope, name: str, binding: ast.AST) -> bool:
    """Whether a read may see the value that `binding` gives, other than a read that only feeds that binding."""
    file = scope.file
    statement = file.statement_of(binding)
    loops = {n for n in file.ancestors(binding) if isinstance(n, _LOOPS) and file.scope_of(n) is scope}
    updated = [n for n in lookup.names_of((scope, name)) if isinstance(file.parent(n), ast.AugAssign)]
    for read in (*lookup.reads((scope, name)), *updated):
        if not isinstance(binding, ast.Name):
            return True
        if file.statement_of(read) is statement:
            # In a loop, the other targets of `key, subkey = split(key)` need the new key too.
            targets = getattr(file.parent(binding), "elts", ())
            is_needed = any(_is_read_anywhere(lookup, target) for target in targets if target is not binding)
            if loops and (is_needed or not lookup.is_pure(statement)):
                return True
        elif (
            file.scope_of(read) is not scope
            or read.lineno > statement.lineno
            or loops & {*file.ancestors(read)}
        ):
            return True
    is_exported = not scope.parent and any(quote + name + quote in file.text for quote in "\"'")
    return is_exported or bool(lookup.foreign_uses((scope, name)))


def _is_read_anywhere(lookup: Lookup, target: ast.expr) -> bool:
    variable = lookup.variable(target) if isinstance(target, ast.Name) else None
    return not variable or bool(lookup.reads(variable))


def _is_pure(callables: Callables, node: ast.expr) -> bool:
    """Also counts a `jit` of a function, and the call of a function that only returns a pure expression."""
    lookup = callables.lookup
    if isinstance(node, ast.Call) and all(map(lookup.is_pure, (*node.args, *node.keywords))):
        callee = callables.callee(node.func)
        body = callee.function.body if callee and isinstance(callee.function, ast.FunctionDef) else None
        if (
            callables.applied(node)
            or body
            and all(isinstance(s, ast.Return | ast.Expr) and lookup.is_pure(s) for s in body)
        ):
            return True
    return lookup.is_pure(node)


def _remove_statements(writer: Writer, callables: Callables, unused: list[ast.AST]) -> None:
    lookup = callables.lookup
    writer.remove_imports([node for node in unused if isinstance(node, ast.alias)])
    for node in unused:
        file = lookup.file(node)
        statement = file.statement_of(node)
        if isinstance(node, ast.ClassDef):
            writer.remove(node)
        elif (
            isinstance(statement, ast.Assign)
            and isinstance(node, ast.Name)
            and _is_pure(callables, statement.value)
        ):
            targets = getattr(statement.targets[0], "elts", statement.targets)
            if all(target in unused or getattr(target, "id", "") == "_" for target in targets):
                writer.remove(statement)
            elif node.id != "_" and not any(isinstance(n.ctx, ast.Load) for n in file.mentions.get("_", ())):
                writer.replace(node, "_")


def _without_parameters(
    callables: Callables,
    texts: dict[Path, str],
    unused_before: dict[Path, set[Hashable]],
    is_writable: Callable[[Path], bool],
) -> dict[Path, str]:
    lookup = callables.lookup
    writer = Writer(lookup)
    for file in _files(lookup, texts):
        unused: dict[ast.AST, list[str]] = {}
        for node in _unused(callables, file):
            if isinstance(node, ast.arg) and _identity(file, node) not in unused_before[file.path]:
                unused.setdefault(file.statement_of(node), []).append(node.arg)
        for function, names in unused.items():
            assert isinstance(function, ast.FunctionDef)
            calls = callables.uses(function).calls
            if all(is_writable(lookup.file(call).path) for call in calls):
                _drop_parameters(
                    writer, callables, function, [n for n in names if _can_drop(callables, function, n)]
                )
    return writer.texts()


def _can_drop(callables: Callables, function: ast.FunctionDef, name: str) -> bool:
    uses = callables.uses(function)
    for call in uses.calls:
        argument, callee = bind(call, function).get(name), callables.callee(call.func)
        if not callee or (not callables.lookup.is_pure(argument) if argument else is_spread(call)):
            return False
        for transform in callee.transforms:
            chosen = [transform.chosen(prefix, function) for prefix in ("", "static_", "donate_")]
            is_by_position = any("shardings" in (option or "") for option in transform.options)
            if None in chosen or is_by_position:
                return False
            if transform.kind != "jit" and name in (chosen[0] or parameter_names(function)[:1]):
                return False
    return bool(uses.calls) and not uses.others


def _drop_parameters(
    writer: Writer, callables: Callables, function: ast.FunctionDef, names: list[str]
) -> None:
    if not names:
        return
    change = signatures.Change(function, dict.fromkeys(names, ()))
    signatures.rewrite_header(writer, change, function.returns)
    calls = callables.uses(function).calls
    for call in calls:
        signatures.rewrite_call(writer, change, call, dict.fromkeys(names, ()))
    callees = filter(None, (callables.callee(call.func) for call in calls))
    for transform in {transform for callee in callees for transform in callee.transforms}:
        signatures.rewrite_transform(writer, change, transform)
