"""`nn.GRUCell(x.shape[1])(carry, x)`: a cell that is as wide as its input, by an axis counted from the front."""

from __future__ import annotations

from dataclasses import replace

from nnx_codemod.analysis.availability import is_unknown
from nnx_codemod.analysis.interpreter.state import Machine
from nnx_codemod.analysis.site import Site
from nnx_codemod.analysis.spans import fold_tail, split_span
from nnx_codemod.analysis.symbols import Axis, Input, Value, definition_of
from nnx_codemod.analysis.values import Array, as_size


def take_axis_for_last(m: Machine, site: Site, inputs: Value | None) -> None:
    """If it were another axis, the carry that the cell is given would not fit."""
    given = site.fields.get("features")
    is_first_call = len(site.uses) == 1 and site.uses[0].method == "__call__" and not site.in_setup
    if given is None or not is_first_call or not isinstance(inputs, Array | Input):
        return
    axis, shape = definition_of(as_size(given.value)), m.geometry.of(inputs)
    span = split_span(fold_tail(shape))[1]
    if isinstance(axis, Axis) and span and axis.base == span.base and axis.index > span.front:
        width = m.geometry.dim(shape, -1)
        if m.geometry.lowest_rank(shape) <= axis.index - span.front + 1 and not is_unknown(width):
            m.note("assumed-rank", f"the axis that sizes `{site.label}` is taken to be the last", site.node)
            site.fields["features"] = replace(given, value=width)
