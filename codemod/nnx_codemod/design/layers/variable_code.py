"""The code that makes each parameter and variable."""

from __future__ import annotations

import ast
import re

from nnx_codemod.design.layers.initializers import unboxed
from nnx_codemod.interpret.trace.dependencies import Dependencies
from nnx_codemod.interpret.trace.frames import Function
from nnx_codemod.interpret.trace.sites import Site, Weight
from nnx_codemod.interpret.trace.trace import ClassTrace
from nnx_codemod.project.linen_names import BUILT_IN_COLLECTIONS
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.availability import leaves
from nnx_codemod.symbolic.symbols import KEY, LOOSE, Axis, Library, Span, Sym, Text, call, constant
from nnx_codemod.symbolic.values import code_of, holds


def variable_type(collection: str) -> Sym:
    known = BUILT_IN_COLLECTIONS.get(collection)
    return Library(f"flax.nnx.{known}" if known else f"<collection>.{collection}")


def parameter(trace: ClassTrace, site: Site, dependencies: Dependencies) -> Sym:
    if why := dependencies.gap(site.given.initial):
        raise site.problem("unknown-size", f"a parameter cannot be made in `__init__`, as {why}")
    assert site.given.initial is not None
    return call(
        Library("flax.nnx.Param"),
        unboxed(trace, site, _without_lambda(site, site.given.initial), dependencies),
    )


def _without_lambda(site: Site, code: Sym) -> Sym:
    """`(lambda key: body)(rngs.params())` as just the body."""
    given = site.given.arguments.positional
    function = given[0].value
    if (
        not isinstance(function, Function)
        or not isinstance(node := function.node, ast.Lambda)
        or not isinstance(code, Text)
    ):
        return code
    quoted, names = code.pieces[0], [arg.arg for arg in node.args.args]
    values = [KEY] * (site.kind == "param") + [code_of(argument.value) for argument in given[1:]]
    inner = [
        part
        for part in descendants(node.body)
        if isinstance(part, ast.Lambda | ast.comprehension | ast.JoinedStr)
        or (isinstance(part, ast.Constant) and any(name in str(part.value) for name in names))
    ]
    if (
        not isinstance(quoted, Text)
        or not str(quoted.pieces[0]).startswith("lambda")
        or len(names) != len(values)
        or site.given.arguments.keywords
        or inner
        or any(holds(a.value, Weight) for a in given)
    ):
        return code
    uses = [part.id for part in descendants(node.body) if isinstance(part, ast.Name)]
    if site.kind == "param" and uses.count(names[0]) > 1:
        return code
    bound = dict(zip(names, values))
    pieces: list[str | Sym] = []
    for position, piece in enumerate(quoted.pieces):
        if isinstance(piece, Sym):
            pieces.append(piece)
            continue
        piece = piece.partition(":")[2].lstrip() if position == 0 else piece
        for i, chunk in enumerate(_NAME.split(piece)):
            pieces.append(bound[chunk] or chunk if i % 2 and chunk in bound else chunk)
    return Text(tuple(piece for piece in pieces if piece != ""), LOOSE)


#: A name that is not an attribute, a keyword or inside a simple string.
_NAME = re.compile(r"""(?<![\w.'"])([A-Za-z_]\w*)\b(?!\s*=[^=]|=$|['"])""")


def variable(trace: ClassTrace, site: Site, dependencies: Dependencies) -> Sym | None:
    """A variable's construction, or `None` if a method has to allocate it."""
    known = constant(site.given.name.value) if site.given.name else None
    is_tested = known is not None and (site.given.collection, known.value) in trace.variables.tested
    gap = dependencies.gap(site.given.initial)
    parts = list(leaves(site.given.initial)) if site.given.initial else []
    reads_batch = any(
        isinstance(p, Span) or (isinstance(p, Axis) and p.index >= 0) or getattr(p, "kind", "") == "dtype"
        for p in parts
    )
    if not (gap or is_tested or (reads_batch and not site.at.in_setup)):
        assert site.given.initial is not None
        initial = unboxed(trace, site, _without_lambda(site, site.given.initial), dependencies)
        return call(variable_type(site.given.collection), initial)
    statement = site.at.frame.file.parent(site.at.node)
    if (
        site.at.in_setup
        or site.at.levels
        or known is None
        or not isinstance(statement, ast.Assign | ast.Expr)
    ):
        raise site.problem(
            "late-variable",
            "a variable's first value is only known during a call, and cannot be set there",
        )
    site.decision.is_late = True
    return None
