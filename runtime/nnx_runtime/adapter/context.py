"""What all modules and variables of a model share during one call through the adapter."""

from typing import Any

from nnx_runtime import deferred, internals
from nnx_runtime.adapter.initializer_keys import InitializerKeys
from nnx_runtime.adapter.order import Order
from nnx_runtime.adapter.store import Store
from nnx_runtime.linen_rngs import Keyring


class CallContext:
    def __init__(self, adapter: Any, store: Store, *, note_sizes: bool):
        self.adapter, self.store = adapter, store
        #: The JAX trace in which the adapter was called. Any other belongs to a transform inside the model.
        self.trace = deferred.current_trace()
        self.initializing = bool(store.anchor.get_flag("initializing", False))
        self.capture = internals.capture_filter()
        self.order = Order(store)
        self.initializer_keys = InitializerKeys(store)
        self.keyring = Keyring(self.initializer_keys.suffix_of, note_sizes)
