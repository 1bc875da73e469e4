"""Delivers the texts of `callers` or `finish`, and prints the report in the format that was asked for."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import click

from nnx_codemod.cli.delivery import deliver, diff_of, exit_status, print_diff, print_errors
from nnx_codemod.cli.options import Delivery
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.report import data, escape, github, sarif
from nnx_codemod.report.findings import Finding
from nnx_codemod.report.model import FileError
from nnx_codemod.report.run import Places, count


class Report(Protocol):
    def summary(self) -> str: ...

    def text(self) -> list[str]: ...

    def markdown(self) -> list[str]: ...

    def json(self) -> dict[str, Any]: ...

    def findings(self) -> list[Finding]: ...


def check_format(delivery: Delivery, output_format: str) -> None:
    if delivery.diff and output_format in ("github", "sarif"):
        raise click.UsageError(f"--format {output_format} has no place for --diff; use --check.")


def conclude(
    sources: DiskSources,
    texts: Mapping[Path, str],
    errors: Sequence[FileError],
    report: Report,
    delivery: Delivery,
    output_format: str,
) -> int:
    """Returns the exit status."""
    messages = {**sources.unreadable, **{error.path: error.message for error in errors}}
    errors = [
        FileError(path, text) for path, text in sorted(messages.items()) if not sources.is_excluded(path)
    ]
    changes = deliver(sources, texts, delivery)
    diff = diff_of(sources, changes) if delivery.diff else None
    places = Places(sources)
    print_errors(sources, errors)

    files = count(len(changes), "file")
    outcome = f"{files} changed." if delivery.writes else f"{files} would change."
    summary = f"{report.summary()} {outcome if changes else 'Nothing to change.'}"
    unreadable = [
        Finding(e.path, 0, "error", "unreadable-file", "A file that cannot be read", e.message)
        for e in errors
    ]
    if output_format == "text":
        if diff:
            print_diff(diff)
        click.echo("\n".join([*report.text(), click.style(summary, bold=True)]), err=delivery.diff)
    elif output_format == "markdown":
        patch = diff.decode(errors="replace") if diff else ""
        block = ["", f"{escape.fence(patch)}diff", patch + escape.fence(patch)] if patch else []
        click.echo("\n".join([summary, "", *report.markdown(), *block]))
    elif output_format == "json":
        document = {
            "version": data.VERSION,
            "base": str(places.base),
            **report.json(),
            "changed_files": [places.name(change.path) for change in changes],
            "written": delivery.writes,
            "errors": [data.error_entry(places, error) for error in errors],
            **({} if diff is None else {"diff": diff.decode("utf-8", "surrogateescape")}),
        }
        click.echo(json.dumps(document, indent=2))
    elif output_format == "github":
        click.echo("\n".join([*github.commands(sources, [*report.findings(), *unreadable]), summary]))
    else:
        click.echo(sarif.log(sources, [*report.findings(), *unreadable], changes))
    return exit_status(delivery, changes, errors)
