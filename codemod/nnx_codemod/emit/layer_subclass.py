"""Rewrites a subclass of one of Linen's layers as a subclass of its twin."""

from __future__ import annotations

import ast

from nnx_codemod.design.layers.precision import for_other_precisions
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.layer_subclasses import HOOK, base_rule, new_defaults, weight_declaration
from nnx_codemod.emit.code import Renderer
from nnx_codemod.emit.constructor import Constructor
from nnx_codemod.emit.layout import Statement, lines_of
from nnx_codemod.emit.output import FileOutput
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.layers.normalization import KEEP_DTYPES
from nnx_codemod.rules.layers.rule import LayerRule


class LayerConstructor(Constructor):
    """Takes the twin's arguments, and is only written for new fields or defaults, or to correct its dtypes."""

    @property
    def rule(self) -> LayerRule:
        rule = base_rule(self.cls)
        assert rule is not None
        return rule

    def _parameters(self) -> list[Statement]:
        render, rule = Renderer(self.output, self.cls.node), self.rule
        own = {
            rule.renamed.get(name, name): self._parameter(rule.renamed.get(name, name), spec, render)
            for name, spec in self.cls.fields.items()
            if spec.is_argument and (name not in rule.fields or spec.default or name in rule.required)
        }
        leading = [
            own.pop(name, Statement(name if name == "kernel_size" else f"{name}: int"))
            for name in rule.positional
        ]
        return [
            Statement("self"),
            *leading,
            *[Statement("*")] * bool(own),
            *own.values(),
            Statement("**kwargs"),
        ]

    def _storing(self, names: list[str]) -> list[Statement]:
        rule = self.rule
        changed = (rule.renamed.get(name, name) for name in new_defaults(self.cls, rule))
        arguments = [*rule.positional, *(f"{name}={name}" for name in changed if name not in rule.positional)]
        body = [Statement(f"super().__init__({', '.join(arguments)}, **kwargs)")]
        render, string = Renderer(self.output, self.cls.node), self.output.formatter.string
        defaults = new_defaults(self.cls, rule)
        if for_other_precisions(self.cls.index, rule) or (
            rule.noun == "norm" and {"dtype", "param_dtype"} & defaults.keys()
        ):
            body.insert(0, Statement(f"kwargs.setdefault({string('promote_dtype')}, {render(KEEP_DTYPES)})"))
        if rule.linen == "Embed":  # NNX turns `None` into the table's first dtype
            dtype = "dtype" if "dtype" in defaults else f"kwargs.get({string('dtype')})"
            body.append(Statement(f"self.dtype = {dtype}"))
        return [*body, *super()._storing([name for name in names if name not in rule.fields])]

    def text(self, base: Constructor | None, indent: str, docstring: str, *, is_needed: bool) -> str | None:
        is_needed = (
            bool(self.cls.fields or for_other_precisions(self.cls.index, self.rule))
            or self.rule.linen == "Embed"
        )
        return super().text(base, indent, docstring, is_needed=True) if is_needed else None


def write_methods(cls: ModuleClass, rule: LayerRule, output: FileOutput) -> None:
    twin = output.imports.spell(rule.nnx)
    output.edits.replace_span(*cls.file.span(cls.node.bases[0]), twin, outermost=True)
    for node in descendants(cls.node):
        if (
            isinstance(node, ast.Attribute)
            and ast.unparse(node.value) == "self"
            and node.attr in rule.renamed
        ):
            output.edits.replace(node, f"self.{rule.renamed[node.attr]}")
    if method := cls.own_methods.get("param"):
        _write_hook(method, output)
        _write_call(method, rule, output)


def _write_hook(method: ast.FunctionDef, output: FileOutput) -> None:
    """`param` becomes a function of the stored weight."""
    file, edits = output.file, output.edits
    declaration = weight_declaration(method)
    assert declaration is not None
    header = f"def {HOOK}(self, {file.source(method.args.args[1])}, {declaration[1]})"
    header += f" -> {file.source(method.returns)}:" if method.returns else ":"
    edits.replace_span(file.span(method)[0], edits.end_of_header(method), header, outermost=True)
    if comments := file.comments_between(
        file.span(declaration[0])[0], file.line_starts[declaration[0].end_lineno or 0]
    ):
        edits.insert_before(declaration[0], "\n".join(comments))
    edits.remove(declaration[0])


def _write_call(after: ast.FunctionDef, rule: LayerRule, output: FileOutput) -> None:
    spell, indent = output.imports.spell, output.file.indent(after)
    given, rest = rule.inputs[0], ", **kwargs" * (len(rule.inputs) > 1)
    body = [
        Statement(
            f"graphdef, params, rest = {spell('flax.nnx.split')}(self, {spell('flax.nnx.Param')}, ...)",
            above=["# Runs a copy, so that the stored weights stay as they are."],
        ),
        Statement(
            f"params = {spell('flax.nnx.map_state')}(lambda path, p: p.replace(self.{HOOK}(path[0], p[...])), params)"
        ),
        Statement(
            f"return {spell(rule.nnx)}.__call__({spell('flax.nnx.merge')}(graphdef, params, rest), {given}{rest})"
        ),
    ]
    lines = [f"{indent}def __call__(self, {given}{rest}):"]
    lines += lines_of(body, output.formatter, indent + output.formatter.unit)
    end = output.file.line_starts[after.end_lineno or 0]
    output.edits.replace_span(end, end, "\n" + "\n".join(lines) + "\n")
