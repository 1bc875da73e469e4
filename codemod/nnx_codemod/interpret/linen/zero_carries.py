"""`nn.GRUCell(n).initialize_carry(key, shape)`: a cell that is built only to be asked for zeros."""

from __future__ import annotations

import ast

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python.sequences import with_width
from nnx_codemod.interpret.trace.frames import Arguments
from nnx_codemod.interpret.trace.sites import MadeUp, Site, Source
from nnx_codemod.project.file import File
from nnx_codemod.project.linen_names import linen_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import Dependence, Example, Library, Op, Sym, Value, call, needing, text
from nnx_codemod.symbolic.values import Opaque, Seq, as_size, with_code

#: How many arrays each cell's carry has.
_CARRIES = {"GRUCell": 1, "SimpleCell": 1, "MGUCell": 1, "LSTMCell": 2, "OptimizedLSTMCell": 2}
_PURE = ("int", "len", "tuple", "math.prod", "numpy.prod", "numpy.shape")


def zero_carry(m: Machine, node: ast.Call) -> Value | None:
    """Handles both the call that builds such a cell in a statement of its own, and the one that asks it."""
    if m.in_setup:
        return None
    is_cell = getattr(node.func, "attr", getattr(node.func, "id", "")) in _CARRIES
    if is_cell and isinstance(statement := m.file.parent(node), ast.Assign):
        asking = _only_use(m.file, statement)
        if asking and _cell_asked(m, asking) is node:
            m.edits.dropped |= {statement: m.file} if m.at.frame.is_editable else {}
            return Opaque()
    if (cell := _cell_asked(m, node)) is None:
        return None
    kind = linen_name(m.index.external_name(cell.func, m.file))
    is_numbered = not any(keyword.arg == "parent" for keyword in cell.keywords)
    if not m.at.frame.is_editable:
        if is_numbered and m.at.frame.compact:
            m.refuse("outside-helper", f"a function outside the class builds a `{kind}` for its carry", cell)
        return Opaque()
    if is_numbered and (other := _other_counter(m, kind)):
        m.refuse("shared-helper", f"`{other}` calls this too, and numbers its `{kind}` after this one", cell)
    if m.at.frame.compact and is_numbered:
        if m.at.levels or len(m.at.path.guards) > m.at.frame.compact.depths[1]:
            m.refuse(
                "automatic-names", f"a `{kind}` that only gives a carry takes a number, but not always", cell
            )
        m.spare_cells.append((kind, m.at.frame.compact))
    features = [*cell.args, *(keyword.value for keyword in cell.keywords if keyword.arg == "features")][0]
    shape = node.args[1]
    leading: list[Sym] = [Op("star", (text(Source(shape), "[:-1]"),))]
    if isinstance(shape, ast.Tuple) and shape.elts and not isinstance(shape.elts[-1], ast.Starred):
        leading = [Source(size) for size in shape.elts[:-1]]
    sizes = Op("tuple", (*leading, Source(features)))
    zeros = call(Library("jax.numpy.zeros"), sizes, Library("jax.numpy.float32"))
    m.rewrite(node, zeros if _CARRIES[kind] == 1 else Op("tuple", (zeros, zeros)))
    m.effects += 1
    width = as_size(m.evaluate(features))
    return _carry(kind, width, _zeros(m.evaluate(shape), width) if m.is_dry else None)


def _zeros(input_shape: Value, width: Sym) -> Sym:
    whole = as_size(input_shape)
    leading = whole.args[:-1] if isinstance(whole, Op) and whole.name == "tuple" else ()
    if not leading or getattr(whole.parts[-1], "name", "") == "star":
        leading = (Op("star", (text(whole, "[:-1]"),)),)
    return Example(call(Library("jax.numpy.zeros"), Op("tuple", (*leading, width))), Dependence.VALUE)


def _carry(kind: str, width: Sym, code: Sym | None) -> Value:
    state = with_code(with_width(width), code) if code else with_width(width)
    return state if _CARRIES[kind] == 1 else Seq((state, state), code=code and Op("tuple", (code, code)))


def before_first_call(site: Site, arguments: Arguments) -> Value | None:
    """What a cell's `initialize_carry` gives in a dry run, which cannot build the cell until it has a carry."""
    shape = arguments.bound(["rng", "input_shape"]).get("input_shape")
    if not site.target.rule or site.target.rule.linen not in _CARRIES or shape is None or site.why_wrapped:
        return None
    width = as_size(site.values.get("features"))
    zeros = _zeros(shape.value, width)
    is_exact = site.values.keys().isdisjoint(["carry_init", "param_dtype"])
    return _carry(site.target.rule.linen, width, zeros if is_exact else needing(zeros, MadeUp()))


def number_after_spares(m: Machine, site: Site) -> None:
    """Linen counted those cells too, so a later one of their kind needs its number spelt out."""
    spares = [kind for kind, activation in m.spare_cells if activation is site.at.activation]
    is_known = not site.target.factory and (site.target.rule or site.target.child)
    if not spares or site.given.name or (is_known and site.label not in spares):
        return
    alike = [
        s
        for s in m.sites
        if s.at.activation is site.at.activation and s.label == site.label and not s.given.name
    ]
    outside = site.at.activation.depths[1] if site.at.activation else 0
    if not is_known or any(s.at.levels or s.target.lifts or len(s.at.guards) > outside for s in alike):
        m.refuse("automatic-names", "its number depends on a cell that only gives a carry", site.at.node)
    site.given.number = len(alike) - 1 + spares.count(site.label)


def _other_counter(m: Machine, kind: str) -> str | None:
    """A Linen class that calls the running method on its class, and whose own cells would get other numbers."""
    owner, method = m.at.frame.owner, getattr(m.at.frame.node, "name", "")
    for cls in m.flows.classes.linen:
        if owner and cls is not owner and {owner.name, kind} <= cls.file.mentions.keys():
            code = ast.unparse(cls.node)
            if f"{owner.name}.{method}" in code and kind in code:
                return cls.name
    return None


def _cell_asked(m: Machine, node: ast.Call) -> ast.Call | None:
    """For a call of `initialize_carry`: the plain cell that was built for it alone."""
    if not isinstance(node.func, ast.Attribute) or node.func.attr != "initialize_carry":
        return None
    cell = node.func.value
    if isinstance(cell, ast.Name) and (bindings := m.file.scope_of(cell).lookup(cell.id)):
        statement = m.file.parent(bindings[0].node)
        if isinstance(statement, ast.Assign) and _only_use(m.file, statement) is node:
            cell = statement.value
    if not isinstance(cell, ast.Call) or linen_name(m.index.external_name(cell.func, m.file)) not in _CARRIES:
        return None
    options = [k for k in cell.keywords if ast.unparse(k) != "parent=None"]
    arguments = [*cell.args, *(k.value for k in options), *node.args]
    is_plain = len(cell.args) + len(options) == 1 and all(k.arg == "features" for k in options)
    if (
        not is_plain
        or len(node.args) != 2
        or node.keywords
        or any(isinstance(a, ast.Starred) for a in arguments)
    ):
        return None
    calls = [part for argument in arguments for part in descendants(argument) if isinstance(part, ast.Call)]
    # The key is dropped and the sizes may be repeated, so neither may advance an iterator or a generator.
    names = (m.index.external_name(part.func, m.file) for part in calls)
    return cell if all(name.startswith("jax.") or name in _PURE for name in names) else None


def _only_use(file: File, statement: ast.Assign) -> ast.Call | None:
    """The method call, in the very next statement, that is the only use of the variable."""
    target, body = statement.targets[0], getattr(file.parent(statement), "body", [])
    if len(statement.targets) > 1 or not isinstance(target, ast.Name) or statement not in body[:-1]:
        return None
    names = (node for node in descendants(file.scope_of(target).node) if isinstance(node, ast.Name))
    uses = [node for node in names if node.id == target.id and node is not target]
    if len(uses) != 1 or file.statement_of(uses[0]) is not body[body.index(statement) + 1]:
        return None
    user = file.parent(file.parent(uses[0]) or statement)
    return user if isinstance(user, ast.Call) else None
