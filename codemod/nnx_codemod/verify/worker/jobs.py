"""What the command can ask of the worker. Arguments and results are plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from nnx_codemod.verify.cases import Case
from nnx_codemod.verify.settings import Tree
from nnx_codemod.verify.worker import devices, guess, sites
from nnx_codemod.verify.worker.comparison import compare_class
from nnx_codemod.verify.worker.errors import explain
from nnx_codemod.verify.worker.worlds import Unusable, Version


class Jobs:
    def __init__(self, announce: Callable[[bool], None]) -> None:
        self.announce = announce
        self.devices = devices.Devices()
        self.versions: list[Version] = []

    def start(self, mesh: Any, max_memory: int | None, hosts: Any, cache: str) -> None:
        self.devices = devices.start(mesh, max_memory, hosts, cache)

    def use(self, original: dict[str, Any], converted: dict[str, Any], watched: list[str]) -> None:
        before, after = (
            Tree(Path(tree["root"]), tree["files"], tree["texts"]) for tree in (original, converted)
        )
        kept = self.versions[:1] or [Version(before, after.root)]
        self.versions = [*kept, Version(after, before.root, set(watched), self.announce)]

    def search(self, file: str) -> list[dict[str, Any]]:
        return [asdict(case) for case in sites.search(self.versions[0].world(file), file)]

    def guess(self, file: str, name: str) -> list[dict[str, Any]]:
        return [asdict(case) for case in guess.guess(self.versions[0].world(file), file, name)]

    def compare(self, cases: list[dict[str, Any]], on_mesh: bool) -> dict[str, Any]:
        original, converted = self.versions
        used = self.devices if on_mesh else replace(self.devices, axes=())
        return asdict(compare_class(original, converted, [Case(**case) for case in cases], used))

    def explain(self, error: BaseException) -> str:
        if isinstance(error, Unusable):
            return str(error)
        return explain(error, self.versions[0]) if self.versions else str(error)
