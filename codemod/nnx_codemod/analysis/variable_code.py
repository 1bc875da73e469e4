"""The code that makes each parameter and variable."""

from __future__ import annotations

import ast
import re

from nnx_codemod.analysis.availability import leaves
from nnx_codemod.analysis.dependencies import Dependencies
from nnx_codemod.analysis.initializers import unboxed
from nnx_codemod.analysis.interpreter.module_api import KEY
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.symbols import (
    LOOSE,
    Axis,
    Library,
    Span,
    Sym,
    Text,
    call,
    constant,
)
from nnx_codemod.analysis.values import (
    Function,
    Weight,
    code_of,
    holds,
)
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.linen_names import BUILT_IN_COLLECTIONS


def variable_type(collection: str) -> Sym:
    known = BUILT_IN_COLLECTIONS.get(collection)
    return Library(f"flax.nnx.{known}" if known else f"<collection>.{collection}")


def parameter(m: Machine, site: Site, dependencies: Dependencies) -> Sym:
    if why := dependencies.gap(site.initial):
        raise site.problem("unknown-size", f"a parameter cannot be made in `__init__`, as {why}")
    assert site.initial is not None
    return call(
        Library("flax.nnx.Param"), unboxed(m, site, _without_lambda(site, site.initial), dependencies)
    )


def _without_lambda(site: Site, code: Sym) -> Sym:
    """`(lambda key: body)(rngs.params())` as just the body."""
    given = site.arguments.positional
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
        or site.arguments.keywords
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


def variable(m: Machine, site: Site, dependencies: Dependencies) -> Sym | None:
    """A variable's construction, or `None` if a method has to allocate it."""
    known = constant(site.name.value) if site.name else None
    is_tested = known is not None and (site.collection, known.value) in m.found.tested_variables
    gap = dependencies.gap(site.initial)
    parts = list(leaves(site.initial)) if site.initial else []
    reads_batch = any(
        isinstance(p, Span) or (isinstance(p, Axis) and p.index >= 0) or getattr(p, "kind", "") == "dtype"
        for p in parts
    )
    if not (gap or is_tested or (reads_batch and not site.in_setup)):
        assert site.initial is not None
        initial = unboxed(m, site, _without_lambda(site, site.initial), dependencies)
        return call(variable_type(site.collection), initial)
    statement = site.frame.file.parent(site.node)
    if site.in_setup or site.levels or known is None or not isinstance(statement, ast.Assign | ast.Expr):
        raise site.problem(
            "late-variable",
            "a variable's first value is only known during a call, and cannot be set there",
        )
    site.is_late = True
    return None
