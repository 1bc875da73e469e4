"""The code for a constructor's sizes, from the arguments of a call."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field

from nnx_codemod.callers.editor import Editor
from nnx_codemod.callers.models import SIZE_FUNCTIONS, Model
from nnx_codemod.callers.program import Program, keywords, parts, positional
from nnx_codemod.project.file import defaults, parameters

_FILLED = tuple(
    f"{library}.{name}" for library in ("jax.numpy", "numpy") for name in ("zeros", "ones", "empty")
)


@dataclass
class SizeCode:
    """Writes the rules of `linen_sizes`, for a call with these arguments and this code for each."""

    program: Program
    editor: Editor
    given: Mapping[str, ast.expr] = field(default_factory=dict)
    spelled: Mapping[str, str] = field(default_factory=dict)

    def code(self, rule: ast.expr) -> str:
        if (dimensions := self._dimensions(rule)) is not None:
            return f"({', '.join(self.editor[d] for d in dimensions)}{',' * (len(dimensions) == 1)})"
        match rule:
            case ast.Name(name):
                return self.spelled.get(name, name)
            case ast.Subscript(holder, ast.UnaryOp() | ast.Constant() as index) if found := self._dimensions(
                holder
            ):
                return self.editor[found[ast.literal_eval(index)]]
            case ast.Subscript(holder, ast.Constant(str(key))):
                return f"{self.code(holder)}[{self.editor.string(key)}]"
            case ast.Subscript(holder, index):
                return f"{self.code(holder)}[{ast.unparse(index)}]"
            case ast.Attribute(holder, name):
                return f"{self.code(holder)}.{name}"
            case ast.Call(ast.Name("widths"), [arrays]):
                return f"tuple(array.shape[-1] for array in {self.code(arrays)})"
            case ast.Call(ast.Name(name), [argument]):
                return f"{self.editor.spell('math.prod') if name == 'prod' else name}({self.code(argument)})"
            case ast.Compare(left, [test]):
                return f"{self.code(left)} {'is' if isinstance(test, ast.Is) else 'is not'} None"
        raise AssertionError(ast.unparse(rule))

    def _dimensions(self, rule: ast.expr) -> list[ast.expr] | None:
        """The sizes in a shape or a slice of one, where the example is an array of a shape that is written out."""
        match rule:
            case ast.Subscript(holder, ast.Slice() as part) if (
                found := self._dimensions(holder)
            ) is not None:
                return found[slice(*map(_constant, (part.lower, part.upper, part.step)))]
            case ast.Attribute(ast.Name(name), "shape") if self.given:
                example = self.given[name]
                if (
                    isinstance(example, ast.Call)
                    and self.program.called(example) in _FILLED
                    and is_pure(self.program, example)
                ):
                    shape = example.args[0] if example.args else keywords(example).get("shape")
                    items = [shape] if isinstance(shape, ast.Constant) else getattr(shape, "elts", None)
                    return None if items is None or any(isinstance(i, ast.Starred) for i in items) else items
        return None


def _constant(bound: ast.expr | None) -> int | None:
    return ast.literal_eval(bound) if bound else None


def argument_of(rule: ast.expr) -> str:
    return next(node.id for node in parts(rule, ast.Name) if node.id not in SIZE_FUNCTIONS)


def may_be_none(model: Model, method: str, size: str, rule: ast.expr) -> bool:
    """Whether the size is read from an argument that a call may leave out."""
    assert model.constructor
    given = [
        defaults(model.methods[method].args).get(argument_of(rule)),
        defaults(model.constructor.args).get(size),
    ]
    is_optional = any(isinstance(d, ast.Constant) and d.value is None for d in given)
    return is_optional and not isinstance(rule, ast.Name | ast.Compare)


def is_pure(program: Program, node: ast.AST) -> bool:
    """Whether it may be evaluated at another time, or not at all."""
    names = [program.called(call) for call in ast.walk(node) if isinstance(call, ast.Call)]
    known = ("jax.", "numpy.", "math.", "len", "int", "float", "tuple", "list", "dict")
    return all(name.startswith(known) and not name.startswith("numpy.random") for name in names)


def sizes_method(editor: Editor, model: Model, method: str) -> str:
    """A static method that takes another method's arguments, and returns the constructor's sizes."""
    function, sizes, items = model.methods[method], SizeCode(model.program, editor), []
    rules = model.sizes_from(method) or {}
    for size, rule in rules.items():
        guard = f"None if {argument_of(rule)} is None else " * may_be_none(model, method, size, rule)
        items.append(f"{editor.string(size)}: {guard}{sizes.code(rule)}")
    arguments = ast.parse(ast.unparse(function)).body[0].args  # type: ignore[attr-defined]
    for parameter in parameters(arguments):
        parameter.annotation = None
    del (arguments.posonlyargs or arguments.args)[: len(positional(function)[:1])]
    name = "input_sizes" if method == "__call__" else f"{method}_sizes"
    return f"@staticmethod\ndef {name}({ast.unparse(arguments)}):\n    return {{{', '.join(items)}}}"
