"""Writes all the classes that can be converted, and fixes their users."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from pathlib import Path

from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.dependencies import written
from nnx_codemod.analysis.plan import ClassPlan
from nnx_codemod.analysis.problems import Unsupported
from nnx_codemod.analysis.project import Project, internal_error
from nnx_codemod.analysis.site import Export
from nnx_codemod.emit.boundaries import write_boundaries
from nnx_codemod.emit.check import undefined_names
from nnx_codemod.emit.family import write_family
from nnx_codemod.emit.formatting import Formatter
from nnx_codemod.emit.output import FileOutput, Outputs
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import descendants
from nnx_codemod.report.model import Reason

Failures = dict[ModuleClass, Reason]


def name_exports(everything: list[ClassPlan]) -> None:
    """Give an attribute to each output size that some parent reads."""
    owners = {outlet: plan for plan in everything for outlet in plan.summary.outlets}
    pending = [
        part
        for plan in everything
        for step in plan.constructor.dependencies.steps
        if step in plan.constructor.live
        for part in plan.constructor.dependencies.parts(step)
    ]
    for part in pending:
        if isinstance(part, Export) and part.others:
            pending += (
                Export(part.ref, part.site, each, part.fallback) for each in (part.outlet, *part.others)
            )
        elif isinstance(part, Export) and not part.outlet.name and (plan := owners.get(part.outlet)):
            outlet = part.outlet
            attributes = (
                node.attr
                for cls in plan.cls.mro
                for node in descendants(cls.node)
                if isinstance(node, ast.Attribute)
            )
            taken = {*plan.cls.fields, *attributes, *(other.name for other in plan.summary.outlets)}
            wishes = ("skip_features",) * outlet.is_list + (
                "out_features",
                "output_features",
                *(f"out_features_{n}" for n in range(2, 99)),
            )
            outlet.name = next(wish for wish in wishes if wish not in taken)
            assert outlet.inner is not None
            steps = plan.constructor.dependencies.slice(syms=[outlet.inner])
            pending += [
                *written(outlet.inner),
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
