"""Writes `__init__`: its parameters, the lines that store the fields, and the rest of its body."""

from __future__ import annotations

import ast
import inspect
import re
from dataclasses import dataclass, field, replace

from nnx_codemod.design.plan import ClassPlan
from nnx_codemod.discover.attributes import freezing
from nnx_codemod.discover.classes import FieldSpec, ModuleClass
from nnx_codemod.emit.code import Renderer
from nnx_codemod.emit.layout import Statement, flattened, lines_of
from nnx_codemod.emit.output import FileOutput
from nnx_codemod.interpret.trace.input_facts import describe
from nnx_codemod.interpret.trace.summary import SizeArgument
from nnx_codemod.project.file import is_docstring
from nnx_codemod.project.linen_names import stored_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.rules.nnx_names import FROZEN
from nnx_codemod.symbolic.symbols import Library, Query, Span

_CONTAINERS = re.compile(r"(?i)sequence|list|tuple|dict|mapping|iterable")


@dataclass
class Constructor:
    plan: ClassPlan
    output: FileOutput
    body: list[Statement]
    #: Comments that have lost their statement.
    comments: list[str] = field(default_factory=list)

    @property
    def cls(self) -> ModuleClass:
        return self.plan.cls

    def _parameters(self) -> list[Statement]:
        render = Renderer(self.output, self.cls.node)
        by_position, by_keyword = [Statement("self")], [Statement("*")]
        for name, spec in self.cls.fields.items():
            if spec.is_argument:
                (by_keyword if spec.keyword_only else by_position).append(self._parameter(name, spec, render))
        for argument in self.plan.constructor.sizes.arguments:
            is_example = self.plan.summary.is_by_example
            by_keyword.append(
                self._example(argument, render) if is_example else Statement(_size_parameter(argument))
            )
        return [*by_position, *by_keyword, Statement(f"rngs: {render(Library('flax.nnx.Rngs'))}")]

    def _example(self, argument: SizeArgument, render: Renderer) -> Statement:
        """It is declared as in `__call__`."""
        found = self.cls.method("__call__")
        assert found is not None
        spec, name = found[0].args, describe(argument.sources["__call__"])
        own = next(
            (arg for arg in (*spec.posonlyargs, *spec.args, *spec.kwonlyargs) if arg.arg == name), None
        )
        declared = FieldSpec(
            argument.name, own or ast.arg(name), found[1].file, own.annotation if own else None
        )
        return self._parameter(argument.name, declared, render)

    def _docstring(self) -> str:
        names = [f"`{argument.name}`" for argument in self.plan.constructor.sizes.arguments]
        if not self.plan.summary.is_by_example or not names:
            return ""
        if len(names) == 1:
            return f'"""{names[0]} is an example input, as for `__call__`."""'
        listed = f"{', '.join(names[:-1])} and {names[-1]}" if len(names) < 4 else f"Those from {names[0]} on"
        return f'"""{listed} are example inputs, as for `__call__`."""'

    def _parameter(self, name: str, spec: FieldSpec, render: Renderer) -> Statement:
        annotation, defaults = self._annotation(spec), self.plan.constructor.defaults
        default = render(defaults[spec.name]) if spec.name in defaults else ""
        code = f"{name}: {annotation}" if annotation else name
        code += (f" = {default}" if annotation else f"={default}") if default else ""
        return self._with_comments(code, spec)

    def _annotation(self, spec: FieldSpec) -> str:
        if spec.annotation is None:
            return ""
        if spec.file is self.cls.file:
            return (
                " ".join(self.output.edits.text_of(spec.annotation).split())
                if "#" not in spec.file.source(spec.annotation)
                else ast.unparse(spec.annotation)
            )
        index = self.cls.index
        names = {node.id for node in descendants(spec.annotation) if isinstance(node, ast.Name)}
        is_shared = all(
            index.resolve_name(n, spec.file.scope) == index.resolve_name(n, self.cls.file.scope)
            for n in names
        )
        return ast.unparse(spec.annotation) if is_shared else ""

    def _with_comments(self, code: str, spec: FieldSpec) -> Statement:
        node, file = spec.node, self.cls.file
        if not isinstance(node, ast.stmt) or node not in self.cls.node.body:
            return Statement(code)
        above = [line for line in file.lines_above(node) if line]
        following = self.cls.node.body[self.cls.node.body.index(node) + 1 :][:1]
        if following and is_docstring(following[0]):
            description = inspect.cleandoc(ast.literal_eval(following[0].value))  # type: ignore[attr-defined]
            above += [f"# {line}".rstrip() for line in description.split("\n")]
        return Statement(code, above, file.comment_after(node))

    def _storing(self, names: list[str]) -> list[Statement]:
        render, lines = Renderer(self.output, self.cls.node), []
        for name in names:
            spec, value = self.cls.fields[name], name
            if not spec.is_argument:
                if name not in self.plan.constructor.defaults:
                    continue
                value = render(self.plan.constructor.defaults[name])
            frozen = freezing.in_field(self.plan.flows, self.cls, name) if spec.is_argument else set()
            if frozen == {freezing.OUTER_LIST}:
                lines.append(f"{name} = tuple({name}) if isinstance({name}, list) else {name}")
            elif frozen:
                lines.append(f"{name} = {render(FROZEN)}({name})")
            annotation = ast.unparse(spec.annotation) if spec.annotation else ""
            default = spec.default or spec.default_factory
            if default and any(held.kind == "instance" for held in self.plan.flows.of(default, spec.file)):
                lines.append(f"{name} = {render(Library('nnx_runtime.LinenToNNX.of'))}({name}, rngs=rngs)")
            holds_data = (
                name in self.plan.summary.module_fields
                or re.search(r"Array|ndarray", annotation)
                and "Callable" not in annotation
            )
            if holds_data and _CONTAINERS.search(annotation) and not annotation.startswith("Callable"):
                is_list = (
                    re.match(r"(\w+\.)?(Sequence|[Ll]ist|[Tt]uple)\[", annotation)
                    and "None" not in annotation
                )
                is_list = (
                    is_list
                    and not frozen
                    and name in self.plan.summary.module_fields
                    and not _CONTAINERS.search(annotation.partition("[")[2])
                )
                if re.search("(?i)dict|mapping", annotation) and _is_iterated(self.cls, name):
                    message = (
                        f"it iterates over `{name}`, a dict of arrays or modules, whose keys NNX would sort"
                    )
                    raise Unsupported("unusual-code", message, spec.node, spec.file)
                value = f"{render(Library('flax.nnx.List' if is_list else 'flax.nnx.data'))}({value})"
            lines.append(f"self.{stored_name(name)} = {value}")
        return [Statement(line) for line in lines]

    def text(self, base: Constructor | None, indent: str, docstring: str, *, is_needed: bool) -> str | None:
        """The whole method, or `None` if the inherited one is the same."""
        formatter, parameters = self.output.formatter, self._parameters()
        inner = indent + formatter.unit
        body = self._on_top_of(base) if base else None
        if base and body is not None and len(body) == 1 and not self.cls.own_fields and not is_needed:
            if [a.name for a in self.plan.constructor.sizes.arguments] == [
                a.name for a in base.plan.constructor.sizes.arguments
            ]:
                return None
        if body is None:
            stored = self._storing(list(self.cls.fields))
            if (
                stored
                and self.body
                and self.body[0].above[:1] != [""]
                and any("" in s.above for s in self.body)
            ):
                self.body[0].above.insert(0, "")
            body = stored + self.body
        if self.comments:
            body = body or [Statement("pass")]
            first = next(
                (i for i, statement in enumerate(body) if any(statement is own for own in self.body)), 0
            )
            body[first] = replace(body[first], above=self.comments + body[first].above)
        header = f"def __init__({', '.join(parameter.code for parameter in parameters)}):"
        if (
            any(p.above or p.comment for p in parameters)
            or "\n" in header
            or not formatter.fits(header, indent)
        ):
            hanging = indent + ("\t" if formatter.unit == "\t" else "    ")
            lines = [f"{indent}def __init__("]
            for parameter in parameters:
                lines += [hanging + line for line in parameter.above]
                lines.append(
                    formatter.indented(formatter.parameter(parameter.code, hanging), hanging)
                    + f",{parameter.comment}"
                )
            lines.append(f"{indent}):")
        else:
            lines = [indent + header]
        docstring = docstring or self._docstring()
        lines += [inner + docstring] if docstring else []
        return "\n".join(lines + lines_of(body or [Statement("pass")] * (not docstring), formatter, inner))

    def _on_top_of(self, base: Constructor) -> list[Statement] | None:
        """The body as a call of the base's constructor and what follows, if the base does just the first part."""
        inherited, rest = flattened(base.body), self.body[len(base.body) :]
        if flattened(self.body[: len(base.body)]) != inherited:
            return None
        sizes = [argument.name for argument in base.plan.constructor.sizes.arguments]
        variables = {
            name
            for code in inherited
            for name in re.findall(r"(?<![\w.])(\w+)(?=,| =| in )", code.partition("(")[0])
        }
        if any(
            re.search(rf"(?<![\w.]){name}\b(?!=)", code) for name in variables for code in flattened(rest)
        ):
            return None
        if not set(sizes) <= {argument.name for argument in self.plan.constructor.sizes.arguments}:
            return None
        shared = [name for name, spec in base.cls.fields.items() if spec.is_argument]
        if any(not self.cls.fields[name].is_argument for name in shared) or any(
            not s.is_argument and n in self.cls.own_fields for n, s in base.cls.fields.items()
        ):
            return None
        arguments = [
            name if name in base.cls.positional_fields else f"{name}={name}"
            for name in sorted(shared, key=lambda n: n not in base.cls.positional_fields)
        ]
        arguments += [f"{name}={name}" for name in (*sizes, "rngs")]
        own = self._storing([name for name in self.cls.fields if name not in base.cls.fields])
        call = [Statement(f"super().__init__({', '.join(arguments)})")]
        return (
            [*own, *call, *rest]
            if any("self." in code.split(" = ")[-1] for code in inherited)
            else [*call, *own, *rest]
        )


def _size_parameter(argument: SizeArgument) -> str:
    fact = next(iter(argument.sources.values()))
    if isinstance(fact, Query) and fact.kind in ("given", "dtype"):
        return (
            f"{argument.name}: bool = False"
            if fact.kind == "given"
            else argument.name + "=None" * argument.is_optional
        )
    kind = "tuple[int, ...]" if isinstance(fact, Span) or getattr(fact, "kind", "") == "widths" else "int"
    return f"{argument.name}: {kind}" + " | None = None" * argument.is_optional


def _is_iterated(cls: ModuleClass, name: str) -> bool:
    code = "\n".join(ast.unparse(member.node) for member in cls.lineage)
    return bool(re.search(rf"\bin (\w+\()?self\.{name}\b(?!\[)|self\.{name}\.(items|values|keys)\(", code))
