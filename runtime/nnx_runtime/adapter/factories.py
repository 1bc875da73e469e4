"""Let NNX code call a Linen class, `partial` or function that it was given for building layers."""

import dataclasses
import functools
import inspect
from typing import Any

import flax.linen as nn
from flax import nnx

from nnx_runtime import boxes, introspection
from nnx_runtime.migration_data import migration_data
from nnx_runtime.wrapper import binding
from nnx_runtime.wrapper.module import LinenToNNX

_NORMS = ("BatchNorm", "GroupNorm", "InstanceNorm", "LayerNorm", "RMSNorm")
# The name of the leading argument that only NNX has.
_SIZE_ARGUMENT = {
    **dict.fromkeys(
        ("Conv", "ConvTranspose", "Dense", "DenseGeneral", "Linear", "LinearGeneral"), "in_features"
    ),
    **dict.fromkeys(("GRUCell", "LSTMCell", "OptimizedLSTMCell", "SimpleCell"), "in_features"),
    **dict.fromkeys((*_NORMS, "norm"), "num_features"),
}
_LINEN_ARGUMENT = {"out_features": "features", "hidden_features": "features"}
_TWINS: dict[type, type] = {
    nn.Dense: nnx.Linear,
    **{
        getattr(nn, name): getattr(nnx, name)
        for name in ("Conv", "ConvTranspose", "Dropout", "Embed", *_NORMS)
    },
}
# With other values than the defaults, NNX needs other sizes than the input's width, or computes otherwise.
_ONLY_AS_DEFAULT = {
    "axis",
    "feature_axes",
    "reduction_axes",
    "dot_general",
    "conv_general_dilated",
    "promote_dtype",
}

_PARTITIONING = [wrap(len, ()).__code__ for wrap in (nn.with_partitioning, nn.with_logical_partitioning)]


def _keep_dtypes(arrays: Any, **_: Any) -> Any:
    """Linen's norms cast only their result."""
    return arrays


def translate(factory: Any, kind: str) -> Any:
    """`factory` with the signature of the NNX layer `kind`."""
    if isinstance(factory, (list, tuple)):
        return tuple(translate(item, kind) for item in factory)
    target = factory
    while isinstance(target, functools.partial):
        target = target.func
    if not callable(factory) or isinstance(factory, (nn.Module, nnx.Module)) or _is_for_nnx(target):
        return factory
    return _Translated(factory, target, kind)


def _is_for_nnx(target: Any) -> bool:
    if isinstance(target, type):
        return not issubclass(target, nn.Module)
    return isinstance(target, _Translated) or "rngs" in inspect.signature(target).parameters


@dataclasses.dataclass(frozen=True)
class _Translated:
    factory: Any
    target: Any
    kind: str

    def __call__(self, /, *args: Any, rngs: nnx.Rngs | None = None, **kwargs: Any) -> Any:
        if build := self._nnx_constructor(args, kwargs):
            return build(rngs=rngs)
        size, size_name = None, _SIZE_ARGUMENT.get(self.kind)
        if size_name is not None:
            size, args = (kwargs.pop(size_name), args) if size_name in kwargs else (args[0], args[1:])
            kwargs = {_LINEN_ARGUMENT.get(name, name): value for name, value in kwargs.items()}
            kwargs.pop("promote_dtype", None)
        elif nnx_class := getattr(self.target, "nnx_class", None):
            kwargs = {name: v for name, v in kwargs.items() if name not in migration_data(nnx_class).sizes}
        elif "in_features" not in inspect.signature(self.factory).parameters:
            kwargs.pop("in_features", None)
        module = self.factory(*args, **kwargs)
        if not isinstance(module, nn.Module):
            return module
        twin = _twin(module, size, rngs)
        return LinenToNNX(module, rngs) if twin is None else twin

    def _nnx_constructor(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The call of a converted class itself, unless it is given something that only its adapter understands."""
        factory = self.factory
        while isinstance(factory, functools.partial):
            args, kwargs = (*factory.args, *args), factory.keywords | kwargs
            factory = factory.func
        nnx_class = vars(factory).get("nnx_class") if isinstance(factory, type) else None
        if nnx_class is None:
            return None
        data = migration_data(nnx_class)
        given = dict(zip(data.parameters, args)) | kwargs
        is_linen = binding.map_modules(id, given) is not given or any(map(is_partitioned, given.values()))
        if is_linen or not data.sizes.keys() <= given.keys() <= data.parameters.keys():
            return None
        for name in data.factories.keys() & given.keys():
            given[name] = translate(given[name], data.factories[name])
        return functools.partial(nnx_class, **given)


def _twin(module: nn.Module, size: Any, rngs: nnx.Rngs | None) -> nnx.Module | None:
    """The NNX layer that computes exactly what `module` does, if there is one."""
    cls = _TWINS.get(type(module))
    if cls is None:
        return None
    accepted = migration_data(cls).parameters
    options = {}
    for name, value in binding.fields_of(module).items():
        default = module.__dataclass_fields__[name].default
        if name == "features" and name not in accepted:
            name = "out_features"
        if name in accepted and name not in _ONLY_AS_DEFAULT:
            options[name] = unboxing(value) if name.endswith("_init") else value
        elif value is not default and value != default:
            return None
    for name in accepted.keys() & {"in_features", "num_features"}:
        if not isinstance(size, int):
            return None
        options[name] = size
    if cls.__name__ in _NORMS:
        options["promote_dtype"] = _keep_dtypes
    layer = cls(**options, rngs=rngs)
    if cls is nnx.Embed:
        layer.dtype = module.dtype
    if module.name is not None:
        layer.linen_identity = type(module).__name__, module.name
    return layer


def is_partitioned(initializer: Any) -> bool:
    return inspect.isfunction(initializer) and initializer.__code__ in _PARTITIONING


def unboxing(initializer: Any) -> Any:
    """An initializer that gives an NNX constructor metadata where `initializer` gives a Linen box."""

    @functools.wraps(initializer)
    def initialize(*args: Any, **kwargs: Any) -> Any:
        boxed = initializer(*args, **kwargs)
        value, metadata = boxes.open_box(boxed)
        if not metadata or next(introspection.constructor_frames(), (None,))[0] is None:
            return boxed
        return nnx.with_metadata(lambda: value, **metadata)()

    return initialize
