"""The helpers of `flax.linen.normalization` that hand-written norms call."""

from __future__ import annotations

import ast
from typing import cast

from nnx_codemod.discover.obstacles.eligibility import NORMALIZE
from nnx_codemod.interpret.linen import construction
from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python.axis_numbers import AxisNumber, as_index
from nnx_codemod.interpret.python.branches import branch, truth
from nnx_codemod.interpret.python.quoting import argument
from nnx_codemod.interpret.python.sequences import subscripted
from nnx_codemod.interpret.trace.frames import Argument, Arguments, Self, written_call
from nnx_codemod.interpret.trace.sites import Source
from nnx_codemod.symbolic.symbols import (
    KEY,
    NONE,
    Cond,
    Const,
    Field,
    Library,
    Sym,
    Value,
    call,
    definition_of,
    integer,
)
from nnx_codemod.symbolic.values import Array, Seq, as_sequence, as_size

_EXACT = Library("nnx_runtime.normalize")
_CANONICAL_AXES = "flax.linen.normalization._canonicalize_axes"
_PARAMETERS = (
    "mdl x mean var reduction_axes feature_axes dtype param_dtype epsilon use_bias use_scale bias_init scale_init "
    "force_float32_reductions"
).split()


def norm_helper(m: Machine, node: ast.Call) -> Value | None:
    name = m.index.external_name(node.func, m.file)
    if name == NORMALIZE:
        return _normalize(m, node)
    if name == _EXACT.name and node.args:
        return Array(m.geometry.of_array(m.evaluate(node.args[0])))
    is_plain = not any(
        isinstance(part, ast.Call | ast.Starred) for arg in node.args for part in ast.walk(arg)
    )
    if name == _CANONICAL_AXES and len(node.args) == 2 and is_plain and not m.in_setup:
        rank, axes = map(m.evaluate, node.args)
        return _canonical(m, as_size(rank), axes, node)
    return None


def _canonical(m: Machine, rank: Sym, axes: Value, node: ast.Call) -> Seq | None:
    """The axes without repeats, in ascending order."""
    axes = as_sequence(_default_axis(m, axes, node))
    items = axes.items if isinstance(axes, Seq) else (axes,)
    if items and all(isinstance(item, AxisNumber) for item in items):
        numbers = {
            item.from_back if isinstance(item, AxisNumber) and item.rank == rank else None for item in items
        }
    else:
        numbers = set(map(integer, items))
    known = sorted(number for number in numbers if number is not None)
    if len(known) < len(numbers) or len({number < 0 for number in known}) > 1:
        return None
    return Seq(tuple(AxisNumber(rank=rank, from_back=n) if n < 0 else Const(n) for n in known))


def _default_axis(m: Machine, axes: Value, node: ast.Call) -> Value:
    """A field that the project leaves at -1 is taken to be that. Another axis then fails to reshape the weights."""
    field = definition_of(axes) if isinstance(axes, Sym) else None
    if not isinstance(field, Field) or field.name not in m.cls.fields:
        return axes
    default = m.cls.fields[field.name].default
    if default is None or ast.unparse(default) not in ("-1", "(-1,)") or _may_be_given(m, field.name):
        return axes
    if not any(m.index.external_name(c.func, m.file) == NORMALIZE for c in _calls_in(m.at.frame.node)):
        return axes
    m.note(
        "assumed-axis", f"`{field.name}` is taken to be the last axis, as it is all over the project", node
    )
    return Const(-1)


def _calls_in(function: ast.AST) -> list[ast.Call]:
    return [part for part in ast.walk(function) if isinstance(part, ast.Call)]


def _may_be_given(m: Machine, name: str) -> bool:
    fields = m.cls.positional_fields
    for file in m.flows.classes.files.values():
        for node in file.calls:
            callee, args = node.func, node.args
            if args and m.index.external_name(callee, file) in (
                "functools.partial",
                "nnx_runtime.NNXToLinen",
            ):
                callee, args = args[0], args[1:]
            is_passed = (
                name in fields[: len(args)]
                or any(isinstance(arg, ast.Starred) for arg in args)
                or any(k.arg in (name, None) and ast.unparse(k.value) != "-1" for k in node.keywords)
            )
            if is_passed and any(
                h.kind == "class" and h.node is m.cls.node for h in m.flows.of(callee, file)
            ):
                return True
    return False


def _normalize(m: Machine, node: ast.Call) -> Value:
    """Linen's function makes `scale` and `bias` in the module that it is given. Ours is handed them."""
    nodes = dict(zip(_PARAMETERS, node.args)) | {
        keyword.arg or "": keyword.value for keyword in node.keywords
    }
    is_spelt_out = set(_PARAMETERS[:-1]) <= set(nodes) <= set(_PARAMETERS)
    if not is_spelt_out or any(isinstance(arg, ast.Starred) for arg in node.args):
        m.refuse("module-api", "`_normalize` is given `*args` or `**kwargs`", node)
    made = len(m.sites)
    given = {name: argument(m, part, m.evaluate(part)) for name, part in nodes.items()}
    if not isinstance(given["mdl"].value, Self) or m.in_setup or not m.at.frame.compact:
        m.refuse(
            "module-api", "`_normalize` makes parameters in another module, or outside a compact method", node
        )
    if len(m.sites) > made:
        m.refuse("unusual-code", "it builds something in the arguments of `_normalize`", node)
    shape = m.geometry.of_array(given["x"].value)
    options: dict[str, Sym] = {"epsilon": Source(nodes["epsilon"])}
    for name in ("scale", "bias"):
        test = nodes[f"use_{name}"]
        branch(m, truth(given[f"use_{name}"].value), lambda n=name: _declare(m, n, given, node), lambda: None)  # type: ignore[misc]
        # The look-up of the parameter takes the place of its initializer.
        weight = Source(nodes[f"{name}_init"])
        if not isinstance(test, ast.Constant):
            options[name] = Cond(Source(test), weight, NONE)
        elif test.value:
            options[name] = weight
    options["dtype"] = Source(nodes["dtype"])
    if (is_wide := nodes.get("force_float32_reductions")) and ast.unparse(is_wide) != "True":
        narrow = Source(nodes["param_dtype"])
        options["param_dtype"] = (
            narrow if ast.unparse(is_wide) == "False" else Cond(Source(is_wide), NONE, narrow)
        )
    m.effects += 1
    m.rewrite(node, call(_EXACT, *(Source(nodes[name]) for name in _PARAMETERS[1:6]), **options))
    return Array(shape)


def _declare(m: Machine, name: str, given: dict[str, Argument], node: ast.Call) -> None:
    shape = m.geometry.of_array(given["x"].value)
    axes = _canonical(m, m.geometry.length(shape), given["feature_axes"].value, node)
    if axes is None:
        m.refuse("unknown-size", f"the axes of its `{name}` depend on the configuration", node)
    sizes = Seq(
        tuple(as_size(subscripted(m, Seq(shape), as_index(m, Seq(shape), axis))) for axis in axes.items)
    )
    initializer = given[f"{name}_init"]
    rest = Arguments((Argument(sizes), given["param_dtype"]))
    site = construction.new_site(m, "param", node, name)
    site.given.name, site.at.anchor = Argument(Const(name)), cast(ast.Call, initializer.node)
    site.given.arguments = Arguments((initializer,)).followed_by(rest)
    site.given.initial = written_call(as_size(initializer.value), Arguments.of([KEY]).followed_by(rest))
