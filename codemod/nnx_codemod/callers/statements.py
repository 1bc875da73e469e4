"""Traces statements: control flow, assignments and returns."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace

from nnx_codemod.callers.code import Code, Holder, joined
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import (
    Instance,
    Key,
    Lost,
    Memory,
    Module,
    Part,
    Plain,
    Record,
    Value,
    flows,
    is_lost,
    is_record,
    join,
    outline,
    parts,
    with_parts,
)

RESULT = "<result>"


def run(t: Tracer, statements: list[ast.stmt]) -> bool:
    for statement in statements:
        if t.attempts and not any(frame.is_transformed for frame in t.frames):
            for states in t.attempts:
                states.append(t.memory.copy())
        if not _statement(t, statement):
            return False
    return True


def _statement(t: Tracer, node: ast.stmt) -> bool:
    match node:
        case ast.Assign([target], source) | ast.AnnAssign(target, _, ast.expr() as source):
            _assign(t, node, target, source)
        case ast.Expr(source):
            value = t.evaluate(source)
            if t.vanishes(value):
                t.plan.statements.put(node, None, flows(value))
            elif not isinstance(source, ast.Call):
                t.as_plain(value, source)
        case ast.Return(source):
            finish(t, node, source)
            return False
        case ast.If(test, body, orelse):
            t.plain(test)
            return branch(t, [lambda: run(t, body), lambda: run(t, orelse)])
        case ast.Match(subject, cases):
            t.plain(subject)
            return branch(t, [lambda: True, *(_case(t, case) for case in cases)])
        case ast.For(target, source, body, orelse) | ast.AsyncFor(target, source, body, orelse):
            t.plain(source)
            return loop(t, lambda: store(t, target, Plain()), lambda: run(t, body), orelse)
        case ast.While(test, body, orelse):
            return loop(t, lambda: t.plain(test), lambda: run(t, body), orelse)
        case ast.Break() | ast.Continue() if t.frame.loops:
            t.frame.loops[-1][isinstance(node, ast.Continue)].append(t.memory.copy())
            return False
        case ast.With(items, body) | ast.AsyncWith(items, body):
            for item in items:
                t.plain(item.context_expr)
                if item.optional_vars:
                    store(t, item.optional_vars, Plain())
            if any(t.lookup.called(item.context_expr) == "contextlib.suppress" for item in items):
                return _attempt(t, body, [[]], [], [])
            return run(t, body)
        case ast.Try() | ast.TryStar():
            return _attempt(t, node.body, [h.body for h in node.handlers], node.orelse, node.finalbody)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            for default in (*node.args.defaults, *node.args.kw_defaults):
                if default:
                    t.plain(default)
        case ast.Delete(targets):
            _delete(t, node, targets)
        case ast.ClassDef() | ast.AnnAssign():
            pass
        case _:
            _other(t, node)
            return not isinstance(node, ast.Raise)
    return True


def _other(t: Tracer, node: ast.stmt) -> None:
    children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    targets = [child for child in children if isinstance(getattr(child, "ctx", None), ast.Store)]
    for child in children:
        if child not in targets or isinstance(node, ast.AugAssign):
            t.plain(child)
    for target in targets:
        store(t, target, Plain())


def _delete(t: Tracer, node: ast.stmt, targets: list[ast.expr]) -> None:
    values = {target: t.evaluate(target) for target in targets}
    gone = [target for target, value in values.items() if isinstance(target, ast.Name) and t.vanishes(value)]
    rest: list[Code] = [target for target in targets if target not in gone]
    for target, value in values.items():
        if target not in gone:
            t.as_plain(value, target)
    if gone:
        t.plan.statements.put(node, ("del ", joined(rest)) if rest else None, flows(*values.values()))


def _case(t: Tracer, case: ast.match_case) -> Callable[[], bool]:
    return lambda: bool(not case.guard or t.plain(case.guard)) and run(t, case.body)


def branch(t: Tracer, paths: list[Callable[[], bool]]) -> bool:
    start, ends = t.memory, []
    for path in paths:
        t.memory = start.copy()
        if path():
            ends.append(t.memory)
    return _merge(t, ends)


def _merge(t: Tracer, states: list[Memory]) -> bool:
    if states:
        t.memory = join(states)
    return bool(states)


def loop(t: Tracer, head: Callable[[], object], body: Callable[[], bool], orelse: list[ast.stmt]) -> bool:
    """At least two passes, so that the second meets the keys and versions that the first left."""
    breaks: list[Memory] = []
    summary = None
    while True:
        continues = [t.memory.copy()]
        t.frame.loops.append((breaks, continues))
        head()
        if body():
            continues.append(t.memory)
        t.frame.loops.pop()
        _merge(t, continues)
        if summary == (summary := t.memory.summary()):
            return _merge(t, [*breaks, t.memory] if run(t, orelse) else breaks)


def _attempt(
    t: Tracer,
    body: list[ast.stmt],
    handlers: list[list[ast.stmt]],
    orelse: list[ast.stmt],
    final: list[ast.stmt],
) -> bool:
    interrupted = [t.memory.copy()]
    t.attempts.append(interrupted)
    is_done = run(t, body)
    t.attempts.pop()
    ends = [t.memory] if is_done and run(t, orelse) else []
    for handler in handlers:
        t.memory = join(interrupted).copy()
        if run(t, handler):
            ends.append(t.memory)
    if final:
        t.memory = join([*interrupted, *ends]).copy()
        return run(t, final) and bool(ends)
    return _merge(t, ends)


def _assign(t: Tracer, node: ast.stmt, target: ast.expr, source: ast.expr) -> None:
    value = t.evaluate(source)
    if t.vanishes(value):
        t.plan.statements.put(node, None, flows(value))
    elif t.shrinks(value):
        new_source = repack(t, source, value, returned=False)
        targets = _pattern(t, target, value, source)
        is_ignored = isinstance(targets, tuple) and [getattr(name, "id", "") for name in targets] == ["_"]
        t.plan.statements.put(node, new_source if is_ignored else (targets, " = ", new_source), flows(value))
    store(t, target, with_parts(value, lambda part: replace(part, is_returned=False)))


def _pattern(t: Tracer, target: ast.expr, value: Value, source: ast.expr, depth: int = 0) -> Code:
    """The targets that remain. `source` is the call that returns any new objects among them."""
    if not t.shrinks(value) or not isinstance(value, Record):
        return target
    if not isinstance(target, ast.Tuple | ast.List) or len(target.elts) != len(value.items):
        t.block(value, target, "unsupported-form", "{} holds weights together with other results")
        return target
    items: list[Code] = []
    for element, item in zip(target.elts, value.values):
        if t.vanishes(item):
            items += [t.create(instance, role, source) for instance, role in returned_objects(item)]
        else:
            items.append(_pattern(t, element, item, source, depth + 1))
    return ("(", joined(items), ")") if depth and len(items) > 1 else joined(items)


def returned_objects(value: Value) -> list[tuple[Instance, str]]:
    return [(part.instance, part.role) for part in parts(value) if part.is_returned]


def repack(t: Tracer, node: ast.expr, value: Value, *, returned: bool, depth: int = 0) -> Code:
    """A tuple without its weights, and with the objects that the function created if it is `returned`."""
    items: list[Code] = []
    if t.vanishes(value):
        items += _created(t, node, value)
    elif t.shrinks(value) and isinstance(node, ast.Tuple) and isinstance(value, Record):
        for element, item in zip(node.elts, value.values):
            if not t.vanishes(item):
                items.append(repack(t, element, item, returned=returned, depth=depth + 1))
            elif returned:
                items += _created(t, element, item)
    else:
        return node
    return ("(", joined(items), ")") if depth and len(items) > 1 else joined(items)


def _created(t: Tracer, node: ast.expr, value: Value) -> list[Holder]:
    return [t.holder(instance, role, node) for instance, role in returned_objects(value)]


def store(t: Tracer, target: ast.expr, value: Value) -> None:
    if isinstance(target, ast.Tuple | ast.List):
        for i, element in enumerate(target.elts):
            store(t, element, _item(t, target, value, i))
    elif isinstance(target, ast.Starred):
        store(t, target.value, t.as_plain(value, target))
    elif isinstance(target, ast.Name) and (variable := t.lookup.variable(target)):
        if variable[0] is not t.lookup.scope(target) and flows(value):
            value = t.block(value, target, "flow-escapes", "{} belongs to an outer scope")
        set_variable(t, variable, value)
    else:
        t.block(value, target, "flow-escapes", "the model or its weights are stored in {}")
        for child in ast.iter_child_nodes(target):
            if isinstance(child, ast.expr):
                t.plain(child)


def set_variable(t: Tracer, variable: tuple, value: Value) -> None:
    t.memory.variables[variable] = value
    if flows(value):
        t.plan.tracked[variable] |= flows(value)
    if not t.vanishes(value):
        (t.plan.factory_variables if isinstance(value, Module) else t.plan.kept).add(variable)


def _item(t: Tracer, pattern: ast.Tuple | ast.List, value: Value, position: int) -> Value:
    if isinstance(value, Plain | Key):
        return replace(value, term=t.term("item", value.term, position))
    if isinstance(value, Record) and is_record(value, "tuple") and len(value.items) == len(pattern.elts):
        return value.values[position]
    return t.block(value, pattern, "unsupported-form", "the items of {} cannot be told apart")


def finish(t: Tracer, node: ast.AST, source: ast.expr | None) -> None:
    """Leaves the function by `node`: a `return`, the body of a lambda, or the function's own end."""
    value = t.evaluate(source) if source else Plain()
    function = t.frame.scope.node
    if not t.frame.call and flows(value):
        value = t.block(value, node, "flow-escapes", "{} gives it to callers that cannot be followed")
    if source and (t.vanishes(value) or t.shrinks(value)):
        if t.vanishes(value) or isinstance(source, ast.Tuple):
            value = _mark_created(t, value)
        code = repack(t, source, value, returned=True)
        if isinstance(function, ast.Lambda):
            t.plan.replacements.put(
                source, ("(", code, ")") if _is_list(code) else code or "None", flows(value)
            )
        else:
            is_last = isinstance(function, ast.FunctionDef) and node is function.body[-1]
            t.plan.statements.put(
                node, ("return ", code) if code else None if is_last else "return", flows(value)
            )
    if not is_lost(value):
        t.plan.results.put(function, (outline(value), _layout(t, value)), flows(value))
    t.memory.variables[RESULT] = Lost() if is_lost(value) else value
    t.frame.returns.append(t.memory.copy())


def _is_list(code: Code) -> bool:
    return isinstance(code, tuple) and ", " in code


def _mark_created(t: Tracer, value: Value) -> Value:
    """Objects that this function created are returned where their weights first appear."""
    created = {key for key, holder in t.frame.holders.items() if not isinstance(holder.source, str)}

    def mark(part: Part) -> Part:
        is_first = (part.instance, part.role) in created
        created.discard((part.instance, part.role))
        return replace(part, is_returned=is_first)

    return with_parts(value, mark)


def _layout(t: Tracer, value: Value) -> tuple | None:
    """What becomes of a result, for the function's annotation. `None` if it stays as it is."""
    if t.vanishes(value):
        return ("roles", *(role for _, role in returned_objects(value)))
    if t.shrinks(value) and isinstance(value, Record):
        return ("items", *(_layout(t, item) for item in value.values))
    return ("factory",) if isinstance(value, Module) else None
