"""What names stand for, and what is known of build-time values from their declarations."""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from nnx_codemod.analysis.geometry import is_integer
from nnx_codemod.analysis.interpreter import closures
from nnx_codemod.analysis.interpreter.branches import narrowed
from nnx_codemod.analysis.interpreter.quoting import quoted_code
from nnx_codemod.analysis.interpreter.state import Frame, Machine
from nnx_codemod.analysis.site import ClassCode
from nnx_codemod.analysis.symbols import (
    NONE,
    Cond,
    Const,
    Field,
    Global,
    Input,
    Library,
    Op,
    Query,
    Sym,
    Text,
    Value,
    definition_of,
    text,
)
from nnx_codemod.analysis.values import (
    Function,
    Impossible,
    Opaque,
    Outside,
    ProjectClass,
    code_of,
    with_code,
)
from nnx_codemod.project.file import Binding, File
from nnx_codemod.project.index import Definition, External, Package, Target
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.linen_names import RENAMED, linen_name

_NUMBER_CODE = re.compile(r"math\.|(int|float|len|round)\(|(jax\.numpy|np|numpy)\.(pi|e|inf|nan)$")
_SIZE_WORDS = re.compile(
    r"(dim|size|features|width|channels|heads|units|depth|classes|scale|eps|epsilon|rate)$|^(d|n|num)_"
)


def name(m: Machine, node: ast.Name) -> Value:
    value = m.lookup(node.id)
    if value is not None and not is_imported(m, node):
        return closures.as_of_now(m, narrowed(m, value))
    bindings = m.file.scope_of(node).lookup(node.id)
    scope = bindings[0].scope.node if bindings else m.file.tree
    if value is None and not isinstance(scope, ast.Module) and scope not in m.file.ancestors(m.cls.node):
        if isinstance(scope, ast.ClassDef) and bindings[-1].value:
            return outside_methods(m, bindings[-1].value, m.file)
        return Impossible() if scope is m.frame.node else Opaque()
    return resolved(
        m, m.index.resolve(node, m.file), (code_of(value) if value else None) or Global(node.id, m.file)
    )


def is_imported(m: Machine, node: ast.Name) -> bool:
    bindings = m.file.scope_of(node).lookup(node.id)
    return bool(bindings) and isinstance(bindings[0].node, ast.alias)


def dotted(m: Machine, node: ast.Attribute) -> Value | None:
    """A dotted name that starts at a module, such as `jnp.zeros` or `layers.Block`."""
    root: ast.expr = node
    path = ""
    while isinstance(root, ast.Attribute):
        path, root = f".{root.attr}{path}", root.value
    if not isinstance(root, ast.Name) or root.id == "self":
        return None
    local = m.lookup(root.id)
    if local is not None and not is_imported(m, root):
        return None
    if not isinstance(m.index.resolve(node.value, m.file), External | Package):
        return None
    return resolved(
        m,
        m.index.resolve(node, m.file),
        text((code_of(local) if local else None) or Global(root.id, m.file), path),
    )


def resolved(m: Machine, target: Target, spelling: Sym) -> Value:
    if isinstance(target, External):
        return Outside(target.name, code=library_code(target.name) or spelling)
    if isinstance(target, Definition) and isinstance(target.node, ast.FunctionDef):
        return Function(target.node, target.file, code=spelling)
    if isinstance(target, Definition) and isinstance(target.node, ast.ClassDef):
        cls = m.flows.classes.get(target.node, target.file)
        return ProjectClass(
            target.node, target.file, code=ClassCode(cls, spelling) if cls.framework else spelling
        )
    if isinstance(target, Binding) and target.value and isinstance(target.scope.node, ast.Module):
        file = target.scope.file
        if (
            isinstance(spelling, Global)
            and isinstance(target.value, ast.Constant)
            and type(target.value.value) is int
        ):
            return replace(spelling, is_integer=True)
        if m.flows.builds_layers(target.value, file) and _is_never_changed(m, target):
            if not any(held.kind == "instance" for held in m.flows.of(target.value, file)):
                return with_code(outside_methods(m, target.value, file), spelling)
    return spelling


def _is_never_changed(m: Machine, binding: Binding) -> bool:
    assert isinstance(binding.node, ast.Name)
    for file in m.index.files(m.index.paths_mentioning([binding.node.id])):
        for mention in file.mentions.get(binding.node.id, ()):
            parent = file.parent(mention)
            if isinstance(parent, ast.Subscript) and not isinstance(parent.ctx, ast.Load):
                return False
            if isinstance(parent, ast.Attribute) and parent.attr in ("update", "setdefault", "append", "pop"):
                return False
    return True


def library_code(dotted_name: str) -> Sym | None:
    """Flax's and JAX's names are spelt anew in each file; Linen's become NNX's where those are the same."""
    head, dot, rest = linen_name(dotted_name).partition(".")
    if head in RENAMED:
        return Library(RENAMED[head] + dot + rest)
    is_respelt = dotted_name.startswith(("flax.", "jax.", "functools.", "nnx_runtime."))
    return Library(dotted_name) if is_respelt else None


def outside_methods(m: Machine, node: ast.expr, file: File, closure: Frame | None = None) -> Value:
    """Evaluate an expression of a class body or a module."""
    if any(frame.node is node for frame in m.frame.chain()):
        return Opaque()
    outer, m.frame = m.frame, Frame(node, file, closure=closure, caller=m.frame)
    statement, m.statement = m.statement, None
    m.path.variables[m.frame] = {}
    try:
        return m.evaluate(node)
    finally:
        del m.path.variables[m.frame]
        m.frame, m.statement = outer, statement


def annotation_of(m: Machine, sym: Value) -> str:
    sym = definition_of(sym) if isinstance(sym, Sym) else sym
    spec = m.cls.fields.get(sym.name) if isinstance(sym, Field) else None
    return ast.unparse(spec.annotation).strip("'") if spec and spec.annotation else ""


def is_number(m: Machine, value: Value) -> bool:
    if not isinstance(value, Sym):
        return False
    sym = definition_of(value)
    if isinstance(sym, Const):
        return isinstance(sym.value, int | float)
    if isinstance(sym, Cond):
        return is_number(m, sym.then) or is_number(m, sym.otherwise)
    if isinstance(sym, Op) and sym.name in ("+", "*", "/", "**", "or", "-", "neg", "//", "%"):
        return all(is_number(m, arg) for arg in sym.args)
    if isinstance(sym, Global):
        return is_integer(sym) or _is_literal_number(m, sym)
    if isinstance(sym, Library | Text) and _NUMBER_CODE.match(_spelling(sym)):
        return True
    if isinstance(sym, Query) and sym.kind == "value":
        return True
    if isinstance(sym, Field):
        return set(re.findall(r"\w+", annotation_of(m, sym))) - {"Optional", "None"} in ({"int"}, {"float"})
    if isinstance(sym, Text) and isinstance(last := sym.pieces[-1], str) and last.startswith("."):
        return bool(_SIZE_WORDS.search(last[1:]))
    return is_integer(sym)


def _is_literal_number(m: Machine, name: Global) -> bool:
    value = getattr(m.index.resolve_name(name.name, name.file.scope), "value", None)
    parts = descendants(value) if isinstance(value, ast.expr) else []
    return bool(parts) and all(isinstance(part, ast.Constant | ast.BinOp | ast.UnaryOp) for part in parts)


def _spelling(sym: Sym) -> str:
    """The start of some code, as far as it is a dotted name."""
    if isinstance(sym, Text):
        return "".join(piece if isinstance(piece, str) else _spelling(piece) for piece in sym.pieces[:3])
    return sym.name if isinstance(sym, Library | Global) else "?"


def may_be_none(m: Machine, value: Value) -> bool:
    if isinstance(value, Input):
        return value in m.found.optional
    sym = definition_of(value) if isinstance(value, Sym) else value
    if isinstance(sym, Field) and sym.name in m.cls.fields:
        default = m.cls.fields[sym.name].default
        return bool(re.search("None|Optional", annotation_of(m, sym))) or (
            isinstance(default, ast.Constant) and default.value is None
        )
    return sym == NONE or (
        isinstance(sym, Cond) and (may_be_none(m, sym.then) or may_be_none(m, sym.otherwise))
    )


def defaults_to_zero(m: Machine, value: Value) -> bool:
    sym = definition_of(value) if isinstance(value, Sym) else value
    spec = m.cls.fields.get(sym.name) if isinstance(sym, Field) else None
    return spec is not None and isinstance(spec.default, ast.Constant) and spec.default.value == 0


def default_code(m: Machine, node: ast.expr, file: File) -> Sym | None:
    """A field's default as a parameter's default. Any module in it stays a Linen one."""
    if not any(
        isinstance(part, ast.Call) and m.flows.classes.of(part.func, file) for part in descendants(node)
    ):
        if not any(held.kind == "instance" for held in m.flows.of(node, file)):
            return code_of(outside_methods(m, node, file))
    outer, m.frame = m.frame, Frame(node, file, caller=m.frame)
    try:
        return quoted_code(m, node)
    finally:
        m.frame = outer
