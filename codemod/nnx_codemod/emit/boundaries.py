"""Puts the adapter wherever code that stays as it is uses a converted class."""

from __future__ import annotations

import ast
import re

from nnx_codemod.analysis.classes import Classes, ModuleClass
from nnx_codemod.analysis.summary import Summary
from nnx_codemod.emit.output import FileOutput, Outputs
from nnx_codemod.emit.unwrapping import unwrap
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Package

_LOOK_UPS = re.compile(rb"getattr\(|globals\(\)|vars\(|__dict__\[")


def write_boundaries(classes: Classes, summaries: dict[ModuleClass, Summary], outputs: Outputs) -> None:
    converted = set(summaries)
    nodes, names = {cls.node for cls in converted}, {cls.name for cls in converted}
    for file in list(classes.files.values()):
        for name in classes.names & file.mentions.keys():
            for node in file.mentions[name]:
                if isinstance(node.ctx, ast.Load) and not _is_annotation(node, file):
                    cls = classes.of(node, file)
                    if cls in converted and cls is not None:
                        if not unwrap(node, summaries[cls], outputs[file]):
                            _adapt(node, cls, outputs[file], nodes)
                    elif name in names and _is_from_unknown_module(node, file, classes):
                        _wrap(node, outputs[file])
    for file in _files_with_look_ups(classes, converted):
        for look_up in _look_ups(file, classes, converted):
            _wrap(look_up, outputs[file])


def _is_annotation(node: ast.AST, file: File) -> bool:
    for parent in file.ancestors(node):
        if node is getattr(parent, "annotation", None) or node is getattr(parent, "returns", None):
            return True
        if isinstance(parent, ast.stmt | ast.Call):
            return False
        node = parent
    return False


def _wrap(node: ast.expr, output: FileOutput) -> None:
    parent = output.file.parent(node)
    if not (
        isinstance(parent, ast.Call)
        and parent.args[:1] == [node]
        and output.index.external_name(parent.func, output.file).startswith("nnx_runtime.NNXToLinen")
    ):
        output.edits.replace(node, lambda: f"{output.adapter}.of({output.edits.text_of(node)})")


def _adapt(node: ast.expr, cls: ModuleClass, output: FileOutput, converted: set[ast.ClassDef]) -> None:
    file = output.file
    parent = file.parent(node)
    user = file.parent(parent) if isinstance(parent, ast.Tuple | ast.Subscript) else parent
    is_inside = any(outer in converted for outer in file.ancestors(node))
    if isinstance(user, ast.ClassDef) and user in converted:
        return
    if (
        isinstance(user, ast.Call)
        and ast.unparse(user.func) in ("isinstance", "super")
        and is_inside
        and user.func is not node
    ):
        return
    if (
        isinstance(parent, ast.Assign)
        and file.scope_of(node).parent is None
        and isinstance(parent.targets[0], ast.Name)
    ):
        if len(parent.targets) == 1 and output.index.resolve_name(
            parent.targets[0].id, file.scope
        ) == output.index.resolve(node, file):
            return  # an alias, whose uses are adapted like the class's
    if isinstance(parent, ast.Attribute) and _works_on_the_class(parent, cls, file, is_inside):
        return
    if (
        isinstance(parent, ast.Call)
        and parent.func is node
        and not any(isinstance(a, ast.GeneratorExp) for a in parent.args)
    ):
        _adapt_call(parent, output)
    else:
        _wrap(node, output)


def _works_on_the_class(attribute: ast.Attribute, cls: ModuleClass, file: File, is_inside: bool) -> bool:
    if attribute.attr in ("__name__", "__doc__", "__qualname__") or cls.constant(attribute.attr):
        return True
    if (found := cls.method(attribute.attr)) is None:
        return False
    decorators, user = found[1].decorators(found[0]), file.parent(attribute)
    is_selector = isinstance(user, ast.keyword) and user.arg == "method"
    is_borrowed = (
        isinstance(user, ast.Call) and user.func is attribute and found[1].reads_only_fields(found[0])
    )
    return (
        is_borrowed
        or "staticmethod" in decorators
        or ("classmethod" not in decorators and (is_selector or is_inside))
    )


def _adapt_call(call: ast.Call, output: FileOutput) -> None:
    file = output.file
    start, end = file.span(call)[0], file.text.index("(", file.span(call.func)[1]) + 1
    name = file.source(call.func)
    arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
    separator = ", " if arguments else ""
    if arguments and (first := min(arguments, key=file.span)).lineno > call.lineno:
        line = file.lines[first.lineno - 1]
        name, separator = f"\n{line[: len(line) - len(line.lstrip())]}{name}", ","
    output.edits.replace_span(start, end, lambda: f"{output.adapter}({name}{separator}")
    output.edits.touch(call)


def _is_from_unknown_module(node: ast.expr, file: File, classes: Classes) -> bool:
    """`module.Model`, where `module` was imported by a computed name."""
    if not isinstance(node, ast.Attribute) or classes.index.resolve(node, file) is not None:
        return False
    root = node.value
    return not (isinstance(root, ast.Name) and root.id in ("self", "cls")) and _uses_jax(file.text.encode())


def _uses_jax(raw: bytes) -> bool:
    """Whether a file can import the runtime without needing anything new."""
    return bool(re.search(rb"(?m)^(import|from) (jax|flax|optax)\b", raw))


def _files_with_look_ups(classes: Classes, converted: set[ModuleClass]) -> list[File]:
    index = classes.index
    exporters = [
        file.path
        for file in classes.files.values()
        if any(name in file.scope.bindings for name in {cls.name for cls in converted})
    ]
    stems = (
        {(path.parent.name if path.stem == "__init__" else path.stem).encode() for path in exporters}
        if converted
        else set()
    )
    paths = set(exporters)
    for path in index.paths_with(b"getattr(") if stems else ():
        raw = index.sources.raw(path)
        owners = {name.rpartition(b".")[2] for name in re.findall(rb"getattr\(\s*([\w.]+)", raw)}
        aliases = {
            alias
            for stem in stems
            if stem + b" as " in raw
            for alias in re.findall(re.escape(stem) + rb" as (\w+)", raw)
        }
        if owners & (stems | aliases) or (b"import_module" in raw and _uses_jax(raw)):
            paths.add(path)
    return index.files(path for path in sorted(paths) if _LOOK_UPS.search(index.sources.raw(path)))


def _look_ups(file: File, classes: Classes, converted: set[ModuleClass]) -> list[ast.expr]:
    """Expressions like `getattr(models, name)`, which may give a converted class."""
    index = classes.index
    found: list[ast.expr] = []

    def exports(package: object) -> bool:
        module = index.module_file(package) if isinstance(package, Package) else None
        return module is not None and _binds_any(module, converted, classes)

    for call in file.calls:
        function, parent = ast.unparse(call.func) if isinstance(call.func, ast.Name) else "", file.parent(
            call
        )
        if (
            any(getattr(outer, "name", "") == "__getattr__" for outer in file.ancestors(call))
            if function
            else True
        ):
            continue
        if function == "getattr" and len(call.args) > 1 and not isinstance(call.args[1], ast.Constant):
            owner = call.args[0]
            source = ast.unparse(getattr(index.resolve(owner, file), "value", None) or owner)
            is_computed = ("import_module(" in source or "sys.modules[" in source) and _uses_jax(
                file.text.encode()
            )
            found += [call] if is_computed or exports(index.resolve(owner, file)) else []
        elif function == "getattr" and len(call.args) > 1:
            target = index.member(index.resolve(call.args[0], file), str(getattr(call.args[1], "value", "")))
            found += [call] if any(getattr(target, "node", None) is cls.node for cls in converted) else []
        elif (
            function in ("globals", "vars")
            and isinstance(parent, ast.Subscript)
            and isinstance(parent.ctx, ast.Load)
        ):
            is_ours = (
                exports(index.resolve(call.args[0], file))
                if call.args
                else _binds_any(file, converted, classes)
            )
            found += [parent] if is_ours else []
    return found


def _binds_any(file: File, converted: set[ModuleClass], classes: Classes) -> bool:
    names = (
        classes.names & file.scope.bindings.keys()
        if "*" not in file.scope.bindings
        else {cls.name for cls in converted}
    )
    nodes = {cls.node for cls in converted}
    return any(getattr(classes.index.resolve_name(name, file.scope), "node", None) in nodes for name in names)
