"""A run as a flat list of findings, which is what code-review systems take."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.layout import repository_top
from nnx_codemod.report.model import Outcome
from nnx_codemod.report.run import RunReport, code_of, is_converted


@dataclass(frozen=True)
class Finding:
    path: Path
    line: int
    level: Literal["note", "warning", "error"]
    code: str
    title: str
    message: str


def findings_of(run: RunReport) -> list[Finding]:
    """Warnings for what can be converted, notes for what cannot. Skipped classes give nothing."""
    found = []
    for report in run.classes:
        name = report.id.qualname
        if is_converted(report):
            message = f"{name} {'was' if run.written else 'can be'} converted to NNX ({report.outcome})."
            if report.new_arguments:
                message += f" New arguments: {', '.join(argument for argument, _ in report.new_arguments)}."
            title = "A Linen class that converts to NNX"
            found.append(Finding(report.id.path, report.line, "warning", "convertible", title, message))
        if report.outcome is not Outcome.SKIPPED:
            for reason in (*report.reasons, *report.notes):
                code = code_of(reason.code)
                message = f"{name} ({report.outcome}): {reason.message}\n{code.remedy}".rstrip()
                found.append(Finding(reason.path, reason.line, "note", reason.code, code.title, message))
    if not any(finding.level == "warning" for finding in found):
        title, message = "Wrappers that are out of date", "nnx-codemod updates the wrappers in this file."
        found += [
            Finding(change.path, 1, "warning", "outdated-wrapper", title, message) for change in run.changes
        ]
    for error in run.conversion.errors:
        found.append(
            Finding(error.path, 0, "error", "unreadable-file", "A file that cannot be read", error.message)
        )
    return found


def repository_base(sources: DiskSources) -> Path:
    """Review systems name files from the top of the repository, wherever the command ran."""
    return repository_top(sources.root) or sources.root


def located(sources: DiskSources, finding: Finding) -> tuple[str, int, str]:
    """The path in the repository, the line and the message. For a notebook, the message names the cell."""
    path = finding.path.relative_to(repository_base(sources)).as_posix()
    cell, line = sources.locate(finding.path, finding.line) if finding.line else (None, 1)
    if cell is None:
        return path, line, finding.message
    return path, 1, f"Cell {cell}, line {line}: {finding.message}"
