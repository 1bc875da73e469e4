"""The value rung for any use: the construction becomes a `Functional`, which is written into the project.

`functional.py.txt` is its source. A statement under `# when: FEATURE` is left out unless the program needs it.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import libcst as cst

from nnx_codemod.callers.editor import Editors
from nnx_codemod.callers.models import Model
from nnx_codemod.callers.placement import NewModules
from nnx_codemod.callers.program import Program, Unfit, keywords
from nnx_codemod.callers.sizes import sizes_method
from nnx_codemod.callers.uses import Use, method_name

_WHEN = "# when: "


def write_functional(
    program: Program, uses: Sequence[Use], editors: Editors, modules: NewModules, by_table: bool
) -> None:
    for use in uses:
        parent = program.parent(use.call)
        if use.is_factory or use.is_class and isinstance(parent, ast.Attribute):
            editor = editors[program.file(use.call)]
            editor.replace(use.call, editor[use.call.args[0]])
    uses = [use for use in uses if use.call not in editors[program.file(use.call)].replaced]
    if not uses:
        return
    models = list({model.node: model for use in uses for model in use.models}.values())
    methods = _methods_called(program)
    for model in models:
        editor = editors[program.file(model.node)]
        for method in sorted({"__call__", *filter(None, methods)} & model.methods.keys()):
            is_needed = model.sizes_from(method) or method == "__call__" and len(model.lineage) > 1
            if is_needed and "input_sizes" not in model.methods:
                editor.below[last_code(model)].append(sizes_method(editor, model, method))
    features, constants = _features(program, uses, models, methods, by_table)
    if features["remembered"] and not any(
        program.mentions(name, ast.Attribute) for name in ("init", "init_with_output")
    ):
        raise Unfit(
            uses[0].call,
            "no `init` gives the sizes that the methods' arguments lack",
            "constructor-arguments",
        )
    code = cst.parse_module(Path(__file__).with_suffix(".py.txt").read_text("utf-8"))
    code = code.visit(_Slicing(features, constants))
    users = dict.fromkeys(editors[program.file(use.call)] for use in uses)
    homes = modules.provide(program, users, "functional", code)
    for use in uses:
        editor = editors[program.file(use.call)]
        name = editor.imports.add(homes[editor], "Functional")
        func = use.call.func
        editor.replace(func.value if use.is_class and isinstance(func, ast.Attribute) else func, name)
        for keyword in use.call.keywords:
            if keyword.arg in ("name", "parent") and use.model and keyword.arg not in use.model.parameters:
                editor.replace(keyword, "")
    for call in program.all(ast.Call):
        if program.called(call) == "flax.linen.apply" and any(
            (call.args[1], ()) in use.flow.reached for use in uses
        ):
            editor = editors[program.file(call)]
            function, module = (editor[argument] for argument in call.args)
            editor.replace(
                call,
                editor.call(
                    editor.spell("functools.partial"), f"{module}.apply", f"method={function}", *call.keywords
                ),
            )


def last_code(model: Model) -> ast.stmt:
    """The last statement of a class before its migration data."""
    code = [
        s for s in model.node.body if not (isinstance(s, ast.Assign) and ast.unparse(s).startswith("linen_"))
    ]
    return (code or model.node.body)[-1]


def _methods_called(program: Program) -> set[str | None]:
    """`None` stands for a function, or a method that is chosen when the program runs."""
    found = {
        method_name(keywords(c)["method"])
        for c in program.all(ast.Call)
        if "method" in keywords(c) and not program.called(c).startswith(("jax.image", "scipy"))
    }
    is_bound = program.mentions("bind", ast.Attribute) or "flax.linen.apply" in program.library_names.values()
    return found | ({None} if is_bound else set())


def _features(
    program: Program, uses: Sequence[Use], models: Sequence[Model], methods: set[str | None], by_table: bool
) -> tuple[dict[str, bool], dict[str, str]]:
    family = [member for model in models for member in model.family]
    flags = {name: ast.literal_eval(value) for m in family for name, value in m.table("linen_flags").items()}
    questions = {name: ast.parse(text, mode="eval").body for name, text in flags.items()}
    subjects = {name: repr(ast.literal_eval(q.args[0])) if q.args else "" for name, q in questions.items()}
    answers = {
        "is_initializing": "initializing",
        "has_rng": "{} in rngs",
        "is_mutable_collection": "_is_mutable({}, mutable)",
    }
    sown = sorted({subjects[name] for name in flags if name.startswith("collect_")})
    idle = (
        {"carry"}
        if any(m.calls("flax.nnx.RNN", "nnx_runtime.RNN", "flax.nnx.Bidirectional") for m in models)
        else set()
    )
    idle |= {stream for m in models if m.calls("flax.nnx.split_rngs") for stream in m.streams if stream}
    read = {
        end_parent.attr
        for use in uses
        for end in use.flow.ends
        if isinstance(end_parent := program.parent(end), ast.Attribute)
    }
    if any(use.is_class or not use.flow.is_direct for use in uses):
        outside = [
            n
            for n in program.all(ast.Attribute)
            if not program.is_module_class(program.enclosing(n, ast.ClassDef))
        ]
        read |= {
            node.attr for node in outside if not program.target(node) and ast.unparse(node.value) != "self"
        }
    members = {
        getattr(s, "name", None) or ast.unparse(getattr(s, "targets", [getattr(s, "target", s)])[0])
        for m in models
        for c in m.lineage
        for s in c.body
    }
    members |= {name for model in models for name in model.parameters}
    features = {
        "classes": any(use.is_class for use in uses),
        "unknown_classes": any(not use.model for use in uses),
        "attributes": bool(read & members or program.mentions("getattr", ast.Name)),
        "remembered": any(
            m.sizes and (name is None or name in m.methods) and not m.sizes_from(name or "")
            for m in models
            for name in methods
        )
        or "bind" in read,
        "first_call": any(model.has_own_state for model in models),
        "unused_layers": not all(model.runs_every_layer for model in models),
        "names": by_table,
        "kinds": by_table
        and any("*" in str(getattr(v, "value", "")) for m in family for v in m.table("linen_names").values()),
        "cells": by_table
        and any(program.mentions(name, ast.expr) for name in ("LSTMCell", "GRUCell", "SimpleCell")),
        "statistics": any(m.calls("flax.nnx.BatchNorm", "nnx_runtime.BatchNorm") for m in models),
        "flags": bool(flags),
        "sown": bool(sown),
        "idle_streams": bool(idle),
        "decoding": any(model.decodes for model in models),
        "caches": any(model.decodes or model.having("linen_state") for model in models),
        "boxes": any(model.is_partitioned for model in models),
        "logical": any(
            getattr(n, "value", "") == "logical" or "logical_part" in program.external(n)
            for m in models
            for n in m.code
        ),
        **{name: name in read for name in ("bind", "tabulate", "init_with_output")},
    }
    constants = {
        "__sown__": f"[{', '.join(sown)}]",
        "__started__": repr(sorted({"BatchNorm", *(m.name for m in family if m.starts_its_state)})),
        "__idle_streams__": repr(sorted(idle)),
        "__flags__": ", ".join(
            f"{n}={answers[flags[n].partition('(')[0]].format(subjects[n])}" for n in flags
        ),
    }
    return features, constants


class _Slicing(cst.CSTTransformer):
    def __init__(self, features: dict[str, bool], constants: dict[str, str]):
        self.features, self.constants = features, constants

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        node = updated_node
        if isinstance(node, cst.Arg) and getattr(node.value, "value", None) == "__flags__":
            return cst.FlattenSentinel(
                cst.ensure_type(cst.parse_expression(f"f({self.constants['__flags__']})"), cst.Call).args
            )
        if isinstance(node, cst.Name) and node.value in self.constants and node.value != "__flags__":
            return cst.parse_expression(self.constants[node.value])
        if not isinstance(node, cst.Module | cst.IndentedBlock):
            return node
        body: list[Any] = []
        is_spaced = False
        for statement in list[Any](node.body):
            lines = [line for line in statement.leading_lines if not _condition(line)]
            is_spaced = bool(body) and (is_spaced or any(not line.comment for line in lines))
            if all(self._holds(test) for test in map(_condition, statement.leading_lines) if test):
                comments = [line for line in lines if line.comment]
                body.append(
                    statement.with_changes(leading_lines=[cst.EmptyLine(indent=False)] * is_spaced + comments)
                )
                is_spaced = False
        return node.with_changes(body=body)

    def _holds(self, test: str) -> bool:
        return any(
            self.features[word.removeprefix("not ")] != word.startswith("not ") for word in test.split(" or ")
        )


def _condition(line: cst.EmptyLine) -> str:
    return (
        line.comment.value.removeprefix(_WHEN)
        if line.comment and line.comment.value.startswith(_WHEN)
        else ""
    )
