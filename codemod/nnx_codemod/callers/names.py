"""Whether a program can tell its weights' names, and how its classes then keep Linen's."""

from __future__ import annotations

import ast
import itertools
import string
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from keyword import iskeyword

from nnx_codemod.callers.editor import Editor
from nnx_codemod.callers.flow import Flow
from nnx_codemod.callers.models import Model
from nnx_codemod.callers.program import Program, Unfit, is_read, is_within

TABLE = "weight_names"
#: Parts of the names of library functions that store trees, and of those that see their paths.
_STORING = "serializ checkpoints orbax clu.checkpoint pickle dill joblib safetensors h5py msgpack numpy.save numpy.load".split()
_BY_PATH = "traverse_util with_path keystr flatten_dict".split()
_WEIGHTS = frozenset("params param variables weights grads gradients updates stats".split())
_KEEP_STRUCTURE = "map tree_map device_get device_put freeze unfreeze FrozenDict replicate unreplicate copy deepcopy".split()
_KEEP_STRUCTURE += (
    "apply_updates incremental_update pmean stop_gradient get_partition_spec get_sharding unbox".split()
)
_ORDERED = "leaves flatten tree_leaves tree_flatten".split()
_BLIND = ("jax", "optax", "flax", "functools", "chex", "numpy", "len", "isinstance", "float")


def saves_weights(program: Program) -> bool:
    return any(part in name for name in program.library_names.values() for part in _STORING)


def sees_names(program: Program, models: Iterable[Model]) -> bool:
    """Errs towards yes, which only costs looks."""
    stems = {stem for model in models for stem in _stems(model)}
    texts = [
        n.value
        for n in program.all(ast.Constant)
        if isinstance(n.value, str) and _is_training_code(program, n)
    ]
    return (
        saves_weights(program)
        or any(part in name for name in program.library_names.values() for part in _BY_PATH)
        or any(stem in text for text in texts for stem in stems)
        or bool(program.mentions(TABLE, ast.Name))
        or any(_shows_names(program, end) for end in weight_flow(program).ends)
    )


def sees_order(program: Program) -> bool:
    """JAX flattens a dict in the order of its keys."""
    for end in weight_flow(program).ends:
        call = program.parent(end)
        if program.called(call).rpartition(".")[2] in _ORDERED:
            outer = [program.called(n) for n in program.file(end).ancestors(call) if isinstance(n, ast.Call)]  # type: ignore[arg-type]
            is_indexed = isinstance(program.parent(call), ast.Subscript) or "zip" in outer  # type: ignore[arg-type]
            if is_indexed or not any(
                name.rpartition(".")[2] in ("sum", "max", "min", "all", "any", "len") for name in outer
            ):
                return True
    return any("ravel_pytree" in name for name in program.library_names.values())


@cache
def weight_flow(program: Program) -> Flow:
    """From each `init`, and from whatever is named like weights, through the functions that keep a tree's keys."""
    flow = Flow(program)
    for node in (*program.all(ast.Name), *program.all(ast.Attribute)):
        words = ast.unparse(node).rpartition(".")[2].lower().split("_")
        if is_read(node) and _is_training_code(program, node) and not program.external(node):
            if words[-1] in _WEIGHTS and words[0] not in ("n", "num", "total"):
                flow.follow(node)
            elif words == ["init"] and (call := program.enclosing(node, ast.Call)):
                flow.follow(call)
    for end in flow.ends:
        parent = program.parent(end)
        if (
            isinstance(parent, ast.Subscript)
            and parent.value is end
            or program.called(parent).rpartition(".")[2] in _KEEP_STRUCTURE
        ):
            flow.follow(parent)  # type: ignore[arg-type]
    return flow


def _shows_names(program: Program, end: ast.expr) -> bool:
    parent = program.parent(end)
    name = (
        program.called(program.enclosing(end, ast.Call)) if isinstance(parent, ast.Call | ast.keyword) else ""
    )
    is_listed = (
        getattr(parent, "attr", "") in ("items", "keys", "values") or getattr(parent, "iter", None) is end
    )
    is_shown = isinstance(parent, ast.FormattedValue) or bool(name) and not is_within(name, *_BLIND)
    return is_listed or is_shown and name.rpartition(".")[2] not in _KEEP_STRUCTURE


def _is_training_code(program: Program, node: ast.AST) -> bool:
    is_docstring = isinstance(program.parent(node), ast.Expr) and isinstance(node, ast.Constant)
    return not is_docstring and not program.is_module_class(program.enclosing(node, ast.ClassDef))


def _stems(model: Model) -> Iterator[str]:
    """How the names start that only Linen gives."""
    table = model.table("linen_names")
    yield from (f"{name}_" for name in model.weighted if not _is_single(model, name))
    for value in table.values():
        for text in (
            n.value for n in ast.walk(value) if isinstance(n, ast.Constant) and isinstance(n.value, str)
        ):
            literal = text.partition("{")[0].rstrip("#")
            yield "_0" if "*" in text or not literal else literal


def _is_single(model: Model, name: str) -> bool:
    """Whether the attribute is a layer or a variable, rather than a container."""
    values = [value for attribute, value in model.assignments() if attribute == name]
    is_stack = name in model.table("linen_lifts")
    return is_stack or all(
        model.program.only_value(v) in model.weighted[name] or isinstance(v, ast.Constant) for v in values
    )


def fixed_names(model: Model) -> dict[str, str] | None:
    """Linen's name for each attribute with weights, if the attribute can take it."""
    program, counts, names = model.program, Counter[str](), {name: name for name in model.weighted}
    has_heirs = any(model.node in program.lineage(cls)[1:] for cls in program.all(ast.ClassDef))
    cells = (
        "flax.nnx.LSTMCell",
        "flax.nnx.SimpleCell",
        "nnx_runtime.GRUCell",
        "nnx_runtime.WeightNorm",
        "nnx_runtime.SpectralNorm",
    )
    if not all(_is_single(model, name) for name in names) or model.calls(*cells, "flax.nnx.Sequential"):
        return None
    for place, entry in model.table("linen_names").items():
        pattern = getattr(entry, "value", None)
        if pattern == "Dropout_#":
            continue
        if place not in names or not isinstance(pattern, str) or has_heirs or len(model.lineage) > 1:
            return None
        if pattern.endswith("_#") and any(model.conditions(layer) for layer in model.weighted[place]):
            return None
        names[place] = name = pattern.replace("_#", f"_{counts[pattern]}")
        counts[pattern] += 1
        strangers = [
            n
            for n in program.mentions(place, ast.Attribute)
            if ast.unparse(n.value) != "self" and not program.target(n)
        ]
        is_taken = name != place and any(getattr(n, "attr", "") == name for n in ast.walk(model.node))
        if not name.isidentifier() or iskeyword(name) or is_taken or strangers:
            return None
    return names


def keeps_order(model: Model) -> bool:
    names = fixed_names(model)
    return names is not None and sorted(names) == sorted(names, key=names.__getitem__)


def rename_attributes(editor: Editor, model: Model, names: dict[str, str]) -> None:
    for node in ast.walk(model.node):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self" and node.attr in names:
            editor.replace(node, f"self.{names[node.attr]}")
    for data in filter(None, map(model.data, ("linen_names", "linen_lifts", "linen_setup"))):
        for key in getattr(data.value, "keys", None) or getattr(data.value, "elts", ()):
            if key.value in names:
                editor.replace(key, editor.string(names[key.value]))


def name_table(editor: Editor, model: Model) -> str:
    """The class's `linen_names` in the plainer form that the project's `Functional` reads."""
    entries = []
    table = {k: v for k, v in model.table("linen_names").items() if getattr(v, "value", "") != "Dropout_#"}
    steps = {place: _steps(place, value) for place, value in table.items()}
    for letter, run in itertools.groupby(table, lambda place: steps[place][1][:1]):
        groups: dict[str, list[str]] = {}
        for place in run:
            pattern = getattr(table[place], "value", "")
            is_counted = isinstance(pattern, str) and pattern.endswith("#")
            groups.setdefault(pattern if letter and is_counted else f" {place}", []).append(place)
        for pattern, places in groups.items():
            is_rival = "*" in pattern and any(other != pattern and other[0] != " " for other in groups)
            if len({steps[place][1] for place in places}) > 1 or is_rival:
                raise Unfit(
                    table[places[0]],
                    f"the layers of `{model.name}` are numbered across loops",
                    "weight-names",
                )
            key = editor.string(" ".join(steps[place][0] for place in places))
            entries.append(f"{key}: {_pattern(editor, table[places[0]], steps[places[0]][1])}")
    return f"{TABLE} = {{{', '.join(entries)}}}" if entries or len(model.lineage) > 1 else ""


def _steps(place: str, entry: ast.expr) -> tuple[str, tuple[str, ...]]:
    """`mlp.layers[0]` is `mlp.layers.0` with no letters, and `convs[i][j]` is `convs` with two."""
    path: list[str] = []
    letters: list[str] = []
    for step in place.replace("]", "").replace("[", ".[").split("."):
        if step[0] == "[" and step[1:].isidentifier():
            letters.append(step[1:])
        elif letters or not step.lstrip("[").replace("_", "").isalnum():
            raise Unfit(entry, f"`{place}` is too deep a place to name", "weight-names")
        else:
            path.append(step.lstrip("["))
    return ".".join(path), tuple(letters)


def _pattern(editor: Editor, entry: ast.expr, letters: tuple[str, ...]) -> str:
    text = getattr(entry, "value", None)
    if not isinstance(text, str):
        return editor[entry]
    if text == "..." or text.endswith("##"):
        raise Unfit(entry, "a layer's number depends on code outside its class", "weight-names")
    parts = []
    for literal, field, form, _ in string.Formatter().parse(text):
        number = str(letters.index(field)) if field in letters else field
        parts.append(literal + ("" if field is None else f"{{{number}{':' + form if form else ''}}}"))
    return editor.string("".join(parts))
