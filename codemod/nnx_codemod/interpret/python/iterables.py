"""What a loop runs over: how often, with which items, and whether an earlier loop built them."""

from __future__ import annotations

import ast

from nnx_codemod.discover.effects import variable_name
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python import sequences
from nnx_codemod.interpret.python.branches import narrowed
from nnx_codemod.interpret.trace.sites import Layer
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.program import Line, Loop
from nnx_codemod.symbolic.symbols import Op, Sym, Value, Var, call, expanded, text
from nnx_codemod.symbolic.values import Array, Iteration, Opaque, Seq, as_sequence, as_size, code_of, holds

#: Passed to a body whose loop has already given the targets their values.
BOUND = Opaque()


def sources_of(value: Value) -> list[Value]:
    if isinstance(value, Iteration) and value.kind != "range":
        return [source for part in value.sources for source in sources_of(as_sequence(part))]
    return [value]


def count_of(m: Machine, value: Value) -> Sym | None:
    if isinstance(value, Iteration):
        if value.kind == "range":
            return (
                as_size(value.sources[0])
                if len(value.sources) == 1
                else code_of(value) and Op("len", (as_size(value),))
            )
        counts = [count_of(m, source) for source in value.sources[: 1 if value.kind == "enumerate" else None]]
        return (
            counts[0]
            if len(set(counts)) == 1
            else code_of(value) and Op("len", (call("list", as_size(value)),))
        )
    return as_size(sequences.length(m, value))


def element(m: Machine, value: Value, index: Sym, loop: Loop | None) -> Value:
    value = as_sequence(value)
    if isinstance(value, Iteration):
        if value.kind == "zip":
            return Seq(tuple(element(m, source, index, loop) for source in value.sources))
        if value.kind == "enumerate":
            number = arithmetic.add(index, as_size(value.sources[1])) if len(value.sources) > 1 else index
            return Seq((number, element(m, value.sources[0], index, loop)))
        return index if len(value.sources) == 1 else Op("[]", (as_size(value), index))
    if value is BOUND or (isinstance(value, Seq) and value.kind == "dict"):
        return Opaque()
    code = code_of(value)
    if (
        loop
        and code is not None
        and expanded(code) == expanded(loop.iterable)
        and isinstance(loop.target, Var)
    ):
        return loop.target
    found = sequences.subscripted(m, value, index)
    if isinstance(found, Opaque) and code is not None and not holds(value, Layer, Array):
        return Op(
            "[]", (code if isinstance(value, Seq) or _is_indexable(code) else call("list", code), index)
        )
    return found


def _is_indexable(code: Sym) -> bool:
    """Whether it is certainly not an iterator or a dict's view."""
    return not any(isinstance(piece, str) and "(" in piece for piece in getattr(expanded(code), "pieces", ()))


def loop_to_fuse(
    m: Machine, node: ast.AST, target: ast.expr | None, value: Value, sources: list[Value]
) -> Loop | None:
    """The loop that built the layers that this one takes in turn."""
    lists = [source for source in sources if holds(source, Layer) and getattr(source, "kind", "") != "dict"]
    if lists and not all(sequences.only_loop(source) for source in lists):
        return None
    counter = (
        target.elts[0]
        if isinstance(target, ast.Tuple) and getattr(value, "kind", "") == "enumerate"
        else target
    )
    indexed = [
        held
        for part in descendants(m.file.parent(node) or node if isinstance(node, ast.comprehension) else node)
        if isinstance(part, ast.Subscript)
        and counter
        and variable_name(part.slice) == (variable_name(counter) or 0)
        if (held := m.lookup(variable_name(part.value) or "")) and holds(held := narrowed(m, held), Layer)
        if getattr(held, "kind", "") != "dict" or m.cls.framework == "nnx"
    ]
    count = count_of(m, lists[0] if lists else value)
    current = {level.loop.final for level in m.at.levels if level.loop}
    loops: list[Loop] = []
    for source in [*lists, *indexed]:
        if (found := sequences.only_loop(source, by_index=m.cls.framework == "nnx")) and found[0] not in (
            *loops,
            *current,
        ):
            loop = found[0]
            is_as_long = count is not None and loop.count is not None and arithmetic.same(count, loop.count)
            is_in_reach = all(outer.final in current for outer in m.program.homes[loop.index].loops[:-1])
            if is_in_reach and (is_as_long or (lists and source is lists[0])):
                loops.append(loop)
    for other in loops[1:]:
        _merge(m, loops[0], other)
    return loops[0] if loops else None


def _merge(m: Machine, loop: Loop, other: Loop) -> None:
    """Make one loop of two that run equally often."""
    if other.block is not loop.block or other.block is None or other.target is None:
        return
    if len(other.targets) == len(loop.targets) and expanded(other.iterable) == expanded(loop.iterable):
        for var, same in zip(other.targets, loop.targets):
            var.alias = same
    elif other.targets != (other.index,):
        item = Op(
            "[]",
            (other.iterable if _is_indexable(other.iterable) else call("list", other.iterable), loop.index),
        )
        loop.body.add(
            Line(text(other.target, " = ", item), tuple(v for v in other.targets if v is not other.index))
        )
    other.index.alias = other.index.alias or loop.index
    other.block.steps.remove(other)
    for block, home in ((other.body, loop.body), (other.carries, loop.carries)):
        for step in block.steps:
            home.add(step)
    other.merged_into = loop
