"""The entry point of `nnx-codemod callers`. Each use takes the highest rung that is certain."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnx_codemod.callers import names
from nnx_codemod.callers.editor import Editors
from nnx_codemod.callers.functional import last_code, write_functional
from nnx_codemod.callers.models import Model
from nnx_codemod.callers.objects import Objects
from nnx_codemod.callers.placement import NewModules
from nnx_codemod.callers.program import ADAPTER, Program, Unfit, is_within, programs
from nnx_codemod.callers.sites import Group, groups
from nnx_codemod.callers.uses import Use, check, find_uses
from nnx_codemod.callers.values import Values
from nnx_codemod.project.index import Index
from nnx_codemod.project.outcomes import ClassId, FileError, Reason
from nnx_codemod.project.sources import ProjectError, Sources


@dataclass(frozen=True)
class UseReport:
    name: str
    path: Path
    line: int
    #: `objects`, `values` (written out), `functional` (values, through the project's helper) or `adapter`.
    rung: str
    reason: Reason | None = None


@dataclass
class Rewrite:
    texts: dict[Path, str] = field(default_factory=dict)
    modules: NewModules = field(default_factory=NewModules)
    uses: list[UseReport] = field(default_factory=list)
    errors: list[FileError] = field(default_factory=list)


def rewrite_callers(
    sources: Sources,
    is_chosen: Callable[[ClassId | None, Path], bool] = lambda model, path: True,
    protection: Callable[[Path], str | None] = lambda path: None,
) -> Rewrite:
    """Computes the rewrite of the uses that `is_chosen` accepts, given their class and file. Writes nothing."""
    index, rewrite = Index(sources), Rewrite()
    for program in programs(index, b"NNXToLinen"):
        uses = [
            use for use in find_uses(program) if is_chosen(_class_id(use.model), program.file(use.call).path)
        ]
        ladder = _Ladder(program, uses, protection)
        ladder.climb(rewrite)
        for use, rung in ladder.rungs.items():
            name = use.model.name if use.model else ast.unparse(use.call.args[0])
            reason = program.reason(ladder.kept[use]) if use in ladder.kept else None
            rewrite.uses.append(UseReport(name, program.file(use.call).path, use.call.lineno, rung, reason))
    rewrite.uses.sort(key=lambda use: (use.path, use.line))
    rewrite.errors = index.errors
    return rewrite


class _Ladder:
    """Writes every use on its rung. If one does not fit, it steps down and all is written afresh."""

    def __init__(self, program: Program, uses: Sequence[Use], protection: Callable[[Path], str | None]):
        self.program, self.protection = program, protection
        self.rungs = dict.fromkeys(uses, "objects")
        self.kept: dict[Use, Unfit] = {}
        self.trying: Sequence[Use] = ()
        for use in uses:
            try:
                check(use)
            except Unfit as unfit:
                self._step_down([use], unfit)

    def _step_down(self, uses: Sequence[Use], unfit: Unfit) -> None:
        for use in uses:
            lower = {"objects": "values", "values": "functional"}.get(self.rungs[use], "adapter")
            self.rungs[use] = lower if self.trying else "adapter"
            if self.rungs[use] == "adapter":
                self.kept[use] = unfit

    def climb(self, rewrite: Rewrite) -> None:
        while True:
            editors, modules = Editors(self.program.index), NewModules(rewrite.modules)
            try:
                self._write(editors, modules)
                break
            except Unfit as unfit:
                self._step_down(self.trying, unfit)
        rewrite.texts |= {file.path: editor.result() for file, editor in editors.items()}
        rewrite.modules = modules

    def _write(self, editors: Editors, modules: NewModules) -> None:
        program = self.program
        active = [use for use, rung in self.rungs.items() if rung != "adapter"]
        if not active:
            return
        family = {m.node: m for use in active for model in use.models for m in model.family}
        sees_names = self._shares_with_linen(active) or names.sees_names(program, family.values())
        keeps_names = (
            sees_names or names.sees_order(program) and not all(map(names.keeps_order, family.values()))
        )
        fixed = {node: names.fixed_names(model) for node, model in family.items()} if keeps_names else {}
        by_table = None in fixed.values()
        renamed = set() if by_table else set(fixed)
        written = groups(program, [use for use in active if self.rungs[use] != "functional"])
        for group in written:
            self.trying = group.uses
            members = {member.node for model in group.models for member in model.family}
            if keeps_names and any(fixed[node] is None for node in members):
                raise Unfit(group.uses[0].call)
            renamed |= members if keeps_names else set()
            group.read()
            if self.rungs[group.uses[0]] == "objects":
                if keeps_names or names.sees_order(program) or len(active) > 1:
                    raise Unfit(group.uses[0].call)
                Objects(group, editors[program.file(group.uses[0].call)]).write()
            else:
                is_bare = (
                    not keeps_names and "functional" not in self.rungs.values() and self._is_bare(written)
                )
                Values(group, editors, is_bare=is_bare).write()
            self._check_files(editors)
        functional = [use for use in active if self.rungs[use] == "functional"]
        for node, model in family.items():
            self.trying = [
                use for use in active if any(node in (m.node for m in root.family) for root in use.models)
            ]
            editor = editors[program.file(node)]
            if node in renamed:
                names.rename_attributes(editor, model, fixed[node] or {})
            elif by_table and (table := names.name_table(editor, model)) and not model.data(names.TABLE):
                editor.below[last_code(model)].append(f"\n{table}")
            if by_table and (norms := model.calls("nnx_runtime.WeightNorm", "nnx_runtime.SpectralNorm")):
                raise Unfit(norms[0], "Linen names this norm's variables after its layer", "weight-names")
            self._check_files(editors)
        self.trying = functional
        write_functional(program, functional, editors, modules, by_table)
        self._check_files(editors)

    def _shares_with_linen(self, active: Sequence[Use]) -> bool:
        """Whether weights may come from code that keeps Linen's names, or go to it: in the project or beyond."""
        program, rewritten = self.program, {use.call.func for use in active}
        names = [name for node, name in program.library_names.items() if node not in rewritten]
        readers = (
            ADAPTER,
            "nnx_runtime.load_linen_variables",
            "nnx_runtime.to_linen_variables",
            "nnx_runtime.checkpoint",
        )
        has_linen = any(
            "flax.linen.Module" in program.library_bases(cls) for cls in program.all(ast.ClassDef)
        )
        has_init = any(not program.target(node) for node in program.mentions("init", ast.Attribute))
        return has_linen or not has_init or any(is_within(name, *readers) for name in names)

    def _is_bare(self, written: Sequence[Group]) -> bool:
        words = [node.value for node in self.program.all(ast.Constant)]
        words += [
            k.arg for c in self.program.all(ast.Call) if self.program.called(c) == "dict" for k in c.keywords
        ]
        return "params" not in words and not any(group.has_statistics for group in written)

    def _check_files(self, editors: Editors) -> None:
        for file, editor in editors.items():
            if editor.has_edits and (cause := self.protection(file.path)):
                raise Unfit(
                    self.trying[0].call,
                    f"{file.path.name} would have to change, but {cause}",
                    "flow-excluded",
                )


def _class_id(model: Model | None) -> ClassId | None:
    file = model and model.program.file(model.node)
    return ClassId(file.path, file.qualname(model.node)) if model and file else None


def classes_named(sources: Sources, name: str) -> set[ClassId]:
    """The classes that `Name`, `package.module.Name` or `file.py:Name` may mean."""
    place, _, dotted = name.rpartition(":")
    is_file = place.endswith((".py", ".ipynb"))
    files = {Path(place).resolve(), (sources.root / place).resolve()}
    ending = f".{dotted}" if is_file or not place else f".{place}.{dotted}"
    found, index = set(), Index(sources)
    for file in index.files(index.paths_mentioning([dotted.rpartition(".")[2] or "class"])):
        module = file.path.parent if file.path.stem == "__init__" else file.path.with_suffix("")
        for qualname in map(file.qualname, file.classes):
            if ".".join([*module.parts, qualname]).endswith(ending) and (
                not is_file or file.path.resolve() in files
            ):
                found.add(ClassId(file.path, qualname))
    if not found:
        raise ProjectError(f"--only {name}: the project has no such class.")
    return found
