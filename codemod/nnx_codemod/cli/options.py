"""The options that several commands share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class Delivery(NamedTuple):
    """What to do with new texts. With nothing set, they are written in place."""

    diff: bool = False
    check: bool = False
    out: Path | None = None

    @property
    def writes(self) -> bool:
        return not (self.diff or self.check)

    @property
    def in_place(self) -> bool:
        return self.writes and self.out is None


def delivery_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds `--diff`, `--check` and `--out`, which the command receives as one argument, `delivery`."""

    @click.option("--diff", is_flag=True, help="Write nothing; print a patch that `git apply` accepts.")
    @click.option("--check", is_flag=True, help="Write nothing; exit with 1 if anything would change.")
    @click.option(
        "--out",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="DIR",
        help="Write a converted copy to DIR and leave the originals alone.",
    )
    @functools.wraps(function)
    def with_delivery(*args: Any, diff: bool, check: bool, out: Path | None, **kwargs: Any) -> Any:
        if out and (diff or check):
            raise click.UsageError("--out writes files, so it cannot be used with --diff or --check.")
        return function(*args, delivery=Delivery(diff, check, out), **kwargs)

    return with_delivery


def format_option(*formats: str) -> Decorator:
    """Adds `--format`, received as `output_format`. The first format is the default."""
    return click.option(
        "--format",
        "output_format",
        type=click.Choice(formats),
        default=formats[0],
        show_default=True,
        help="The form of the report.",
    )


paths_argument = click.argument(
    "paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(exists=True, path_type=Path)
)
root_option = click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="The folder in which uses are looked for.  [default: the nearest with pyproject.toml, setup.py, "
    "setup.cfg or .git]",
)
python_option = click.option(
    "--python",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    metavar="PATH",
    help="The Python whose installed packages are read.  [default: PYTHONPATH, .venv and the active environment]",
)
jobs_option = click.option(
    "--jobs",
    "-j",
    type=click.IntRange(min=1),
    metavar="N",
    help="The most processes to use.  [default: one for each CPU]",
)
