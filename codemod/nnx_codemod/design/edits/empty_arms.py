"""Rewrites a branch of which only the `else` is left, so that it does not read `if kind == "a": pass`."""

from __future__ import annotations

import ast

from nnx_codemod.design.edits.edits import Edits
from nnx_codemod.design.edits.lowering import joined, listed
from nnx_codemod.interpret.trace.sites import Source
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import Op, Sym


def skip_empty_arms(branch: ast.If, removed: set[ast.stmt], edits: Edits) -> list[ast.stmt]:
    """Gives the `else` block the opposite test, and returns it. Returns nothing if the branch stays as it is."""
    file, arms = edits.file, [branch]
    while (
        (rest := arms[-1].orelse) and isinstance(rest[0], ast.If) and file.source(rest[0]).startswith("elif")
    ):
        arms.append(rest[0])
    if not all(removed.issuperset(arm.body) for arm in arms) or removed.issuperset(rest):
        return []
    if file.comments_between(file.span(branch)[0], file.span(rest[0])[0]) or not removed.isdisjoint(arms):
        return []
    edits.inverted[branch] = _none_of([arm.test for arm in arms]), arms[-1]
    return rest


def _none_of(tests: list[ast.expr]) -> Sym:
    equalities = [test for test in tests if isinstance(test, ast.Compare) and _compares_with_string(test)]
    if len(equalities) == len(tests) and len({ast.dump(test.left) for test in equalities}) == 1:
        subject, values = Source(equalities[0].left), [Source(test.comparators[0]) for test in equalities]
        if len(values) == 1:
            return Op("!=", (subject, values[0]))
        return Op("not in", (subject, joined("(", listed(values), ")")))
    match tests:
        case [ast.UnaryOp(op=ast.Not(), operand=operand)]:
            return Source(operand)
        case [test]:
            return Op("not", (Op("operand", (Source(test),)),))
    return Op("not", (Op("or", tuple(map(Source, tests))),))


def _compares_with_string(test: ast.Compare) -> bool:
    match test:
        case ast.Compare(
            left=ast.Name() | ast.Attribute(), ops=[ast.Eq()], comparators=[ast.Constant(value=str())]
        ):
            return not any(isinstance(part, ast.Call) for part in descendants(test))
    return False
