"""Which classes still need their migration data."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from nnx_codemod.callers.callables import Callables
from nnx_codemod.callers.checkpoint_helpers import LINEN_LAYOUT_COMMENT
from nnx_codemod.callers.lookup import Lookup

DATA = frozenset(
    f"linen_{name}"
    for name in "names sizes examples state on_use setup flags fields factories lifts stacks jit intercepted format".split()
)
_ADAPTER = "nnx_runtime.NNXToLinen"
#: These read the data of whatever model they are given.
_READERS = (
    "nnx_runtime.load_linen_variables",
    "nnx_runtime.to_linen_variables",
    "nnx_runtime.checkpoint",
)


@dataclass(frozen=True)
class Needs:
    #: For each class that is needed, a place that needs it.
    classes: dict[ast.ClassDef, ast.AST]
    #: A place that may need any class.
    everything: ast.AST | None
    #: Whether some code still runs on Linen's variables, and so may go on saving them.
    has_adapter: bool

    def of(self, node: ast.ClassDef) -> ast.AST | None:
        return self.classes.get(node) or self.everything


def library_uses(lookup: Lookup, *words: str) -> Iterator[tuple[ast.expr, str]]:
    """Each whole dotted name from outside the project, in the files that mention one of the words."""
    for file in lookup.files_mentioning(*words):
        for node in ast.walk(file.tree):
            if (
                isinstance(node, ast.Name | ast.Attribute)
                and isinstance(node.ctx, ast.Load)
                and not isinstance(file.parent(node), ast.Attribute)
                and (name := lookup.external(node))
            ):
                yield node, name


def linen_handlers(lookup: Lookup) -> list[ast.Try]:
    """The `try` statements by which rewritten callers load Linen's checkpoints."""
    return [
        node
        for file in map(
            lookup.adopt, lookup.index.files(lookup.index.paths_with(LINEN_LAYOUT_COMMENT.encode()))
        )
        for node in ast.walk(file.tree)
        if isinstance(node, ast.Try) and len(node.handlers) == 1 and not node.orelse and not node.finalbody
        if file.lines[node.handlers[0].lineno - 1].endswith(LINEN_LAYOUT_COMMENT)
    ]


def find_needs(lookup: Lookup, removable: list[ast.Try]) -> Needs:
    """`removable` are the handlers that will go if no adapter is left."""
    callables = Callables(lookup)
    uses = list(
        library_uses(lookup, "nnx_runtime", "NNXToLinen", *(name.rpartition(".")[2] for name in _READERS[:2]))
    )
    has_adapter = any(name.startswith(_ADAPTER) for _, name in uses)
    classes: dict[ast.ClassDef, ast.AST] = {}
    everything = None
    for node, name in uses:
        call = lookup.parent(node)
        if name.startswith(_ADAPTER) and isinstance(call, ast.Call) and call.func is node and call.args:
            origins = callables.origins(call.args[0])
            if not all(isinstance(lookup.definition(origin), ast.ClassDef) for origin in origins):
                everything = everything or node
            arguments = (*call.args, *(keyword.value for keyword in call.keywords))
            reach = lookup.reach(origin for argument in arguments for origin in callables.origins(argument))
            classes = dict.fromkeys((n for n in reach if isinstance(n, ast.ClassDef)), node) | classes
        elif any(keyword.arg == "needs_path" for keyword in getattr(call, "keywords", ())):
            everything = everything or node  # the path comes from the names in all its parents
        elif name.startswith((_ADAPTER, *_READERS)):
            is_going = not has_adapter and any(h in removable for h in lookup.file(node).ancestors(node))
            everything = everything or (None if is_going else node)
    if classes:
        first = next(iter(classes.values()))
        loose = [
            node for node in classes_with_data(lookup) if node not in classes and _is_passed_on(lookup, node)
        ]
        classes = (
            dict.fromkeys((n for n in lookup.reach(loose) if isinstance(n, ast.ClassDef)), first) | classes
        )
    return Needs(classes, everything, has_adapter)


def _is_passed_on(lookup: Lookup, node: ast.ClassDef) -> bool:
    """A class in a registry or a configuration may be built by any model, without being named there."""
    references = lookup.references((lookup.scope(node), node.name))
    parents = [(reference, lookup.parent(reference)) for reference in references]
    is_direct = (getattr(p, "func", None) is r or isinstance(p, ast.ClassDef | ast.arg) for r, p in parents)
    return bool(node.decorator_list) or not references or not all(is_direct)


def classes_with_data(lookup: Lookup) -> list[ast.ClassDef]:
    return [node for file in lookup.files_mentioning(*DATA) for node in file.classes if data_of(node)]


def data_of(node: ast.ClassDef) -> list[ast.stmt]:
    found: list[ast.stmt] = []
    for statement in node.body:
        match statement:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) | ast.FunctionDef(name) if (
                name in DATA
            ):
                found.append(statement)
    return found
