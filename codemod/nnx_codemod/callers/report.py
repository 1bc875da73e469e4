"""The report of `nnx-codemod callers`, in each format."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from nnx_codemod.callers.codes import CODES
from nnx_codemod.callers.rewrite import FlowReport
from nnx_codemod.project.outcomes import Reason
from nnx_codemod.report import escape
from nnx_codemod.report.codes import Code
from nnx_codemod.report.findings import Finding
from nnx_codemod.report.run import Places, code_of, count

SEEDS = (
    "Seeds now give NNX's numbers: initial weights and dropout masks differ from Linen's, "
    "with the same distributions."
)


class CallersReport:
    def __init__(self, places: Places, flows: list[FlowReport]):
        self.places = places
        self.flows = flows
        self.rewritten = sum(not flow.reasons for flow in flows)

    def summary(self) -> str:
        if not self.flows:
            return "No model is used through NNXToLinen."
        kept = len(self.flows) - self.rewritten
        return f"{count(len(self.flows), 'flow')}: {self.rewritten} rewritten, {kept} kept on the adapter."

    def _line(self, reason: Reason, kind: str = "") -> str:
        return escape.plain(
            f"    {self.places.at(reason.path, reason.line)}: {kind}{reason.code}: {reason.message}"
        )

    def text(self) -> list[str]:
        lines = []
        for flow in self.flows:
            label = click.style(f"{flow.outcome:<9}", fg="yellow" if flow.reasons else "green")
            place = escape.plain(str(self.places.at(flow.path, flow.line)))
            lines.append(f"{label}  {click.style(flow.model.qualname, bold=True)}  {place}")
            for reason in flow.reasons:
                lines += [self._line(reason), f"      remedy: {_code(reason).remedy}"]
            lines += [self._line(note, "note: ") for note in flow.notes]
        return [*lines, "", SEEDS] if self.rewritten else lines

    def markdown(self) -> list[str]:
        rows = [
            [
                escape.markdown_code(flow.model.qualname),
                escape.markdown_code(str(self.places.at(flow.path, flow.line))),
                flow.outcome,
                "<br>".join(
                    f"`{r.code}` at {escape.markdown_code(str(self.places.at(r.path, r.line)))}: {escape.markdown(r.message)}"
                    for r in (*flow.reasons, *flow.notes)
                ),
            ]
            for flow in self.flows
        ]
        table = [escape.markdown_table(["Model", "Constructed at", "Outcome", "Why"], rows)] if rows else []
        return [*table, "", SEEDS] if self.rewritten else table

    def json(self) -> dict[str, Any]:
        flows = [
            {
                "name": flow.model.name,
                **place_entry(self.places, flow.path, flow.line),
                "outcome": flow.outcome,
                "reasons": [self._entry(reason) for reason in flow.reasons],
                "notes": [self._entry(note) for note in flow.notes],
            }
            for flow in self.flows
        ]
        summary = {"rewritten": self.rewritten, "kept": len(self.flows) - self.rewritten}
        return {"flows": flows, "summary": summary, "warnings": [SEEDS] if self.rewritten else []}

    def _entry(self, reason: Reason) -> dict[str, Any]:
        place = place_entry(self.places, reason.path, reason.line)
        return {"code": reason.code, **place, "message": reason.message, "remedy": _code(reason).remedy}

    def findings(self) -> list[Finding]:
        found = []
        for flow in self.flows:
            name = flow.model.qualname
            if not flow.reasons:
                title, message = (
                    "A flow that becomes plain NNX",
                    f"The use of {name} becomes plain NNX. {SEEDS}",
                )
                found.append(Finding(flow.path, flow.line, "warning", "rewritable-flow", title, message))
            for reason in (*flow.reasons, *flow.notes):
                code = _code(reason)
                message = f"{name} ({flow.outcome}): {reason.message}\n{code.remedy}"
                found.append(Finding(reason.path, reason.line, "note", reason.code, code.title, message))
        return found


def _code(reason: Reason) -> Code:
    return CODES.get(reason.code) or code_of(reason.code)


def place_entry(places: Places, path: Path, line: int) -> dict[str, Any]:
    place = places.at(path, line)
    return {"path": place.path, "line": place.line, **({} if place.cell is None else {"cell": place.cell})}
