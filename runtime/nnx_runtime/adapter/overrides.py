"""Let NNX code see what a Linen subclass of its adapter overrides."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Iterator
from typing import Any, Protocol

import flax.linen as nn
from flax import nnx

from nnx_runtime import internals
from nnx_runtime.migration_data import migration_data

#: The adapter whose model is being built.
_building: contextvars.ContextVar[Any] = contextvars.ContextVar("building")
_CALL = "linen_running_call"


class RunningCall(Protocol):
    """The adapter and its NNX model. They hold the variables apart, so each switch has to copy the changes."""

    adapter: Any
    model: Any

    def commit(self) -> None: ...

    def reload(self) -> None: ...


class _FromAdapter:
    """An attribute that the adapter's subclass supplies."""

    def __init__(self, name: str):
        self.name = name

    def __get__(self, model: Any, owner: Any = None) -> Any:
        if model is None:
            return self
        session: RunningCall | None = vars(model).get(_CALL)
        if session is None:
            return getattr(_building.get().clone(), self.name)
        value = getattr(session.adapter, self.name)
        if not inspect.ismethod(value):
            return value

        def call(*args: Any, **kwargs: Any) -> Any:
            if model is not session.model:
                raise NotImplementedError(
                    f"{type(session.adapter).__name__}.{self.name} is Linen code, and cannot run inside an NNX"
                    " transform of its base class. Convert the subclass too."
                )
            session.commit()
            result = value(*args, **kwargs)
            session.reload()
            return result

        return call


@functools.cache
def _model_class(adapter_class: Any) -> type:
    cls = adapter_class.nnx_class
    namespace: dict[str, Any] = {}
    for base in adapter_class.__mro__:
        if "nnx_class" in vars(base):
            break
        for name, member in vars(base).items():
            shared = (
                hasattr(cls, name) and not hasattr(nn.Module, name) and name not in migration_data(cls).fields
            )
            if shared and (name == "__call__" or not name.startswith(("__", "_abc_"))):
                is_constant = (
                    not hasattr(member, "__get__") and name not in adapter_class.__dataclass_fields__
                )
                namespace.setdefault(name, member if is_constant else _FromAdapter(name))
    return internals.look_alike(cls, {**namespace, _CALL: None}) if namespace else cls


@contextlib.contextmanager
def delegating_to(adapter: Any) -> Iterator[type]:
    """Gives the class to build for `adapter`: its NNX class, with what a Linen subclass overrides."""
    token = _building.set(adapter)
    try:
        yield _model_class(adapter.__class__)
    finally:
        _building.reset(token)


def connect(module: nnx.Module, call: RunningCall) -> None:
    """From now on, a module of the class that `delegating_to` gave finds the overrides on the bound adapter."""
    if hasattr(type(module), _CALL):
        vars(module)[_CALL] = call


def refuse_replaced_attributes(adapter: nn.Module, model: nnx.Module) -> None:
    cls = type(adapter)
    if cls.setup is nn.Module.setup:
        return
    for name in internals.attributes(model).keys() & vars(adapter).keys() - cls.__dataclass_fields__.keys():
        if name not in vars(adapter.clone()):  # which has not run `setup`
            raise NotImplementedError(
                f"{cls.__name__}.setup sets {name!r}, which its converted base class also builds and would go"
                " on using. Convert the subclass too."
            )
