"""Run a layer of Linen's that an adapter has in a field as the NNX layer that `to_nnx` puts there."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from nnx_runtime.adapter import equivalents, seen_sizes
from nnx_runtime.adapter.session import Session
from nnx_runtime.adapter.store import Store
from nnx_runtime.wrapper import binding

_FLAGS = {"deterministic", "use_running_average"}


def as_nnx_layer(module: nn.Module) -> nn.Module:
    """A bound layer as an instance of a subclass, which keeps all of it but `__call__`."""
    cls = equivalents.nnx_layer_class(module)
    # A layer with a `setup` has made its own weights by the time it is called.
    if cls is None or module.scope is None or type(module).setup is not nn.Module.setup:
        return module
    subclass = _subclass(equivalents.linen_class(module), cls)
    return subclass(**binding.fields_of(module), parent=module.scope.rewound(), name=module.name)


def _fits(layer: Any, carry: Any) -> bool:
    """NNX's cell is as wide as `features`, and Linen's cell as its carry."""
    states = jax.tree.leaves(carry) if isinstance(layer, nn.RNNCellBase) else []
    return all(jnp.shape(state)[-1:] == (layer.features,) for state in states)


@functools.cache
def _subclass(layer: Any, nnx_class: Any) -> type:
    count = 2 if issubclass(layer, nn.RNNCellBase) else 1

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        shape = getattr(args[-1], "shape", ()) if len(args) == count else ()
        if self.scope is None:
            return layer.__call__(self, *args, **kwargs)
        if not shape or not isinstance(shape[-1], int) or kwargs.keys() - _FLAGS or not _fits(self, args[0]):
            seen_sizes.note(self.scope.path, None)  # the NNX layer takes other arguments differently
            return layer.__call__(self, *args, **kwargs)
        seen_sizes.note(self.scope.path, {"width": shape[-1]})
        with Session(self, Store(self.scope), {"width": shape[-1]}) as session:
            session.bind({}, set())
            session.modules[session.layout.modules[0]].enter()
            result = nnx_class.__call__(session.model, *args, **kwargs)
            session.finish()
            return result

    namespace = {
        "__call__": nn.compact(__call__),
        "__module__": __name__,
        "linen_layer": layer,
        "nnx_class": nnx_class,
    }
    return type(layer.__name__, (layer,), namespace)
