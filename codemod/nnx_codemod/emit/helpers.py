"""Small definitions that converted classes need beside them, written once for each file."""

from __future__ import annotations

import ast
import re
from typing import TYPE_CHECKING

from nnx_codemod.design.layers.lifting import Rematerialised
from nnx_codemod.emit.code import Renderer
from nnx_codemod.symbolic.symbols import text

if TYPE_CHECKING:
    from nnx_codemod.emit.output import FileOutput

_KEEP_DTYPES = '''def {name}(arrays, **_):
{unit}"""Lets a norm work in its input's precision and cast only its result."""
{unit}return arrays'''

_UNFUSED_ATTENTION = '''def {name}(query, key, value, **options):
{unit}"""Unlike NNX's fused default, it keeps to its inputs' precision and broadcasts any mask."""
{unit}query = query.astype({result_type}(query, value))
{unit}weights = {weights}(query, key, **options)
{unit}return {einsum}({subscripts}, weights, value, precision=options[{precision}])'''

_FROZEN = '''def {name}(value):
{unit}"""A copy with tuples for lists and `FrozenDict`s for dicts, which the code below relies on."""
{unit}if isinstance(value, dict):
{unit}{unit}return {frozen_dict}({{key: {name}(item) for key, item in value.items()}})
{unit}return tuple(map({name}, value)) if type(value) in (list, tuple) else value'''


class Helpers:
    def __init__(self, output: FileOutput):
        self._output = output
        #: By name: the code, and the top-level statements that it must precede and follow.
        self._definitions: dict[str, tuple[str, list[ast.stmt], ast.stmt | None]] = {}

    def spell(self, dotted: str, user: ast.stmt) -> str:
        kind, _, name = dotted.partition(".")
        formatter = self._output.formatter
        if kind == "<helper>":
            return self._define(f"_{name}", self._function(name), user)
        maker = self._output.imports.spell("flax.nnx.variable_type_from_name")
        wish = "".join(word.title() for word in re.findall(r"[A-Za-z]+", name)) or "State"
        return self._define(wish, f"{{name}} = {maker}({formatter.string(name)}, allow_register=True)", user)

    def _function(self, name: str) -> str:
        formatter, spell = self._output.formatter, self._output.imports.spell
        if name == "keep_dtypes":
            return _KEEP_DTYPES.format(name="{name}", unit=formatter.unit)
        if name == "frozen":
            return _FROZEN.format(
                name="{name}", unit=formatter.unit, frozen_dict=spell("flax.core.FrozenDict")
            )
        return _UNFUSED_ATTENTION.format(
            name="{name}",
            unit=formatter.unit,
            result_type=spell("jax.numpy.result_type"),
            weights=spell("flax.nnx.nn.attention.dot_product_attention_weights"),
            einsum=spell("jax.numpy.einsum"),
            subscripts=formatter.string("...hqk,...khd->...qhd"),
            precision=formatter.string("precision"),
        )

    def rematerialised(self, sym: Rematerialised, user: ast.stmt) -> str:
        output, render = self._output, Renderer(self._output, user)
        base, unit = render(sym.base), output.formatter.unit
        options = "".join(f", {name}={render(code)}" for name, code in sym.options)
        remat = f"return {output.imports.spell('flax.nnx.remat')}(call{options})(self, *args)"
        passed = "".join(f"remat_{name}, " for name, code in sym.options if code == text(f"remat_{name}"))
        lines = [
            f"class {{name}}({base}):",
            f'{unit}"""Recomputes its activations in the backward pass, to save memory."""\n',
            f"{unit}def __call__(self, *args, {passed}**kwargs):",
            f"{unit * 2}def call(self, *args):",
            f"{unit * 3}return {base}.__call__(self, *args, **kwargs)\n",
            output.formatter.indented(output.formatter.statement(remat, unit * 2), unit * 2),
        ]
        after = sym.cls.node if sym.cls.file is output.file else None
        return self._define(f"Checkpoint{sym.cls.name}", "\n".join(lines), user, after)

    def _define(self, wish: str, template: str, user: ast.stmt, after: ast.stmt | None = None) -> str:
        file = self._output.file
        for name in (wish, *(f"{wish}{n}" for n in range(2, 99))):
            code = template.replace("{name}", name)
            if name in file.scope.bindings:
                if code in file.text:  # from an earlier run
                    return name
            elif self._definitions.setdefault(name, (code, [], after))[0] == code:
                top = next(n for n in (user, *file.ancestors(user)) if file.parent(n) is file.tree)
                assert isinstance(top, ast.stmt)
                self._definitions[name][1].append(top)
                return name
        raise AssertionError("no free name")

    def write(self) -> bool:
        edits = self._output.edits
        for code, users, after in self._definitions.values():
            if after:
                edits.insert_after(after, "\n\n" + code)
            else:
                edits.insert_before(
                    min(users, key=lambda node: node.lineno), code + "\n\n", above_comments=True
                )
        return bool(self._definitions)
