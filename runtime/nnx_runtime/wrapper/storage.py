"""Read and write the variables that a `LinenToNNX` holds."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from nnx_runtime import boxes, internals
from nnx_runtime.absent import Absent
from nnx_runtime.paths import WRAPPED_VARIABLES, Address

# Present until the wrapper is initialised, so that its state does not look complete before that.
PENDING = "linen_uninitialized"


def is_initialized(wrapper: Any) -> bool:
    return PENDING not in vars(wrapper)


def mark_initialized(wrapper: Any) -> None:
    if not is_initialized(wrapper):
        delattr(wrapper, PENDING)


def held(wrapper: Any) -> dict[Address, nnx.Variable]:
    return {(path[0], path[1:]): variable for path, variable in boxes.leaves(wrapper.linen_variables)}


def read(wrapper: Any) -> dict[Address, Any]:
    """The values as Linen stores them."""
    variables = held(wrapper).items()
    return {at: boxes.from_variable(v) for at, v in variables if not isinstance(v.get_raw_value(), Absent)}


def write(wrapper: Any, values: Mapping[Address, Any], *, any_trace: bool = False) -> None:
    """Update in place the variables that exist, and add the others."""
    variables = held(wrapper)
    before = len(variables)
    for address, value in values.items():
        if address not in variables:
            variables[address] = boxes.to_variable(address[0], value)
            if any_trace:  # as under a `jax.vmap` that closes over the wrapper
                internals.move_to_trace_of(wrapper, variables[address])
        elif any_trace:
            internals.set_raw_value(variables[address], boxes.open_box(value)[0])
        else:
            variables[address].set_raw_value(boxes.open_box(value)[0])
    if len(variables) > before:
        if any_trace:
            internals.set_data(wrapper, WRAPPED_VARIABLES, boxes.nest(variables))
        else:
            setattr(wrapper, WRAPPED_VARIABLES, nnx.data(boxes.nest(variables)))


def changes(before: Mapping[Address, Any], after: Mapping[Address, Any]) -> dict[Address, Any]:
    def contents(value: Any) -> Any:
        return boxes.open_box(value)[0]

    return {at: v for at, v in after.items() if at not in before or contents(v) is not contents(before[at])}
