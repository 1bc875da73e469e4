"""The report as GitHub Actions annotations."""

from __future__ import annotations

from collections.abc import Iterable

from nnx_codemod.project.disk import DiskSources
from nnx_codemod.report.findings import Finding, findings_of, located
from nnx_codemod.report.run import RunReport
from nnx_codemod.report.text import summary

_COMMANDS = {"note": "notice", "warning": "warning", "error": "error"}
_MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = {**_MESSAGE_ESCAPES, ord(":"): "%3A", ord(","): "%2C"}


def render(run: RunReport) -> str:
    return "\n".join([*commands(run.sources, findings_of(run)), summary(run)])


def commands(sources: DiskSources, findings: Iterable[Finding]) -> list[str]:
    lines = []
    for finding in findings:
        path, line, message = located(sources, finding)
        file, title = (text.translate(_PROPERTY_ESCAPES) for text in (path, f"nnx-codemod {finding.code}"))
        message = message.translate(_MESSAGE_ESCAPES)
        lines.append(f"::{_COMMANDS[finding.level]} file={file},line={line},title={title}::{message}")
    return lines
