"""Uses of a class that the adapter cannot stand in for, so that the class has to stay Linen."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from nnx_codemod.discover.classes import Classes, ModuleClass
from nnx_codemod.discover.flows import Flows, Held
from nnx_codemod.discover.obstacles import interceptors
from nnx_codemod.discover.obstacles.linen_patches import patched_linen
from nnx_codemod.discover.obstacles.linen_subclasses import release_bases
from nnx_codemod.discover.obstacles.open_options import given_open_options
from nnx_codemod.discover.obstacles.own_constructors import unwrappable_holders
from nnx_codemod.discover.obstacles.reflection import Reflection
from nnx_codemod.discover.obstacles.renamed_fields import name_clashes
from nnx_codemod.project.file import File
from nnx_codemod.project.index import Definition, External
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.outcomes import Reason
from nnx_codemod.project.problems import quoted, reason

_CONFIGURATION_SUFFIXES = (".gin", ".yaml", ".yml", ".toml")
_LARGEST_CONFIGURATION = 1 << 20

Found = Iterator[tuple[ModuleClass, Reason]]


def unsafe_uses(flows: Flows) -> dict[ModuleClass, Reason]:
    classes = flows.classes
    release_bases(classes)
    reflection = Reflection(classes)
    classes.look_ups, classes.listings = reflection.look_ups, reflection.listings
    found: dict[ModuleClass, Reason] = {}
    for cls, why in (
        *_patched(classes),
        *patched_linen(classes),
        *_named_in_text(classes),
        *_intercepted(flows),
        *_parents_of_name_scopes(flows),
        *reflection.held_back.items(),
        *unwrappable_holders(flows),
        *given_open_options(flows),
        *name_clashes(flows),
    ):
        found.setdefault(cls, why)
    return found


def _parents_of_name_scopes(flows: Flows) -> Found:
    """Linen attaches a `compact_name_scope` to the compact method that builds its class."""
    classes = flows.classes
    scoped = {
        c
        for c in classes.linen
        if any(
            "flax.linen.compact_name_scope" in b.decorators(m)
            for b in c.lineage
            for m in b.own_methods.values()
        )
    }
    for cls in classes.linen if scoped else ():
        for node in descendants(cls.node):
            if (
                isinstance(node, ast.Name | ast.Attribute)
                and (child := classes.of(node, cls.file)) in scoped
                and child
            ):
                yield cls, reason(
                    "linen-transform",
                    f"its child `{child.name}` uses `nn.compact_name_scope`",
                    node,
                    cls.file,
                )


def _patched(classes: Classes) -> Found:
    for file in classes.files.values():
        for name in classes.names & file.mentions.keys():
            for node in file.mentions[name]:
                attribute = file.parent(node)
                if isinstance(attribute, ast.Call) and attribute.args[:1] == [node]:
                    is_patch = ast.unparse(attribute.func).endswith(
                        ("setattr", "patch.object", "patch.multiple")
                    )
                    if is_patch and (cls := classes.of(node, file)):
                        yield cls, reason(
                            "changed-from-outside", f"{quoted(attribute.func)} patches it", node, file
                        )
                if not isinstance(attribute, ast.Attribute) or (cls := classes.of(node, file)) is None:
                    continue
                user, found = file.parent(attribute), cls.method(attribute.attr)
                owner = next((n for n in file.ancestors(node) if isinstance(n, ast.ClassDef)), None)
                is_method = found is not None and not {"staticmethod", "classmethod"} & set(
                    found[1].decorators(found[0])
                )
                is_plain = found is not None and found[1].reads_only_fields(found[0])
                is_borrowed = (
                    is_method
                    and not (is_plain and isinstance(user, ast.Call))
                    and owner
                    and cls not in classes.get(owner, file).mro
                    and user not in classes.get(owner, file).lenders
                    and (
                        isinstance(user, ast.Assign)
                        and file.parent(user) is owner
                        or isinstance(user, ast.Call)
                        and user.func is attribute
                    )
                )
                if is_borrowed or not (isinstance(attribute.ctx, ast.Load) or attribute.attr == "__doc__"):
                    verb = "is borrowed by another class" if is_borrowed else "is assigned from outside"
                    yield cls, reason("changed-from-outside", f"{quoted(attribute)} {verb}", node, file)


def _named_in_text(classes: Classes) -> Found:
    """A library that builds a class from its name would give it neither sizes nor `rngs`."""
    by_name: dict[str, list[ModuleClass]] = {}
    for cls in classes.linen:
        by_name.setdefault(cls.name, []).append(cls)
    texts = (
        [(path, text) for path, text in _configuration_files(classes.index.sources.root)] if by_name else []
    )
    for path, text in [*texts, *((file.path, file.text) for file in classes.files.values())]:
        pattern = (
            r"(@[\w./]*?|[\w.]+[.:])(\w+)\b(?!\.)"
            if path.name.endswith(_CONFIGURATION_SUFFIXES)
            else r"""["']([\w.]+[.:]|[^"'\n]*= *@[\w./]*?)(\w+)(?:\(\))?["']"""
        )
        for match in re.finditer(pattern, text):
            qualifier = re.findall(r"\w+", match[1])[-1:]
            for cls in by_name.get(match[2], []):
                is_gin = "@" in match[1] and bool(cls.node.decorator_list)
                if is_gin or (
                    "@" not in match[1]
                    and qualifier
                    and qualifier[0] in (cls.file.path.stem, cls.file.path.parent.name)
                ):
                    line = text.count("\n", 0, match.start()) + 1
                    yield cls, Reason(
                        path, line, "named-in-configuration", f"{path.name} has it built by name"
                    )


def _configuration_files(root: Path) -> Iterator[tuple[Path, str]]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in ("node_modules", "site-packages"))
        for path in (Path(folder, name) for name in sorted(names) if name.endswith(_CONFIGURATION_SUFFIXES)):
            try:
                if path.is_file() and path.stat().st_size < _LARGEST_CONFIGURATION:
                    yield path, path.read_text(encoding="utf-8", errors="replace")
            except OSError:
                continue


def _intercepted(flows: Flows) -> Found:
    """An interceptor sees every Linen layer that runs under it, and would no longer see a converted one."""
    classes, index = flows.classes, flows.index
    names, pending = {"intercept_methods"}, ["intercept_methods"]
    blocks: list[tuple[ast.With, File]] = []
    while pending:
        name = pending.pop()
        for file in index.files(index.paths_with(name.encode())):
            for node in file.mentions.get(name, ()):
                holders = list(file.ancestors(node))
                block = next(
                    (outer for item, outer in zip(holders, holders[1:]) if isinstance(item, ast.withitem)),
                    None,
                )
                definition = next(
                    (h for h in reversed(holders) if isinstance(h, ast.ClassDef | ast.FunctionDef)), None
                )
                if isinstance(block, ast.With) and not any(
                    isinstance(part, ast.Yield) for part in descendants(block)
                ):
                    blocks.append((block, file))
                elif definition and definition.name not in names and index.resolve(node, file):
                    is_module = (
                        isinstance(definition, ast.ClassDef) and classes.get(definition, file).framework
                    )
                    names |= set() if is_module else {definition.name}
                    pending += [] if is_module else [definition.name]
    selected = interceptors.selection(flows) if blocks else None
    for block, file in blocks:
        why = reason(
            "changed-from-outside", f"it may run under the interceptor of {file.path.name}", block, file
        )
        reached = _modules_run_by(flows, block.body, file)
        owners = [cls for cls in classes.linen if cls.node in file.ancestors(block)]
        for cls in classes.linen if reached is None else reached:
            if selected is None or selected.classes.intersection(cls.mro):
                yield cls, why
            else:
                classes.watched_layers[cls] |= selected.layers
        yield from (
            (cls, reason("changed-from-outside", "it installs an interceptor", block, file)) for cls in owners
        )


def _modules_run_by(flows: Flows, body: list[ast.stmt], file: File) -> set[ModuleClass] | None:
    """The classes that some code may run, children included; `None` if it may be any."""
    classes, reached = flows.classes, set()
    pending: list[tuple[ast.AST, File, bool]] = [(statement, file, True) for statement in body]
    seen: set[ast.AST] = set()
    for root, where, is_outer in pending:
        for node in descendants(root):
            held: frozenset[Held] = frozenset()
            if isinstance(node, ast.Call) and not isinstance(flows.index.resolve(node.func, where), External):
                is_apply = isinstance(node.func, ast.Attribute) and node.func.attr in (
                    "apply",
                    "init",
                    "init_with_output",
                )
                callee = node.func.value if is_apply and isinstance(node.func, ast.Attribute) else node.func
                held = flows.of(callee, where)
                is_field = (
                    ast.unparse(callee).startswith("self.")
                    and ast.unparse(callee).count(".") == 1
                    and not flows.is_method(callee, where)
                )
                if (
                    is_outer
                    and (is_apply or is_field)
                    and not any(h.kind in ("instance", "class") for h in held)
                ):
                    return None
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(
                target := flows.index.resolve(node, where), Definition
            ):
                held = frozenset([Held("function", node=target.node, file=target.file)])
            for each in held:
                if each.node and each.file and each.node not in seen:
                    seen.add(each.node)
                    pending.append((each.node, each.file, False))
                    if (
                        isinstance(each.node, ast.ClassDef)
                        and (cls := classes.get(each.node, each.file)).framework == "linen"
                    ):
                        reached.add(cls)
    return reached
