"""Opening a project and handing over its new texts, for every command that rewrites code."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click

from nnx_codemod.cli.options import Delivery
from nnx_codemod.project.disk import Change, DiskSources
from nnx_codemod.project.layout import STATE_FOLDER
from nnx_codemod.project.outcomes import FileError
from nnx_codemod.project.sources import ProjectError
from nnx_codemod.report.diff import unified_diff
from nnx_codemod.report.escape import plain
from nnx_codemod.report.run import Places, count

READ_ONLY = Delivery(check=True)
_COLOURS = {b"+": b"32", b"-": b"31", b"@": b"36"}


def open_project(
    paths: Sequence[Path], delivery: Delivery = READ_ONLY, root: Path | None = None
) -> DiskSources:
    """The project that holds `paths`. A run that will write first rolls back one that was killed."""
    for path in paths:
        if not path.is_dir() and not path.is_file():
            raise ProjectError(f"{path} is neither a folder nor a regular file")
    sources = DiskSources(*paths, root=root, leave_out=delivery.out.resolve() if delivery.out else None)
    if (sources.root / STATE_FOLDER / "journal").exists():
        from nnx_codemod.project.journal import Journal

        journal = Journal(sources.root)
        if delivery.in_place:
            if restored := journal.recover():
                click.echo(
                    f"Rolled back an interrupted run: restored {count(len(restored), 'file')}.", err=True
                )
        elif journal.is_pending:
            raise ProjectError(
                f"a run was interrupted while it wrote to {sources.root}; "
                "run that command again, which first rolls it back"
            )
    return sources


def deliver(sources: DiskSources, texts: Mapping[Path, str], delivery: Delivery) -> list[Change]:
    """Writes the texts where `delivery` says, if anywhere: all of them or none. Prints nothing."""
    changes = sources.changes(texts)
    if delivery.out:
        from nnx_codemod.project.copy import write_copy

        write_copy(sources, changes, delivery.out)
    elif delivery.in_place and changes:
        from nnx_codemod.project.journal import Journal

        if edited := sources.edited_since_read():
            raise ProjectError(f"{edited[0]} was edited during the run. Nothing was changed; run again.")
        Journal(sources.root).write(changes)
    return changes


def diff_of(sources: DiskSources, changes: Sequence[Change]) -> bytes:
    return unified_diff(changes, Places(sources).base)


def print_diff(diff: bytes) -> None:
    """To standard output, byte for byte unless that is a terminal."""
    if sys.stdout.isatty() and click.get_current_context().color is not False:
        diff = re.sub(
            rb"(?m)^[-+@].*", lambda line: b"\x1b[%bm%b\x1b[0m" % (_COLOURS[line[0][:1]], line[0]), diff
        )
    click.echo(diff, nl=False)


def file_errors(sources: DiskSources, errors: Iterable[FileError]) -> list[FileError]:
    """Each unreadable file once, except those that the user excluded."""
    messages = sources.unreadable | {error.path: error.message for error in errors}
    return [FileError(path, text) for path, text in sorted(messages.items()) if not sources.is_excluded(path)]


def print_errors(sources: DiskSources, errors: Iterable[FileError]) -> None:
    places = Places(sources)
    for error in errors:
        click.echo(plain(f"error: {places.name(error.path)}: {error.message}"), err=True)


def exit_status(delivery: Delivery, changes: Sequence[Change], errors: Sequence[FileError]) -> int:
    return 2 if errors else 1 if delivery.check and changes else 0
