"""`nn.vjp` and `nn.custom_vjp`, over a module that is a plain tree of parameters."""

from __future__ import annotations

import ast

from nnx_codemod.interpret.lifts.bodies import Body
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.findings import CustomGradient
from nnx_codemod.interpret.trace.frames import Argument, Arguments, Function, Transformed
from nnx_codemod.interpret.trace.sites import Layer, Source
from nnx_codemod.rules.arrays.elementwise import same_shapes
from nnx_codemod.symbolic.symbols import FALSE, TRUE, Library, Value, call, constant
from nnx_codemod.symbolic.values import Opaque, Seq

CUSTOM_VJP = "flax.linen.custom_vjp"
_FUNCTIONS = ("fn", "forward_fn", "backward_fn")


def call_vjp(m: Machine, arguments: Arguments, node: ast.Call) -> Value:
    given, aux = arguments.positional, arguments.keywords.get("has_aux")
    is_plain = len(given) == len(node.args) > 1 and {*arguments.keywords} <= {"has_aux"}
    if arguments.is_open or not is_plain or aux and constant(aux.value) not in (TRUE, FALSE):
        m.refuse("linen-transform", "`nn.vjp` with these arguments is not translated", node)
    body = Body(m, "vjp", node, given[1])
    result = _run(body, given[0].value, given[2:])
    options = {keyword.arg: Source(keyword.value) for keyword in node.keywords if keyword.arg}
    operands = map(Source, node.args[1:])
    # Only outside graph mode is the pullback a pytree, as a residual has to be.
    m.rewrite(node, call(Library("flax.nnx.vjp"), body.written(given[0]), *operands, **options, graph=FALSE))
    m.lifts.vjps[node] = m.file
    return _with_pullback(result, arguments)


def read_back_vjp(m: Machine, arguments: Arguments, node: ast.Call) -> Value:
    """The result of an `nnx.vjp` that an earlier run wrote."""
    function, *operands = arguments.positional
    return _with_pullback(m.apply(function.value, Arguments(tuple(operands)), node), arguments)


def _with_pullback(result: Value, arguments: Arguments) -> Value:
    aux = arguments.keywords.get("has_aux")
    if aux is None or constant(aux.value) == FALSE:
        return Seq((result, Opaque()))
    is_pair = isinstance(result, Seq) and result.is_fixed and len(result.items) == 2
    first, last = result.items if isinstance(result, Seq) and is_pair else (Opaque(), Opaque())
    return Seq((first, Opaque(), last))


def define_custom_vjp(m: Machine, arguments: Arguments, node: ast.Call) -> Value:
    given = arguments.bound((*_FUNCTIONS, "grad_vars", "nondiff_argnums"))
    is_plain = {*given} - {"nondiff_argnums"} == {*_FUNCTIONS}
    if arguments.is_open or not is_plain or not all(a.node and a.frame is m.at.frame for a in given.values()):
        m.refuse("linen-transform", "`nn.custom_vjp` with these arguments is not translated", node)
    if not _can_get_own_statement(m, node):
        m.refuse("linen-transform", "its `nn.custom_vjp` stands where `defvjp` cannot be called", node)
    m.effects += 1
    m.lifts.functions[node] = m.file
    return Transformed(CUSTOM_VJP, given["fn"].value, given, node)


def _can_get_own_statement(m: Machine, node: ast.Call) -> bool:
    """It is the value of an assignment, or is called at once for the value of a statement."""
    statement, parent = m.file.statement_of(node), m.file.parent(node)
    value = parent if isinstance(parent, ast.Call) and parent.func is node else node
    is_whole = isinstance(statement, ast.Assign | ast.Return) and statement.value is value
    return is_whole and m.at.frame.is_editable and not m.in_setup and m.file.owns_its_lines(statement)


def call_custom_vjp(m: Machine, lift: Transformed, arguments: Arguments, node: ast.Call) -> Value:
    given = arguments.positional
    if arguments.keywords or arguments.is_open or not given:
        m.refuse("linen-transform", "its `nn.custom_vjp` is called with keywords or `*args`", node)
    body = Body(m, "custom_vjp", node, given[0])
    function, forward, backward = (_plain_function(body, lift.options[name].value) for name in _FUNCTIONS)
    body.may_call = function.node
    result = _run(body, function, given[1:])
    _run(body, forward, given[1:])
    _run_backward(body, backward)
    nodes = {name: a.node for name, a in lift.options.items() if a.node}
    m.lifts.custom_gradients[lift.node] = CustomGradient(
        lift.node,
        m.lifts.functions[lift.node],
        nodes["fn"],
        (nodes["forward_fn"], nodes["backward_fn"]),
        nodes.get("nondiff_argnums"),
        forward,
        backward,
    )
    return result


def _plain_function(body: Body, function: Value) -> Function:
    if not isinstance(function, Function) or getattr(function.node, "decorator_list", None):
        body.refuse("is given a function that cannot be followed")
    spec = function.node.args
    if spec.defaults or spec.posonlyargs or spec.kwonlyargs or spec.kwarg:
        body.refuse("is given a function with defaults or keywords, which NNX would fill in")
    return function


def _run(body: Body, function: Value, operands: tuple[Argument, ...]) -> Value:
    m, module = body.m, body.module.value
    if isinstance(function, Function) and function.frame and m.at.frame.compact:
        if [arg.arg for arg in function.node.args.args[:1]] == ["self"]:
            body.refuse("has a function whose own `self` would hide the one that holds its layers")
    result = body.run(function, [same_shapes(operand.value) for operand in operands])
    body.require_plain_layers()
    if body.fields or body.members or body.collections or body.draws_keys:
        body.refuse("runs a module in a field, has state or draws keys")
    m.lifts.differentiated[module.site.original if isinstance(module, Layer) else None] = (body.node, m.file)
    return result


def _run_backward(body: Body, backward: Function) -> None:
    """It runs after the call has returned, when the module's variables may hold other values."""
    m, spec = body.m, backward.node.args
    if spec.vararg or len(spec.args) < 2:
        body.refuse("has a backward function whose arguments are not written out")
    effects = m.effects
    m.apply(backward, Arguments.of([Opaque() for _ in spec.args]), body.node)
    if m.effects != effects:
        body.refuse("has a backward function that uses the module")
