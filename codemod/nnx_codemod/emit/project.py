"""Writes all the classes that can be converted, and fixes their users."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from pathlib import Path

from nnx_codemod.design.plan import ClassPlan
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.emit.boundaries import write_boundaries
from nnx_codemod.emit.check import undefined_names
from nnx_codemod.emit.family import write_family
from nnx_codemod.emit.formatting import Formatter
from nnx_codemod.emit.output import FileOutput, Outputs
from nnx_codemod.interpret.trace.dependencies import written
from nnx_codemod.interpret.trace.sites import ChildSize
from nnx_codemod.pipeline.planner import Project, internal_error
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.outcomes import Reason
from nnx_codemod.project.problems import Unsupported

Failures = dict[ModuleClass, Reason]


def name_exports(everything: list[ClassPlan]) -> None:
    """Give an attribute to each output size that some parent reads."""
    owners = {output_size: plan for plan in everything for output_size in plan.summary.output_sizes}
    pending = [
        part
        for plan in everything
        for step in plan.constructor.dependencies.steps
        if step in plan.constructor.live
        for part in plan.constructor.dependencies.parts(step)
    ]
    for part in pending:
        if isinstance(part, ChildSize) and part.others:
            pending += (
                ChildSize(part.ref, part.site, each, part.fallback)
                for each in (part.output_size, *part.others)
            )
        elif (
            isinstance(part, ChildSize)
            and not part.output_size.attribute
            and (plan := owners.get(part.output_size))
        ):
            output_size = part.output_size
            attributes = (
                node.attr
                for cls in plan.cls.mro
                for node in descendants(cls.node)
                if isinstance(node, ast.Attribute)
            )
            taken = {*plan.cls.fields, *attributes, *(other.attribute for other in plan.summary.output_sizes)}
            wishes = ("skip_features",) * output_size.is_list + (
                "out_features",
                "output_features",
                *(f"out_features_{n}" for n in range(2, 99)),
            )
            output_size.attribute = next(wish for wish in wishes if wish not in taken)
            assert output_size.in_constructor is not None
            steps = plan.constructor.dependencies.slice(syms=[output_size.in_constructor])
            pending += [
                *written(output_size.in_constructor),
                *(inner for step in steps for inner in plan.constructor.dependencies.parts(step)),
            ]


def write_project(
    project: Project, families: list[list[ClassPlan]], formatters: dict[File, Formatter]
) -> tuple[dict[Path, str], Failures]:
    """The new texts, which are only good if there are no failures. `formatters` keeps their work for a retry."""
    classes, failures = project.classes, {}
    converted = {plan.cls for family in families for plan in family}
    outputs = Outputs(classes.index, lambda cls: cls in converted or cls.framework == "nnx", formatters)
    write_boundaries(classes, {plan.cls: plan.summary for family in families for plan in family}, outputs)
    writers: dict[File, list[ModuleClass]] = defaultdict(list)
    for family in families:
        try:
            helpers = write_family(family, outputs)
            _check_helpers_are_ours(project, family, helpers)
        except Unsupported as problem:
            failures[_culprit(family, problem.reason)] = problem.reason
        except Exception as error:  # our bug must cost one family, not the run
            failures[family[0].cls] = internal_error(family[0].cls, error)
        for plan in family:
            writers[plan.cls.file].append(plan.cls)
    texts = {}
    for file, output in [] if failures else sorted(outputs.items(), key=lambda pair: pair[0].path):
        try:
            if (text := _finish(output)) != file.text:
                texts[file.path] = text
        except Exception as error:
            line = getattr(error, "original_line", None)
            suspects = (
                writers[file] or [cls for cls in converted if cls.name in file.mentions] or list(converted)
            )
            suspects = [cls for cls in suspects if cls.name == line] or suspects
            failures |= {
                cls: error.reason if isinstance(error, Unsupported) else internal_error(cls, error)
                for cls in suspects
            }
    return texts, failures


class _BadOutput(Exception):
    def __init__(self, message: str, text: str, line: int):
        super().__init__(message)
        headers = re.findall(r"(?m)^\s*class (\w+)", "\n".join(text.split("\n")[:line]))
        self.original_line = headers[-1] if headers else None


def _finish(output: FileOutput) -> str:
    text = output.edits.result()  # the edits ask for helpers and imports as they are written
    if output.helpers.write():
        text = output.edits.result()
    if text == output.file.text:
        return text
    try:
        tree = ast.parse(text)
    except SyntaxError as error:
        if _parses(output.file.text):
            raise _BadOutput(
                f"the output does not parse: {(error.text or '').strip()}", text, error.lineno or 0
            ) from None
        tree = output.index.sources.parse(output.file.path, text)  # its syntax is newer than this Python
    file = File(output.file.path, text, tree)
    undefined = undefined_names(file)
    new = undefined.keys() - output.imports.new_names
    for name in sorted(new - undefined_names(output.file).keys() if new else ()):
        raise _BadOutput(f"`{name}` is undefined in the output", text, undefined[name])
    return output.imports.finish(file)


def _parses(text: str) -> bool:
    try:
        ast.parse(text)
    except SyntaxError:
        return False
    return True


def _culprit(family: list[ClassPlan], why: Reason) -> ModuleClass:
    classes = [plan.cls for plan in family]
    inside = (
        c
        for c in classes
        if c.file.path == why.path and c.node.lineno <= why.line <= (c.node.end_lineno or 0)
    )
    return next(inside, classes[0])


def _check_helpers_are_ours(project: Project, family: list[ClassPlan], helpers: dict[ast.AST, File]) -> None:
    """A function that is now handed its layers is of no use to any other caller."""
    index = project.classes.index
    ours = {*helpers, *(plan.cls.node for plan in family)}
    for function, home in helpers.items():
        name = getattr(function, "name", "")
        for file in index.files(index.paths_mentioning([name])) if name else ():
            for node in file.mentions.get(name, ()):
                if getattr(index.resolve(node, file), "node", None) is function and not ours & set(
                    file.ancestors(node)
                ):
                    message = f"`{name}` builds its layers, and {file.path.name} line {node.lineno} still uses it as a Linen function"
                    raise Unsupported("shared-helper", message, function, home)
