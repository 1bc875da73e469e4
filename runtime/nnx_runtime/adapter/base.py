"""What all adapter classes have in common."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import flax.linen as nn
import jax
from flax import core, nnx

from nnx_runtime import deferred, internals
from nnx_runtime.adapter import calls, construction, field_layers, field_modules, result_sizes, solver
from nnx_runtime.adapter.store import Store
from nnx_runtime.migration_data import migration_data
from nnx_runtime.paths import Layout
from nnx_runtime.weights import load_linen_variables


class Adapter(nn.Module):
    nnx_class: ClassVar[Any]
    linen_as_nnx_layer = staticmethod(field_layers.as_nnx_layer)

    @nn.nowrap
    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_state" not in vars(self):
                raise
            for field, alias in migration_data(self.nnx_class).aliases.items():
                if name == alias:
                    return getattr(self, field)
            if name in self.__dataclass_fields__:
                raise
            if (scope := self.scope) is not None:
                return calls.read_attribute(self, (name,), lambda: Store(scope))
            found = _unbound_attributes(self)
            if name not in found:
                raise
            return found[name]

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
        return super().apply(variables, *args, method=_own_method(self, method), **kwargs)

    @nn.nowrap
    def init_with_output(self, rngs: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
        return super().init_with_output(rngs, *args, method=_own_method(self, method), **kwargs)

    @nn.nowrap
    def to_nnx(
        self, variables: Mapping[str, Any], /, *args: Any, rngs: nnx.Rngs | None = None, **kwargs: Any
    ) -> Any:
        """The NNX model with these variables. The other arguments are an example of a call, for the sizes."""
        if "nnx_class" not in vars(type(self)):
            raise TypeError(f"{type(self).__name__} is a Linen class. Wrap it in LinenToNNX, or convert it.")
        cls, adapter = self.nnx_class, self.unbind()[0] if self.scope else self
        known = (
            result_sizes.sizes_of_call(adapter, "__call__", cls.__call__, args, kwargs)
            if args or kwargs
            else {}
        )
        if migration_data(cls).sizes.keys() - known.keys():
            known = dict(solver.Search(adapter, Store(core.bind(variables)), known).solve().session.sizes)
        noted = field_modules.sizes_in_fields(adapter, args, kwargs)
        keys = {name: stream() for name, stream in (nnx.Rngs(0) if rngs is None else rngs).items()}
        with deferred.deferring() as trace:
            streams = nnx.Rngs(**{name: trace.promise(key, keys[name].copy) for name, key in keys.items()})
            model = field_modules.build(adapter, known, noted, streams)
        layout = Layout(model)
        construction.move_to_current_trace(layout)
        initial = [(place.variable, place.variable.get_raw_value()) for place in layout.variables]
        load_linen_variables(model, variables)
        for variable, value in initial:
            if isinstance(value, deferred.Deferred) and isinstance(variable.get_raw_value(), jax.Array):
                value.assume(variable.get_raw_value())
        for holder, _ in layout.streams:
            for stream in construction.streams_of(holder):
                stream.key.set_raw_value(deferred.force(stream.key.get_raw_value()))
        construction.compute_constants(layout)
        return model


def _own_method(adapter: Adapter, method: Any) -> Any:
    """The adapter's method, if `method` is a function of the NNX class."""
    function = getattr(method, "__func__", method)
    if inspect.isfunction(function):
        for base in type(adapter).__mro__:
            for member in vars(base).values():
                if inspect.isfunction(member) and vars(member).get("nnx_member") is function:
                    return member
    return method


def _unbound_attributes(adapter: Adapter) -> dict[str, Any]:
    """What the constructor derives from the fields, leaving out what Linen had only when bound."""
    try:
        session = solver.Search(adapter, Store(core.bind({})), {}).solve().session
    except solver.UnknownSizesError:
        return {}

    def is_plain(value: Any) -> bool:
        bound_only = (nnx.Pytree, nnx.Variable, deferred.Deferred)
        leaves = jax.tree.leaves(value, is_leaf=lambda x: isinstance(x, bound_only))
        return not any(isinstance(leaf, bound_only) for leaf in leaves)

    found = internals.attributes(session.model)
    return {name: value for name, value in found.items() if name not in session.sizes and is_plain(value)}
