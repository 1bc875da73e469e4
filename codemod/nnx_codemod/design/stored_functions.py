"""Functions that `setup` stores, and that call its layers.

NNX copies a module for each transform, but not what a closure holds, which would go on using the old weights.
Such a function becomes a method.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping, Set
from dataclasses import dataclass

from nnx_codemod.design.draft import Draft
from nnx_codemod.interpret.trace.dependencies import written
from nnx_codemod.interpret.trace.frames import Frame, Function, Partial, Self
from nnx_codemod.interpret.trace.sites import ChildSize, Layer, Variable
from nnx_codemod.interpret.trace.trace import ClassTrace
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.symbolic.program import Assign, Line, Step
from nnx_codemod.symbolic.symbols import RNGS, Query, Sym, Value, Var, definition_of, rewrite, text
from nnx_codemod.symbolic.values import Method, code_of, holds, members


@dataclass(frozen=True)
class StoredFunctions:
    #: The code of each, by its attribute.
    methods: Mapping[str, Sym]
    #: The steps that `__init__` no longer has.
    dropped: Set[Step]


def as_methods(draft: Draft) -> StoredFunctions:
    trace, cls, methods = draft.trace, draft.cls, {}
    for site in draft.sites:
        given = (value for name, value in site.values.items() if name not in site.decision.call_fields)
        if site.kind == "layer" and not site.at.is_dead and any(_closes_over_layers(trace, v) for v in given):
            raise site.problem("unusual-code", f"`{site.label}` is given a function that calls another layer")
    names = [name for name, value in trace.stored.items() if _closes_over_layers(trace, value)]
    dropped = {step for step in draft.live if any(var.name in names for var in step.writes)}
    is_alone = len(trace.flows.classes.family_of(cls)) == 1 and "setup" in cls.own_methods
    for name in names:
        code = definition_of(code_of(trace.stored[name]) or RNGS)
        line = draft.dependencies.writers[code][0] if isinstance(code, Var) else None
        if isinstance(line, Line) and line.origin and getattr(line.origin[0], "decorator_list", None) == []:
            own = {code: text(name.removeprefix("self."))}
            code = rewrite(line.code, own.get)
            dropped.add(line)
        code = _on_self(trace, code)
        is_read = any(dropped.intersection(draft.dependencies.needs[step]) for step in draft.live - dropped)
        is_closed = not any(
            isinstance(part, Var | Query | ChildSize) or part == RNGS for part in written(code)
        )
        if is_read or not is_closed or not is_alone:
            message = f"`{name}` holds a function that calls layers, and cannot become a method"
            raise Unsupported("unusual-code", message, cls.node, cls.file)
        methods[name] = code
    return StoredFunctions(methods, dropped)


def _on_self(trace: ClassTrace, code: Sym) -> Sym:
    """`code` with attributes for the variables of `__init__`."""
    stored = {
        step.value: step.target.name
        for step in trace.program.root.steps
        if isinstance(step, Assign) and step.target.name.startswith("self.")
    }

    def rule(part: Sym) -> Sym | None:
        if not isinstance(part, Var):
            return None
        if name := part.name if part.name.startswith("self.") else stored.get(part):
            return text(name)
        return part.definition and rewrite(part.definition, rule)

    return rewrite(code, rule)


def _closes_over_layers(trace: ClassTrace, value: Value, seen: frozenset[ast.AST] = frozenset()) -> bool:
    for member in members(value):
        if isinstance(member, Partial | Method) and holds(member, Layer):
            return True
        if isinstance(member, Method) and isinstance(member.owner, Self):
            if (found := trace.cls.method(member.name)) and _reads_layers(trace, found[0], None, seen):
                return True
        elif (
            isinstance(member, Function)
            and member.frame
            and _reads_layers(trace, member.node, member.frame, seen)
        ):
            return True
    return False


def _reads_layers(
    trace: ClassTrace, function: ast.AST, frame: Frame | None, seen: frozenset[ast.AST]
) -> bool:
    if function in seen:
        return False
    own = {node.arg for node in descendants(function) if isinstance(node, ast.arg)}
    values: list[Value | None] = []
    for node in descendants(function):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            values.append(trace.stored.get(f"self.{node.attr}") or Method(Self(), node.attr))
        elif isinstance(node, ast.Name) and node.id not in own:
            outer = frame
            while outer and node.id not in outer.final:
                outer = outer.closure
            values.append(outer.final[node.id] if outer else None)
    return any(
        holds(value, Layer, Variable) or _closes_over_layers(trace, value, seen | {function})
        for value in filter(None, values)
    )
