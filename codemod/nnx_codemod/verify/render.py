"""A verification as text, JSON and Markdown."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nnx_codemod.report import escape
from nnx_codemod.verify.results import Status, Verdict, Verification

FORMAT = 1


@dataclass(frozen=True)
class VerificationReport:
    verification: Verification
    #: Gives the name under which a file is shown.
    name: Callable[[Path], str]
    strict: bool = False

    @property
    def failed(self) -> bool:
        return not self.verification.passed(strict=self.strict)

    def text(self) -> str:
        lines = []
        for verdict in self.verification.verdicts:
            lines.append(
                f"{self._place(verdict)}: {verdict.id.qualname}: {verdict.status} ({_evidence(verdict)})"
            )
            lines += [f"    {detail}" for detail in _details(verdict)]
        return "\n".join(map(escape.plain, [*lines, f"Verification: {self._summary()}."]))

    def markdown(self) -> str:
        rows = [
            [
                escape.markdown_code(verdict.id.qualname),
                escape.markdown_code(self._place(verdict)),
                verdict.status,
                "<br>".join(map(escape.markdown, [_evidence(verdict), *_details(verdict)])),
            ]
            for verdict in self.verification.verdicts
        ]
        table = [escape.markdown_table(["Class", "Where", "Result", "Evidence"], rows)] if rows else []
        return "\n\n".join([f"**Verification:** {self._summary()}.", *table])

    def json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "summary": {status.value: self.verification.count(status) for status in Status},
            "classes": [
                {
                    "name": verdict.id.qualname,
                    "path": self.name(verdict.id.path),
                    "line": verdict.line,
                    "status": verdict.status.value,
                    "reason": verdict.reason or None,
                    "failure": verdict.failure and asdict(verdict.failure),
                    "cases": list(verdict.cases),
                    "through": verdict.through or None,
                    "error": verdict.error,
                    "mesh_runs": [asdict(run) for run in verdict.mesh_runs],
                    "unreached": [asdict(branch) for branch in verdict.unreached],
                    "notes": list(verdict.notes),
                }
                for verdict in self.verification.verdicts
            ],
        }

    def _summary(self) -> str:
        count = self.verification.count
        shown = [
            status for status in Status if status in (Status.VERIFIED, Status.UNVERIFIED) or count(status)
        ]
        return ", ".join(f"{count(status)} {status}" for status in shown)

    def _place(self, verdict: Verdict) -> str:
        return f"{self.name(verdict.id.path)}:{verdict.line}"


def _evidence(verdict: Verdict) -> str:
    if verdict.failure:
        where = f" in {verdict.failure.submodule}" if verdict.failure.submodule else ""
        return verdict.failure.check + where
    if verdict.status is Status.UNVERIFIED:
        return verdict.reason
    if verdict.through:
        return f"as part of {verdict.through}"
    parts = [f"{len(verdict.cases)} case{'s' * (len(verdict.cases) != 1)}", f"error {verdict.error:.1g}"]
    runs = verdict.mesh_runs
    parts.append(f"mesh {runs[0].mesh}" if runs else "no mesh")
    for name, ratios in (
        ("flops", [r.flops_ratio for r in runs]),
        ("memory", [r.memory_ratio for r in runs]),
    ):
        if any(ratios):
            parts.append(f"{name} {max(filter(None, ratios)):.2f}x")
    return ", ".join(parts)


def _details(verdict: Verdict) -> Iterator[str]:
    if verdict.failure:
        yield verdict.failure.message
        if verdict.failure.case:
            yield f"case: {verdict.failure.case}"
    yield from (f"note: {note}" for note in verdict.notes)
    yield from (f"not reached, line {branch.line}: {branch.description}" for branch in verdict.unreached)
