"""Changes the parameters of a function, together with its calls and the options of its `jit` and `grad`."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nnx_codemod.callers.callables import Function, Transform, bind, positional_names
from nnx_codemod.callers.code import Arguments, Code, String, call, joined, nnx
from nnx_codemod.callers.lookup import literal
from nnx_codemod.callers.writer import Writer
from nnx_codemod.project.file import defaults


@dataclass(frozen=True)
class Change:
    function: Function
    #: The new parameters, if any, that replace an old one.
    parameters: Mapping[str, Sequence[str]]
    #: Whether the new parameters come first, rather than where the old ones stood.
    in_front: bool = False
    annotations: Mapping[str, Code] = field(default_factory=dict)
    #: New names of parameters that are renamed by other edits.
    renamed: Mapping[str, str] = field(default_factory=dict)

    @property
    def positional(self) -> list[str]:
        old = positional_names(self.function)
        if self.in_front:
            return [*self.added, *(name for name in old if name not in self.parameters)]
        return [new for name in old for new in self.parameters.get(name, (name,))]

    @property
    def added(self) -> list[str]:
        return [new for names in self.parameters.values() for new in names]


def rewrite_header(writer: Writer, change: Change, returns: Code | None) -> None:
    """`returns` is the whole new annotation of the result, or `None` for no annotation."""
    function, arguments = change.function, change.function.args
    given = defaults(arguments)

    def new(name: str, old: ast.arg | None) -> Code:
        annotation = change.annotations.get(name) if old and old.annotation else None
        return (name, ": ", annotation) if annotation else name

    def replaced(group: list[ast.arg]) -> list[Code]:
        items: list[Code] = []
        for arg in group:
            if arg.arg not in change.parameters:
                items.append(
                    (arg, " = " if arg.annotation else "=", given[arg.arg]) if arg.arg in given else arg
                )
            elif not change.in_front:
                items += [new(name, arg) for name in change.parameters[arg.arg]]
        return items

    by_name = {arg.arg: arg for arg in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)}
    items = [
        new(name, by_name[old])
        for old, names in change.parameters.items()
        for name in names
        if change.in_front
    ]
    items += replaced(arguments.posonlyargs)
    items += ["/"] if arguments.posonlyargs and items else []
    items += replaced(arguments.args)
    named = replaced(arguments.kwonlyargs)
    items += [("*", arguments.vararg)] if arguments.vararg else ["*"] if named else []
    items += [*named, *([("**", arguments.kwarg)] if arguments.kwarg else [])]
    if isinstance(function, ast.Lambda):
        writer.replace(function, ("lambda " if items else "lambda", joined(items), ": ", function.body))
        return
    file, edits = writer.lookup.file(function), writer.edits(function)
    start, opening, end = _header_span(writer, function)
    header = (file.text[start:opening], Arguments(tuple(items)), (" -> ", returns) if returns else "", ":")
    formatter, indent = edits.formatter, file.indent(function)

    def text() -> str:
        code = formatter.statement(formatter.dedented(writer.render(header, function), indent), indent)
        # Black leaves out this comma after `*`, for the sake of Python 3.5.
        code = re.sub(r"(,\n[^\n#]*[^,\s#])(\n\)[^\n]*:)$", r"\1,\2", code)
        return formatter.indented(code, indent).removeprefix(indent)

    edits.replace_span(start, end, text, outermost=True)


def _header_span(writer: Writer, function: ast.FunctionDef) -> tuple[int, int, int]:
    """The offsets of `def`, of the bracket before the parameters, and of the end of the colon."""
    file = writer.lookup.file(function)
    base = function.lineno - 1
    depth, opening = 0, 0
    for token in tokenize.generate_tokens(io.StringIO(file.text[file.line_starts[base] :]).readline):
        offset = file.line_starts[base + token.start[0] - 1] + token.start[1]
        if token.type == tokenize.OP:
            if token.string == ":" and not depth:
                return file.span(function)[0], opening, offset + 1
            opening = opening or (offset if token.string == "(" and not depth else 0)
            depth += (token.string in "([{") - (token.string in ")]}")
    raise AssertionError("a function has a colon")


def rewrite_call(
    writer: Writer, change: Change, node: ast.Call, values: Mapping[str, Sequence[Code]]
) -> None:
    """`values` has an argument for each new parameter, under the name of the old one."""
    names = {
        argument: name for name, argument in bind(node, change.function).items() if name in change.parameters
    }
    items: list[Code] = [value for name in change.parameters for value in values[name] if change.in_front]
    for argument in node.args:
        items += [argument] if argument not in names else [] if change.in_front else values[names[argument]]
    for keyword in node.keywords:
        if keyword.value not in names:
            items.append(keyword)
        elif not change.in_front:
            name = names[keyword.value]
            items += [(f"{new}=", value) for new, value in zip(change.parameters[name], values[name])]
    writer.replace(node, call(node.func, *items))


def rewrite_transform(
    writer: Writer, change: Change, transform: Transform, *, to_nnx: bool = False, loses_aux: bool = False
) -> None:
    keywords = transform.call.keywords if transform.call else []
    options = [
        _option(change, keyword) for keyword in keywords if not (loses_aux and keyword.arg == "has_aux")
    ]
    if transform.kind != "jit" and "argnums" not in transform.options:
        first = positional_names(change.function)[0]
        if position := change.positional.index(change.parameters.get(first, [first])[0]):
            options.insert(0, f"argnums={position}")
    if options == keywords and not to_nnx:
        return
    name: Code = nnx(transform.kind) if to_nnx else transform.name
    remaining = [option for option in options if option]
    if not transform.call:
        writer.replace(transform.name, call(name, *remaining) if remaining else name)
    elif not isinstance(writer.lookup.parent(transform.call), ast.FunctionDef):
        writer.replace(transform.call, call(name, *transform.call.args, *remaining))
    elif remaining:
        head = (name,) if to_nnx or not transform.call.args else (transform.call.func, name)
        writer.replace(transform.call, call(*head, *remaining))
    else:
        writer.replace(transform.call, name)


def _option(change: Change, keyword: ast.keyword) -> Code | None:
    if not (keyword.arg or "").endswith(("argnums", "argnames")):
        return keyword
    value, old = literal(keyword.value), positional_names(change.function)
    items = list(value) if isinstance(value, tuple | list) else [] if value is None else [value]
    names = [old[item] if isinstance(item, int) else str(item) for item in items]
    names = [new for name in names for new in change.parameters.get(name, (name,))]
    if (keyword.arg or "").endswith("argnames"):
        names = [change.renamed.get(name, name) for name in names]
        return keyword if names == items else option(keyword.arg or "", names)
    numbers = sorted(change.positional.index(name) for name in names)
    if numbers == items:
        return keyword
    return None if keyword.arg == "argnums" and numbers == [0] else option(keyword.arg or "", numbers)


def option(name: str, items: Sequence[int | str]) -> Code | None:
    texts: list[Code] = [String(item) if isinstance(item, str) else str(item) for item in items]
    return (f"{name}=", texts[0] if len(texts) == 1 else ("(", joined(texts), ")")) if texts else None
