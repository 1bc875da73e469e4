"""Classes with a constructor of their own. `LinenToNNX` copies a module from its fields, so it cannot hold one."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from nnx_codemod.discover.classes import Classes, ModuleClass
from nnx_codemod.discover.flows import Flows
from nnx_codemod.discover.travel import RESULT, Spot, Travel
from nnx_codemod.project.index import Definition
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.outcomes import Reason
from nnx_codemod.project.problems import reason

_CONSTRUCTOR = re.compile(rb"(?m)^class \w+\(.*Module\b.*\n(?:(?:[ \t#].*)?\r?\n)*?[ \t]+def __(init|new)__")


def unwrappable_holders(flows: Flows) -> Iterator[tuple[ModuleClass, Reason]]:
    """The classes that may build or be given such a module, and the bases that it extends."""
    classes, travel = flows.classes, Travel(flows.classes)
    for odd in dict.fromkeys([*classes.linen, *_imported_classes(classes)]):
        if (constructor := odd.own_constructor) is None:
            continue
        what = f"`{odd.name}`, which has its own `{constructor}`"
        for base in odd.lineage[1:]:
            if not base.own_constructor:
                yield base, reason("family", f"it shares code with {what}", odd.node, odd.file)
        for spot in travel.spots(_sources(odd, travel)):
            for cls in travel.users(spot.node, spot.file):
                if not cls.own_constructor:
                    message = f"it may hold {what} and cannot be wrapped"
                    yield cls, reason("wrapped-holder", message, spot.node, spot.file)


def _imported_classes(classes: Classes) -> Iterator[ModuleClass]:
    """Linen classes with a constructor's text near them, in files that are not being converted."""
    index = classes.index
    for path in index.paths_with(b"linen"):
        if path not in classes.files and _CONSTRUCTOR.search(index.sources.raw(path)):
            is_used = not classes.files.keys().isdisjoint(index.importers([path.stem, path.parent.name]))
            for file in index.files([path] if is_used else []):
                found = (classes.get(node, file) for node in file.classes)
                yield from (cls for cls in found if cls.framework == "linen")


def _sources(odd: ModuleClass, travel: Travel) -> Iterator[Spot]:
    """Its name, the look-ups that may find it, and the arguments of a decorator that may register it."""
    yield from travel.uses_of(odd.node, odd.file, RESULT)
    for (node, file), found in travel.classes.look_ups.items():
        if odd in found:
            yield Spot(node, file, RESULT)
    for decorator in odd.node.decorator_list:
        target = odd.index.resolve(getattr(decorator, "func", decorator), odd.file)
        if isinstance(target, Definition):
            for function in descendants(target.node):
                if isinstance(function, ast.FunctionDef) and function.args.args:
                    uses = target.file.scope_in(function).uses(function.args.args[0].arg)
                    yield from (Spot(use, target.file, RESULT) for use in uses)
