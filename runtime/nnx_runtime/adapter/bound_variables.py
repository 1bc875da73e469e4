"""Tie one NNX variable to its place in Linen's scope, for the length of a call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from flax.core import meta

from nnx_runtime import boxes, deferred, internals, places
from nnx_runtime.absent import Absent
from nnx_runtime.adapter.bound_modules import BoundModule
from nnx_runtime.paths import VariablePlace


def _same_type(new: Any, old: Any) -> bool:
    arrays = isinstance(new, jax.Array) and isinstance(old, jax.Array)
    return arrays and (new.shape, new.dtype) == (old.shape, old.dtype)


@functools.cache
def _tracked_class(cls: Any) -> type:
    """A subclass that reports reads and writes to the `BoundVariable`, also on copies that transforms make."""

    def get_value(self: Any, **options: Any) -> Any:
        self.linen_bound.note_read()
        return cls.get_value(self, **options)

    def set_value(self: Any, value: Any, **options: Any) -> None:
        if self.linen_bound.allows_write():
            # `variable[...] = value` would trace a scatter, where a replacement does the same.
            whole = options.get("index") is ... and _same_type(value, self.get_raw_value())
            cls.set_value(self, value, **({} if whole else options))

    def replace(self: Any, *args: Any, **updates: Any) -> Any:
        # The copy has another value, as for tied weights, so reading it must not count as reading this one.
        copy = cls.replace(self, *args, **updates)
        metadata = {key: value for key, value in copy.get_metadata().items() if key != "linen_bound"}
        return cls.from_metadata(copy.get_raw_value(), metadata)

    methods = {"get_value": get_value, "set_value": set_value, "replace": replace}
    return internals.look_alike(cls, methods | internals.DIFFERENTIABLE_STATISTICS)


class BoundVariable:
    # What is left after the call, when the variable is an ordinary one again.
    used, mutable, ignores_writes = True, True, False
    _error: Callable[[], Exception] | None = None

    def __init__(self, owner: BoundModule, place: VariablePlace):
        self.owner, self.place, self.variable = owner, place, place.variable
        self.mutable = owner.context.store.is_mutable(place.address)
        self.stored: Any = None  # as Linen holds it, in its box
        self.given: Any = None  # as the model got it
        self.is_new = self.used = self.ignores_writes = False
        # An initializer that the caller partitioned in Linen's way gives a box.
        value, metadata = boxes.open_box(self.variable.get_raw_value())
        internals.set_raw_value(self.variable, value)
        self.variable.set_metadata(**metadata, linen_bound=self)
        object.__setattr__(self.variable, "__class__", _tracked_class(self.variable.type))

    def load(self, stored: Any) -> None:
        value = boxes.unbox(stored, stacked=self.owner.is_lifted)
        if self.mutable:
            # NNX would write into a NumPy array, which is the caller's.
            value = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, value)
        if isinstance(initial := self.variable.get_raw_value(), deferred.Deferred):
            initial.assume(value)
        self.stored, self.given, self._error = stored, value, None
        internals.set_raw_value(self.variable, value)

    def initialize(self) -> None:
        """Compute the initial value. It is stored only if the call turns out to need it."""
        try:
            value = deferred.force(self.variable.get_raw_value())
        except errors.InvalidRngError as error:
            return self.withhold(functools.partial(type(error), str(error).rpartition(" (http")[0]))
        self.load(boxes.box(value, self.variable.get_metadata()))
        self.is_new = True

    def withhold(self, error: Callable[[], Exception] | None = None) -> None:
        """Leave the variable without a value, so that reading it raises."""
        self._error = error or self._not_found
        self.given = Absent.in_place_of(self.variable.get_raw_value(), f"{self._describe()} has no value.")
        internals.set_raw_value(self.variable, self.given)

    def note_read(self) -> None:
        if self._error:
            raise self._error()
        if not self.used:
            self.used = True
            self.owner.enter()
            self.owner.context.order.note_use(self.place.owner, self.place.within)

    def allows_write(self) -> bool:
        if self.ignores_writes:
            return False
        self.note_read()
        if not self.mutable:
            raise errors.ModifyScopeVariableError(self.place.collection, *self._name_and_scope())
        return True

    @property
    def was_needed(self) -> bool:
        """Linen made a layer's variables when they were needed, and a module's when it ran."""
        return self.used or (self.owner.ran and not (self.owner.place.data.is_layer or self.place.on_use))

    def commit(self) -> None:
        current = places.follow(self.owner.place.module, self.place.within)
        replaced = current is not self.variable
        value = current.get_raw_value() if isinstance(current, nnx.Variable) else current
        if value is None or isinstance(value, Absent):
            return
        if self.is_new:
            if not (self.was_needed or replaced):
                return
        elif not replaced and (value is self.given or not self.mutable):
            return
        if value is not self.given:
            has_box = isinstance(self.stored, meta.AxisMetadata)
            self.stored, self.given = self.stored.replace_boxed(value) if has_box else value, value
        self.owner.context.store.put(self.place.address, self.stored)
        self.is_new = False

    def _name_and_scope(self) -> tuple[str, str]:
        *scope, name = self.owner.context.store.full_path(self.place.linen_path)
        return name, "/" + "/".join(scope)

    def _describe(self) -> str:
        name, scope = self._name_and_scope()
        return f"{self.place.collection} variable {name!r} in {scope!r}"

    def _not_found(self) -> Exception:
        collection, (name, scope) = self.place.collection, self._name_and_scope()
        if self.owner.context.store.anchor.is_collection_empty(collection):
            return errors.ScopeCollectionNotFound(collection, name, scope)
        if collection == "params":
            return errors.ScopeParamNotFoundError(name, scope)
        return errors.ScopeVariableNotFoundError(name, collection, scope)

    def withhold_misshapen(self, given: Any, expected: Any) -> None:
        self.withhold(lambda: errors.ScopeParamShapeError(*self._name_and_scope(), given, expected))

    def withhold_unsized(self, sizes: list[str]) -> None:
        self.withhold(
            lambda: ValueError(
                f"The shape of the {self._describe()} depends on {' and '.join(sizes)}, which this call does"
                " not give. Initialise through __call__, or add the method to linen_sizes."
            )
        )
