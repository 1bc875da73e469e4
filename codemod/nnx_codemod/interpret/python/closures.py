"""A function reads the variables round it when it is called, while its code for `__init__` names them as they were."""

from __future__ import annotations

import ast
from dataclasses import replace

from nnx_codemod.discover.effects import root_name
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.frames import Argument, Function
from nnx_codemod.project.file import COMPREHENSIONS, Binding, File
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.homes import reads_from_loop
from nnx_codemod.symbolic.symbols import Sym, Value, Var, walk
from nnx_codemod.symbolic.values import Seq, code_of, holds, members, with_code


def captured(function: ast.FunctionDef | ast.Lambda, file: File) -> dict[str, list[Binding]]:
    """The variables of enclosing functions that it reads."""
    read = (node for node in descendants(function) if isinstance(node, ast.Name))
    found = {
        node.id: file.scope_of(node).lookup(node.id) for node in read if _is_in_body(node, function, file)
    }
    outer = set(file.ancestors(function)) - {file.tree}
    return {
        name: bindings for name, bindings in found.items() if bindings and bindings[0].scope.node in outer
    }


def _is_in_body(node: ast.AST, function: ast.FunctionDef | ast.Lambda, file: File) -> bool:
    return function.args not in file.ancestors(node)


def closure(m: Machine, node: ast.FunctionDef | ast.Lambda, code: Sym | None) -> Function:
    seen = tuple((name, held) for name in captured(node, m.file) if (held := m.lookup(name)) is not None)
    return Function(node, m.file, m.at.frame, m.at.frame.owner, seen, code=code)


def as_of_now(m: Machine, value: Value) -> Value:
    """A function loses its code once a variable that it reads has changed."""
    if not isinstance(value, Function) or value.frame not in m.at.path.variables or m.in_setup:
        return value
    now = m.at.path.variables[value.frame]
    return value if all(now.get(name, held) is held for name, held in value.seen) else with_code(value, None)


def as_field(m: Machine, name: str, given: Argument) -> Argument:
    """A layer keeps the functions that it is given, and `__init__` goes on after building it."""
    functions = [each for each in members(given.value) if isinstance(each, Function) and each.frame]
    # Linen ran an initializer with the layer's first call, and so after all of `setup`.
    is_run_early = name.endswith(("init", "initializer", "init_fn"))
    if m.in_setup == is_run_early and any(_outlives_variables(m, each) for each in functions):
        return replace(given, value=_without_code(given.value))
    if not is_run_early:
        codes = (code_of(held) for each in functions for _, held in each.seen)
        m.calls.captured += (part for code in codes if code for part in walk(code) if isinstance(part, Var))
    return given


def is_run_late(m: Machine, node: ast.GeneratorExp) -> bool:
    """Whether a generator is put aside, and a variable that it reads is assigned before it may be run."""
    statement, scope = m.file.statement_of(node), m.file.scope_of(node)
    is_consumed = isinstance(user := m.file.parent(node), ast.Call) and not m.effects_of.is_iterator(
        user, m.file
    )
    names = (
        {part.id for part in descendants(node) if isinstance(part, ast.Name)} if not is_consumed else set()
    )
    return not isinstance(statement, ast.For) and any(
        m.file.span(binding.node)[0] >= m.file.span(statement)[1]
        for name in names - m.file.scope_in(node).bindings.keys()
        for binding in scope.bindings.get(name, ())
    )


def _without_code(value: Value) -> Value:
    if isinstance(value, Seq):
        return Seq(tuple(map(_without_code, value.items)), value.kind)
    return with_code(value, None) if holds(value, Function) else value


def _outlives_variables(m: Machine, function: Function) -> bool:
    """Whether a variable that it reads is assigned or changed again after it is made."""
    file, node = function.file, function.node
    loops = {
        outer for outer in file.ancestors(node) if isinstance(outer, (ast.For, ast.While, *COMPREHENSIONS))
    }
    for name, bindings in captured(node, file).items():
        scope = bindings[0].scope
        targets = (change.target for change in m.effects_of.within(_body(scope.node), file) if change.is_seen)
        places = [*(binding.node for binding in bindings), *(t for t in targets if root_name(t) == name)]
        if any(
            place is not node
            and (file.span(place) > file.span(node) or not loops.isdisjoint(file.ancestors(place)))
            for place in places
        ):
            return True
    codes = (code_of(held) for _, held in function.seen)
    own_loops = [level.loop for level in m.at.levels if level.loop]
    return not m.in_setup and any(
        code and reads_from_loop(m.program.homes, code, loop) for code in codes for loop in own_loops
    )


def _body(function: ast.AST) -> ast.AST:
    body = getattr(function, "body", function)
    return ast.Module(body, []) if isinstance(body, list) else body
