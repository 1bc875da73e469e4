"""The report of `nnx-codemod finish`, in each format."""

from __future__ import annotations

from typing import Any

from nnx_codemod.callers.report import place_entry
from nnx_codemod.finish.cleanup import Cleanup
from nnx_codemod.finish.shelf import SHELF
from nnx_codemod.report import escape
from nnx_codemod.report.findings import Finding
from nnx_codemod.report.run import Places, count

_SHELVED = f"The migration data moves to {SHELF}, where `checkpoint` and `verify` find it."


class FinishReport:
    def __init__(self, places: Places, cleanup: Cleanup, *, is_written: bool):
        self.places = places
        self.cleanup = cleanup
        self.notes = [_SHELVED] if cleanup.cleaned else []
        self.ties = cleanup.ties_after if is_written else cleanup.ties_before

    def summary(self) -> str:
        cleaned = len(self.cleanup.cleaned)
        data = f"{count(cleaned, 'class')} no longer {'needs' if cleaned == 1 else 'need'} migration data. "
        ties = f"{count(len(self.ties), 'tie')} to Linen or nnx_runtime left."
        return (data if cleaned else "") + (
            ties if self.ties else "Nothing ties the project to Linen or nnx_runtime."
        )

    def text(self) -> list[str]:
        ties = [
            (f"{self.places.at(t.path, t.line)}: {t.message}", f"  remedy: {t.remedy}") for t in self.ties
        ]
        return [*(escape.plain(line) for lines in ties for line in lines), *self.notes]

    def markdown(self) -> list[str]:
        rows = [
            [escape.markdown_code(str(self.places.at(t.path, t.line))), escape.markdown(t.message), t.remedy]
            for t in self.ties
        ]
        return (
            [escape.markdown_table(["Place", "Tie", "Remedy"], rows), "", *self.notes] if rows else self.notes
        )

    def json(self) -> dict[str, Any]:
        return {
            "cleaned": [key.rpartition(":")[2] for key in self.cleanup.cleaned],
            "ties": [
                {
                    "name": tie.name,
                    **place_entry(self.places, tie.path, tie.line),
                    "message": tie.message,
                    "remedy": tie.remedy,
                }
                for tie in self.ties
            ],
            "warnings": [],
        }

    def findings(self) -> list[Finding]:
        title, message = "Traces of the migration", "`nnx-codemod finish` tidies this file."
        changed = [
            Finding(path, 1, "warning", "migration-traces", title, message)
            for path in sorted(self.cleanup.texts)
        ]
        title = "A tie to Linen or nnx_runtime"
        return [
            *changed,
            *(
                Finding(t.path, t.line, "note", "linen-tie", title, f"{t.message}\n{t.remedy}")
                for t in self.ties
            ),
        ]
