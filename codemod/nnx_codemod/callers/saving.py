"""Rules for saving and restoring, with Flax's serialization, its checkpoints module and Orbax.

A rewritten flow saves plain dicts with NNX's names. It restores without a target, so that
the added helper can tell that layout from Linen's and load either.
"""

from __future__ import annotations

import ast

from nnx_codemod.callers.code import MODEL, OPTIMIZER, Code, Helper, Library, call
from nnx_codemod.callers.lookup import Lookup, is_spread, keywords
from nnx_codemod.callers.tracer import Tracer
from nnx_codemod.callers.values import (
    PARAMS,
    Part,
    Plain,
    Record,
    Value,
    flows,
    is_lost,
    parts,
    with_parts,
)

_TO_BYTES, _FROM_BYTES = "flax.serialization.to_bytes", "flax.serialization.from_bytes"
_SAVE, _RESTORE = "flax.training.checkpoints.save_checkpoint", "flax.training.checkpoints.restore_checkpoint"
_ORBAX_SAVES = {f"orbax.checkpoint.args.{name}Save" for name in ("Standard", "PyTree")}
_ORBAX_RESTORES = {f"orbax.checkpoint.args.{name}Restore" for name in ("Standard", "PyTree")}
_CHECKPOINTERS = {f"orbax.checkpoint.{name}Checkpointer" for name in ("Standard", "PyTree")}
_TARGET_KEYWORDS = ("target", "item", "state")
_READERS = ("from_bytes", "msgpack_restore", "restore_checkpoint", "restore", "load_pytree")


def restoring_calls(lookup: Lookup) -> list[ast.Call]:
    """Every call in the project that may read a checkpoint."""
    found = []
    for file in lookup.files_mentioning(*_READERS):
        for node in (node for name in _READERS for node in file.mentions.get(name, ())):
            parent, name = file.parent(node), lookup.external(node)
            is_reader = (
                name.startswith(("flax.", "orbax."))
                or not lookup.resolve(node)
                and "restore" in ast.unparse(node)
            )
            if is_reader and isinstance(parent, ast.Call) and parent.func is node:
                found.append(parent)
    return found


def library_call(t: Tracer, node: ast.Call, name: str) -> Value | None:
    position = 1 if name in (_SAVE, _RESTORE) else 0
    if name not in (_TO_BYTES, _FROM_BYTES, _SAVE, _RESTORE, *_ORBAX_SAVES) or not (
        target := _target(node, position)
    ):
        return None
    value = _evaluate(t, node, target)
    if name == _FROM_BYTES:
        data = node.args[1] if len(node.args) > 1 else keywords(node).get("encoded_bytes", "")
        return _restore(
            t, node, target, value, call(Library("flax.serialization.msgpack_restore"), data), "bytes"
        )
    if name == _RESTORE:
        return _restore(t, node, target, value, _with(node, target, "None"), "checkpoints")
    return _save(t, node, target, value)


def method(t: Tracer, node: ast.Call, name: str, owner: Value) -> Value | None:
    assert isinstance(node.func, ast.Attribute)
    if name not in ("save", "restore") or not isinstance(owner, Plain):
        return None
    request = keywords(node).get("args")
    if (
        name == "restore"
        and isinstance(request, ast.Call)
        and t.lookup.called(request) in _ORBAX_RESTORES
        and len(request.args) + len(request.keywords) == 1
        and (target := _target(request, 0))
    ):
        for argument in (*node.args, *(k.value for k in node.keywords if k.value is not request)):
            t.plain(argument)
        return _restore(t, node, target, t.evaluate(target), _with(node, request, call(request.func)))
    origins = {t.lookup.called(origin) for origin in t.callables.origins(node.func.value)}
    if not origins <= _CHECKPOINTERS or not (target := _target(node, 1)):
        return None
    value = _evaluate(t, node, target)
    if name == "save":
        return _save(t, node, target, value)
    return _restore(t, node, target, value, _with(node, target, None))


def _target(node: ast.Call, position: int) -> ast.expr | None:
    named = next(filter(None, map(keywords(node).get, _TARGET_KEYWORDS)), None)
    return None if is_spread(node) else node.args[position] if len(node.args) > position else named


def _evaluate(t: Tracer, node: ast.Call, target: ast.expr) -> Value:
    for argument in (*node.args, *(keyword.value for keyword in node.keywords)):
        if argument is not target:
            t.plain(argument)
    return t.evaluate(target)


def _with(node: ast.Call, old: ast.expr, new: Code | None) -> Code:
    """The call with one argument replaced, or left out."""
    positional = [new if argument is old else argument for argument in node.args]
    named = [new and (f"{k.arg}=", new) if k.value is old else k for k in node.keywords]
    return call(node.func, *filter(None, (*positional, *named)))


def _layout(value: Value) -> str | None:
    if isinstance(value, Part):
        return value.name if value.name == PARAMS else None
    if not isinstance(value, Record) or not value.get("params"):
        return None
    return "state" if value.kind == "state" else "variables" if len(parts(value)) > 1 else "wrapped_params"


def _objects(t: Tracer, node: ast.Call, value: Value, *, changes: bool) -> list[Code]:
    roles = (MODEL, OPTIMIZER) if _layout(value) == "state" else (MODEL,)
    return [t.holder(parts(value)[0].instance, role, node, changes=changes) for role in roles]


def _save(t: Tracer, node: ast.Call, target: ast.expr, value: Value) -> Value:
    if not (layout := _layout(value)) or is_lost(value):
        t.as_plain(value, target)
        return Plain()
    t.check_current(value, target)
    tree = call(Helper("checkpoint_tree", layout), *_objects(t, node, value, changes=False))
    t.plan.replacements.put(target, tree, flows(value))
    _record(t, t.plan.saves, node, value, layout)
    return Plain()


def _restore(
    t: Tracer, node: ast.Call, target: ast.expr, value: Value, reading: Code, reader: str = "orbax"
) -> Value:
    if not (layout := _layout(value)) or is_lost(value):
        return value if is_lost(value) else t.as_plain(value, target)
    if reader == "checkpoints":
        t.check_current(value, target)  # it is the result if there is no checkpoint
    helper = Helper("load_checkpoint_tree", layout, reader)
    t.plan.hoist(node, flows(value), call(helper, *_objects(t, node, value, changes=True), reading))
    _record(t, t.plan.restores, node, value, layout)
    return with_parts(value, lambda part: t.memory.renew(part.instance, part.name))


def _record(t: Tracer, calls: dict, node: ast.Call, value: Value, layout: str) -> None:
    flow = parts(value)[0].instance.flow
    calls[node] = (flow, layout)
    message = "new checkpoints have NNX's layout; Linen's still load, until `nnx-codemod finish`"
    t.plan.note(flow, node, "checkpoint-layout", message)
