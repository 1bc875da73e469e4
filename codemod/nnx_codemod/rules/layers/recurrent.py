"""Recurrent cells, and the layers that run them over time."""

from __future__ import annotations

from collections.abc import Mapping

from nnx_codemod.rules.layers.rule import LayerCall, LayerRule, is_given, words
from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.availability import dependence
from nnx_codemod.symbolic.spans import unknown_shape
from nnx_codemod.symbolic.symbols import (
    FALSE,
    NONE,
    Const,
    Input,
    Op,
    Query,
    Span,
    Sym,
    Text,
    Value,
    cond,
    constant,
    text,
)
from nnx_codemod.symbolic.values import Array, Choice, Method, Opaque, Seq, as_size, options

_GATED = (
    "features gate_fn activation_fn kernel_init recurrent_kernel_init bias_init dtype param_dtype carry_init"
)


def _item(pair: Value, index: int) -> Value:
    """One of a pair of carries, which is `None` if the pair is."""
    if constant(pair) == NONE:
        return NONE
    if isinstance(pair, Choice):
        return Choice(pair.test, _item(pair.then, index), _item(pair.otherwise, index))
    if isinstance(pair, Input):
        return pair.step("[]", index)
    if isinstance(pair, Seq) and pair.is_fixed and len(pair.items) == 2:
        return pair.items[index]
    if isinstance(pair, Sym) and dependence(pair):
        return Op("[]", (pair, Const(index)))
    match pair:
        case Array(shape=(Span(base=Text(pieces=(*code, str(last))), front=0, back=0),)) if last.endswith(
            ".shape"
        ):
            return Array((Span(text(*code, f"{last.removesuffix('.shape')}[{index}].shape")),))
        case Array(shape=(*_, width)) if not isinstance(width, Span):  # both, stacked
            return Array((*unknown_shape(), width))
    return Opaque()


def _or_none(call: LayerCall, carry: Value) -> Value:
    """An input that may be `None`, as a choice."""
    if isinstance(carry, Input) and call.may_be_none(carry):
        return Choice(Query(carry, "given"), carry, NONE)
    return carry


def _hidden_features(call: LayerCall, state: Value) -> Sym:
    """Linen takes a cell's width from its carry. `None` stands for the one that the cell makes for an RNN."""
    if constant(state) == NONE:
        return as_size(call.fields.get("features"))
    if isinstance(state, Choice):
        return cond(state.test, _hidden_features(call, state.then), _hidden_features(call, state.otherwise))
    return call.last(state)


def _cell(name: str, nnx_class: str, noun: str, fields: str = _GATED, carries: int = 1) -> LayerRule:
    def states(call: LayerCall) -> list[Value]:
        carry = call.inputs.get("carry", Opaque())
        return [_item(carry, index) for index in range(carries)] if carries > 1 else [carry]

    def sizes(call: LayerCall) -> dict[str, Sym]:
        if call.method != "__call__":
            return {}
        hidden = _hidden_features(call, states(call)[-1])
        return {"in_features": call.last(call.inputs.get("inputs")), "hidden_features": hidden}

    def output(call: LayerCall) -> Value:
        if call.method != "__call__":
            state = Array((*unknown_shape(), as_size(call.fields.get("features"))))
            return Seq((state,) * carries) if carries > 1 else state
        geometry, width = call.geometry, _hidden_features(call, states(call)[-1])
        batch = call.with_last(width, call.inputs.get("inputs")).shape[:-1]
        for given in states(call):  # one input may serve a batch of carries
            if constant(given) != NONE:
                batch = geometry.broadcast(batch, call.with_last(width, given).shape[:-1], is_sum=False)
        state = Array((*batch, width))
        return Seq((Seq((state,) * carries) if carries > 1 else state, state))

    def adjust(arguments: dict[str, Sym], fields: Mapping[str, Value]) -> None:
        if name == "SimpleCell":
            arguments.setdefault("dtype", NONE)  # NNX defaults to float32

    return LayerRule(
        name,
        nnx_class,
        noun,
        words(fields),
        words("in_features hidden_features"),
        sizes=sizes,
        output=output,
        inputs=words("carry inputs"),
        positional_inputs=2,
        renamed={"features": "hidden_features"},
        linen_only=words("carry_init"),
        adjust=adjust,
        methods=words("__call__ initialize_carry"),
    )


def _with_carry(call: LayerCall, carry: Value, outputs: Value) -> Value:
    asked = call.inputs.get("return_carry")
    wanted = constant(asked if is_given(asked) else call.fields.get("return_carry", FALSE))
    return Opaque() if wanted is None else Seq((carry, outputs)) if wanted.value else outputs


def _first_carry(call: LayerCall, step: Array) -> Value:
    given = call.inputs.get("initial_carry", NONE)
    if is_given(given) and not any(map(call.may_be_none, options(given))):
        return given
    return call.invoke(Method(call.fields["cell"], "initialize_carry"), [Opaque(), Seq(step.shape)])


def _stacked(call: LayerCall, output: Value) -> Value:
    if isinstance(output, Seq) and output.is_fixed:
        return Seq(tuple(_stacked(call, item) for item in output.items), output.kind)
    return Array((*unknown_shape(), call.last(output))) if isinstance(output, Array) else Opaque()


def _rnn_output(call: LayerCall) -> Value:
    step = Array((*unknown_shape(), call.last()))
    cell = call.fields["cell"]
    is_own = call.is_project_module(cell)
    first = _first_carry(call, step) if is_own else _or_none(call, call.inputs.get("initial_carry", NONE))
    result = call.invoke(cell, [first, step])
    carry, output = (
        result.items if isinstance(result, Seq) and len(result.items) == 2 else (Opaque(), Opaque())
    )
    if is_own:  # it may give any tree, of any rank
        return _with_carry(call, carry, _stacked(call, output))
    return _with_carry(call, carry, call.with_last(call.last(output)))


def _bidirectional_output(call: LayerCall) -> Value:
    inputs, carries = [Array(call.shape)], _or_none(call, call.inputs.get("initial_carry", NONE))
    results = [
        call.invoke(call.fields[name], inputs, return_carry=FALSE, initial_carry=_item(carries, index))
        for index, name in enumerate(("forward_rnn", "backward_rnn"))
    ]
    if "merge_fn" in call.fields:
        return _with_carry(call, Opaque(), call.invoke(call.fields["merge_fn"], results))
    return _with_carry(call, Opaque(), call.with_last(arithmetic.add(*map(call.last, results))))


#: For a cell of the project, which keeps Linen's `initialize_carry`.
OWN_CELL_RNN = "nnx_runtime.RNN"

RULES = (
    _cell("LSTMCell", "flax.nnx.LSTMCell", "lstm", carries=2),
    # NNX's optimized cell fuses the gates, which changes the weight tree and the initial values.
    _cell("OptimizedLSTMCell", "flax.nnx.LSTMCell", "lstm", carries=2),
    # NNX's own cell lacks one of Linen's biases.
    _cell("GRUCell", "nnx_runtime.GRUCell", "gru"),
    _cell(
        "SimpleCell",
        "flax.nnx.SimpleCell",
        "cell",
        "features activation_fn kernel_init recurrent_kernel_init bias_init dtype param_dtype carry_init residual",
    ),
    LayerRule(
        "RNN",
        "flax.nnx.RNN",
        "rnn",
        words(
            "cell time_major return_carry reverse keep_order unroll variable_axes variable_broadcast variable_carry "
            "split_rngs"
        ),
        words("cell"),
        output=_rnn_output,
        linen_only=words("variable_axes variable_broadcast variable_carry split_rngs init_key"),
        holds={"cell": "cell"},
        needs_sizes=False,
        takes_rngs=False,
        has_state=True,
    ),
    LayerRule(
        "Bidirectional",
        "flax.nnx.Bidirectional",
        "bidirectional",
        words("forward_rnn backward_rnn merge_fn time_major return_carry"),
        words("forward_rnn backward_rnn"),
        output=_bidirectional_output,
        linen_only=words("init_key"),
        holds={"forward_rnn": "forward_rnn", "backward_rnn": "backward_rnn"},
        needs_sizes=False,
        takes_rngs=False,
        has_state=True,
    ),
)
