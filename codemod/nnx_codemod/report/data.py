"""The report as JSON."""

from __future__ import annotations

import json
from typing import Any

from nnx_codemod.report.model import ClassReport, FileError, Outcome, Reason
from nnx_codemod.report.run import Place, Places, RunReport, code_of

VERSION = 1


def render(run: RunReport) -> str:
    document: dict[str, Any] = {
        "version": VERSION,
        "base": str(run.places.base),
        "classes": [class_entry(run.places, report) for report in run.classes],
        "summary": {outcome: sum(report.outcome is outcome for report in run.classes) for outcome in Outcome},
        "changed_files": [run.places.name(change.path) for change in run.changes],
        "written": run.written,
        "errors": [error_entry(run.places, error) for error in run.conversion.errors],
    }
    if run.diff is not None:
        document["diff"] = run.diff.decode("utf-8", "surrogateescape")
    if run.verification:
        document["verification"] = run.verification.json()
    return json.dumps(document, indent=2)


def class_entry(places: Places, report: ClassReport) -> dict[str, Any]:
    return {
        "name": report.id.name,
        "qualname": report.id.qualname,
        **_place(places.at(report.id.path, report.line)),
        "outcome": report.outcome,
        "reasons": [reason_entry(places, reason) for reason in report.reasons],
        "notes": [reason_entry(places, note) for note in report.notes],
        "new_arguments": dict(report.new_arguments),
        "uses_eval_shape": report.uses_eval_shape,
        **({"construction": report.construction} if report.construction else {}),
    }


def error_entry(places: Places, error: FileError) -> dict[str, str]:
    return {"path": places.name(error.path), "message": error.message}


def reason_entry(places: Places, reason: Reason) -> dict[str, Any]:
    place = _place(places.at(reason.path, reason.line))
    return {"code": reason.code, **place, "message": reason.message, "remedy": code_of(reason.code).remedy}


def _place(place: Place) -> dict[str, Any]:
    return {"path": place.path, "line": place.line, **({} if place.cell is None else {"cell": place.cell})}
