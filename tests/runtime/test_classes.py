"""The class that `NNXToLinen.of` makes."""

import abc
import copy
import dataclasses
import functools
import pickle
import sys
import types
import typing

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from nnx_runtime import NNXToLinen
from tests.runtime.models import Block, Converted
from tests.runtime.parity import KEY, assert_same, check, data

x = data(3, 4)
T = typing.TypeVar("T")


class Describing(abc.ABC):
    @abc.abstractmethod
    def carry(self): ...

    def describe(self):
        return f"width {self.width}"


class Base(nnx.Module, typing.Generic[T]):
    kind = "base"

    def __init__(self, width, train=False, *, in_features, rngs):
        self.width = width
        self.is_training = train
        self.double = 2 * width
        self.linear = nnx.Linear(in_features, width, rngs=rngs)

    def finish(self, x):
        return x

    def __call__(self, x):
        return self.finish(self.linear(x))

    def carry(self):
        return self.width, self.is_training

    @property
    def triple(self):
        return 3 * self.width

    @staticmethod
    def static():
        return 1

    @classmethod
    def make(cls):
        return cls(7)

    def initial_weights(self):
        return NNXToLinen.like(self).init(KEY, x)

    linen_fields = {"train": "is_training"}


class Sub(Describing, Base):
    """The docstring."""

    def __init__(self, width, train=False, sizes=[1], *, tag="t", in_features, rngs):  # noqa: B006
        super().__init__(width, train, in_features=in_features, rngs=rngs)
        self.sizes, self.tag = sizes, tag

    def carry(self):
        return *Base.carry(self), self.tag

    def finish(self, x):
        return super().finish(x) + 1

    linen_fields = {"train": "is_training"}


def test_it_is_a_cached_linen_class_with_the_old_surface():
    cls = NNXToLinen.of(Sub)
    assert cls is NNXToLinen.of(Sub) and (cls.__name__, cls.__doc__) == ("Sub", "The docstring.")
    assert all(issubclass(cls, base) for base in (nn.Module, NNXToLinen, NNXToLinen.of(Base), Describing))
    assert {f.name for f in dataclasses.fields(cls)} == {"width", "train", "sizes", "tag", "parent", "name"}
    model = NNXToLinen(Sub, 4, True, name="given")
    assert (model.name, model.kind, model.sizes, model.static(), cls.make().width) == (
        "given",
        "base",
        [1],
        1,
        7,
    )
    with pytest.raises(TypeError):
        cls(4, True, [], "tag is keyword-only")


def test_unbound_methods_properties_and_derived_attributes():
    model = NNXToLinen(Sub, 4, True)
    assert (model.carry(), model.finish(1), model.triple, model.double) == ((4, True, "t"), 2, 12, 8)
    assert model.describe() == "width 4" and not hasattr(model, "linear")


def test_equality_hash_clone_and_pickle():
    model = NNXToLinen(Converted.Block, 4)
    assert model == NNXToLinen(Converted.Block, features=4) != model.clone(rate=0.1)
    assert len({model, model.clone(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))}) == 1
    assert pickle.loads(pickle.dumps(type(model))) is type(model)


def test_of_and_like_leave_other_things_alone():
    assert NNXToLinen.of(nn.Dense) is nn.Dense and NNXToLinen.of(len) is len
    assert NNXToLinen.of(functools.partial(Base, 4))() == NNXToLinen(Base, 4)
    assert NNXToLinen.like(adapter := NNXToLinen(Base, 4)) is adapter
    model = Base(4, True, in_features=4, rngs=nnx.Rngs(0))
    assert NNXToLinen.like(model) == NNXToLinen(Base, 4, True)
    assert_same(model.initial_weights(), adapter.initial_weights())
    with pytest.raises(TypeError, match="takes a class"):
        NNXToLinen(model)


def test_post_init_may_set_fields():
    class Defaulted(nnx.Module):
        def __init__(self, width=None):
            self.width = width
            self.__post_init__()

        def __post_init__(self):
            self.width = self.width or 4

    assert NNXToLinen(Defaulted).width == 4


def test_linen_subclass_goes_on_counting_names():
    def extended(base):
        class Extended(base):
            more: int = 2

            @nn.compact
            def __call__(self, x):
                return nn.Dense(self.more)(super().__call__(nn.Dense(4)(x)))

        return Extended(4)

    variables = check(extended(Block), extended(NNXToLinen.of(Converted.Block)), x)
    assert {"Dense_0", "Dense_1", "Dense_2"} < set(variables["params"])


def test_linen_subclass_overrides_what_nnx_code_calls():
    class Doubled(NNXToLinen.of(Base)):
        def finish(self, x):
            return 2 * self.linear(x)

    y, variables = Doubled(4).init_with_output(KEY, x)
    plain = NNXToLinen(Base, 4).bind(variables)
    assert_same((y, variables), (2 * plain(plain(x)), NNXToLinen(Base, 4).init(KEY, x)))

    class Replaced(NNXToLinen.of(Base)):
        def setup(self):
            self.linear = nn.Dense(2)

    with pytest.raises(NotImplementedError, match="setup sets 'linear'"):
        Replaced(4).init(KEY, x)


def test_share_scope():
    class Parent(nn.Module):
        cls: type

        @nn.compact
        def __call__(self, x):
            child = self.cls(4)
            nn.share_scope(self, child)
            return child(x)

    assert "gain" in check(Parent(Block), Parent(NNXToLinen.of(Converted.Block)), x)["params"]


def test_gin_bindings_are_read_when_the_adapter_is_made(monkeypatch):
    class Configured(nnx.Module):
        def __init__(self, width, depth=1):
            self.width, self.depth = width, depth

    bindings = {"width": 3, "depth": 5}
    gin = types.SimpleNamespace(REQUIRED=object(), get_bindings=lambda cls: dict(bindings))
    monkeypatch.setitem(sys.modules, "gin", gin)
    first, second = NNXToLinen(Configured), NNXToLinen(Configured, 7)
    bindings["width"] = 9
    assert (first.clone().width, first.depth, second.width) == (3, 5, 7)


def test_sizes_are_solved_from_the_variables():
    class Towers(nnx.Module):
        def __init__(self, *, image_shape, width, context=None, rngs):
            height, breadth, channels = image_shape
            self.conv = nnx.Conv(channels, 2, (1, 1), rngs=rngs)
            self.flat = nnx.Linear((height // 2) * (breadth // 2) * 2, 3, rngs=rngs)
            self.attention = nnx.MultiHeadAttention(3, width, decode=False, rngs=rngs)
            self.context = None if context is None else nnx.Linear(context + width, 2, rngs=rngs)
            self.head = nnx.Linear(3, 2, rngs=rngs)

        def __call__(self, batch, context=None):
            return self.parts(batch["image"], batch["text"], context)

        def parts(self, image, text, context):
            flat = self.flat(self.conv(image)[::2, ::2].ravel())
            return self.head(flat), self.context(jnp.concatenate([self.attention(text)[0], context]))

        linen_sizes = {
            "image_shape": "batch['image'].shape",
            "width": "batch['text'].shape[-1]",
            "context": "context.shape[-1]",
        }

    model, image, text, context = NNXToLinen(Towers), data(6, 10, 5), data(2, 9), data(7)
    y, variables = jax.jit(model.init_with_output)(KEY, {"image": image, "text": text}, context)
    assert_same(jax.jit(lambda: model.apply(variables, image, text, context, method="parts"))(), y)
    only_head = jax.eval_shape(lambda: model.init(KEY, x[0, :3], method=lambda m, x: m.head(x)))
    assert list(only_head["params"]) == ["head"]
    with pytest.raises(ValueError, match="depends on image_shape"):
        jax.eval_shape(lambda: model.init(KEY, image, text, context, method="parts"))
