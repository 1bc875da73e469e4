"""Rewrites a subclass of one of Linen's layers as a subclass of the NNX layer."""

from __future__ import annotations

import ast

from nnx_codemod.design.edits.constructor import Constructor
from nnx_codemod.design.edits.edits import Statement
from nnx_codemod.design.edits.lowering import Lowering
from nnx_codemod.design.edits.output import FileOutput
from nnx_codemod.design.layers.precision import for_other_precisions
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.layer_subclasses import HOOK, base_rule, new_defaults, weight_declaration
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.layers.normalization import KEEP_DTYPES
from nnx_codemod.rules.layers.rule import LayerRule
from nnx_codemod.symbolic.symbols import Const, Sym, call, text


class LayerConstructor(Constructor):
    """Takes the NNX layer's arguments, and is only written for new fields or defaults, or to correct its dtypes."""

    @property
    def rule(self) -> LayerRule:
        rule = base_rule(self.cls)
        assert rule is not None
        return rule

    def _parameters(self) -> list[Statement]:
        line, rule = self.lower.line, self.rule
        own = {
            rule.renamed.get(name, name): self._parameter(rule.renamed.get(name, name), spec)
            for name, spec in self.cls.fields.items()
            if spec.is_argument and (name not in rule.fields or spec.default or name in rule.required)
        }
        leading = [
            own.pop(name, line(name if name == "kernel_size" else f"{name}: int")) for name in rule.positional
        ]
        return [
            line("self"),
            *leading,
            *[line("*")] * bool(own),
            *own.values(),
            line("**kwargs"),
        ]

    def _storing(self, names: list[str]) -> list[Statement]:
        rule = self.rule
        changed = (rule.renamed.get(name, name) for name in new_defaults(self.cls, rule))
        arguments = [*rule.positional, *(f"{name}={name}" for name in changed if name not in rule.positional)]
        line = self.lower.line
        body = [line(call("super().__init__", *arguments, "**kwargs"))]
        defaults = new_defaults(self.cls, rule)
        if for_other_precisions(self.cls.index, rule) or (
            rule.noun == "norm" and {"dtype", "param_dtype"} & defaults.keys()
        ):
            body.insert(0, line(call("kwargs.setdefault", Const("promote_dtype"), KEEP_DTYPES)))
        if rule.linen == "Embed":  # NNX turns `None` into the table's first dtype
            dtype = "dtype" if "dtype" in defaults else call("kwargs.get", Const("dtype"))
            body.append(line("self.dtype = ", dtype))
        return [*body, *super()._storing([name for name in names if name not in rule.fields])]

    def method(self, base: Constructor | None, docstring: Sym | None, *, is_needed: bool) -> Statement | None:
        is_needed = (
            bool(self.cls.fields or for_other_precisions(self.cls.index, self.rule))
            or self.rule.linen == "Embed"
        )
        return super().method(base, docstring, is_needed=True) if is_needed else None


def write_methods(cls: ModuleClass, rule: LayerRule, output: FileOutput) -> None:
    output.edits.replace(cls.node.bases[0], text(output.imports.spell(rule.nnx)))
    for node in descendants(cls.node):
        if (
            isinstance(node, ast.Attribute)
            and ast.unparse(node.value) == "self"
            and node.attr in rule.renamed
        ):
            output.edits.replace(node, text(f"self.{rule.renamed[node.attr]}"))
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
    edits.headers[method] = text(header)
    edits.removed[declaration[0]] = True


def _write_call(after: ast.FunctionDef, rule: LayerRule, output: FileOutput) -> None:
    spell, line = output.imports.spell, Lowering(output, after).line
    given = rule.inputs[0] + ", **kwargs" * (len(rule.inputs) > 1)
    why = "# Runs a copy, so that the stored weights stay as they are."
    body = (
        line(
            f"graphdef, params, rest = {spell('flax.nnx.split')}(self, {spell('flax.nnx.Param')}, ...)",
            above=(why,),
        ),
        line(
            f"params = {spell('flax.nnx.map_state')}(lambda path, p: p.replace(self.{HOOK}(path[0], p[...])), params)"
        ),
        line(
            f"return {spell(rule.nnx)}.__call__({spell('flax.nnx.merge')}(graphdef, params, rest), {given})"
        ),
    )
    output.edits.insert(after, line(f"def __call__(self, {given}):", body=body), where="after", gap=1)
