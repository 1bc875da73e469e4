"""What the call stack and a class's code say about a module."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from flax import nnx


def constructor_frames() -> Iterator[tuple[Any, types.FrameType]]:
    """The running NNX constructors, innermost first, with `None` as the module of an `eval_shape` call."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_name == "eval_shape":
            yield None, frame
        elif code.co_name == "__init__" and code.co_argcount:
            module = frame.f_locals.get(code.co_varnames[0])
            if isinstance(module, nnx.Module):
                yield module, frame
        frame = frame.f_back


def is_in_constructor() -> bool:
    """Whether the running code is part of a constructor's dry run, or of its call of `eval_shape`."""
    return any(module is not None for module, _ in constructor_frames())


@functools.cache
def _assigned_names(cls: type) -> frozenset[str]:
    names: set[str] = set()
    members = [
        member for base in cls.__mro__ if base not in nnx.Module.__mro__ for member in vars(base).values()
    ]
    functions = [inspect.unwrap(member) for member in members if inspect.isfunction(member)]
    pending = [function.__code__ for function in functions if inspect.isfunction(function)]
    while pending:
        code = pending.pop()
        pending.extend(const for const in code.co_consts if isinstance(const, types.CodeType))
        if "/flax/linen/module.py" not in code.co_filename:
            names.update(step.argval for step in dis.get_instructions(code) if step.opname == "STORE_ATTR")
            names.update({"setattr", "__setattr__"}.intersection(code.co_names))
    return frozenset(names)


def may_assign(cls: type, name: str) -> bool:
    """Whether the methods of `cls` could set this attribute. Spares `hasattr` the cost of running them."""
    names = _assigned_names(cls)
    return name in names or (not name.startswith("_") and not names.isdisjoint(("setattr", "__setattr__")))
