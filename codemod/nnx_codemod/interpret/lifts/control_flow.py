"""`nn.cond`, `nn.switch` and `nn.while_loop`."""

from __future__ import annotations

import ast

from nnx_codemod.interpret.lifts.bodies import Body
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.frames import Argument, Arguments, Function
from nnx_codemod.interpret.trace.sites import Source
from nnx_codemod.project.names import free_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.arrays.elementwise import same_shapes
from nnx_codemod.symbolic.symbols import Library, Op, Sym, Value, call, text
from nnx_codemod.symbolic.values import Method as BoundMethod
from nnx_codemod.symbolic.values import Opaque, Seq, holds, members


def call_control_flow(m: Machine, name: str, arguments: Arguments, node: ast.Call) -> Value:
    given, place = arguments.positional, 3 if name == "cond" else 2
    options = {"carry_variables"} if name == "while_loop" else set()
    if (
        arguments.is_open
        or len(given) != len(node.args)
        or len(given) <= place
        or {*arguments.keywords} - options
    ):
        m.refuse("linen-transform", f"`nn.{name}` with these arguments is not translated", node)
    body = Body(m, name, node, given[place])
    operands = [same_shapes(argument.value) for argument in given[place + 1 :]]
    if name == "while_loop":
        return _while_loop(body, arguments, operands)
    branches = _branches(body, given)
    results = [body.run(branch.value, operands) for branch in branches]
    body.require_plain_layers()
    m.rewrite(node.func, Library(f"flax.nnx.{name}"))
    for branch in branches:
        if isinstance(branch.value, BoundMethod) and branch.node:
            m.rewrite(branch.node, body.written(branch))
    return _first_known(results)


def read_back(m: Machine, name: str, arguments: Arguments, node: ast.Call) -> Value:
    """The result of an `nnx.cond` or `nnx.switch` that an earlier run wrote."""
    given, place = arguments.positional, 3 if name.endswith("cond") else 2
    branches = [part for argument in given[1:place] for part in members(argument.value)]
    operands = Arguments(given[place:])
    return _first_known([m.apply(part, operands, node) for part in branches if isinstance(part, Function)])


def _first_known(results: list[Value]) -> Value:
    """All branches give the same shapes."""
    return same_shapes(next((result for result in results if not isinstance(result, Opaque)), Opaque()))


def _branches(body: Body, given: tuple[Argument, ...]) -> list[Argument]:
    if body.transform == "cond":
        return list(given[1:3])
    functions = given[1].value
    if not isinstance(functions, Seq) or not functions.is_fixed:
        body.refuse("is given branches that are not written out")
    nodes = getattr(given[1].node, "elts", [])
    if len(nodes) != len(functions.items) and holds(functions, BoundMethod):
        body.refuse("is given methods that are not written out in the call")
    return [
        Argument(item, node, body.m.at.frame)
        for item, node in zip(functions.items, [*nodes, *[None] * len(functions.items)])
    ]


def _while_loop(body: Body, arguments: Arguments, operands: list[Value]) -> Value:
    test, step = arguments.positional[:2]
    if len(operands) != 1:
        body.refuse("with these arguments is not translated")
    for function in (test, step):
        body.run(function.value, operands)
    body.require_plain_layers()
    if body.draws_keys or body.fields:
        body.refuse("draws keys, or runs a module in a field")
    module, start = map(Source, body.node.args[2:])
    functions = [body.written(function) for function in (test, step)]
    if not body.collections:
        bound = (
            (
                Source(node)
                if isinstance(given.value, BoundMethod)
                else call(Library("functools.partial"), code, module)
            )
            for node, given, code in zip(body.node.args, (test, step), functions)
        )
        body.m.rewrite(body.node, call(Library("jax.lax.while_loop"), *bound, start))
        return operands[0]
    if "carry_variables" not in arguments.keywords:
        body.refuse("has state that it does not carry")
    state = free_name("state", {getattr(part, "id", "") for part in descendants(body.node)})
    calls: list[Sym] = [call(function, f"*{state}") for function in functions]
    loop = call(
        Library("flax.nnx.while_loop"),
        text(f"lambda {state}: ", calls[0]),
        text(f"lambda {state}: ({state}[0], ", calls[1], ")"),
        Op("tuple", (module, start)),
    )
    body.m.rewrite(body.node, text(loop, "[1]"))
    return operands[0]
