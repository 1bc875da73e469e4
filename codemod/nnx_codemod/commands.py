"""For LibCST's own runner: `python -m libcst.tool codemod -x nnx_codemod.commands.ConvertToNNX PATH`."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import libcst as cst
from libcst.codemod import CodemodCommand, CodemodContext, gather_files

from nnx_codemod.cli.compile import compile_project, project_options
from nnx_codemod.project.disk import DiskSources
from nnx_codemod.project.outcomes import Reason
from nnx_codemod.project.sources import ProjectError

#: LibCST passes over a file that has this.
_GENERATED = b"@" + b"generated"


class ConvertToNNX(CodemodCommand):
    DESCRIPTION = "Rewrites Flax Linen modules as NNX ones."

    @staticmethod
    def add_args(arg_parser: argparse.ArgumentParser) -> None:
        # LibCST writes each file as it goes, and a class's users would then no longer see that it was Linen.
        # So all is worked out first, by an argument that takes nothing and comes right after the paths.
        arg_parser.add_argument("conversion", nargs="*", action=_ConvertProject, help=argparse.SUPPRESS)

    def __init__(
        self, context: CodemodContext, conversion: tuple[Mapping[Path, bytes], list[Reason]], **_: Any
    ):
        super().__init__(context)
        self._contents, self._reasons = conversion

    def transform_module_impl(self, tree: cst.Module) -> cst.Module:
        path = Path(self.context.filename or "").resolve()
        for why in (why for why in self._reasons if why.path.resolve() == path):
            self.warn(f"line {why.line}: {why.code}: {why.message}")
        return cst.parse_module(self._contents[path]) if path in self._contents else tree

    def transform_module(self, tree: cst.Module) -> cst.Module:
        return self.transform_module_impl(tree)  # without the metadata, which is slow and not needed


class _ConvertProject(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, *_: Any) -> None:
        try:
            sources = DiskSources(*namespace.path)
            conversion = compile_project(sources, project_options(sources, 1, lambda done, total: None))
            changes = sources.changes(conversion.texts)
        except ProjectError as error:
            parser.error(str(error))
        for problem in conversion.errors:
            parser.error(f"{problem.path}: {problem.message}")
        reached = {Path(name).resolve() for name in gather_files(namespace.path)}
        for change in changes:
            if change.path not in reached or _GENERATED in change.before:
                parser.error(
                    f"{change.path} has to change too, and LibCST would leave it out. Use `nnx-codemod`."
                )
        reasons = [why for report in conversion.classes for why in report.reasons]
        namespace.conversion = {change.path: change.after for change in changes}, reasons
