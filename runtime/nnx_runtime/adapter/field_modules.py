"""For `to_nnx`: the modules in an adapter's fields as NNX modules, at any depth."""

import warnings
from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from nnx_runtime.adapter import construction, equivalents, seen_sizes
from nnx_runtime.migration_data import migration_data
from nnx_runtime.paths import LinenPath
from nnx_runtime.wrapper import binding
from nnx_runtime.wrapper.module import LinenToNNX


def sizes_in_fields(adapter: nn.Module, args: tuple, kwargs: dict) -> seen_sizes.Noted:
    """The sizes of the modules in the adapter's fields, from a dry run of the example call."""
    noted: seen_sizes.Noted = {}
    fields = binding.fields_of(adapter)
    if not (args or kwargs) or binding.map_modules(id, fields) is fields:
        return noted
    leaves, tree = jax.tree.flatten((args, kwargs))
    structs = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def run(arrays: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        adapter.init(jax.random.key(0), *args, **kwargs)

    try:
        with seen_sizes.collecting(noted):
            jax.eval_shape(run, structs)
    except Exception as error:  # the call may need a mesh or values, and the wrappers work without
        warnings.warn(
            f"The example call failed, so modules in fields may stay wrapped: {error}", stacklevel=4
        )
    return noted


def build(adapter: Any, sizes: dict[str, Any], noted: seen_sizes.Noted, rngs: nnx.Rngs) -> Any:
    """A module whose sizes are not known, or which has no NNX form, is held in `LinenToNNX`."""
    built: dict[LinenPath, Any] = {}

    def convert(module: Any) -> Any:
        if module.scope is None:
            return LinenToNNX(module, rngs)
        if (path := module.scope.path) not in built:  # a shared module stays shared
            native = as_nnx(module, noted.get(path, {}))
            built[path] = LinenToNNX(equivalents.unbound(module), rngs) if native is None else native
        return built[path]

    def as_nnx(module: Any, known: dict[str, Any] | None) -> Any:
        if known is None:
            return None
        if equivalents.nnx_layer_class(module) and not construction.is_intercepted(adapter.nnx_class):
            return equivalents.nnx_layer(module, known.get("width"), rngs)
        cls = vars(type(module)).get("nnx_class")
        if cls is None or migration_data(cls).sizes.keys() - known.keys():
            return None
        return construction.construct(cls, module, known, rngs, convert)

    return construction.construct(adapter.nnx_class, adapter.bind({}), sizes, rngs, convert)
