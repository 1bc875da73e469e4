"""Linen's scopes and variables, addressed by paths from the adapter."""

from collections.abc import Mapping
from typing import Any

from flax.core import Scope

from nnx_runtime import boxes, internals
from nnx_runtime.paths import Address, LinenPath


class Store:
    """Usually all variables are in `anchor`, the adapter's scope.

    When a child of a bound adapter is applied to variables of its own, `anchor` holds just those and `prefix` is
    the child's path. The rest of the model is then read from `outside`.
    """

    def __init__(self, anchor: Scope, prefix: LinenPath = (), outside: Scope | None = None):
        self.anchor, self._prefix, self._outside = anchor, prefix, outside
        # Rewound, so that the names of children are not reserved in the caller's scope.
        self._scopes = {prefix: anchor.rewound()}

    def holds(self, path: LinenPath) -> bool:
        return path[: len(self._prefix)] == self._prefix

    def full_path(self, path: LinenPath) -> LinenPath:
        return self.anchor.path + path[len(self._prefix) :] if self.holds(path) else path

    def scope(self, path: LinenPath) -> Scope:
        if path not in self._scopes:
            if not path:
                variables: Any = self._outside.variables() if self._outside else {}
                self._scopes[path] = Scope(dict(variables), flags=self.anchor.flags)
            else:
                self._scopes[path] = self.scope(path[:-1]).push(path[-1], reuse=True)
        return self._scopes[path]

    def is_mutable(self, address: Address) -> bool:
        return self.holds(address[1]) and self.anchor.is_mutable_collection(address[0])

    def get(self, address: Address) -> Any:
        collection, path = address
        scope, rest = (self.anchor, path[len(self._prefix) :]) if self.holds(path) else (self.scope(()), path)
        value = scope.get_variable(collection, rest[0])
        for name in rest[1:]:
            value = value.get(name) if isinstance(value, Mapping) else None
        return value

    def put(self, address: Address, value: Any) -> None:
        put(self.scope(address[1][:-1]), (address[0], address[1][-1:]), value)

    def move_to_end(self, address: Address) -> None:
        """Make an entry the last of its dict. An empty path stands for the collection."""
        collection, path = address
        if len(path) > len(self._prefix):
            holder: Any = internals.variables_of(self.anchor).get(collection)
            *outer, key = path[len(self._prefix) :]
            for name in outer:
                holder = holder.get(name) if isinstance(holder, dict) else None
        else:
            holder, key = internals.variables_of(self.anchor.root) if not path else None, collection
        if isinstance(holder, dict) and key in holder:
            holder[key] = holder.pop(key)

    def contents(self) -> dict[Address, Any]:
        flat = boxes.flatten(self.anchor.variables())
        return {(collection, self._prefix + path): value for (collection, path), value in flat.items()}


def put(scope: Scope, address: Address, value: Any) -> None:
    """Store a leaf of `boxes.flatten` at a path below `scope`."""
    for (collection, path), entry in boxes.entries(address, value):
        if collection == address[0] or scope.is_mutable_collection(collection):
            for name in reversed(path[1:]):
                entry = {name: entry}
            scope.put_variable(collection, path[0], entry)
