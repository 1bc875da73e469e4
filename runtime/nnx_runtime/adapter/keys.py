"""Random streams that give the keys that Linen gave.

Linen's key is the stream's base key, folded with the module's path and a count. Lifted transforms split
only the base key, so that is data here; the rest is static, and is known once the model is built.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors, nnx
from flax.core import Scope

from nnx_runtime import internals, introspection, places
from nnx_runtime.deferred import DeferringTrace
from nnx_runtime.migration_data import migration_data
from nnx_runtime.wrapper import fallback

if TYPE_CHECKING:
    from nnx_runtime.adapter.sites import Site

# Stands in for a key that the caller did not give. Drawing from it is an error.
_NO_KEY = np.zeros(2, np.uint32)
BUILDER = "linen_builder"


@dataclasses.dataclass(eq=False)
class Builder:
    """Marks a module whose constructor drew keys. Unlike the module itself, it survives `nnx.vmap`."""

    params: int = 0
    sizes: dict[str, Any] = dataclasses.field(default_factory=dict)
    site: "Site | None" = None


@dataclasses.dataclass(eq=False)
class Draw:
    """A key that a constructor asked for."""

    builder: Builder
    name: str
    splits: int
    steps: int  # Linen also counted the parameters before it whose initializers take no key
    used: bool = False


@dataclasses.dataclass(eq=False)
class Origin:
    """What all copies of a stream have in common."""

    keyring: "Keyring"
    splits: int = 0
    site: "Site | None" = None
    #: The `id` of each stream that was forked for a module to keep.
    forks: set[int] = dataclasses.field(default_factory=set)


def stream_name(scope: Scope, name: str) -> str:
    """The stream that Linen takes a key for `name` from."""
    if scope.has_rng(name):
        return name
    if scope.has_rng("params"):
        return "params"
    raise errors.InvalidRngError(f'{scope.name} needs PRNG for "{name}"')


class Keyring:
    """Hands out promises while the model is built, and Linen's keys afterwards."""

    trace: DeferringTrace | None = None

    def __init__(self, trace: DeferringTrace, suffix_of: Callable[[Draw], tuple], note_sizes: bool):
        self.trace = trace
        self.draws: list[Draw] = []
        self.originals: dict[int, LinenStream] = {}
        self._suffix_of, self._note_sizes = suffix_of, note_sizes
        self._loop_steps: dict[int, tuple[LinenStream, Any]] = {}

    def rngs(self, scope: Scope | None) -> "LinenRngs":
        keys = {name: lazy.rng for name, lazy in scope.rngs.items()} if scope else {}
        return LinenRngs({"params": _NO_KEY, **keys}, Origin(self))

    def promise(self, stream: "LinenStream", trace: DeferringTrace) -> Any:
        key = stream.key.get_raw_value()
        if stream.linen_origin.forks and id(stream) not in stream.linen_origin.forks:
            return self._promise_to_copy(stream, trace)
        frames = introspection.constructor_frames()
        module, frame = next(frames, (None, None))
        if module is None:
            return key  # only its shape is wanted
        builder = vars(module).setdefault(BUILDER, Builder())
        if self._note_sizes:
            for outer, outer_frame in [(module, frame), *frames]:
                _note_sizes(outer, outer_frame)
        steps = 1
        if stream.tag == "params":
            steps += max(0, _own_params(module) - builder.params)
            builder.params += steps
        draw = Draw(builder, stream.tag, stream.linen_origin.splits, steps)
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
            if origin.site is None:
                return key
            scope = origin.site.scope
            name = stream_name(scope, stream.tag)
            lazy = scope.rngs[name]
            return lazy.replace(suffix=(*lazy.suffix, scope.rng_counters[name] + count)).as_jax_rng()

        return key if origin.splits else trace.promise(key, linens_key)

    def draw(self, stream: "LinenStream", site: "Site") -> jax.Array:
        scope = site.scope
        if stream.tag == "carry" and site.place.data.is_layer:
            return jax.random.key(0)  # as in Linen's RNN
        site.enter()
        fallback.note_draw(scope, stream.tag)
        name = stream_name(scope, stream.tag)
        scope.rng_counters[name] += 1
        lazy = scope.rngs[name]
        return lazy.replace(
            rng=self.base_key(stream), suffix=(*lazy.suffix, scope.rng_counters[name])
        ).as_jax_rng()

    def base_key(self, stream: "LinenStream") -> Any:
        """Linen's counts are static, so a loop or a cached trace would repeat keys without the stream's own."""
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


def _note_sizes(module: Any, frame: Any) -> None:
    if module is not None:
        names = migration_data(type(module)).sizes
        sizes = {name: frame.f_locals[name] for name in names if name in frame.f_locals}
        vars(module).setdefault(BUILDER, Builder()).sizes.update(sizes)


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
        keyring, site = self.linen_origin.keyring, self.linen_origin.site
        if internals.is_splitting_rngs(sys._getframe(1)):
            return self.key.get_raw_value()  # a lifted transform splits the base key
        if site is not None and not site.is_open:
            raise RuntimeError(f"The {self.tag!r} stream was used after its `apply` had returned.")
        if keyring.trace is not None:
            return keyring.promise(self, keyring.trace)
        if site is None:
            raise RuntimeError(f"The {self.tag!r} stream is held by no module. Store it in an attribute.")
        return keyring.draw(self, site)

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
