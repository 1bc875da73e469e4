"""Slots for the `LinenToNNX` children that `lazy_init` has not reached: they are whatever the checkpoint has there."""

from __future__ import annotations

from collections.abc import Iterator

from nnx_runtime.checkpoint.mirrors import find_roots, in_optimizer, linen_schemas
from nnx_runtime.checkpoint.model import PARAMS, Model, Slot
from nnx_runtime.checkpoint.tree import BOX, Names, Style, Tree, starts_with, values
from nnx_runtime.paths import WRAPPED_VARIABLES


def from_linen_tree(model: Model, tree: Tree, style: Style) -> Model:
    if not model.wrappers:
        return model
    shapes = {path: leaf.shape for path, leaf in values(_without_boxes(tree)).items()}
    known = {(slot.collection, style.spell(slot.linen)) for slot in model.slots}
    wrappers = sorted(model.wrappers, key=lambda wrapper: -len(wrapper.linen))
    slots = []
    for root, collection in _collection_roots(model, tree, style).items():
        for path in (path for path in shapes if starts_with(path, root)):
            within = path[len(root) :]
            if any((collection, within[:depth]) in known for depth in range(1, len(within) + 1)):
                continue
            for wrapper in wrappers:
                prefix = style.spell(wrapper.linen)
                if starts_with(within, prefix) and within != prefix:
                    slots.append(_slot(wrapper, collection, within[len(prefix) :], shapes[path]))
                    break
    return model.plus(dict.fromkeys(slots))


def from_nnx_tree(model: Model, tree: Tree, style: Style) -> Model:
    if not model.wrappers:
        return model
    prefixes = {(*style.spell(wrapper.nnx), WRAPPED_VARIABLES): wrapper for wrapper in model.wrappers}
    slots = []
    for path, leaf in values(_without_boxes(tree)).items():
        if WRAPPED_VARIABLES not in path[:-2]:
            continue
        end = path.index(WRAPPED_VARIABLES) + 1
        start = next((start for start in range(end) if path[start:end] in prefixes), None)
        if start is not None and not in_optimizer(path[:start]):
            slots.append(_slot(prefixes[path[start:end]], path[end], path[end + 1 :], leaf.shape))
    return model.plus(dict.fromkeys(slots))


def _without_boxes(tree: Tree) -> Tree:
    """A `value` with something beside it is a variable of that name."""
    crowded = {path[:depth] for path in tree for depth, key in enumerate(path) if key != BOX}
    return {
        path[:-1] if path[-1:] == (BOX,) and path[:-1] not in crowded else path: x for path, x in tree.items()
    }


def _slot(wrapper: Slot, collection: str, rest: Names, shape: tuple[int, ...]) -> Slot:
    nnx = (*wrapper.nnx, WRAPPED_VARIABLES, collection, *rest)
    return Slot(collection, (*wrapper.linen, *rest), nnx, {(): shape})


def _collection_roots(model: Model, tree: Tree, style: Style) -> dict[Names, str]:
    """Where the weights lie, rather than copies of them."""
    paths = list(values(tree))
    found = find_roots(tree, linen_schemas(model, style))
    candidates = [root for root, collection in found.items() if collection == PARAMS]
    candidates = candidates or list(dict.fromkeys(_before_wrappers(model, paths, style)))
    candidates = [root for root in candidates if not in_optimizer(root)] or [()]
    params = min(candidates, key=lambda root: (root[-1:] != (PARAMS,), len(root), root))
    roots = {params: PARAMS}
    weights = {path[len(params) :] for path in paths if starts_with(path, params)}
    others = [path for path in paths if not starts_with(path, params)]
    copies = {path[: len(params)] for path in others if path[len(params) :] in weights}
    copies |= {path[: len(params) + 1] for path in others if path[len(params) + 1 :] in weights}
    for path in others:
        for depth, name in enumerate(path[:-1], 1):
            if in_optimizer(path[:depth]):
                break
            beside = params[-1:] == (PARAMS,) and path[: depth - 1] == params[:-1]
            is_custom = beside and path[:depth] not in copies and name not in model.without
            if name in model.collections - {PARAMS} or (
                is_custom and _reaches_wrapper(model, path[depth:], style)
            ):
                roots[path[:depth]] = name
                break
    return roots


def _reaches_wrapper(model: Model, path: Names, style: Style) -> bool:
    return any(starts_with(path, style.spell(wrapper.linen)) for wrapper in model.wrappers)


def _before_wrappers(model: Model, paths: list[Names], style: Style) -> Iterator[Names]:
    for path in paths:
        for start in range(len(path)):
            if _reaches_wrapper(model, path[start:], style):
                yield path[:start]
