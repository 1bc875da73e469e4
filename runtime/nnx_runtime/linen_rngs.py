"""Random streams that give the keys that Linen gave.

Linen's key is the stream's base key, folded with the module's path and a count. Lifted transforms split
only the base key, so a stream holds that as an array. The path is known only once the whole model is built,
so a constructor gets deferred keys, which are computed afterwards.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from flax.core import Scope

from nnx_runtime import hooks, internals, places
from nnx_runtime.deferred import DeferringTrace
from nnx_runtime.migration_data import migration_data
from nnx_runtime.paths import ModulePlace
from nnx_runtime.wrapper import missing_streams

# Stands in for a key that the caller did not give. Drawing from it is an error.
_NO_KEY = np.zeros(2, np.uint32)
#: The attribute in which a module keeps its `ConstructorRecord` until the model is bound.
RECORD = "linen_constructor_record"


class StreamOwner(Protocol):
    """The module that keeps a stream in an attribute, once it is bound to a Linen scope."""

    is_open: bool
    place: ModulePlace

    @property
    def scope(self) -> Scope: ...

    def enter(self) -> None: ...


@dataclasses.dataclass(eq=False)
class ConstructorRecord:
    """Identifies a module whose constructor drew keys. `nnx.vmap` returns a copy of the module, but keeps this."""

    params: int = 0  # how many of Linen's `params` keys the constructor has used up
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)
    place: ModulePlace | None = None


@dataclasses.dataclass(eq=False)
class Draw:
    """A key that a constructor asked for."""

    record: ConstructorRecord
    name: str
    splits: int
    steps: int  # by which Linen's count rose: it also drew a key for each parameter that is built without one
    used: bool = False


@dataclasses.dataclass(eq=False)
class Origin:
    """What a stream shares with the copies that transforms and `nnx.clone` make of it."""

    keyring: "Keyring"
    splits: int = 0  # how often `split` or `broadcast` has added an axis
    owner: StreamOwner | None = None
    #: The `id` of each stream that `fork` returned, to tell it from its copies.
    forks: set[int] = dataclasses.field(default_factory=set)


def stream_name(scope: Scope, name: str) -> str:
    """The stream that Linen takes a key for `name` from."""
    if scope.has_rng(name):
        return name
    if scope.has_rng("params"):
        return "params"
    raise errors.InvalidRngError(f'{scope.name} needs PRNG for "{name}"')


class Keyring:
    """Gives the keys for all streams of one call: deferred ones to constructors, and Linen's afterwards."""

    #: Set while the model is being built.
    trace: DeferringTrace | None = None

    def __init__(self, suffix_of: Callable[[Draw], tuple], note_sizes: bool):
        self.draws: list[Draw] = []
        self.originals: dict[int, LinenStream] = {}
        self._suffix_of, self._note_sizes = suffix_of, note_sizes
        self._loop_steps: dict[int, tuple[LinenStream, Any]] = {}

    def rngs(self, scope: Scope | None) -> "LinenRngs":
        keys = {name: rng.rng for name, rng in scope.rngs.items()} if scope else {}
        return LinenRngs({"params": _NO_KEY, **keys}, Origin(self))

    def promise(self, stream: "LinenStream", trace: DeferringTrace) -> Any:
        key = stream.key.get_raw_value()
        if stream.linen_origin.forks and id(stream) not in stream.linen_origin.forks:
            return self._promise_to_copy(stream, trace)
        constructors = hooks.running_constructors()
        if not constructors:
            return key  # no module will own what is made from it
        module = constructors[0].module
        record = _record_of(module)
        for constructor in constructors if self._note_sizes else ():
            _record_of(constructor.module).sizes.update(_sizes_given(constructor))
        steps = 1
        if stream.tag == "params":
            steps += max(0, _own_params(module) - record.params)
            record.params += steps
        draw = Draw(record, stream.tag, stream.linen_origin.splits, steps)
        self.draws.append(draw)

        def number() -> np.uint32:
            return np.uint32(internals.key_hash(self._suffix_of(draw)))

        if isinstance(key, jax.core.Tracer) and draw.splits:
            return jax.random.fold_in(key, trace.promise(np.uint32(0), number))
        return trace.promise(key, lambda: jax.random.fold_in(key, number()))

    def _promise_to_copy(self, stream: "LinenStream", trace: DeferringTrace) -> Any:
        """A dry run calls a copy of a layer. It gets the key that the real call will get, and uses none up."""
        key, origin = stream.key.get_raw_value(), stream.linen_origin
        count = vars(stream)["linen_dry_draws"] = vars(stream).get("linen_dry_draws", 0) + 1

        def linens_key() -> Any:
            if origin.owner is None:
                return key
            scope = origin.owner.scope
            name = stream_name(scope, stream.tag)
            rng = scope.rngs[name]
            return rng.replace(suffix=(*rng.suffix, scope.rng_counters[name] + count)).as_jax_rng()

        return key if origin.splits else trace.promise(key, linens_key)

    def draw(self, stream: "LinenStream", owner: StreamOwner) -> jax.Array:
        scope = owner.scope
        if stream.tag == "carry" and owner.place.data.is_layer:
            return jax.random.key(0)  # as in Linen's RNN
        owner.enter()
        missing_streams.note_draw(scope, stream.tag)
        name = stream_name(scope, stream.tag)
        scope.rng_counters[name] += 1
        rng = scope.rngs[name]
        return rng.replace(
            rng=self.base_key(stream), suffix=(*rng.suffix, scope.rng_counters[name])
        ).as_jax_rng()

    def base_key(self, stream: "LinenStream") -> Any:
        """The key that Linen's path and count are folded into.

        Linen counts while tracing, so the steps of a loop and the calls of a cached trace would all get one
        key. Inside a transform, the stream's traced count is therefore folded in as well.
        """
        key, count = stream.key.get_raw_value(), stream.count.get_raw_value()
        if id(stream) in self.originals or not isinstance(count, jax.core.Tracer):
            return key
        if id(stream) not in self._loop_steps:
            self._loop_steps[id(stream)] = stream, count
            if internals.can_update(stream.count):
                stream.count.set_raw_value(count + 1)
        step = self._loop_steps[id(stream)][1]
        return jax.lax.select(step == 0, jnp.asarray(key), jax.random.fold_in(key, step))

    def leave_loops(self) -> None:
        """Outside any transform, Linen's counters alone keep the keys apart."""
        if self._loop_steps:
            self._loop_steps.clear()
            for stream in self.originals.values():
                internals.set_raw_value(stream.count, np.zeros(stream.count.shape, np.uint32))
                stream.force_retrace()


def _record_of(module: nnx.Module) -> ConstructorRecord:
    return vars(module).setdefault(RECORD, ConstructorRecord())


def _sizes_given(constructor: hooks.Constructor) -> dict[str, Any]:
    data = migration_data(type(constructor.module))
    given = {name: p.default for name, p in data.parameters.items() if p.default is not p.empty}
    given |= dict(zip(data.parameters, constructor.args)) | constructor.kwargs
    return {name: given[name] for name in data.sizes if name in given}


def _own_params(module: nnx.Module) -> int:
    data = migration_data(type(module))
    if data.is_layer:
        return 0

    def count(value: Any) -> int:
        if isinstance(value, nnx.Param):
            return 1
        return sum(map(count, (places.items_of(value) or {}).values()))

    return sum(
        count(value) for name, value in internals.attributes(module).items() if name not in data.parameters
    )


def _batch_shape(key: Any) -> tuple[int, ...]:
    return key.shape if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key.shape[:-1]


def _shape(size: int | tuple[int, ...]) -> tuple[int, ...]:
    return (size,) if isinstance(size, int) else tuple(size)


class LinenStream(nnx.RngStream):
    def __init__(self, key: Any, *, tag: str, origin: Origin):
        self.tag = tag
        self.key = nnx.RngKey(key, tag=tag)
        self.count = nnx.RngCount(np.zeros(_batch_shape(key), np.uint32), tag=tag)  # type: ignore[arg-type]
        self.linen_origin = origin

    def __call__(self) -> jax.Array:
        keyring, owner = self.linen_origin.keyring, self.linen_origin.owner
        if hooks.is_splitting_rngs():
            return self.key.get_raw_value()  # a lifted transform splits the base key
        if owner is not None and not owner.is_open:
            raise RuntimeError(f"The {self.tag!r} stream was used after its `apply` had returned.")
        if keyring.trace is not None:
            return keyring.promise(self, keyring.trace)
        if owner is None:
            raise RuntimeError(f"The {self.tag!r} stream is held by no module. Store it in an attribute.")
        return keyring.draw(self, owner)

    def force_retrace(self) -> None:
        """Keep JAX from reusing a trace in which this stream had other counts."""
        vars(self)["linen_stamp"] = object()

    def fork(self, *, split: Any = None) -> "LinenStream":
        if split is not None:
            return self.split(split)
        origin = dataclasses.replace(self.linen_origin, forks=set())
        stream = LinenStream(self.key.get_raw_value(), tag=self.tag, origin=origin)
        origin.forks.add(id(stream))
        return stream

    def split(self, k: int | tuple[int, ...]) -> "LinenStream":
        return LinenStream(
            _split(self.key.get_raw_value(), k), tag=self.tag, origin=_deeper(self.linen_origin)
        )

    def broadcast(self, k: int | tuple[int, ...]) -> "LinenStream":
        return LinenStream(
            _repeat(self.key.get_raw_value(), k), tag=self.tag, origin=_deeper(self.linen_origin)
        )


def _deeper(origin: Origin) -> Origin:
    return dataclasses.replace(origin, splits=origin.splits + 1, forks=set())


def _repeat(key: Any, size: int | tuple[int, ...]) -> Any:
    return (np if key is _NO_KEY else jnp).broadcast_to(key, _shape(size) + key.shape)


def _split(key: Any, size: int | tuple[int, ...]) -> Any:
    return _repeat(key, size) if key is _NO_KEY else jax.random.split(key, size)


class LinenRngs(nnx.Rngs):
    """The caller's streams. Any other name gives a stream that falls back to `params`."""

    def __init__(self, keys: Mapping[str, Any], origin: Origin):
        self.linen_origin = origin
        for name, key in keys.items():
            setattr(self, name, LinenStream(key, tag=name, origin=origin))

    def __getitem__(self, name: str) -> LinenStream:
        streams = vars(self)
        if name in streams:
            return streams[name]
        return LinenStream(streams["params"].key.get_raw_value(), tag=name, origin=self.linen_origin)

    def __getattr__(self, name: str) -> LinenStream:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def _keys(self) -> Iterator[tuple[str, Any, Any]]:
        return ((name, stream, stream.key.get_raw_value()) for name, stream in self.items())

    def _widened(self, sizes: Any, widen: Callable[[Any, Any], Any]) -> "LinenRngs":
        filters = sizes.items() if isinstance(sizes, Mapping) else [(..., sizes)]
        keys = {}
        for name, stream, key in self._keys():
            size = next((n for only, n in filters if nnx.filterlib.to_predicate(only)((), stream)), None)
            keys[name] = key if size is None else widen(key, size)
        return LinenRngs(keys, _deeper(self.linen_origin))

    def split(self, k: Any) -> "LinenRngs":
        return self._widened(k, _split)

    def broadcast(self, k: Any) -> "LinenRngs":
        return self._widened(k, _repeat)

    def fork(self, /, *, split: Any = None) -> "LinenRngs":
        if split is not None:
            return self.split(split)
        origin = dataclasses.replace(self.linen_origin, forks=set())
        rngs = LinenRngs({name: key for name, _, key in self._keys()}, origin)
        origin.forks.update(id(stream) for _, stream in rngs.items())
        return rngs
