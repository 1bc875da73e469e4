"""Functions that call a function of the user's."""

from __future__ import annotations

from collections.abc import Sequence

from nnx_codemod.rules.arrays.axes import removed
from nnx_codemod.rules.arrays.call import Call, array, is_none, items, rule
from nnx_codemod.rules.arrays.elementwise import in_tree_order, map_leaves, same_shapes
from nnx_codemod.symbolic.symbols import NONE, Unknown, Value
from nnx_codemod.symbolic.values import Array, Map, Opaque, Seq, as_size


@rule(tree="map tree_map", jax="tree_map")
def _tree_map(call: Call) -> Value | None:
    if len(call.args) < 2 or call.keywords or not _is_plain(call.args[1]):
        return None

    def mapped(trees: Sequence[Value]) -> Value:
        first = trees[0]
        if isinstance(first, Seq):
            rows = [row if (row := items(tree)) and len(row) == len(first.items) else None for tree in trees]
            children = ([row[i] if row else Opaque() for row in rows] for i in range(len(first.items)))
            return Seq(tuple(map(mapped, children)), first.kind)
        if isinstance(first, Map):
            entries = (
                (
                    key,
                    mapped(
                        [(tree.get(key) if isinstance(tree, Map) else None) or Opaque() for tree in trees]
                    ),
                )
                for key, _ in in_tree_order(first)
            )
            return Map(tuple(entries), first.kind)
        return first if is_none(first) else call.invoke(call.args[0], trees)

    return mapped(call.args[1:])


def _is_plain(tree: Value) -> bool:
    """Whether the leaves are known. An input may be a tree itself, and a record may have static fields."""
    if isinstance(tree, Seq):
        return tree.is_fixed and all(map(_is_plain, tree.items))
    if isinstance(tree, Map):
        return tree.kind == "dict" and not tree.is_open and all(_is_plain(value) for _, value in tree.entries)
    return isinstance(tree, Array) or is_none(tree)


def _first_known(results: Sequence[Value]) -> Value:
    """The result of traced branches, which must all give the same shapes."""
    return same_shapes(next((result for result in results if not isinstance(result, Opaque)), Opaque()))


@rule(lax="cond")
def _cond(call: Call) -> Value | None:
    if len(call.args) < 3 or set(call.keywords) - {"operand"}:
        return None
    operands = [same_shapes(value) for value in (*call.args[3:], *call.keywords.values())]
    return _first_known([call.invoke(branch, operands) for branch in call.args[1:3]])


@rule(lax="switch")
def _switch(call: Call) -> Value | None:
    branches = items(call.get(1))
    if not branches or call.keywords:
        return None
    operands = [same_shapes(value) for value in call.args[2:]]
    return _first_known([call.invoke(branch, operands) for branch in branches])


def _over_steps(call: Call, steps: Value) -> tuple[Value, list[Value]]:
    """One step's part of a tree, and the numbers of steps that its arrays show."""
    lengths: list[Value] = []

    def step(leaf: Value) -> Value:
        if not isinstance(leaf, Array):
            return Opaque()
        shape = call.geometry.of(leaf)
        lengths.append(call.geometry.dim(shape, 0))
        return array(removed(call.geometry, shape, [0]))

    return map_leaves(steps, step), lengths


def _gathered(outputs: Value, lengths: list[Value]) -> Value:
    length = as_size(lengths[0]) if lengths else Unknown()
    return map_leaves(
        outputs, lambda leaf: Array((length, *leaf.shape)) if isinstance(leaf, Array) else Opaque()
    )


@rule(lax="scan")
def _scan(call: Call) -> Value | None:
    body, start = call.get(0, "f"), call.get(1, "init")
    if body is None or start is None:
        return None
    step, lengths = _over_steps(call, call.get(2, "xs") or NONE)
    if (length := call.get(3, "length")) is not None and not is_none(length):
        lengths.append(length)
    result = items(call.invoke(body, [same_shapes(start), step]))
    return Seq(
        (same_shapes(start), _gathered(result[1], lengths) if result and len(result) == 2 else Opaque())
    )


@rule(lax="map")
def _map(call: Call) -> Value | None:
    body, steps = call.get(0, "f"), call.get(1, "xs")
    if body is None or steps is None:
        return None
    step, lengths = _over_steps(call, steps)
    return _gathered(call.invoke(body, [step]), lengths)


@rule(lax="associative_scan")
def _associative_scan(call: Call) -> Value | None:
    combine, elements = call.get(0, "fn"), call.get(1, "elems")
    if combine is None or elements is None:
        return None
    call.invoke(combine, [same_shapes(elements)] * 2)
    return same_shapes(elements)


@rule(lax="fori_loop")
def _fori_loop(call: Call) -> Value | None:
    body, start = call.get(2, "body_fun"), call.get(3, "init_val")
    if body is None or start is None:
        return None
    call.invoke(body, [Array(()), same_shapes(start)])
    return same_shapes(start)


@rule(lax="while_loop")
def _while_loop(call: Call) -> Value | None:
    test, body, start = call.get(0, "cond_fun"), call.get(1, "body_fun"), call.get(2, "init_val")
    if test is None or body is None or start is None:
        return None
    for function in (test, body):
        call.invoke(function, [same_shapes(start)])
    return same_shapes(start)
