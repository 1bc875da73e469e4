"""Find what a key of `linen_names`, such as `"convs[i][j]"`, stands for in a module."""

import ast
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from flax import nnx
from flax.core import FrozenDict

from nnx_runtime import internals

Key = str | int
Path = tuple[Key, ...]


class Letter(NamedTuple):
    """An index that runs over all items."""

    name: str


class Match(NamedTuple):
    path: Path
    found: Any
    indices: dict[str, Key]
    entry: Any


def items_of(container: Any) -> dict[Any, Any] | None:
    """The items of a container, or `None` for anything else."""
    if isinstance(container, tuple) and hasattr(container, "_fields"):
        return dict(zip(container._fields, container))
    if isinstance(container, (list, tuple, nnx.List)):
        return dict(enumerate(container))
    if isinstance(container, nnx.Dict):
        return internals.attributes(container)
    if isinstance(container, (dict, FrozenDict)):
        return dict(container)
    if "_flax_dataclass" in vars(type(container)):
        return {field.name: getattr(container, field.name) for field in dataclasses.fields(container)}
    return None


def child_of(holder: Any, key: Key) -> Any:
    """The item or attribute `key` of `holder`, or `None`."""
    if isinstance(holder, (list, tuple, nnx.List)) and isinstance(key, int):
        return holder[key] if -len(holder) <= key < len(holder) else None
    if isinstance(holder, nnx.Pytree):
        return vars(holder).get(str(key))
    return (items_of(holder) or {}).get(key)


def is_present(holder: Any, path: Path) -> bool:
    """Whether there is such an attribute or item, if only one that is `None`."""
    parent = follow(holder, path[:-1])
    items = items_of(parent)
    return path[-1] in (items if items is not None else vars(parent) if parent is not None else ())


def follow(holder: Any, path: Path) -> Any:
    return functools.reduce(child_of, path, holder)


@functools.cache
def parse(place: str) -> tuple[Key | Letter, ...]:
    def steps(node: ast.expr) -> tuple[Key | Letter, ...]:
        match node:
            case ast.Name(id=name):
                return (name,)
            case ast.Attribute(value=holder, attr=name):
                return (*steps(holder), name)
            case ast.Subscript(value=holder, slice=ast.Name(id=letter)):
                return (*steps(holder), Letter(letter))
            case ast.Subscript(value=holder, slice=index):
                return (*steps(holder), ast.literal_eval(index))
        raise ValueError

    try:
        return steps(ast.parse(place, mode="eval").body)
    except (SyntaxError, ValueError):
        raise ValueError(f"{place!r} is no attribute or item, so migration data cannot name it.") from None


class _Cursor(NamedTuple):
    """An entry, followed as far as its next letter."""

    at: Match
    rest: tuple[Key | Letter, ...]

    def advance(self, key: Key | None = None) -> "_Cursor":
        (path, found, indices, entry), rest = self
        if key is not None and isinstance(rest[0], Letter):
            indices, rest = {**indices, rest[0].name: key}, (key, *rest[1:])
        while rest and not isinstance(rest[0], Letter):
            path, found, rest = (*path, rest[0]), child_of(found, rest[0]), rest[1:]
        return _Cursor(Match(path, found, indices, entry), rest)


def matches(module: nnx.Pytree, entries: Mapping[str, Any]) -> Iterator[Match]:
    """Everything that `entries` names in `module`, in Linen's order of construction."""
    return _in_order(
        [_Cursor(Match((), module, {}, entry), parse(key)).advance() for key, entry in entries.items()]
    )


def _in_order(cursors: Sequence[_Cursor]) -> Iterator[Match]:
    for letter, group in itertools.groupby(cursors, lambda cursor: cursor.rest[:1]):
        if not letter:
            yield from (cursor.at for cursor in group)
            continue
        loop = [(cursor, items_of(cursor.at.found) or {}) for cursor in group]
        keys = {key for _, items in loop for key in items}
        for key in sorted(keys, key=lambda key: (isinstance(key, str), key)):
            yield from _in_order([cursor.advance(key) for cursor, items in loop if key in items])
