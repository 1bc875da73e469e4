"""Partition specs for a model: from its annotations where it has them, else from its shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import linen, nnx
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

Rules = Sequence[tuple[str, str | tuple[str, ...] | None]]

#: Mesh axes that by convention split the batch, so that weights are replicated along them.
BATCH_AXES = ("data", "batch", "dp", "replica")


def partition_specs(
    model: Any, mesh: Mesh | AbstractMesh, rules: Rules | None = None, *, min_size: int = 2**14
) -> Any:
    """Return a `PartitionSpec` over the axes of `mesh` for every array of `model`.

    `model` is a module, concrete or abstract, an `nnx.State`, or any tree of variables and arrays. The
    result has the structure of `nnx.state(model)`, or of the tree.

    An annotated variable gets its annotation. Logical names are resolved as Linen resolves them, by `rules`,
    else by the variable's own rules, else by the active `logical_axis_rules`. Any other array of at least
    `min_size` elements is split along its largest dimensions that the mesh's axes divide.
    """

    def specs_of(leaf: Any) -> Any:
        if isinstance(leaf, nnx.Variable) and (names := annotation(leaf)) is not None:
            own_rules = leaf.get_metadata().get("sharding_rules")
            spec = _resolve(names, mesh, rules if rules is not None else own_rules)
            return jax.tree.map(lambda _: spec, leaf)
        return jax.tree.map(lambda array: _infer(array, mesh, min_size), leaf)

    tree = _state(model) if isinstance(model, nnx.Pytree) else model
    return jax.tree.map(specs_of, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def annotation(variable: nnx.Variable) -> tuple[Any, ...] | None:
    """The axis names that a variable was annotated with, logical or not."""
    names = variable.get_metadata().get("out_sharding")
    if isinstance(names, jax.sharding.NamedSharding):
        names = names.spec
    return None if names is None else tuple(names)


def sharded(value: Any, metadata: Mapping[str, Any]) -> Any:
    """A new variable's value, split as its metadata says if there is a mesh."""
    mesh, names = metadata.get("mesh") or jax.sharding.get_abstract_mesh(), metadata["out_sharding"]
    if mesh.empty or not 0 < len(names) <= value.ndim or not nnx.using_eager_sharding():
        return value
    spec = _resolve(tuple(names), mesh, metadata.get("sharding_rules"))
    return nnx.Variable(value, out_sharding=spec, mesh=mesh).get_value()


def _state(model: nnx.Pytree) -> nnx.State:
    """`nnx.state` leaves out an abstract array that is in no variable, though it lists the concrete one."""
    bare = {
        path: jax.ShapeDtypeStruct(node.shape, node.dtype)
        for path, node in nnx.iter_graph(model)
        if isinstance(node, jax.ShapeDtypeStruct | jax.core.Tracer)
    }
    return nnx.from_flat_state({**dict(nnx.to_flat_state(nnx.state(model))), **bare})


def _resolve(names: tuple[Any, ...], mesh: Mesh | AbstractMesh, rules: Rules | None) -> PartitionSpec:
    rules = tuple(linen.get_logical_axis_rules() if rules is None else rules)
    logical = {name for name, _ in rules}
    # A name that no rule mentions is a mesh axis if the mesh has it, and else stays unsharded, as in Linen.
    literal = tuple((axis, axis) for axis in mesh.axis_names if axis not in logical)
    spec = linen.logical_to_mesh_axes(names, literal + rules)
    assert spec is not None
    for entry in spec:
        for axis in entry if isinstance(entry, tuple) else (entry,):
            if isinstance(axis, str) and axis not in mesh.axis_names:
                raise ValueError(
                    f"The annotation {names} needs the mesh axis {axis!r}, but the mesh has {mesh.axis_names}."
                )
    return spec


def _infer(array: Any, mesh: Mesh | AbstractMesh, min_size: int) -> PartitionSpec:
    shape = getattr(array, "shape", ())
    if not shape or math.prod(shape) < min_size or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return PartitionSpec()
    axes = [axis for axis, size in mesh.shape.items() if size > 1 and axis not in BATCH_AXES]
    entries: list[str | None] = [None] * len(shape)
    for axis in sorted(axes, key=lambda axis: -mesh.shape[axis]):
        free = [i for i, size in enumerate(shape) if entries[i] is None and size % mesh.shape[axis] == 0]
        if free:
            entries[max(free, key=lambda i: (shape[i], i))] = axis
    return PartitionSpec(*entries) if any(entries) else PartitionSpec()
