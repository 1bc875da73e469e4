"""Find the sizes that depend on what a module in a field returns, as `"encoder().shape[-1]"` does."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from nnx_runtime.adapter import seen_sizes, sizes, solver
from nnx_runtime.adapter.store import Store


class _Returned(BaseException):
    """Ends a dry run, through any `except Exception` of the model's."""

    def __init__(self, field_call: str, sizes: dict[str, Any]):
        self.field_call, self.sizes = field_call, sizes


def sizes_of_call(adapter: Any, name: str, member: Any, args: tuple, kwargs: dict) -> dict[str, Any]:
    """The sizes from the call's arguments, and from what the fields return.

    Each dry run stops at the first field whose result is still unknown. The code before that point cannot
    depend on the sizes that are missing, so any guess will do for them.
    """
    known = sizes.from_call(adapter, adapter.nnx_class, name, member, args, kwargs)
    pending = sizes.field_calls(adapter.nnx_class, name)
    while pending:
        try:
            _DryRun(adapter, pending).run(known, lambda model: member(model, *args, **kwargs))
        except _Returned as returned:
            known, pending = known | returned.sizes, pending - {returned.field_call}
        else:
            break
    return known


class _DryRun:
    """Runs on variables of its own, and raises `_Returned` when the model has called one of the fields."""

    def __init__(self, adapter: Any, field_calls: frozenset[str]):
        self.field_calls = field_calls
        self.is_watching = False  # not for the constructor's probes, or for calls that a field makes itself
        module = adapter.unbind()[0] if adapter.scope else adapter
        fields: dict[str, Any] = {}
        for name in {field_call.partition(".")[0] for field_call in field_calls}:
            if isinstance(value := getattr(module, name), nn.Module):
                fields[name] = value.clone()  # so that one module in two fields has two paths
            elif callable(value) and not isinstance(value, nnx.Module) and name in field_calls:
                fields[name] = functools.partial(self._call, name, value)
        self.module = module.clone(**fields)

    def _call(self, field_call: str | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        was_watching, self.is_watching = self.is_watching, False
        try:
            result = function(*args, **kwargs)
        finally:
            self.is_watching = was_watching
        if was_watching and field_call:
            raise _Returned(field_call, sizes.from_result(self.module.nnx_class, field_call, result))
        return result

    def run(self, known: dict[str, Any], call: Callable[[Any], Any]) -> None:
        targets: dict[tuple[Any, str], str] = {}

        def intercept(method: Any, args: tuple, kwargs: dict, context: Any) -> Any:
            path = getattr(context.module.scope, "path", None)
            return self._call(targets.get((path, context.method_name)), method, *args, **kwargs)

        def on_bound(bound: Any) -> None:
            for field_call in self.field_calls:
                field, _, method = field_call.partition(".")
                if isinstance(module := getattr(bound, field), nn.Module) and module.scope:
                    targets[module.scope.path, method or "__call__"] = field_call
            with solver.open_session(bound, Store(bound.scope), known) as session:
                self.is_watching = True
                with nn.intercept_methods(intercept):
                    call(session.model)

        with seen_sizes.collecting(None):
            jax.eval_shape(lambda: self.module.init(jax.random.key(0), method=on_bound))
