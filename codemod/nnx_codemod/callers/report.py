"""The report of `nnx-codemod callers`, in each format."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from nnx_codemod.callers.codes import CODES
from nnx_codemod.callers.rewrite import UseReport
from nnx_codemod.report import escape
from nnx_codemod.report.findings import Finding
from nnx_codemod.report.run import Places, count

SEEDS = (
    "Seeds now give NNX's numbers: initial weights and dropout masks differ from Linen's, "
    "with the same distributions."
)


class CallersReport:
    def __init__(self, places: Places, uses: list[UseReport]):
        self.places, self.uses = places, uses
        self.kept = sum(bool(use.reason) for use in uses)
        self.rewritten = len(uses) - self.kept

    def summary(self) -> str:
        if not self.uses:
            return "No model is used through NNXToLinen."
        return f"{count(len(self.uses), 'use')}: {self.rewritten} rewritten, {self.kept} kept on the adapter."

    def text(self) -> list[str]:
        lines = []
        for use in self.uses:
            label = click.style(f"{use.rung:<10}", fg="yellow" if use.reason else "green")
            lines.append(f"{label}  {escape.plain(f'{use.name}  {self.places.at(use.path, use.line)}')}")
            if reason := use.reason:
                place = self.places.at(reason.path, reason.line)
                lines.append(escape.plain(f"    {place}: {reason.code}: {reason.message}"))
                lines.append(f"      remedy: {CODES[reason.code].remedy}")
        return [*lines, "", SEEDS] if self.rewritten else lines

    def markdown(self) -> list[str]:
        rows = []
        for use in self.uses:
            why = f"`{use.reason.code}`: {escape.markdown(use.reason.message)}" if use.reason else ""
            place = str(self.places.at(use.path, use.line))
            rows.append([escape.markdown_code(use.name), escape.markdown_code(place), use.rung, why])
        table = [escape.markdown_table(["Model", "Used at", "Rung", "Why"], rows)] if rows else []
        return [*table, "", SEEDS] if self.rewritten else table

    def json(self) -> dict[str, Any]:
        flows = [
            {
                "name": use.name,
                **place_entry(self.places, use.path, use.line),
                "outcome": "kept" if use.reason else "rewritten",
                "rung": use.rung,
                "reasons": [
                    {
                        "code": r.code,
                        **place_entry(self.places, r.path, r.line),
                        "message": r.message,
                        "remedy": CODES[r.code].remedy,
                    }
                    for r in filter(None, [use.reason])
                ],
                "notes": [],
            }
            for use in self.uses
        ]
        summary = {"rewritten": self.rewritten, "kept": self.kept}
        return {"flows": flows, "summary": summary, "warnings": [SEEDS] if self.rewritten else []}

    def findings(self) -> list[Finding]:
        found = []
        for use in self.uses:
            if reason := use.reason:
                code = CODES[reason.code]
                message = f"{use.name} (kept): {reason.message}\n{code.remedy}"
                found.append(Finding(reason.path, reason.line, "note", reason.code, code.title, message))
            else:
                title, message = (
                    "A flow that becomes plain NNX",
                    f"The use of {use.name} becomes plain NNX. {SEEDS}",
                )
                found.append(Finding(use.path, use.line, "warning", "rewritable-flow", title, message))
        return found


def place_entry(places: Places, path: Path, line: int) -> dict[str, Any]:
    place = places.at(path, line)
    return {"path": place.path, "line": place.line, **({} if place.cell is None else {"cell": place.cell})}
