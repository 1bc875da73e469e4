"""Attach a Linen module, and the modules in its fields, to a scope."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
from flax import nnx
from flax.core import FrozenDict, Scope

from nnx_runtime import internals, places


def fields_of(module: nn.Module) -> dict[str, Any]:
    fields = (field.name for field in dataclasses.fields(module) if field.init)
    return {name: getattr(module, name) for name in fields if name not in ("parent", "name")}


def map_modules(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the modules of either kind in `value`. What does not change stays the same object."""
    if isinstance(value, (int, float, str)):
        return value
    items = places.items_of(value)
    if items is None:
        return function(value) if isinstance(value, (nn.Module, nnx.Module)) else value
    mapped = {key: map_modules(function, item) for key, item in items.items()}
    if all(mapped[key] is item for key, item in items.items()):
        return value
    if isinstance(value, (dict, FrozenDict, nnx.Dict)):
        return FrozenDict(mapped) if isinstance(value, FrozenDict) else mapped
    if isinstance(value, (list, nnx.List)) or type(value) is tuple:
        return tuple(mapped.values())
    return type(value)(**mapped) if isinstance(value, tuple) else dataclasses.replace(value, **mapped)


def descend(scope: Scope, path: tuple[str, ...]) -> Scope:
    for name in path:
        scope = scope.push(name, reuse=True)
    return scope


def bind(module: nn.Module, scope: Scope, fields: Mapping[str, Any]) -> nn.Module:
    """A copy of `module` in `scope`. Modules that another parent owns stay with that parent."""
    home = module.scope.path if module.scope else None
    copies: dict[Any, nn.Module] = {}

    def copy(child: Any) -> Any:
        if not isinstance(child, nn.Module):
            return child
        parent = None
        if child.scope is not None:
            if home is None or child.scope.path[: len(home)] != home:
                return child
            parent = descend(scope.rewound(), child.scope.path[len(home) :])
        instance = internals.instance_id(child)
        if instance not in copies:
            copies[instance] = child.clone(parent=parent, **map_modules(copy, fields_of(child)))
        return copies[instance]

    return module.clone(
        parent=scope, name=scope.name or module.name, **map_modules(copy, {**fields_of(module), **fields})
    )


def with_mode(module: nn.Module, mode: Mapping[str, bool]) -> nn.Module:
    """With `deterministic` and its like replaced, here and in fields, wherever the constructor set them."""
    copies: dict[Any, nn.Module] = {}

    def copy(child: nn.Module) -> nn.Module:
        instance = internals.instance_id(child)
        if instance not in copies:
            own = fields_of(child)
            flags = {name: flag for name, flag in mode.items() if own.get(name) is not None}
            copies[instance] = child.clone(**{**map_modules(copy, own), **flags})
        return copies[instance]

    return copy(module) if mode else module
