"""Everything that is being written into one file."""

from __future__ import annotations

import ast
from collections.abc import Container, Mapping

from nnx_codemod.design.edits.edits import Edits
from nnx_codemod.design.edits.helpers import Helpers
from nnx_codemod.design.edits.imports import Imports
from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.interpret.trace.summary import OutputSize
from nnx_codemod.project.file import File
from nnx_codemod.project.index import External, Index, Package
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.project.style import FileStyle
from nnx_codemod.symbolic.symbols import Global


class FileOutput:
    def __init__(self, file: File, outputs: Outputs):
        self.file, self.index, self.is_nnx = file, outputs.index, outputs.is_nnx
        self.style = FileStyle(file, self.index.sources.style(file.path))
        self.edits = Edits(file, self.style)
        self.imports = Imports(self.index, self.edits)
        self.helpers = Helpers(self.edits, self.imports)
        #: The classes for whose sake the file changes, each with a line that does.
        self.causes: dict[ModuleClass, int] = {}
        self._size_attributes = outputs.size_attributes

    def attribute_for(self, size: OutputSize) -> str:
        """The attribute in which a class keeps one of its output sizes; empty if no parent reads it."""
        return size.attribute or self._size_attributes.get(size, "")

    @property
    def adapter(self) -> str:
        return self.imports.spell("nnx_runtime.NNXToLinen")

    def spell(self, dotted: str, user: ast.stmt) -> str:
        return self.helpers.spell(dotted, user) if dotted.startswith("<") else self.imports.spell(dotted)

    def spell_global(self, name: Global, user: ast.stmt) -> str:
        """A name from any file, as this one can write it."""
        if name.file is self.file:
            return name.name
        index, scope = self.index, self.file.scope_of(user)
        target = index.resolve_name(name.name, name.file.scope)
        if target is not None and index.resolve_name(name.name, scope) == target:
            return name.name
        if isinstance(target, External) and not name.is_built_in:
            module, _, last = target.name.rpartition(".")
            return self.imports.existing(target.name) or self.imports.add(module or None, last, name.name)
        for local, bindings in self.file.scope.bindings.items():
            if isinstance(bindings[0].node, ast.alias) and isinstance(
                found := index.resolve_name(local, scope), Package
            ):
                if target is not None and index.member(found, name.name) == target:
                    return f"{local}.{name.name}"
        if name.name not in name.file.scope.bindings:
            raise Unsupported(
                "unusual-code", f"`{name.name}` of {name.file.path.name} cannot be imported", user, self.file
            )
        return self.imports.add(index.import_path(name.file, self.file), name.name, name.name)


class Outputs(dict[File, FileOutput]):
    def __init__(
        self, index: Index, converted: Container[ModuleClass], size_attributes: Mapping[OutputSize, str]
    ):
        self.index, self.size_attributes = index, size_attributes
        self._converted = converted

    def is_nnx(self, cls: ModuleClass) -> bool:
        return cls in self._converted or cls.framework == "nnx"

    def __missing__(self, file: File) -> FileOutput:
        self[file] = FileOutput(file, self)
        return self[file]
