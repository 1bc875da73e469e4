"""The Linen side of a case."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

import jax
import numpy as np
from flax import linen, traverse_util
from flax.core import DenyList, Scope, meta
from flax.linen import partitioning

from nnx_codemod.verify.cases import Case
from nnx_codemod.verify.record.encode import file_of
from nnx_codemod.verify.worker import keys
from nnx_codemod.verify.worker.decode import Decoder, abstract
from nnx_codemod.verify.worker.draws import is_weight
from nnx_codemod.verify.worker.numerics import Arrays, Results, equations, flatten, precision_of
from nnx_codemod.verify.worker.worlds import Unusable, World
from nnx_runtime import boxes, deferred

_AXES = "_axes"


class Original:
    """A case that Linen accepts: making one traces it, and raises whatever it raises. Nothing is allocated.

    `builders` are the calls that create the variables. A `frozen` case has no mutable collection and only
    the random streams that it needs.
    """

    def __init__(self, world: World, case: Case, builders: Sequence[Case], frozen: bool = False) -> None:
        self.world = world
        self.case = case
        self.builders = builders
        self.frozen = frozen
        self.mutable: Any = [] if frozen else DenyList(["params", "params_axes", "perturbations"])
        self.inputs = [abstract(array) for array in case.arrays]
        #: The project's classes that ran, with their bases, by file and name.
        self.ran: set[tuple[str, str]] = set()
        self.streams = set() if frozen else {"dropout"}
        self.sown_collections: set[str] = set()
        #: Variables that `init` changed after creating them. Constructing an NNX module runs no such code.
        self.rewritten: set[str] = set()
        #: The paths of the modules that ask which collections are mutable or which streams there are.
        self.asking: set[tuple[str, ...]] = set()
        with world.active():
            decoder = Decoder(world, world)
            self.cls = world.find(case.file, case.name, decoder.named(case.enclosing))
            if not (isinstance(self.cls, type) and issubclass(self.cls, linen.Module)):
                raise Unusable(f"the original {case.name} is not a Linen module")
            self.rules = decoder.value(case.rules) or ()
            self.module = self.cls(**decoder.named(case.fields))
            for call in (case, *builders):  # Whatever they import is imported outside a trace.
                decoder.arguments(call, [abstract(array) for array in call.arrays])
        with self.running(), keys.pinned(), self._watched():
            boxed = jax.eval_shape(self._init, jax.random.key(0), self._builder_inputs())
            self.annotations = _annotations(boxed)
            self.physical_annotations = [
                box.names for _, box in _boxes(boxed) if type(box) is meta.Partitioned
            ]
            self._boxed = self._without_traces(boxed)
            self._bare = boxes.bare(self._boxed)
            self.shapes = flatten(self._bare)
            self.is_random = False
            traced, self.results = jax.make_jaxpr(self.call, return_shape=True)(self.shapes, self.inputs)
        if not any(self.results.values()):
            raise Unusable(f"{case.method} computes no array")
        self.weight_shapes = {path: array.shape for path, array in self.shapes.items() if is_weight(path)}
        self.precision = precision_of(traced.jaxpr)
        #: Equal for cases that run the same operations, whatever their sizes.
        self.operations = tuple(equation.primitive.name for equation in equations(traced.jaxpr))

    @contextlib.contextmanager
    def running(self, mesh: jax.sharding.Mesh | None = None) -> Iterator[None]:
        with self.world.active(), self.surroundings(mesh):
            yield

    @contextlib.contextmanager
    def surroundings(self, mesh: jax.sharding.Mesh | None) -> Iterator[None]:
        """The rules and mesh that the case was seen under. Without `mesh`, one device plays all its parts."""
        axes = tuple(self.case.mesh_axes)
        if mesh is None and axes:
            mesh = jax.sharding.Mesh(np.array(jax.local_devices()[0]).reshape((1,) * len(axes)), axes)
        with (
            linen.logical_axis_rules(self.rules),
            contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh),
        ):
            yield

    def call(self, variables: Arrays, inputs: list[Any], seed: Any = 0) -> Results:
        args, kwargs = Decoder(self.world, self.world).arguments(self.case, inputs)
        boxed = jax.tree.unflatten(jax.tree.structure(self._boxed), [variables[path] for path in self.shapes])
        outputs, changed = self.module.apply(
            boxed,
            method=lambda module: getattr(module, self.case.method)(*args, **kwargs),
            rngs=self._rngs(jax.random.key(seed), self.streams),
            mutable=self.mutable,
        )
        changed = boxes.bare(changed)
        state = {path: array for path, array in variables.items() if not is_weight(path)}
        return {
            "outputs": flatten(outputs),
            "state": state | flatten(self._without_traces(changed)),
            "sown values": flatten({c: tree for c, tree in changed.items() if c in self.sown_collections}),
        }

    def nested(self, variables: Arrays) -> dict[str, Any]:
        """The variables as Linen nests them, without partition boxes."""
        return jax.tree.unflatten(jax.tree.structure(self._bare), [variables[path] for path in self.shapes])

    def initial(self, seed: int | None = None) -> Arrays:
        """What `init` gives: for a seed, or else with every key pinned."""
        with self.running(), keys.pinned() if seed is None else contextlib.nullcontext():
            key, inputs = jax.random.key(seed or 0), self._builder_inputs()
            # Only the initializers run, one by one, so NNX reuses their compiled code.
            boxed = deferred.evaluate_apart(lambda inputs: self._init(key, inputs), [inputs])
            if boxed is None:  # They depend on the data.
                boxed = jax.jit(functools.partial(self._init))(key, jax.tree.map(ones, inputs))
            return jax.device_get(flatten(boxes.bare(self._without_traces(boxed))))

    def _builder_inputs(self) -> list[list[Any]]:
        return [[abstract(array) for array in call.arrays] for call in self.builders]

    def _init(self, key: jax.Array, inputs: list[list[Any]]) -> Any:
        def run(module: linen.Module) -> None:
            for call, arrays in zip(self.builders, inputs):
                args, kwargs = Decoder(self.world, self.world).arguments(call, arrays)
                getattr(module, call.method)(*args, **kwargs)

        return self.module.init(self._rngs(key, {"params", *self.streams}), method=run)

    @staticmethod
    def _rngs(key: jax.Array, streams: set[str]) -> dict[str, jax.Array]:
        return {name: jax.random.fold_in(key, number) for number, name in enumerate(sorted(streams))}

    def _without_traces(self, variables: Any) -> dict[str, Any]:
        """Leaves out the collections that are by-products of a call, and not state."""
        dropped = {"perturbations", *self.sown_collections}
        return {c: tree for c, tree in variables.items() if c not in dropped and not c.endswith(_AXES)}

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        make_rng, put_variable, sow = Scope.make_rng, Scope.put_variable, linen.Module.sow

        def note_stream(scope: Scope, name: str = "params") -> Any:
            if name != "params" or not scope.is_mutable_collection("params"):
                self.streams.add(name)
            self.is_random = True
            return make_rng(scope, name)

        def note_write(scope: Scope, collection: str, name: str, value: Any) -> None:
            if scope.is_mutable_collection("params") and scope.has_variable(collection, name):
                self.rewritten.add("/".join([collection, *scope.path, name]))
            put_variable(scope, collection, name, value)

        def note_sow(module: linen.Module, col: str, *args: Any, **kwargs: Any) -> Any:
            self.sown_collections.add(col)
            return sow(module, col, *args, **kwargs)

        def noting_question(ask: Any) -> Any:
            def note_question(module: linen.Module, *args: Any, **kwargs: Any) -> bool:
                self.asking.add(module.path)
                return ask(module, *args, **kwargs)

            return note_question

        def note_class(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            for cls in type(context.module).__mro__:
                if file := file_of(self.world.root, cls):
                    self.ran.add((file, cls.__qualname__.replace(".<locals>", "")))
            return call(*args, **kwargs)

        with (
            patch.object(Scope, "make_rng", note_stream),
            patch.object(Scope, "put_variable", note_write),
            patch.object(linen.Module, "sow", note_sow),
            patch.object(
                linen.Module, "is_mutable_collection", noting_question(linen.Module.is_mutable_collection)
            ),
            patch.object(linen.Module, "has_rng", noting_question(linen.Module.has_rng)),
            linen.intercept_methods(note_class),
        ):
            yield


def ones(like: jax.ShapeDtypeStruct) -> Any:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), like.shape)
    return np.ones(like.shape, like.dtype)


def _annotations(boxed: Any) -> dict[str, tuple[Any, ...]]:
    """The axis names of each annotated variable, from its box or from `param_with_axes`."""
    names = {path: tuple(box.names) for path, box in _boxes(boxed)}
    for collection in boxed:
        if collection.endswith(_AXES):
            specs = traverse_util.flatten_dict(partitioning.get_axis_names(boxed[collection]), sep="/")
            names |= {f"{collection.removesuffix(_AXES)}/{path}": tuple(spec) for path, spec in specs.items()}
    return names


def _boxes(variables: Any) -> Iterator[tuple[str, meta.Partitioned]]:
    for path, leaf in jax.tree.leaves_with_path(
        variables, is_leaf=lambda node: isinstance(node, meta.Partitioned)
    ):
        if isinstance(leaf, meta.Partitioned):
            yield jax.tree_util.keystr(path, simple=True, separator="/"), leaf
