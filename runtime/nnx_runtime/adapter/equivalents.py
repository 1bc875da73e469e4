"""The NNX layer that computes exactly what an instance of one of Linen's layers does."""

import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax import nnx

from nnx_runtime import boxes, internals
from nnx_runtime.layers.gru import GRUCell
from nnx_runtime.layers.normalization import GroupNorm, keep_dtypes
from nnx_runtime.migration_data import migration_data
from nnx_runtime.wrapper import binding

NORMS = ("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm")


def _zeros(cell: Any, input_shape: tuple[int, ...]) -> Any:
    return jnp.zeros((*input_shape[:-1], cell.hidden_features), cell.param_dtype)


# A class that is given a cell asks for its carry with Linen's order of arguments.
class FieldGRUCell(GRUCell):
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> Any:  # type: ignore[override]
        return _zeros(self, input_shape)


class FieldLSTMCell(nnx.LSTMCell):
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> Any:  # type: ignore[override]
        return _zeros(self, input_shape), _zeros(self, input_shape)


_NNX_CLASSES: dict[type, type] = {
    nn.Dense: nnx.Linear,
    nn.GRUCell: FieldGRUCell,
    nn.LSTMCell: FieldLSTMCell,
    nn.OptimizedLSTMCell: FieldLSTMCell,
    **{
        getattr(nn, name): getattr(nnx, name)
        for name in ("Conv", "ConvTranspose", "Dropout", "Embed", *NORMS)
    },
    nn.GroupNorm: GroupNorm,
}
# With other values than the defaults, NNX needs other sizes than the input's width, or computes otherwise.
_ONLY_AS_DEFAULT = {
    "axis",
    "feature_axes",
    "reduction_axes",
    "dot_general",
    "conv_general_dilated",
    "promote_dtype",
    "carry_init",
}


def linen_class(module: nn.Module) -> type:
    return vars(type(module)).get("linen_layer", type(module))


def runs_as_nnx_layer(module: nn.Module) -> bool:
    """Whether it is one of Linen's layers that `field_layers` has made to run as an NNX layer."""
    return "linen_layer" in vars(type(module))


def unbound(module: nn.Module) -> nn.Module:
    """An unbound copy, of Linen's own class if it was made to run as an NNX layer."""
    module = module.unbind()[0]
    return (
        linen_class(module)(**binding.fields_of(module), parent=None) if runs_as_nnx_layer(module) else module
    )


def nnx_layer_class(module: nn.Module) -> type | None:
    cls = _NNX_CLASSES.get(linen_class(module))
    return None if cls is None or _options(cls, module)[1] else cls


def _options(cls: type, module: nn.Module) -> tuple[dict[str, Any], list[str]]:
    """The arguments for `cls`, and the fields whose values it cannot take."""
    accepted = migration_data(cls).parameters
    options, refused = {}, []
    for name, value in binding.fields_of(module).items():
        default = module.__dataclass_fields__[name].default
        if name == "features" and name not in accepted:
            name = "out_features" if "out_features" in accepted else "hidden_features"
        if name in accepted and name not in _ONLY_AS_DEFAULT:
            options[name] = unboxing(value) if name.endswith("_init") else value
        elif value is not default and value != default:
            refused.append(name)
    return options, refused


def nnx_layer(module: nn.Module, size: Any, rngs: nnx.Rngs | None) -> nnx.Module | None:
    """The NNX layer for `module` and an input of width `size`, or `None` if NNX has none."""
    own = vars(type(module)).get("nnx_class")
    cls = own if own and migration_data(own).extends else nnx_layer_class(module)
    if cls is None or (_size_names(cls) and not isinstance(size, int)):
        return None
    return build(cls, module, dict.fromkeys(_size_names(cls), size), rngs)


def _size_names(cls: type) -> set[str]:
    return migration_data(cls).parameters.keys() & {"in_features", "num_features"}


def build(cls: type, module: nn.Module, sizes: Mapping[str, Any], rngs: nnx.Rngs | None) -> nnx.Module:
    """One of NNX's layers or a subclass of it, with the fields of its Linen form."""
    options, refused = _options(cls, module)
    if refused:
        raise TypeError(
            f"{cls.__name__} extends one of NNX's layers, and the adapter cannot give it {refused[0]!r}."
        )
    if (migration_data(cls).extends or cls.__name__) in NORMS:
        options["promote_dtype"] = keep_dtypes
    with internals.no_linen_parent():
        layer = cls(**options, **sizes, rngs=rngs)
    if isinstance(layer, nnx.Embed):
        layer.dtype = module.dtype
    if "features" in module.__dataclass_fields__:
        layer.features = module.features
    if module.name is not None:
        layer.linen_identity = type(module).__name__, module.name
    return layer


def unboxing(initializer: Any) -> Any:
    """An initializer that gives NNX metadata in place of a Linen box, unless it is Linen that calls it."""

    @functools.wraps(initializer)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        boxed = initializer(*args, **kwargs)
        value, metadata = boxes.open_box(boxed)
        if not metadata or internals.is_linen_running():
            return boxed
        return nnx.with_metadata(lambda: value, **metadata)()

    return initialize
