"""Inputs that are sequences of arrays, such as a U-Net's skips. `__init__` can be given their widths."""

from __future__ import annotations

import ast

from nnx_codemod.analysis.interpreter.branches import widths_name
from nnx_codemod.analysis.interpreter.state import Frame, Machine
from nnx_codemod.analysis.symbols import Input, Query, Sym, call
from nnx_codemod.analysis.values import Rest, Seq
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import descendants

_WALKERS = ("enumerate", "zip", "reversed", "list", "tuple")


def as_list(m: Machine, frame: Frame, source: Input) -> Seq | None:
    """The input as a sequence, if the method goes through it and never uses it as anything else."""
    names = (
        node for node in descendants(frame.node) if isinstance(node, ast.Name) and node.id == source.name
    )
    uses = {_use(frame.file, name) for name in names if isinstance(name.ctx, ast.Load)}
    if "other" in uses or not uses & {"walk", "pop"} or source in m.found.optional:
        return None
    widths: Sym = Query(source, "widths")
    if "pop" in uses:
        widths = m.define(widths_name(source.name), call("list", widths))
        widths.definition = None
    return Seq((Rest(),), "list", widths)


def _use(file: File, node: ast.expr) -> str:
    match parent := file.parent(node):
        case ast.For() | ast.comprehension():
            return "walk"
        case ast.Attribute(attr="pop"):
            return "pop"
        case ast.Call(func=ast.Name(id="len")):
            return "item"
        case ast.Call(func=ast.Name(id=function)) if function in _WALKERS:
            return "pop" if function == "list" else "walk"
        case ast.Subscript(slice=ast.Slice()):
            return "walk"
        case ast.Subscript(slice=key, ctx=ast.Load()) if parent.value is node and _is_position(file, key):
            return "walk" if any(isinstance(part, ast.Name) for part in descendants(key)) else "item"
    return "other"


def _is_position(file: File, key: ast.expr) -> bool:
    """Whether it is a number, and so no key of a dict."""
    if isinstance(key, ast.Name):
        loops = (n for n in file.ancestors(key) if isinstance(n, ast.For | ast.ListComp))
        headers = (n if isinstance(n, ast.For) else n.generators[0] for n in loops)
        return any(_counts(header, key.id) for header in headers)
    if isinstance(key, ast.BinOp):
        return isinstance(key.op, ast.Sub) or _is_position(file, key.left) or _is_position(file, key.right)
    return isinstance(key, ast.UnaryOp) or type(getattr(key, "value", None)) is int


def _counts(loop: ast.For | ast.comprehension, name: str) -> bool:
    code, target = ast.unparse(loop.iter), ast.unparse(loop.target).strip("(")
    if code.startswith("enumerate("):
        return target.startswith(f"{name},")
    return target == name and code.startswith(("range(", "reversed(range("))
