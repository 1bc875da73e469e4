"""A GRU cell with Linen's weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.typing import Dtype, Initializer

_LECUN_NORMAL = nnx.initializers.lecun_normal()
_ORTHOGONAL = nnx.initializers.orthogonal()


class GRUCell(nnx.RNNCellBase):
    """Unlike `nnx.GRUCell`, it has a bias on the new gate's recurrent term, and initialises gate by gate."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        gate_fn: Callable[..., Any] = nnx.sigmoid,
        activation_fn: Callable[..., Any] = nnx.tanh,
        kernel_init: Initializer = _LECUN_NORMAL,
        recurrent_kernel_init: Initializer = _ORTHOGONAL,
        bias_init: Initializer = nnx.initializers.zeros,
        dtype: Dtype | None = None,
        param_dtype: Dtype = jnp.float32,
        carry_init: Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ):
        self.in_features = in_features
        self.hidden_features = hidden_features
        self.gate_fn = gate_fn
        self.activation_fn = activation_fn
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.carry_init = carry_init
        linear = functools.partial(
            nnx.Linear, bias_init=bias_init, dtype=dtype, param_dtype=param_dtype, rngs=rngs
        )
        from_input = functools.partial(linear, in_features, hidden_features, kernel_init=kernel_init)
        from_carry = functools.partial(
            linear, hidden_features, hidden_features, kernel_init=recurrent_kernel_init
        )
        self.ir, self.hr = from_input(), from_carry(use_bias=False)
        self.iz, self.hz = from_input(), from_carry(use_bias=False)
        self.in_, self.hn = from_input(), from_carry()

    def __call__(self, carry: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        reset = self.gate_fn(self.ir(inputs) + self.hr(carry))
        update = self.gate_fn(self.iz(inputs) + self.hz(carry))
        new = self.activation_fn(self.in_(inputs) + reset * self.hn(carry))
        carry = (1.0 - update) * new + update * carry
        return carry, carry

    def initialize_carry(
        self,
        input_shape: tuple[int, ...],
        rngs: nnx.Rngs | nnx.RngStream | jax.Array | None = None,
        carry_init: Initializer | None = None,
    ) -> jax.Array:
        """The first carry. `rngs` may also be a key, and is needed only for a random `carry_init`."""
        key: Any = rngs.carry if isinstance(rngs, nnx.Rngs) else rngs
        key = jax.random.key(0) if key is None else key() if isinstance(key, nnx.RngStream) else key
        return (carry_init or self.carry_init)(
            key, (*input_shape[:-1], self.hidden_features), self.param_dtype
        )

    @property
    def num_feature_axes(self) -> int:
        return 1

    linen_names = {"in_": "in"}
