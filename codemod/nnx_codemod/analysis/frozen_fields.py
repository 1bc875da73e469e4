"""Linen turns the lists in a field into tuples, and some code relies on it, such as `Conv` for pairs of padding."""

from __future__ import annotations

from dataclasses import replace

from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.symbols import Op, Sym, definition_of, expanded, rewrite, walk
from nnx_codemod.analysis.values import Layer, code_of, holds, with_code


def freeze_inner_lists(site: Site) -> None:
    """Write the lists inside a list or tuple as tuples. The outer one is a matter for the class that takes it."""
    for name, given in site.fields.items():
        code = code_of(given.value)
        if code and not holds(given.value, Layer) and any(map(_holds_list, walk(expanded(code)))):
            frozen = replace(given, value=with_code(given.value, rewrite(expanded(code), _frozen)))
            site.fields[name], old = frozen, site.arguments
            site.arguments = replace(
                old,
                positional=tuple(frozen if each is given else each for each in old.positional),
                keywords={key: frozen if each is given else each for key, each in old.keywords.items()},
            )


def _is_list(sym: Sym) -> bool:
    return isinstance(held := definition_of(sym), Op) and held.name == "list"


def _holds_list(sym: Sym) -> bool:
    return isinstance(sym, Op) and sym.name in ("list", "tuple") and any(map(_is_list, sym.args))


def _frozen(sym: Sym) -> Sym | None:
    if not _holds_list(sym):
        return None
    items = (rewrite(item, _frozen) for item in sym.parts)
    return sym.rebuilt(tuple(Op("tuple", item.parts) if _is_list(item) else item for item in items))
