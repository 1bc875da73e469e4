"""Makes up cases for a class that nothing constructs. Only those that the Linen original accepts are kept."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

from nnx_codemod.verify.cases import Case, Value
from nnx_codemod.verify.record.encode import Encoder, file_of
from nnx_codemod.verify.worker.original import Original
from nnx_codemod.verify.worker.sites import harvest
from nnx_codemod.verify.worker.worlds import World

_WIDTH = 8
#: A width unlike the fields' comes first, so that the two cannot be confused. Residual blocks need them equal.
_INPUTS = [
    *(((4, *middle, width), "float32") for width in (12, _WIDTH) for middle in ((), (6,), (8, 8))),
    ((4, 6), "int32"),
    ((4, 32, 32, 3), "float32"),
]
_MODE = re.compile(
    r"(is_|in_)?(train|training|deterministic|eval|test|inference)(_mode)?|use_running_average"
)


def is_mode(name: str) -> bool:
    """Whether a flag of this name tells training from evaluation."""
    return _MODE.fullmatch(name) is not None


def guess(world: World, file: str, name: str) -> list[Case]:
    """Cases for the class, one for each rank that it accepts, and for the children of the first."""
    found: dict[int, list[Case]] = {}
    with world.active():
        cls = world.find(file, name)
        for shape, dtype in _INPUTS:
            if len(shape) not in found:
                with contextlib.suppress(Exception):
                    kwargs = _arguments(cls.__call__, shape, dtype)
                    cases = harvest(world, _instance(cls), (), kwargs, "guess")
                    found[len(shape)] = cases[:1] if found else cases
    return [case for cases in found.values() for case in cases]


def other_methods(original: Original, known: set[str]) -> Iterator[list[Case]]:
    """For each public method with no case, candidates as wide as some side of the module's variables."""
    case, inputs = original.case, original.inputs
    batch = inputs[0].shape[:-1] if inputs else (4,)
    sizes = (size for array in (*inputs, *original.shapes.values()) for size in array.shape[-2:])
    shapes = [*(a.shape for a in inputs[:1]), *((*batch, size) for size in sorted(set(sizes))[:6])]
    for name, method in inspect.getmembers(original.cls, inspect.isfunction):
        with original.world.active():
            is_own = file_of(original.world.root, method) is not None
        is_public = name == "__call__" or name[0] != "_" and name != "setup"
        is_wanted = is_own and is_public and name not in known and hasattr(method, "method_handler_wrapped")
        if is_wanted and uses_weights(original.cls, name):
            candidates = []
            for shape, dtype in itertools.product(shapes, ("float32", "int32")):
                encoder = Encoder(original.world.root)
                kwargs: dict[str, Value] = {
                    k: encoder.argument(v) for k, v in _arguments(method, shape, dtype).items()
                }
                made_up = replace(case, method=name, parameters=[], args=[], kwargs=kwargs)
                candidates.append(replace(made_up, inner=True, origin="guess"))
            yield candidates


def uses_weights(cls: Any, name: str, seen: tuple[str, ...] = ()) -> bool:
    """Whether a method may reach layers or variables. Any other may do anything, such as start a download."""
    method = inspect.getattr_static(cls, name, None)
    method = getattr(method, "fget", method)
    if name == "__call__" or hasattr(method, "compact") or hasattr(linen.Module, name) or method is None:
        return name != "name"  # what the class lacks is from `setup`
    if name in seen or not inspect.isfunction(method):
        return False
    try:
        nodes = list(ast.walk(ast.parse("if 1:\n" + textwrap.indent(inspect.getsource(method), " "))))
    except OSError:
        return False
    called = {part for node in nodes if isinstance(node, ast.Call) for part in ast.walk(node.func)}
    iterated = {
        part
        for node in nodes
        if isinstance(node, ast.For | ast.comprehension)
        for part in ast.walk(node.iter)
    }
    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("self", "super"):
            return True
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            is_field = node.attr in cls.__dataclass_fields__
            if node in called | iterated if is_field else uses_weights(cls, node.attr, (*seen, name)):
                return True
    return False


def _instance(cls: Any, depth: int = 0) -> Any:
    required = [
        f for f in dataclasses.fields(cls) if f.init and f.default is f.default_factory is dataclasses.MISSING
    ]
    return cls(**{field.name: _field(field.name, field.type, depth) for field in required})


def _field(name: str, annotation: Any, depth: int) -> Any:
    text = annotation.__name__ if type(annotation) is type else str(annotation)
    is_count = re.search(
        "head|layer(?!_size)|depth|block|group|expert|stride|patch|kernel|window|factor", name
    )
    if isinstance(annotation, type) and dataclasses.is_dataclass(annotation) and depth < 2:
        return linen.Dense(_WIDTH) if annotation is linen.Module else _instance(annotation, depth + 1)
    if "dtype" in name.lower():
        return jnp.float32
    if "init" in name and "float" not in text:
        return linen.initializers.lecun_normal()
    if re.search("Callable|Fn", text):
        return linen.tanh
    if re.search("(?i)sequence|tuple|list|iterable", text):
        return (2, 2) if re.search("stride|patch|kernel|window", name) else (_WIDTH, _WIDTH)
    if "bool" in text:
        return True
    return 0.25 if "float" in text else 2 if is_count else _WIDTH


def _arguments(method: Any, shape: tuple[int, ...], dtype: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, parameter in list(inspect.signature(method).parameters.items())[1:]:
        if is_mode(name) and parameter.default in (parameter.empty, None):
            arguments[name] = False
        elif parameter.default is not parameter.empty or parameter.kind in (
            parameter.VAR_POSITIONAL,
            parameter.VAR_KEYWORD,
        ):
            continue
        elif parameter.annotation in (bool, "bool"):
            arguments[name] = False
        elif re.search("(^|_)(rng|prng)", name) or name == "key":
            arguments[name] = jax.random.key(0)
        else:
            arguments[name] = None if "mask" in name else jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    return arguments
