"""What names stand for, and what is known of build-time values from their declarations."""

from __future__ import annotations

import ast
from dataclasses import replace

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python import closures
from nnx_codemod.interpret.python.branches import narrowed
from nnx_codemod.interpret.python.quoting import quoted_code
from nnx_codemod.interpret.trace.frames import Frame, Function, ProjectClass
from nnx_codemod.interpret.trace.sites import ClassCode
from nnx_codemod.project.file import Binding, File
from nnx_codemod.project.index import Definition, External, Package, Target
from nnx_codemod.project.linen_names import RENAMED, linen_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import Global, Library, Sym, Value, text
from nnx_codemod.symbolic.values import Impossible, Opaque, Outside, code_of, with_code


def name(m: Machine, node: ast.Name) -> Value:
    value = m.lookup(node.id)
    if value is not None and not is_imported(m, node):
        return closures.as_of_now(m, narrowed(m, value))
    bindings = m.file.scope_of(node).lookup(node.id)
    scope = bindings[0].scope.node if bindings else m.file.tree
    if value is None and not isinstance(scope, ast.Module) and scope not in m.file.ancestors(m.cls.node):
        if isinstance(scope, ast.ClassDef) and bindings[-1].value:
            return outside_methods(m, bindings[-1].value, m.file)
        return Impossible() if scope is m.at.frame.node else Opaque()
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
    if any(frame.node is node for frame in m.at.frame.chain()):
        return Opaque()
    outer, m.at.frame = m.at.frame, Frame(node, file, closure=closure, caller=m.at.frame)
    statement, m.at.statement = m.at.statement, None
    m.at.path.variables[m.at.frame] = {}
    try:
        return m.evaluate(node)
    finally:
        del m.at.path.variables[m.at.frame]
        m.at.frame, m.at.statement = outer, statement


def default_code(m: Machine, node: ast.expr, file: File) -> Sym | None:
    """A field's default as a parameter's default. Any module in it stays a Linen one."""
    if not any(
        isinstance(part, ast.Call) and m.flows.classes.of(part.func, file) for part in descendants(node)
    ):
        if not any(held.kind == "instance" for held in m.flows.of(node, file)):
            return code_of(outside_methods(m, node, file))
    outer, m.at.frame = m.at.frame, Frame(node, file, caller=m.at.frame)
    try:
        return quoted_code(m, node)
    finally:
        m.at.frame = outer
