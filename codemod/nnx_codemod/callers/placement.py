"""Where a new module goes, and how each file that needs it imports it."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterable
from pathlib import Path

import libcst as cst

from nnx_codemod.callers.editor import Editor
from nnx_codemod.callers.program import Program, imported_modules
from nnx_codemod.project.file import File


class NewModules(dict[Path, str]):
    """The text of each file that is to be created."""

    def provide(
        self, program: Program, editors: Iterable[Editor], stem: str, code: cst.Module
    ) -> dict[Editor, str]:
        """Writes `code` once for all the files that can reach one copy. Returns the module's name for each."""
        by_root: dict[Path | None, list[Editor]] = {}
        for editor in editors:
            by_root.setdefault(_import_root(program, editor.file), []).append(editor)
        names = {}
        for root, group in by_root.items():
            text = _styled(code, group[0])
            for editor in group:
                if root is None:
                    names[editor] = "." + self._create(editor.file.path.parent, stem, text)
                else:
                    # Inside a package, so that it is installed along with it.
                    top = min(
                        (member.file.path.relative_to(root).parts[:-1][:1] for member in group),
                        key=lambda p: (len(p), p),
                    )
                    names[editor] = ".".join((*top, self._create(root.joinpath(*top), stem, text)))
        return names

    def _create(self, folder: Path, stem: str, text: str) -> str:
        while True:
            path = folder / f"{stem}.py"
            if path.is_file() and path.read_bytes() == text.encode():
                return stem
            is_free = (
                not path.exists() and not (folder / stem).exists() and stem not in sys.stdlib_module_names
            )
            if is_free and self.setdefault(path, text) == text:
                return stem
            stem += "_"


def _styled(code: cst.Module, editor: Editor) -> str:
    import black

    mode = black.Mode({black.TargetVersion.PY311}, line_length=max(editor.edits.style.line_length, 100))
    formatted = cst.parse_module(black.format_str(code.code, mode=mode))
    return formatted.with_changes(default_indent=editor.edits.style.unit).code


def _import_root(program: Program, file: File) -> Path | None:
    """A folder that is on the search path whenever the file runs. `None` where only a relative import is sure."""
    index = program.index

    def roots(importer: File, of: File | None = None) -> list[Path]:
        found = [
            module.path.parents[name.count(".")]
            for statement, name, module in imported_modules(index, importer)
            if not getattr(statement, "level", 0) and (of is None or index.module_file(module) is of)
        ]
        return [root for root in found if root in file.path.parents]

    if own := roots(file):
        return own[0]
    is_script = (
        file.path.suffix != ".py"
        or any(isinstance(n, ast.Name) for n in file.mentions.get("__name__", ()))
        and "__main__" in file.text
    )
    is_relative = any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(file.tree))
    if is_script and not is_relative:
        return file.path.parent
    theirs = [root for other in program.files for root in roots(other, file)]
    if theirs and not is_relative:
        return theirs[0]
    return None if is_relative or (file.path.parent / "__init__.py").exists() else file.path.parent
