"""`LinenToNNX`, and the forwarding of attributes to the module that it wraps."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from nnx_runtime import boxes, hooks, internals, places
from nnx_runtime.absent import Absent
from nnx_runtime.wrapper import binding, dropped_updates, standalone, storage
from nnx_runtime.wrapper.definition import Definition

_MODE_FLAGS = ("deterministic", "use_running_average")
_NEED_NO_SCOPE = ("apply", "bind", "clone", "init", "init_with_output", "lazy_init", "tabulate")
#: For each Linen instance, the answers of `_has_once_bound`.
_bound_attributes: "weakref.WeakKeyDictionary[Any, dict[str, bool]]" = weakref.WeakKeyDictionary()


class _Opaque:
    """Keeps NNX from looking inside a value."""

    def __init__(self, value: Any):
        self.value = value


class _PassThrough(type(nnx.Module)):  # type: ignore[misc]
    def __call__(cls, module: Any, *args: Any, **kwargs: Any) -> Any:
        # A field may hold a module of either kind.
        return module if isinstance(module, nnx.Module) else super().__call__(module, *args, **kwargs)


def _yielding_to_linen(name: str) -> Any:
    """A method of `nnx.Module`, unless the Linen module has a field or method of that name."""

    def get(self: "LinenToNNX") -> Any:
        if name in vars(self.linen_module) or hasattr(type(self.linen_module), name):
            return _attribute(self, {}, (), name)
        return getattr(super(LinenToNNX, self), name)

    return property(get)


class LinenToNNX(dropped_updates.WatchedModule, metaclass=_PassThrough):
    """A Linen module as an NNX module. `lazy_init` or `load_linen_variables` gives it its variables.

    Calls, methods, fields and `setup` attributes are those of the Linen module.
    """

    def __init__(
        self,
        module: nn.Module,
        rngs: nnx.Rngs | None = None,
        *,
        sizes: Mapping[str, Any] | None = None,
        needs_path: bool = False,
    ):
        del sizes  # for the codemod: the arguments that the module will take once it is converted
        if not isinstance(module, nn.Module):
            raise TypeError(f"LinenToNNX wraps an instance of a Linen module, not {module!r}.")
        if rngs is not None and not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, not a {type(rngs).__name__}: write nnx.Rngs(...).")
        variables = None
        if module.scope is not None:
            module, variables = module.unbind()
        self._define(module)
        self.linen_mode: tuple[tuple[str, bool], ...] = ()
        if needs_path:
            self.linen_path: tuple[str, ...] | None = None  # until the whole model is seen
        self.linen_rngs = nnx.data(None if rngs is None else rngs.fork())
        self.linen_variables: dict[str, Any] = nnx.data({})
        if variables:
            storage.write(self, boxes.flatten(variables))
        else:
            setattr(self, storage.PENDING, nnx.Param(Absent(standalone.not_initialized(module))))

    def _define(self, module: nn.Module) -> None:
        """Arrays that a transform made have to leave it as data. An adapter's model never leaves its trace."""
        fields = {} if hooks.running_constructors() else binding.fields_of(module)
        traced = {name: value for name, value in fields.items() if _is_traced(value)}
        self.linen_definition = nnx.static(Definition(_without_nnx_fields(module), frozenset(traced)))
        if traced:
            self.linen_traced_fields = nnx.data(traced)

    @property
    def linen_module(self) -> nn.Module:
        return self.linen_definition.module

    @staticmethod
    def of(value: Any, rngs: nnx.Rngs | None = None, *, needs_path: bool = False) -> Any:
        """`value` wrapped, if it is a Linen module. Anything else is returned as it is."""
        return LinenToNNX(value, rngs, needs_path=needs_path) if isinstance(value, nn.Module) else value

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, {}, (), *args, **kwargs)

    def with_fields(self, /, **fields: Any) -> Any:
        """The same module and variables, with some Linen fields replaced."""
        if unknown := fields.keys() - binding.fields_of(self.linen_module).keys():
            raise TypeError(f"{type(self.linen_module).__name__} has no field {min(unknown)!r}.")
        return _Part(self, fields, ())

    def linen_run(self, fields: Mapping[str, Any], function: Callable[[nn.Module], Any]) -> Any:
        """Call `function` with the Linen module, bound to this wrapper's variables."""
        in_adapter = vars(self).get("linen_bound")
        if in_adapter is not None and in_adapter.is_bound:
            return in_adapter.run(self, fields, function)
        return standalone.run(self, _with_traced(self, fields), function)

    def set_view(self, deterministic: bool | None = None, use_running_average: bool | None = None) -> None:
        for name, flag in zip(_MODE_FLAGS, (deterministic, use_running_average)):
            if flag is not None:
                setattr(self, name, flag)

    train = _yielding_to_linen("train")
    eval = _yielding_to_linen("eval")

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_pytree__", "linen_")) or "linen_definition" not in vars(self):
            raise AttributeError(name)
        if name in _MODE_FLAGS and not hasattr(type(self.linen_module), name):
            return dict(self.linen_mode).get(name, vars(self.linen_module).get(name))
        if name in dict(self.linen_mode):
            return dict(self.linen_mode)[name]
        return _attribute(self, {}, (), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _MODE_FLAGS:
            name, value = "linen_mode", tuple(sorted({**dict(self.linen_mode), name: value}.items()))
        elif "linen_definition" in vars(self) and name in binding.fields_of(self.linen_module):
            fields = {**vars(self).pop("linen_traced_fields", {}), name: value}
            return self._define(self.linen_module.clone(**fields))
        super().__setattr__(name, value)


def _is_traced(value: Any) -> bool:
    items = places.items_of(value)
    return isinstance(value, jax.core.Tracer) if items is None else any(map(_is_traced, items.values()))


def _with_traced(wrapper: LinenToNNX, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {**vars(wrapper).get("linen_traced_fields", {}), **fields}


def _without_nnx_fields(module: nn.Module) -> nn.Module:
    def replace(field: Any) -> Any:
        if isinstance(field, nn.Module):
            return field if field.scope is not None else _without_nnx_fields(field)
        if isinstance(field, LinenToNNX) and field.linen_module.scope is not None:
            return field.linen_module
        raise TypeError(
            f"A field of the Linen module {type(module).__name__} holds the NNX module {type(field).__name__},"
            " whose weights would be invisible there. Pass NNXToLinen(...) or a Linen module instead."
        )

    fields = binding.fields_of(module)
    replaced = binding.map_modules(replace, fields)
    return module if replaced is fields else module.clone(**replaced)


class _Part(nnx.Module):
    """A wrapper with other fields, or a submodule of the module that it wraps."""

    def __init__(self, wrapper: LinenToNNX, fields: Mapping[str, Any], path: places.Path):
        self.linen_wrapper = wrapper
        self.linen_overrides = _Opaque(fields)
        self.linen_path = path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self.linen_wrapper, self.linen_overrides.value, self.linen_path, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_pytree__", "linen_")):
            raise AttributeError(name)
        return _attribute(self.linen_wrapper, self.linen_overrides.value, self.linen_path, name)


def _follow(value: Any, path: places.Path) -> Any:
    for key in path:
        value = getattr(value, str(key)) if isinstance(value, nn.Module) else places.child_of(value, key)
    return value


def _call(wrapper: LinenToNNX, fields: Mapping, path: places.Path, /, *args: Any, **kwargs: Any) -> Any:
    if standalone.is_in_dry_run(wrapper) and not standalone.running_lazy_init.get():
        args, kwargs = tuple(map(standalone.blank, args)), standalone.blank(kwargs)
    return wrapper.linen_run(fields, lambda module: _follow(module, path)(*args, **kwargs))


def _attribute(wrapper: LinenToNNX, fields: Mapping[str, Any], path: places.Path, name: str) -> Any:
    def hand_out(value: Any, at: places.Path) -> Any:
        if isinstance(value, nn.Module):
            return _Part(wrapper, fields, at)
        if inspect.ismethod(value) and isinstance(value.__self__, nn.Module):
            return functools.partial(_call, wrapper, fields, at)
        items = places.items_of(value)
        if items is None or binding.map_modules(id, value) is value:
            return value
        parts = {key: hand_out(item, (*at, key)) for key, item in items.items()}
        return parts if isinstance(value, Mapping) else tuple(parts.values())

    module, at, current = wrapper.linen_module, (*path, name), _with_traced(wrapper, fields)
    if not path:
        cls = type(module)
        member = inspect.getattr_static(cls, name, None)
        if name in module.__dataclass_fields__:
            return hand_out(current.get(name, getattr(module, name)), at)
        if name in _NEED_NO_SCOPE or hasattr(member, "nowrap"):
            return getattr(module.clone(**current) if current else module, name)
        if inspect.isfunction(member):
            return functools.partial(_call, wrapper, fields, at)
        if not hasattr(cls, name) and not _has_once_bound(module, current, name):
            raise AttributeError(f"{cls.__name__!r}, wrapped in LinenToNNX, has no attribute {name!r}")
    return hand_out(wrapper.linen_run(fields, lambda bound: _follow(bound, at)), at)


def _has_once_bound(module: nn.Module, fields: Mapping[str, Any], name: str) -> bool:
    """Whether `setup` gives the module this attribute.

    NNX calls `hasattr` on every module of a model. That must neither need the wrapper's variables nor use
    up its keys, so `setup` is traced on a copy.
    """
    known = {} if fields else _bound_attributes.setdefault(internals.instance_id(module), {})

    def look(bound: nn.Module) -> None:
        known[name] = known.get(name) or hasattr(bound, name)

    def init_and_apply(copy: nn.Module) -> None:
        key = jax.random.key(0)
        variables = copy.init(key, method=look)
        if not known[name]:  # `setup` may ask `is_initializing`
            copy.apply(variables, method=look, rngs=key, mutable=True)

    if name not in known:
        try:
            with internals.no_linen_parent():
                copy = (module.unbind()[0] if module.scope else module).clone(**fields)
                jax.eval_shape(lambda: init_and_apply(copy))
        except Exception:  # `setup` needs its real variables, or has a fault that the real run will raise
            known[name] = True
    return known[name]
