"""Finds cases for each class, has the worker compare it, and accounts for what was reached."""

from __future__ import annotations

import ast
import contextlib
import functools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from nnx_codemod.project.outcomes import ClassId
from nnx_codemod.verify.branches import Arm, arms, classes
from nnx_codemod.verify.cases import ORIGINS, Case, load_cases, merge
from nnx_codemod.verify.results import Branch, Failure, MeshRun, Status, Verdict
from nnx_codemod.verify.session import JobLost, Session
from nnx_codemod.verify.settings import Settings, Tree

_NO_CASE = "no case was recorded, found in the source or guessed; run `nnx-codemod record`"


@dataclass(frozen=True)
class _Result:
    verdict: Verdict
    #: The arms that passing cases ran, by file and number.
    reached: frozenset[tuple[str, int]]
    #: The converted files that the verdict depends on, as they were.
    sources: dict[str, bytes | str]


@contextlib.contextmanager
def open_verifier(original: Tree, root: Path, settings: Settings) -> Iterator[Verifier]:
    """`root` is that of the converted project, which may be the original's."""
    recorded = merge(case for folder in dict.fromkeys((root, original.root)) for case in load_cases(folder))
    with (
        tempfile.TemporaryDirectory(prefix="nnx-codemod-") as scratch,
        contextlib.closing(Session(settings, Path(scratch))) as session,
    ):
        yield Verifier(original, recorded, session)


class Verifier:
    """Compares versions of a project with one original. A class is not run again while its files stay the same."""

    def __init__(self, original: Tree, cases: Sequence[Case], session: Session) -> None:
        self.original = original
        self.session = session
        self._cases = list(cases)
        self._searched: set[str] = set()
        self._guessed: set[tuple[str, str]] = set()
        self._obstacles: dict[tuple[str, str], str] = {}
        self._results: dict[ClassId, _Result] = {}

    def verify(self, converted: Tree, targets: Sequence[ClassId]) -> list[Verdict]:
        files = {target: target.path.relative_to(converted.root).as_posix() for target in sorted(targets)}
        self.session.use(self.original, converted, set(files.values()))
        trees = {file: tree for file in set(files.values()) if (tree := _parse(converted, file))}
        lines = {(file, name): node.lineno for file, tree in trees.items() for name, node in classes(tree)}
        places = [(file, target.qualname) for target, file in files.items()]
        # Parents tend to come last in a file, and their cases bring their children's.
        self._find_cases(sorted((p for p in places if p in lines), key=lambda p: (p[0], -lines[p])))
        for done, (target, file) in enumerate(files.items()):
            self.session.settings.progress(done, len(files))
            known = self._results.get(target)
            if known is None or any(converted.source(f) != text for f, text in known.sources.items()):
                self._results[target] = self._compare(
                    converted, target, file, lines.get((file, target.qualname))
                )
        self.session.settings.progress(len(files), len(files))
        results = [self._results[target] for target in files]
        arms_by_file = {file: arms(tree) for file, tree in trees.items()}
        return [
            _with_coverage(result.verdict, file, arms_by_file.get(file, []), results)
            for result, file in zip(results, files.values())
        ]

    def _cases_of(self, place: tuple[str, str]) -> list[Case]:
        """Those of the best origin: a search for one class may turn up cases for another that has a recording."""
        own = [case for case in self._cases if (case.file, case.name) == place]
        best = min((case.origin for case in own), key=ORIGINS.index, default=None)
        return merge(case for case in own if case.origin == best)

    def _find_cases(self, places: Sequence[tuple[str, str]]) -> None:
        for place in places:
            for file in self._files_that_may_construct(place):
                if self._cases_of(place):
                    break
                self._searched.add(file)
                with contextlib.suppress(JobLost):
                    self._cases += [Case(**case) for case in self.session.run("search", file=file)]
        for place in places:
            if not self._cases_of(place) and place not in self._guessed:
                self._guessed.add(place)
                try:
                    guessed = self.session.run("guess", file=place[0], name=place[1])
                except JobLost as error:
                    self._obstacles[place] = str(error)
                else:
                    self._cases += [Case(**case) for case in guessed]

    def _files_that_may_construct(self, place: tuple[str, str]) -> Iterator[str]:
        """Files with an `init` call that name the class or its module, or lie beside it. The nearest come first."""
        if self._cases_of(place):
            return
        home = PurePosixPath(place[0])
        mention = re.compile(rb"\b(%s|%s)\b" % (re.escape(place[1]).encode(), re.escape(home.stem).encode()))
        for file in sorted(self._entry_points, key=lambda file: -len(os.path.commonprefix([file, place[0]]))):
            is_beside = PurePosixPath(file).parent == home.parent
            if file not in self._searched and (is_beside or mention.search(self._entry_points[file])):
                yield file

    @functools.cached_property
    def _entry_points(self) -> dict[str, bytes]:
        contents = {}
        for file in self.original.files:
            if file.endswith(".py"):
                with contextlib.suppress(OSError):
                    content = (self.original.root / file).read_bytes()
                    if re.search(rb"\.(init|init_with_output|lazy_init|apply)\b", content):
                        contents[file] = content
        return contents

    def _answer(self, cases: list[dict[str, Any]]) -> dict[str, Any]:
        try:
            return self.session.run("compare", cases=cases, on_mesh=True)
        except JobLost as error:
            # XLA aborts on some programs that it cannot partition. The other checks can still be made.
            if not error.crashed or error.in_converted_code or self.session.settings.mesh == ():
                raise
            answer = self.session.run("compare", cases=cases, on_mesh=False)
            answer["notes"].append(f"not run on the mesh: with the original there, {error}")
            return answer

    def _compare(self, converted: Tree, target: ClassId, file: str, line: int | None) -> _Result:
        place = (file, target.qualname)
        verdict = Verdict(target, line or 1, Status.UNVERIFIED)
        answer: dict[str, Any] = {}
        if line is None:
            why = (
                "the class no longer exists"
                if _parse(converted, file)
                else "this Python cannot import the file"
            )
            verdict = replace(verdict, reason=why)
        elif not (cases := self._cases_of(place)):
            verdict = replace(verdict, reason=self._obstacles.get(place, _NO_CASE))
        else:
            try:
                answer = self._answer([asdict(case) for case in cases])
                verdict = _with_answer(verdict, answer, converted.root)
            except JobLost as error:
                if error.in_converted_code:
                    verdict = replace(verdict, status=Status.FAILED, failure=Failure("run", str(error)))
                else:
                    verdict = replace(verdict, reason=str(error))
        reached = frozenset(map(tuple, answer.get("reached", ())))
        involved = {file, *answer.get("imported", converted.texts)}
        return _Result(verdict, reached, {file: converted.source(file) for file in involved})


def _parse(tree: Tree, file: str) -> ast.Module | None:
    """`None` for a notebook, and for syntax that is newer than the interpreter."""
    with contextlib.suppress(SyntaxError):
        return ast.parse(tree.source(file)) if file.endswith(".py") else None
    return None


def _with_answer(verdict: Verdict, answer: dict[str, Any], root: Path) -> Verdict:
    failure = answer["failure"] and Failure(**answer["failure"])
    status = Status.FAILED if failure else Status.VERIFIED if answer["cases"] else Status.UNVERIFIED
    notes = list(dict.fromkeys(answer["notes"]))
    return replace(
        verdict,
        status=status,
        reason=(notes.pop(0) if notes else _NO_CASE) if status is Status.UNVERIFIED else "",
        failure=failure,
        cases=tuple(answer["cases"]),
        error=answer["error"],
        mesh_runs=tuple(MeshRun(**run) for run in answer["mesh_runs"]),
        notes=tuple(notes),
        ran=frozenset(ClassId(root / file, name) for file, name in answer["ran"]) - {verdict.id},
    )


def _with_coverage(
    verdict: Verdict, file: str, file_arms: Sequence[Arm], results: Sequence[_Result]
) -> Verdict:
    own = {number: arm for number, arm in enumerate(file_arms) if arm.owner == verdict.id.qualname}
    passed = [result for result in results if result.verdict.status is Status.VERIFIED]
    if verdict.status is Status.UNVERIFIED:
        # A base class, or a child whose fields cannot be stored, has no case of its own.
        bodies = {number for number, arm in own.items() if arm.method != "__init__"} or own.keys()
        for result in passed:
            if verdict.id in result.verdict.ran and any(
                (file, number) in result.reached for number in bodies
            ):
                through = result.verdict.id.qualname
                verdict = replace(verdict, status=Status.VERIFIED, through=through, reason="", notes=())
                break
    if verdict.status is not Status.VERIFIED:
        return verdict
    reached = {None, *(number for result in passed for where, number in result.reached if where == file)}
    missed = [arm for number, arm in own.items() if number not in reached and arm.within in reached]
    return replace(verdict, unreached=tuple(Branch(arm.line, arm.description) for arm in missed))
