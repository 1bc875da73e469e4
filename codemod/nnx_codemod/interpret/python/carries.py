"""The variables that a loop changes.

The body is interpreted once, with a fresh variable for each size that may change. A size that comes out as it went in
is then made an alias of its initial value, so that the loop leaves no trace of it.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace

from nnx_codemod.discover.effects import MUTATORS, variable_name
from nnx_codemod.interpret.linen.structs import completed
from nnx_codemod.interpret.machine import Machine, Unmodelled
from nnx_codemod.interpret.python import mutation
from nnx_codemod.interpret.python.assignment import rebound
from nnx_codemod.interpret.python.branches import widths_name
from nnx_codemod.interpret.python.sequences import widths_of
from nnx_codemod.interpret.trace.sites import Layer, Weight, stored_code
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import dependence, is_unknown
from nnx_codemod.symbolic.homes import hoisted, reads_from_loop
from nnx_codemod.symbolic.program import Assign, Carry, Home, Loop, Step
from nnx_codemod.symbolic.spans import rank, root_of, span_in, unknown_shape
from nnx_codemod.symbolic.symbols import (
    FALSE,
    TRUE,
    Axis,
    Const,
    Dependence,
    Example,
    Input,
    Op,
    Resized,
    Span,
    Sym,
    Unknown,
    Value,
    Var,
    cond,
    expanded,
    resolved,
    rewrite,
    text,
)
from nnx_codemod.symbolic.values import Array, Each, Map, Opaque, Rest, Seq, Shape, holds, map_sizes, options

Finish = Callable[[Value], Value]


@dataclass
class Changes:
    """What a loop's body does to variables, from its syntax."""

    assigned: set[str]
    #: Changed in place, or by `+=`.
    grown: set[str]
    #: Unpacked, changed in place, indexed by a number or compared with `None`: perhaps no array.
    inspected: set[str]


class Carries:
    def __init__(self, m: Machine, loop: Loop, changes: Changes, *, is_exact: bool):
        self.m = m
        #: The carries for single sizes, whose names say nothing of a variable.
        self.sizes: set[Step] = set()
        self.loop = loop
        #: Whether `__init__` runs the same iterations as the method.
        self.is_exact = is_exact
        self.inner = m.program.homes[loop.index]
        self.outer = Home(self.inner.tests, self.inner.loops[:-1])
        self.before = {frame: dict(names) for frame, names in m.at.path.variables.items()}
        self.finishers: dict[str, Finish] = {}
        self.left: dict[Sym, Sym] = {}
        # An object that is not modelled is changed where it is, so only an assignment makes a new variable.
        grown = {name for name in changes.grown if mutation.identity(m, name) not in m.unmodelled}
        changed = self.changed = sorted(changes.assigned | grown)
        for name in [*(f"~{name}" for name in changed), *changed]:
            if (names := m.scope_holding(name)) is not None:
                names[name], self.finishers[name] = self._enter(name, names[name], changes)

    def finish(self) -> None:
        m = self.m
        for frame, names in m.at.path.variables.items():
            for name, value in sorted(names.items(), key=lambda pair: not pair[0].startswith("~")):
                old = self.before.get(frame, {}).get(name)
                if name in self.finishers and names is m.scope_holding(name):
                    names[name] = self.finishers[name](value)
                elif old is None:
                    names[name] = self.leave(value, name)
                elif value is not old:  # changed by a helper, which the body did not reckon with
                    if isinstance(old, Seq | Map | Var) and name not in self.changed:
                        mutation.note_changed_by_helper(m, frame, name, old)
                    m.escape(Seq((old, value)))
                    names[name] = Opaque()

    def _carry(self, name: str, initial: Sym | None, *, generated: bool) -> Carry:
        initial = initial and hoisted(self.m.program.homes, initial, self.outer)
        carry = Carry(Var(name, generated=generated), Var(name, generated=generated), initial)
        self.loop.carries.add(carry)
        self.m.program.homes[carry.inside], self.m.program.homes[carry.after] = self.inner, self.outer
        return carry

    def _close(self, carry: Carry, final: Sym | None) -> Sym:
        final = Unknown() if final is None else hoisted(self.m.program.homes, resolved(final), self.inner)
        if carry.initial is not None and self._is_unchanged(carry, carry.initial, final):
            carry.inside.alias = carry.after.alias = carry.initial
            self.loop.carries.steps.remove(carry)
            return carry.initial
        final = self._before_change(carry, final)
        carry.final = final if self.is_exact else Unknown("the loop's iterations depend on the call")
        is_steady = self.is_exact and not reads_from_loop(
            self.m.program.homes, resolved(expanded(final)), self.loop
        )
        if is_steady and carry.inside.generated and carry.initial and self.loop.count and not self.m.is_dry:
            carry.after.definition = cond(
                Op(">", (self.loop.count, Const(0))), expanded(final), carry.initial
            )
        return carry.after

    def _before_change(self, carry: Carry, final: Sym) -> Sym:
        """A width that is a variable of the author's is copied before the loop changes that variable."""
        is_carried = any(
            final is other.inside for other in self.loop.carries.steps if isinstance(other, Carry)
        )
        if not isinstance(final, Var) or not is_carried or final.generated or not carry.inside.generated:
            return final
        for position, step in enumerate(self.loop.body.steps):
            inner = (step, *(each for block in step.blocks for each in block.walk()))
            if any(var.name == final.name for each in inner for var in each.writes):
                copy = Var(carry.inside.name, generated=True)
                self.loop.body.add(Assign(copy, final), position)
                self.m.program.homes[copy] = self.inner
                return copy
        return final

    @staticmethod
    def _is_unchanged(carry: Carry, initial: Sym, final: Sym) -> bool:
        if final is carry.inside or not carry.inside.generated or dependence(final):
            return final is carry.inside
        at_start = rewrite(expanded(final), lambda p: initial if p is carry.inside else None)
        starts = arithmetic.alternatives(initial)
        return any(arithmetic.same(a, b) for a in arithmetic.alternatives(at_start) for b in starts)

    def leave(self, value: Value, name: str) -> Value:
        """A value from the last iteration, as seen after the loop."""

        def outside(sym: Sym, label: str = "features") -> Sym:
            if not reads_from_loop(self.m.program.homes, sym, self.loop):
                return sym
            if isinstance(sym, Span):
                return Span(Unknown())
            if sym not in self.left:
                self.left[sym] = self._close(self._carry(label, None, generated=label == "features"), sym)
            return self.left[sym]

        code = stored_code(value)
        result = Opaque() if isinstance(value, Sym) else map_sizes(value, outside)
        if code is None:
            return result
        after, level = outside(code, name.lstrip("~")), dependence(code)
        return rebound(result, Example(after, level) if level and self.m.is_dry else after)

    def _enter(self, name: str, value: Value, changes: Changes) -> tuple[Value, Finish]:
        is_growing = name in changes.grown and name not in changes.assigned
        if isinstance(value, Map) and not value.entries and is_growing:
            value = Seq((), "dict", code=value.code)
        if isinstance(value, Seq) and is_growing:
            return self._enter_sequence(name, value)
        if isinstance(value, Seq) and not self.m.runs_in_order and value.code is None:
            if value.is_fixed and value.kind == "tuple" and all(type(i) is Array for i in value.items):
                return self._enter_tuple(name, value)
            if value.widths and not holds(value, Layer):
                return self._enter_sequence(name, value)
        if isinstance(value, Map) and is_growing and holds(value, Array) and not holds(value, Layer, Weight):
            return Map((), is_open=True), lambda final: (
                Map((), is_open=True)
                if isinstance(final, Map) and not holds(final, Layer)
                else self._lost(final)
            )
        code = stored_code(value)
        is_array = all(isinstance(option, Array | Opaque | Input) for option in options(value))
        if (
            is_array
            and not holds(value, Weight)
            and (isinstance(value, Array) or name not in changes.inspected)
        ):
            if not any(
                option in self.m.inputs.optional for option in options(value) if isinstance(option, Input)
            ):
                if code is None or not self.m.runs_in_order:
                    return self._enter_array(name, value)
        self.m.escape(value)
        if code is None:
            return Opaque(), lambda final: self._lost(final)
        generated = isinstance(code, Var) and code.generated
        carry = self._carry(name.lstrip("~") if name[0] != "<" else "x", code, generated=False)
        carry.inside.generated = carry.after.generated = generated or name[0] == "<"
        if self.m.is_dry:
            return self._enter_example(name, carry, dependence(code))

        def finish(final: Value) -> Value:
            after = self._close(carry, stored_code(final))
            if stored_code(final) is None and isinstance(final, Array):  # a sum that starts from 0
                return self.leave(final, name)
            return after if stored_code(final) is not None and not holds(final, Layer) else self._lost(final)

        return carry.inside, finish

    def _enter_example(self, name: str, carry: Carry, start: Dependence) -> tuple[Value, Finish]:
        """The body has to be interpreted again if it makes the variable depend on more of the examples."""
        variable = mutation.identity(self.m, name)
        key = (self.m.at.frame.node, f"<carried {name}>")
        level = max(start, dependence(self.loop.iterable), self.m.unmodelled.get(key, Dependence.NONE))

        def finish(final: Value) -> Value:
            if (end := dependence(stored_code(final))) > level and variable not in self.m.unmodelled:
                raise Unmodelled({key: end})
            after = self._close(carry, stored_code(final))
            if stored_code(final) is None or holds(final, Layer):
                return self._lost(final)
            return Example(after, max(level, end)) if level or end else after

        return Example(carry.inside, level) if level else carry.inside, finish

    def _lost(self, value: Value) -> Value:
        self.m.escape(value)
        return Opaque()

    def _enter_tuple(self, name: str, value: Seq) -> tuple[Value, Finish]:
        parts = [self._enter_array(f"{name}[{i}]", item) for i, item in enumerate(value.items)]

        def finish(final: Value) -> Value:
            if isinstance(final, Seq) and final.is_fixed and len(final.items) == len(parts):
                return Seq(tuple(close(item) for (_, close), item in zip(parts, final.items)))
            for _, close in parts:
                close(Opaque())
            return self._lost(final)

        return Seq(tuple(inside for inside, _ in parts)), finish

    def _enter_sequence(self, name: str, value: Seq) -> tuple[Value, Finish]:
        code, widths = stored_code(value), widths_of(self.m, value) if not self.m.runs_in_order else None
        generated = isinstance(code, Var) and code.generated
        label = code.name if isinstance(code, Var) else name
        carry = self._carry(label, code, generated=generated) if code else None
        sizes = self._carry(widths_name(label), widths, generated=False) if widths else None
        earlier = Rest()
        inside = Seq(
            (earlier,), value.kind, sizes.inside if sizes else None, code=carry.inside if carry else None
        )

        def finish(final: Value) -> Value:
            after = carry and self._close(carry, stored_code(final))
            final_widths = final.widths if isinstance(final, Seq) else None
            after_widths = self._close(sizes, final_widths) if sizes else None
            if not isinstance(final, Seq) or final.widths is None:
                after_widths = None
            if isinstance(final, Seq) and final.items[:1] and final.items[0] is earlier:
                items = (*value.items, *map(self._each, final.items[1:]))
            else:
                items = (Rest(),)
                self.m.escape(Seq((value, final)))
            result = Seq(items, value.kind, after_widths)
            return rebound(result, after) if after and stored_code(final) else result

        return inside, finish

    def _each(self, item: Value) -> Value:
        if isinstance(item, Rest | Span) or not self.is_exact:
            self.m.escape(item)
            return Rest()
        if isinstance(item, Array) and not isinstance(item, Weight):
            item = Array(tuple(hoisted(self.m.program.homes, size, self.outer) for size in item.shape))
        if isinstance(item, Each) and item.loop is None:
            return Each(self.loop, item.item, item.guard)
        return Each(self.loop, item)

    def _enter_array(self, name: str, value: Value) -> tuple[Value, Finish]:
        geometry = self.m.geometry
        known = set(geometry.arrays)
        shape = geometry.of(value)
        geometry.arrays &= known  # being changed in a loop does not show it to be an array
        if isinstance(value, Array) and rank(shape) and (struct := self._shadow_before(name)):
            shape = completed(self.m, shape, struct)  # so that a size which the loop keeps is known in it
        shape = (geometry.expose(shape, -1) or (shape, 0))[0]
        is_resized = Var("is_resized")
        carries = {
            i: self._carry("features", s, generated=True)
            for i, s in enumerate(shape)
            if not isinstance(s, Span)
        }
        self.sizes.update(carries.values())
        inside = tuple(
            carries[i].inside if i in carries else replace(size, base=Resized(root_of(size.base), is_resized))  # type: ignore[attr-defined, type-var]
            for i, size in enumerate(shape)
        )

        def finish(final: Value) -> Value:
            arrays = [option for option in options(final) if isinstance(option, Array)]
            end = geometry.of(final) if arrays else unknown_shape()
            start, end = self.m.geometry.aligned(self.m.geometry.expand(inside), self.m.geometry.expand(end))
            is_parallel = len(start) == len(end) and span_in(start) == span_in(end) and _same_rank(start, end)
            at = span_in(shape)
            is_kept = is_parallel and all(
                a == b for a, b in zip(start, end) if a not in [c.inside for c in carries.values()]
            )
            was_exact = at is None or not isinstance(getattr(shape[at], "base", None), Resized)
            is_resized.alias = FALSE if is_kept and was_exact else TRUE
            finals = dict(zip(start, end)) if is_parallel else dict(zip(start[-1:], end[-1:]))
            after = list(inside)
            for i, carry in carries.items():
                size = finals.get(carry.inside)
                after[i] = self._close_size(
                    name, carry, None if isinstance(size, Span) else size, i - len(shape)
                )
            if not arrays:
                return self._lost(final)
            if at is not None:
                after[at] = shape[at] if is_kept else after[at]
            sizes = tuple(after) if is_parallel else (*unknown_shape(), *after[-1:])
            return Array(sizes)

        return Array(inside), finish

    def _shadow_before(self, name: str) -> Sym | None:
        found = (names.get(f"~{name}") for frame, names in self.before.items() if frame is self.m.at.frame)
        return next((struct for struct in found if isinstance(struct, Sym) and not is_unknown(struct)), None)

    def _close_size(self, name: str, carry: Carry, final: Sym | None, axis: int) -> Sym:
        after = self._close(carry, final)
        name, bracket, item = name.partition("[")
        shape = f"{bracket}{item}.shape"
        shadow = next(
            (
                c
                for c in self.loop.carries.steps
                if isinstance(c, Carry) and c.inside.name == name and c not in self.sizes
            ),
            None,
        )
        if self.m.probing and shadow and after is carry.after and self._has_gap(carry):
            if shadow.initial and carry.final and not is_unknown(carry.final):
                carry.initial = Axis(text(shadow.initial, shape), axis)
                return after
            carry.inside.alias = Axis(text(shadow.inside, shape), axis)
            carry.after.alias = Axis(text(shadow.after, shape), axis)
            self.loop.carries.steps.remove(carry)
        return after

    @staticmethod
    def _has_gap(carry: Carry) -> bool:
        return any(is_unknown(sym) for sym in carry.reads)


def _same_rank(left: Shape, right: Shape) -> bool:
    spans = [size for size in (*left, *right) if isinstance(size, Span)]
    return len({(root_of(span.base), span.front + span.back) for span in spans}) <= 1


def changes_in(nodes: list[ast.AST]) -> Changes:
    changes = Changes(set(), set(), set())
    for node in (part for root in nodes for part in descendants(root)):
        if isinstance(node, ast.AugAssign):
            changes.grown.add(variable_name(node.target) or "")
        elif isinstance(node, ast.Assign):
            _note_assignment(node, changes)
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr | ast.For):
            changes.assigned.update(_stored_names(node.target))
        elif isinstance(node, ast.withitem) and node.optional_vars:
            changes.assigned.update(_stored_names(node.optional_vars))
        elif isinstance(node, ast.FunctionDef):
            changes.assigned.add(node.name)
        elif isinstance(node, ast.Attribute) and node.attr in MUTATORS:
            changes.grown.add(variable_name(node.value) or "")
            changes.inspected.add(variable_name(node.value) or "")
        elif isinstance(node, ast.Subscript):
            if not isinstance(node.ctx, ast.Load):
                changes.grown.add(variable_name(node.value) or "")
            if not isinstance(node.slice, ast.Tuple):
                changes.inspected.add(variable_name(node.value) or "")
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            changes.inspected.add(variable_name(node.left) or "")
    return changes


def _note_assignment(node: ast.Assign, changes: Changes) -> None:
    target, value = node.targets[0], node.value
    name = variable_name(target)
    if (
        name
        and isinstance(value, ast.BinOp)
        and isinstance(value.op, ast.Add)
        and variable_name(value.left) == name
    ):
        changes.grown.add(name)
    else:
        changes.assigned.update(stored for each in node.targets for stored in _stored_names(each))
    if isinstance(target, ast.Tuple):
        changes.inspected.add(variable_name(value) or "")


def _stored_names(target: ast.expr) -> list[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for part in target.elts for name in _stored_names(part)]
    name = variable_name(target.value if isinstance(target, ast.Starred) else target)
    return [name] if name else []
