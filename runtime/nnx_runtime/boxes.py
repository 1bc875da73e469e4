"""Convert between Linen's variable trees, with their partition boxes, and NNX variables."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import nnx
from flax.core import meta
from flax.linen import partitioning

from nnx_runtime import sharding
from nnx_runtime.paths import Address, LinenPath


class _WithAxes(nn.LogicallyPartitioned):
    """A variable made by `param_with_axes`, whose names Linen keeps in a collection of their own."""

    def unbox(self, apply_constraint: bool = True) -> Any:
        if not apply_constraint:
            return self.value
        return partitioning.with_sharding_constraint(self.value, self.get_partition_spec())


_BOX_TYPES: dict[str, type] = {"logical": nn.LogicallyPartitioned, "axes": _WithAxes}
_BOX_NAMES = {box_type: name for name, box_type in _BOX_TYPES.items()}


def box(value: Any, metadata: Mapping[str, Any]) -> Any:
    """`value` in the box that a variable's metadata calls for."""
    names = metadata.get("out_sharding")
    if not isinstance(names, (tuple, list, jax.sharding.PartitionSpec)):
        return value
    box_type = metadata.get("linen_meta_type", nn.Partitioned)
    box_type = _BOX_TYPES.get(box_type, box_type)
    options = {"mesh": metadata.get("mesh")}
    if issubclass(box_type, nn.LogicallyPartitioned):
        options["rules"] = metadata.get("sharding_rules")
    return box_type(value, tuple(names), **options)


def open_box(value: Any) -> tuple[Any, dict[str, Any]]:
    """The bare value, and the metadata from which `box` restores the box."""
    if not isinstance(value, nn.Partitioned):
        return value, {}
    metadata: dict[str, Any] = {
        "out_sharding": tuple(value.names),
        "mesh": value.mesh,
        "eager_sharding": False,
    }
    if type(value) is not nn.Partitioned:
        metadata["linen_meta_type"] = _BOX_NAMES.get(type(value), type(value))
    if rules := getattr(value, "rules", None):
        metadata["sharding_rules"] = rules
    return value.value, metadata


def unboxed(initial: Any) -> Any:
    """An initializer or a first value for an NNX variable, with metadata in place of Linen's partition box."""
    if callable(initial):
        return functools.wraps(initial)(lambda *args, **kwargs: _with_metadata(initial(*args, **kwargs)))
    return _with_metadata(initial)


def _with_metadata(boxed: Any) -> Any:
    value, metadata = open_box(sharded(boxed))
    return nnx.with_metadata(lambda: value, **metadata)() if metadata else value


def sharded(boxed: Any) -> Any:
    """The same box, with its value split over the mesh if there is one."""
    value, metadata = open_box(boxed)
    return boxed.replace_boxed(sharding.sharded(value, metadata)) if metadata else boxed


def bare(tree: Any) -> Any:
    """Without boxes, and without the sharding constraints that Linen's `unbox` applies."""
    return meta.map_axis_meta(lambda x: x.value if isinstance(x, nn.Partitioned) else x.unbox(), tree)


def unbox(value: Any, *, stacked: bool) -> Any:
    """As Linen unboxes. It did so inside a scan, where the stacked axis may have any name."""
    if stacked and type(value) is nn.Partitioned:
        known = (value.mesh or jax.sharding.get_abstract_mesh()).axis_names
        if known:
            names = tuple(None if isinstance(n, str) and n not in known else n for n in value.names)
            value = dataclasses.replace(value, names=names)
    return meta.unbox(value)


def to_variable(collection: str, value: Any) -> nnx.Variable:
    value, metadata = open_box(value)
    return nnx.variable_type_from_name(collection, allow_register=True)(value, **metadata)


def from_variable(variable: nnx.Variable) -> Any:
    return box(variable.get_raw_value(), variable.get_metadata())


def leaves(tree: Mapping[str, Any], path: LinenPath = ()) -> Iterator[tuple[LinenPath, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, (*path, name))
        else:
            yield (*path, name), value


def flatten(variables: Mapping[str, Any]) -> dict[Address, Any]:
    """The leaves of Linen's variables, with entries of `params_axes` turned into boxes."""
    flat = {(path[0], path[1:]): value for path, value in leaves(variables)}
    for (collection, path), axes in list(flat.items()):
        if isinstance(axes, partitioning.AxisMetadata):
            described = collection.removesuffix("_axes"), (*path[:-1], path[-1].removesuffix("_axes"))
            if described in flat:
                flat[described] = _WithAxes(flat[described], tuple(axes.names))
                del flat[collection, path]
    return flat


def entries(address: Address, value: Any) -> Iterator[tuple[Address, Any]]:
    """What Linen stores for one leaf of `flatten`."""
    if isinstance(value, _WithAxes):
        collection, path = address
        yield address, value.value
        yield (f"{collection}_axes", (*path[:-1], f"{path[-1]}_axes")), partitioning.AxisMetadata(value.names)
    else:
        yield address, value


def insert(tree: dict[str, Any], path: LinenPath, value: Any) -> None:
    for name in path[:-1]:
        tree = tree.setdefault(name, {})
    tree[path[-1]] = value


def nest(flat: Mapping[Address, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    variables: dict[str, Any] = {}
    for address, leaf in flat.items():
        for (collection, path), value in entries(address, leaf):
            insert(variables, (collection, *path), value)
    return variables
