"""Run a function of the NNX class with an adapter as `self`."""

import contextlib
import inspect
from typing import Any


class _Disguise:
    """The adapter, posing as an instance of the NNX class so that `super()` accepts it."""

    def __init__(self, adapter: Any):
        object.__setattr__(self, "_adapter", adapter)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._adapter.nnx_class

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._adapter, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._adapter(*args, **kwargs)


def undisguised(value: Any) -> Any:
    return value._adapter if type(value) is _Disguise else value


def bind_to(adapter: Any, member: Any) -> Any:
    """`member`, a function or property, as an attribute of `adapter`."""
    function = inspect.unwrap(getattr(member, "fget", None) or getattr(member, "func", member))
    uses_super = inspect.isfunction(function) and _closes_over_class(function, adapter.nnx_class)
    return member.__get__(_Disguise(adapter) if uses_super else adapter, type(adapter))


def _closes_over_class(function: Any, cls: type) -> bool:
    """Python puts the enclosing class into the closure of a method that uses `super`."""
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # from a variable that is not yet assigned
            if any(cell.cell_contents is base for base in cls.__mro__):
                return True
    return False
