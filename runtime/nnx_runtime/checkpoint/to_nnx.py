"""Rename a Linen checkpoint's entries to what `nnx.state` gives for the model and its optimizer."""

from __future__ import annotations

from nnx_runtime.checkpoint import wrapped
from nnx_runtime.checkpoint.checks import check_mirrors
from nnx_runtime.checkpoint.conversion import Conversion, children, moved
from nnx_runtime.checkpoint.mirrors import Mirror, in_optimizer, linen_schemas, survey
from nnx_runtime.checkpoint.model import MODEL, OPTIMIZER, PARAMS, STEP, Model, Slot
from nnx_runtime.checkpoint.optimizer import OPT_STATE, check_optimizer, nnx_placeholders, state_root
from nnx_runtime.checkpoint.tree import BOX, KeyPath, Leaf, Stored, Style, Tree, names, prefixes


def to_nnx(model: Model, tree: Tree, style: Style) -> Conversion:
    model = wrapped.from_linen_tree(model, tree, style)
    mirrors, rest = survey(tree, linen_schemas(model, style))
    notes = check_mirrors(model, mirrors)
    rest = {path: leaf for path, leaf in rest.items() if not model.without.intersection(path)}
    roots, moves = _arrange(mirrors, rest, style)
    box = (BOX,) if style.boxed else ()
    present = {slot for mirror in mirrors for slot in mirror.slots}
    entries: list[tuple[KeyPath, Leaf]] = []
    kept = []

    for mirror in mirrors:
        root = _optimizer_keys(moved(roots[mirror], moves))
        entries += [
            ((*root, *style.spell(s.nnx), *box, *inner), x) for s, inner, x in mirror.matches.values()
        ]
        if style.boxed and mirror.in_optimizer and model.optimizer is None:
            entries += [((*root, *slot.nnx, BOX), style.placeholder) for slot in _masked(mirror, present)]
    for path, leaf in rest.items():
        new = moved(path, moves)
        if state_root(new) or new[-2:] == (OPTIMIZER, STEP) and new != path:
            if isinstance(leaf, Stored):
                entries.append(((*_optimizer_keys(new), *box), leaf))
        elif isinstance(leaf, Stored):
            entries.append((new, leaf))
            kept.append(path)
        elif not _is_empty_collection(model, path, roots):
            entries.append((new, leaf))
    if style.boxed and model.optimizer is not None:
        states = {state for path in tree if (state := state_root(moved(path, moves)))}
        entries += [(r + p, style.placeholder) for r in states for p in nnx_placeholders(model.optimizer)]

    conversion = Conversion.of(entries, roots, notes, kept)
    check_optimizer(model, conversion.tree, style, {slot.nnx for slot in present})
    return conversion


def _arrange(
    mirrors: list[Mirror], rest: Tree, style: Style
) -> tuple[dict[Mirror, KeyPath], dict[KeyPath, KeyPath]]:
    """Where each mirror goes, and which fields go into the optimizer."""
    roots = {mirror: mirror.root for mirror in mirrors}
    moves: dict[KeyPath, KeyPath] = {}
    stored = [path for path, leaf in rest.items() if isinstance(leaf, Stored)]

    def is_collection(mirror: Mirror) -> bool:
        root = roots[mirror]
        return len(root) > style.itemised and root[-1] in (mirror.collection, PARAMS)

    # Twice, because the `params` of a train state may itself be a dict of collections.
    for _ in range(2):
        for parent in dict.fromkeys(roots[mirror][:-1] for mirror in mirrors if is_collection(mirror)):
            group = [m for m in mirrors if is_collection(m) and roots[m][:-1] == parent]
            fields = children(parent, [*stored, *(roots[m] for m in mirrors if m not in group)])
            if not fields:
                roots |= dict.fromkeys(group, parent)
            elif MODEL not in fields and not in_optimizer(names(parent)):
                if not any(mirror.collection == PARAMS for mirror in group):
                    continue
                roots |= dict.fromkeys(group, (*parent, MODEL))
                if OPT_STATE in fields | children(parent, rest) and OPTIMIZER not in fields:
                    moves |= {(*parent, name): (*parent, OPTIMIZER, name) for name in (OPT_STATE, STEP)}
    return roots, moves


def _optimizer_keys(path: KeyPath) -> KeyPath:
    """In a state, the tuples of a chain have become dicts."""
    root = state_root(path)
    return path if root is None else root + names(path[len(root) :])


def _masked(mirror: Mirror, present: set[Slot]) -> list[Slot]:
    """The weights for which Optax left a placeholder, or whose whole layer it replaced by one."""
    holes = {names(path[len(mirror.root) :]) for path in mirror.empty}
    lacking = present - mirror.slots
    return [
        slot
        for path, slot in mirror.schema.items()
        if slot in lacking and holes.intersection(prefixes((*path, BOX)))
    ]


def _is_empty_collection(model: Model, path: KeyPath, roots: dict[Mirror, KeyPath]) -> bool:
    """An empty `batch_stats`, or `params_axes`, whose names are not saved."""
    return any(
        path[: len(root)] == root or (root[-1] == MODEL and _names_collection(model, path[len(root) - 1 :]))
        for mirror, root in roots.items()
        if root != mirror.root and path[: max(len(root) - 1, 0)] == root[:-1]
    )


def _names_collection(model: Model, path: KeyPath) -> bool:
    return bool(path) and str(path[0]).removesuffix("_axes") in model.collections
