"""New code as a template, whose pieces get their text only once all edits and names are known."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from nnx_codemod.project.file import Scope

MODEL, OPTIMIZER = "model", "optimizer"


@dataclass(frozen=True)
class Holder:
    """The variable that will hold a model or an optimizer in one scope."""

    scope: Scope
    #: The parameter that it replaces, or the call that creates it.
    source: str | ast.AST
    role: str


@dataclass(frozen=True)
class Library:
    """A library name, to be spelled as the file does."""

    name: str


@dataclass(frozen=True)
class String:
    value: str


@dataclass(frozen=True)
class Helper:
    """One of the functions that are added to a file for its checkpoints."""

    name: str
    layout: str
    #: What reads the checkpoint: `bytes`, `orbax`, or `checkpoints` for Flax's module of that name.
    reader: str = ""


@dataclass(frozen=True)
class Arguments:
    """A bracketed list. Items that are the user's nodes keep the comments beside them."""

    items: tuple[Code, ...]


#: Text, one of the user's nodes with the edits inside it, a late piece, or a sequence of these.
Code = str | ast.AST | Holder | Library | String | Helper | Arguments | tuple["Code", ...]


def call(function: Code, *arguments: Code) -> Code:
    return (function, Arguments(arguments))


def nnx(name: str) -> Library:
    return Library(f"flax.nnx.{name}")


def joined(items: list[Code], separator: str = ", ") -> Code:
    return tuple(piece for item in items for piece in (separator, item))[1:]


def atom(node: ast.expr) -> Code:
    """The node, safe to put before a dot or beside an operator."""
    is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript | ast.Constant)
    return node if is_atom else ("(", node, ")")
