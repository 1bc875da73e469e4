"""Move weights between Linen's variable tree and an NNX model."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from nnx_runtime import boxes, internals
from nnx_runtime.absent import Absent
from nnx_runtime.paths import Address, Layout, LinenPath, ModulePlace, VariablePlace, show
from nnx_runtime.wrapper import storage

_LISTED = 20


class WeightMismatchError(ValueError):
    """The variables do not fit the model."""


def to_linen_variables(model: nnx.Module) -> dict[str, Any]:
    """All collections of `model`, as the Linen original's `init` laid them out."""
    flat: dict[Address, Any] = {}
    for place in _complete_layout(model).variables:
        if isinstance(place.variable.get_raw_value(), Absent):
            continue
        if place.address in flat:
            raise WeightMismatchError(
                f"Two variables of {type(model).__name__} have the Linen path {show(*place.address)}."
                " Check linen_names."
            )
        flat[place.address] = boxes.from_variable(place.variable)
    return boxes.nest(flat)


def load_linen_variables(
    model: nnx.Module,
    variables: Mapping[str, Any],
    *,
    exclude: str | Collection[str] = (),
    rngs: nnx.Rngs | None = None,
) -> None:
    """Put Linen's `variables` into `model`, in place; or list what does not fit, and change nothing.

    A layer that has no weights at all is taken to be one that never ran, and raises if it is called.
    The parts in `exclude`, given by Linen's paths or the model's, keep their values.
    An abstract model gets its random streams from `rngs`.
    """
    if not isinstance(variables, Mapping) or not all(isinstance(v, Mapping) for v in variables.values()):
        raise TypeError("Expected Linen's variables, a dict of collections such as {'params': {...}}.")
    layout = _complete_layout(model)
    left = boxes.flatten(variables)
    _leave_out([exclude] if isinstance(exclude, str) else exclude, layout, left)
    found = {}
    for place in layout.variables + layout.unallocated:
        if (value := _take(left, place)) is not None:
            found[place] = value
    wrapped = _take_for_wrappers(left, layout)
    present = {place.address for place in found} | {
        (collection, wrapper.linen_path + path)
        for wrapper, own in wrapped.items()
        for collection, path in own
    }
    # What `sow` left in a wrapper is the output of its last call.
    layout.variables = [p for p in layout.variables if p in found or not _was_sown(p)]
    absent = layout.never_ran(present)
    if problems := list(_problems(layout, found, absent, left, bool(present))):
        more = [f"... and {len(problems) - _LISTED} more"] * (len(problems) > _LISTED)
        heading = f"The variables do not fit {type(model).__name__}:"
        raise WeightMismatchError("\n  ".join([heading, *problems[:_LISTED], *more]))

    _seed_abstract_streams(model, rngs)
    values = {place: _placed(value, place.variable) for place, value in found.items()}
    for place in layout.variables:
        if place in values:
            place.variable.set_raw_value(boxes.bare(values[place]))
        else:
            reason = f"{show(*place.address)} was not among the loaded variables, so its layer cannot run."
            place.variable.set_raw_value(Absent.in_place_of(place.variable.get_raw_value(), reason))
    for place in layout.unallocated:
        if place in values:
            variable = boxes.to_variable(place.collection, values[place])
            setattr(place.owner.module, str(place.within[0]), nnx.data(variable))
    layout.tell_wrappers_their_paths()
    for wrapper, own in wrapped.items():
        storage.write(wrapper.module, {address: _placed(value, None) for address, value in own.items()})
        storage.mark_initialized(wrapper.module)


def _leave_out(parts: Collection[str], layout: Layout, given: dict[Address, Any]) -> None:
    """Take each part out of the layout and of the given variables."""
    places: list[Any] = [*layout.modules[1:], *layout.variables]
    left_out: set[LinenPath] = set()
    for part in parts:
        own = {p.linen_path for p in places if f"{'.'.join(map(str, p.path))}.".startswith(f"{part}.")}
        paths = [*(place.linen_path for place in places), *(path for _, path in given)]
        linens = {path for path in paths if f"{'/'.join(path)}/".startswith(f"{part}/")}
        if not (own or linens):
            names = [".".join(map(str, place.path)) for place in places] + ["/".join(path) for path in paths]
            raise WeightMismatchError(f"There is no part {part!r} to exclude{_nearest(part, names)}.")
        left_out |= own | linens

    def is_left_out(path: LinenPath) -> bool:
        return any(path[:depth] in left_out for depth in range(1, len(path) + 1))

    for place in layout.variables:
        if is_left_out(place.linen_path) and _is_abstract(place.variable):
            raise WeightMismatchError(f"{show(*place.address)} is excluded, but the model is abstract.")
    layout.variables = [place for place in layout.variables if not is_left_out(place.linen_path)]
    for address in [address for address in given if is_left_out(address[1])]:
        del given[address]


def _was_sown(place: VariablePlace) -> bool:
    is_tuple = type(place.variable.get_raw_value()) is tuple
    return is_tuple and place.owner.is_wrapper and place.collection != "params"


def _is_abstract(variable: nnx.Variable) -> bool:
    return isinstance(variable.get_raw_value(), jax.ShapeDtypeStruct)


def _seed_abstract_streams(model: nnx.Module, rngs: nnx.Rngs | None) -> None:
    for _, stream in nnx.iter_graph(model, graph=True):
        if isinstance(stream, nnx.RngStream) and _is_abstract(stream.key):
            rngs = nnx.Rngs(0) if rngs is None else rngs
            key, count = rngs[stream.tag](), stream.count.get_raw_value()
            stream.key.set_raw_value(jax.random.split(key, count.shape) if count.shape else key)
            stream.count.set_raw_value(jnp.zeros(count.shape, count.dtype))


def _complete_layout(model: nnx.Module) -> Layout:
    layout = Layout(model)
    placed = {id(place.variable) for place in layout.variables}
    for path, node in nnx.iter_graph(model, graph=True):
        is_weight = isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
        if (
            is_weight
            and id(node) not in placed
            and not {storage.PENDING, internals.CAPTURES}.intersection(path)
        ):
            raise WeightMismatchError(
                f"{'.'.join(map(str, path))} lies in a container that has no Linen name. Use a list, tuple or dict."
            )
    return layout


def _take(left: dict[Address, Any], place: VariablePlace) -> Any:
    """Remove the value for `place`, which may be a whole subtree."""
    if place.address in left:
        return left.pop(place.address)
    if place.variable is not None and not isinstance(place.variable.get_raw_value(), Mapping):
        return None
    depth, subtree = len(place.linen_path), dict[str, Any]()
    for collection, path in list(left):
        if (collection, path[:depth]) == place.address:
            boxes.insert(subtree, path[depth:], left.pop((collection, path)))
    return subtree or None


def _take_for_wrappers(left: dict[Address, Any], layout: Layout) -> dict[ModulePlace, dict[Address, Any]]:
    """A wrapper that is not initialised takes whatever lies under its path."""
    waiting = {w.linen_path: w for w in reversed(layout.wrappers) if not storage.is_initialized(w.module)}
    taken: dict[ModulePlace, dict[Address, Any]] = {}
    for collection, path in list(left):
        for depth in reversed(range(len(path))):
            if wrapper := waiting.get(path[:depth]):
                taken.setdefault(wrapper, {})[collection, path[depth:]] = left.pop((collection, path))
                break
    return taken


def shapes_of(value: Any) -> list[tuple[int, ...]]:
    if isinstance(value, Absent):
        return [] if value.shape is None else [value.shape]
    return [np.shape(leaf) for leaf in jax.tree.leaves(value)]


def _problems(
    layout: Layout,
    found: dict[VariablePlace, Any],
    absent: set[Address],
    left: dict[Address, Any],
    any_fit: bool,
) -> Iterator[str]:
    collections = {place.collection for place in layout.variables}
    extra = [show(*at) for at, value in left.items() if at[0] in collections or not _is_by_product(at, value)]
    lacking = [place for place in layout.variables if place not in found]
    for place in lacking:
        if not any_fit or place.address not in absent:
            yield f"missing {show(*place.address)}{_nearest(show(*place.address), extra)}"
    wanted = [show(*place.address) for place in lacking]
    for index, name in enumerate(extra):
        yield f"unexpected {name}{_nearest(name, wanted) if index < _LISTED else ''}"
    for place, value in found.items():
        # The length of a cache is the caller's choice.
        if place.variable is not None and place.collection != "cache":
            expected, given = shapes_of(place.variable.get_raw_value()), shapes_of(value)
            if expected and expected != given:
                shapes = [", ".join(map(str, each)) for each in (given, expected)]
                yield f"{show(*place.address)} has shape {shapes[0]}, expected {shapes[1]}"


def _is_by_product(address: Address, value: Any) -> bool:
    """What `sow` left in the tree is output, not state, and so are the zeros that `perturb` made."""
    if address[0] != "perturbations":
        return type(value) is tuple
    return isinstance(value, (jax.core.Tracer, jax.ShapeDtypeStruct)) or not np.asarray(value).any()


def _nearest(name: str, names: list[str]) -> str:
    close = difflib.get_close_matches(name, names[: 10 * _LISTED], n=1)
    return f" (nearest: {close[0]})" if close else ""


def _placed(value: Any, variable: nnx.Variable | None) -> Any:
    """As JAX arrays, sharded as the variable was."""
    current = None if variable is None else variable.get_raw_value()
    sharding = None if isinstance(current, jax.core.Tracer) else getattr(current, "sharding", None)

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, (np.ndarray, np.generic, jax.Array)):
            return leaf
        if isinstance(sharding, jax.NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh):
            return jax.device_put(leaf, sharding)
        return jnp.asarray(leaf)

    return jax.tree.map(place, value)
