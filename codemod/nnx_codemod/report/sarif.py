"""The report as SARIF 2.1.0."""

from __future__ import annotations

import base64
import difflib
import importlib.metadata
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import quote

from nnx_codemod.project.disk import Change, DiskSources
from nnx_codemod.project.encoding import split_lines
from nnx_codemod.report.codes import CODES
from nnx_codemod.report.findings import Finding, findings_of, located, repository_base
from nnx_codemod.report.run import RunReport, count

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"


def render(run: RunReport) -> str:
    return log(run.sources, findings_of(run), run.changes)


def log(sources: DiskSources, findings: Sequence[Finding], changes: Sequence[Change]) -> str:
    """The changes are one fix, on the first warning: any part of them alone would break the program."""
    base = repository_base(sources)
    rules = {finding.code: _rule(finding) for finding in findings}
    results = [_result(sources, finding) for finding in findings]
    first_warning = next((result for result in results if result["level"] == "warning"), None)
    if first_warning and changes:
        edits = [
            {
                "artifactLocation": _artifact(change.path.relative_to(base).as_posix()),
                "replacements": list(_replacements(change)),
            }
            for change in changes
        ]
        description = {"text": f"Apply the whole rewrite, to {count(len(changes), 'file')}."}
        first_warning["fixes"] = [{"description": description, "artifactChanges": edits}]
    driver = {
        "name": "nnx-codemod",
        "version": importlib.metadata.version("nnx-codemod"),
        "rules": [*rules.values()],
    }
    run = {
        "tool": {"driver": driver},
        "originalUriBaseIds": {"SRCROOT": {"uri": base.as_uri().rstrip("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": results,
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _rule(finding: Finding) -> dict[str, Any]:
    rule = {"id": finding.code, "shortDescription": {"text": finding.title}}
    if code := CODES.get(finding.code):
        rule |= {"fullDescription": {"text": code.why}, "help": {"text": code.remedy}}
    return rule


def _result(sources: DiskSources, finding: Finding) -> dict[str, Any]:
    path, line, message = located(sources, finding)
    # In a SARIF message, brackets make a link and braces a placeholder.
    text = re.sub(r"[{}]", r"\g<0>\g<0>", re.sub(r"[\[\]]", r"\\\g<0>", message))
    return {
        "ruleId": finding.code,
        "level": finding.level,
        "message": {"text": text},
        "locations": [
            {"physicalLocation": {"artifactLocation": _artifact(path), "region": {"startLine": line}}}
        ],
    }


def _artifact(path: str) -> dict[str, str]:
    return {"uri": quote(os.fsencode(path)), "uriBaseId": "SRCROOT"}


def _replacements(change: Change) -> Iterator[dict[str, Any]]:
    try:
        old, new = (split_lines(content.decode("utf-8-sig")) for content in (change.before, change.after))
    except UnicodeDecodeError:
        yield {
            "deletedRegion": {"byteOffset": 0, "byteLength": len(change.before)},
            "insertedContent": {"binary": base64.b64encode(change.after).decode()},
        }
        return

    def start_of(index: int) -> tuple[int, int]:
        if old and index == len(old) and not old[-1].endswith(("\n", "\r")):
            return index, len(old[-1]) + 1
        return index + 1, 1

    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            keys = ("startLine", "startColumn", "endLine", "endColumn")
            yield {
                "deletedRegion": dict(zip(keys, (*start_of(old_start), *start_of(old_end)))),
                "insertedContent": {"text": "".join(new[new_start:new_end])},
            }
