"""Tells from plain Python whether it makes what NNX wants marked as data.

That is a container of arrays; and a lone JAX array too, which NNX does not recognise while `nnx.jit` builds the model.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from enum import IntEnum

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.flows import Flows, returned
from nnx_codemod.project.file import Binding, File
from nnx_codemod.project.index import Definition
from nnx_codemod.project.nodes import descendants


class _Kind(IntEnum):
    """Of two possibilities, the later one counts."""

    OTHER = 0
    #: Its items may be NumPy's scalars, which NNX takes for plain values.
    NUMPY = 1
    JAX = 2
    CONTAINER = 3


_SEVERAL = frozenset(
    "split array_split hsplit vsplit dsplit unstack meshgrid broadcast_arrays nonzero ix_ divmod unravel_index "
    "triu_indices tril_indices diag_indices qr svd eig eigh leggauss top_k".split()
)
_NUMPY_MAKERS = frozenset(
    "arange array asarray concatenate empty eye full geomspace hstack identity indices linspace logspace ones "
    "stack tri vstack zeros".split()
)
_NO_ARRAY = frozenset(
    "item tolist shape ndim size dtype finfo iinfo issubdtype result_type promote_types allclose "
    "vectorize conv_dimension_numbers axis_size can_cast isscalar broadcast_shapes".split()
)
_JAX_MODULES = ("jax.numpy", "jax.numpy.linalg", "jax.numpy.fft", "jax.random", "jax.lax", "jax.nn")
_COLLECTORS = ("list", "tuple", "dict", "reversed", "sorted", "zip")
_SCALARS = ("int", "float", "bool", "str")
#: What makes a class a pytree.
_RECORDS = (
    "typing.NamedTuple",
    "flax.struct.dataclass",
    "flax.struct.PyTreeNode",
    "chex.dataclass",
    "jax.tree_util.register_dataclass",
)


def makes_data(node: ast.expr, file: File, cls: ModuleClass) -> bool:
    return _Reader(cls).kind(node, file) >= _Kind.JAX


def field_holds_data(flows: Flows, cls: ModuleClass, name: str) -> bool:
    """Whether a field is seen to get such a value, or is declared as an array, a pytree or a record of arrays."""
    spec = cls.fields[name]
    declared = descendants(spec.annotation) if spec.annotation else ()
    names = [part for part in declared if isinstance(part, ast.Name | ast.Attribute)]
    if any(ast.unparse(part).endswith("Callable") for part in names) or "dtype" in name:
        return False
    is_mapping = any(ast.unparse(part).lower().endswith(("dict", "mapping")) for part in names)
    if not is_mapping and any(ast.unparse(part) in _SCALARS for part in names):
        return False
    return any(
        ast.unparse(part).endswith(("PyTree", "ArrayTree", "Array", "jnp.ndarray"))
        or _is_record_of_arrays(part, spec.file, cls)
        for part in names
    ) or any(makes_data(node, file, cls) for node, file in flows.given_to(cls, name))


def _is_record_of_arrays(node: ast.expr, file: File, cls: ModuleClass) -> bool:
    target = cls.index.resolve(node, file)
    if not isinstance(target, Definition) or not isinstance(record := target.node, ast.ClassDef):
        return False
    marks = [getattr(mark, "func", mark) for mark in (*record.bases, *record.decorator_list)]
    kinds = [ast.unparse(each.annotation) for each in record.body if isinstance(each, ast.AnnAssign)]
    return any(cls.index.external_name(mark, target.file) in _RECORDS for mark in marks) and any(
        ("Array" in kind or "ndarray" in kind) and "Callable" not in kind for kind in kinds
    )


def _holding(kinds: Iterable[_Kind]) -> _Kind:
    return _Kind.CONTAINER if any(kinds) else _Kind.OTHER


def _item(kind: _Kind) -> _Kind:
    return _Kind.JAX if kind >= _Kind.JAX else _Kind.OTHER


class _Reader:
    def __init__(self, cls: ModuleClass):
        self.cls = cls
        self.known: dict[ast.AST, _Kind] = {}

    def kind(self, node: ast.AST, file: File) -> _Kind:
        if node not in self.known:
            self.known[node] = _Kind.OTHER  # for a variable that is computed from itself
            self.known[node] = self._read(node, file)
        return self.known[node]

    def _any(self, nodes: Iterable[ast.AST], file: File) -> _Kind:
        return max((self.kind(node, file) for node in nodes), default=_Kind.OTHER)

    def _read(self, node: ast.AST, file: File) -> _Kind:
        match node:
            case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Dict(values=items):
                return _holding(self.kind(item, file) for item in items)
            case ast.ListComp(elt=item) | ast.GeneratorExp(elt=item) | ast.DictComp(value=item):
                return _holding([self.kind(item, file)])
            case ast.BinOp(left=first, right=second) | ast.IfExp(body=first, orelse=second):
                return self._any((first, second), file)
            case ast.UnaryOp(op=ast.USub(), operand=inner) | ast.Attribute(value=inner, attr="T"):
                return self.kind(inner, file)
            case ast.Starred(value=inner):
                return _item(self.kind(inner, file))
            case ast.Subscript(value=owner, slice=ast.Slice() | ast.Tuple()):
                return self.kind(owner, file)
            case ast.Subscript(value=owner):
                return _item(self.kind(owner, file))
            case ast.Name(id=name):
                bindings = file.scope_of(node).lookup(name)
                return max((self._of_binding(name, each, file) for each in bindings), default=_Kind.OTHER)
            case ast.Call():
                return self._of_call(node, file)
        return _Kind.OTHER

    def _of_binding(self, name: str, binding: Binding, file: File) -> _Kind:
        if isinstance(binding.value, ast.List | ast.Dict):
            added = _holding(self.kind(part, file) for part in _added_to(name, binding.scope.node))
            return max(added, self.kind(binding.value, file))
        if binding.value:
            return self.kind(binding.value, file)
        holder = file.parent(binding.node)
        if isinstance(holder, ast.For | ast.comprehension):
            return _item(self.kind(holder.iter, file))
        source = getattr(file.parent(holder), "value", None) if isinstance(holder, ast.Tuple) else None
        if (
            isinstance(holder, ast.Tuple)
            and isinstance(source, ast.Tuple)
            and len(source.elts) == len(holder.elts)
        ):
            return self._any((s for t, s in zip(holder.elts, source.elts) if t is binding.node), file)
        return _Kind.OTHER

    def _of_call(self, node: ast.Call, file: File) -> _Kind:
        dotted = self.cls.index.external_name(node.func, file)
        module, _, name = dotted.rpartition(".")
        if module in _JAX_MODULES or module.startswith("numpy"):
            if name in _NO_ARRAY or name[:1].isupper():
                return _Kind.OTHER
            if name in _SEVERAL and module != "jax.random":
                return _Kind.CONTAINER
            if module in _JAX_MODULES:
                return _Kind.JAX
            return _Kind.NUMPY if name in _NUMPY_MAKERS else self._of_numpy_function(name, node, file)
        given = [*node.args, *(keyword.value for keyword in node.keywords)]
        if _is_record_of_arrays(node.func, file, self.cls):
            return _Kind.CONTAINER
        if dotted in _COLLECTORS:
            kinds = (self.kind(each, file) for each in given)
            return _holding(kind if node.keywords else _item(kind) for kind in kinds)
        if dotted in ("map", "jax.tree.map", "jax.tree_util.tree_map") and node.args:
            is_jax = self.cls.index.external_name(node.args[0], file).rpartition(".")[0] in _JAX_MODULES
            return _holding([_Kind.JAX if is_jax else self._result_of(node.args[0], file)])
        if isinstance(node.func, ast.Attribute) and (owner := self.kind(node.func.value, file)):
            is_reduced = owner is _Kind.NUMPY and node.func.attr not in ("astype", "reshape", "copy")
            return (
                _Kind.OTHER
                if is_reduced or node.func.attr in _NO_ARRAY or owner is _Kind.CONTAINER
                else owner
            )
        return self._result_of(node.func, file)

    def _of_numpy_function(self, name: str, node: ast.Call, file: File) -> _Kind:
        is_reduction = (
            name in "all any argmax argmin dot max mean median min norm prod std sum trace var".split()
        )
        return _Kind.NUMPY if not is_reduction and self._any(node.args[:1], file) else _Kind.OTHER

    def _result_of(self, function: ast.expr, file: File) -> _Kind:
        target = self.cls.index.resolve(function, file)
        if isinstance(function, ast.Attribute) and ast.unparse(function.value) == "self":
            target = (found := self.cls.method(function.attr)) and Definition(found[0], found[1].file)
        if isinstance(function, ast.Lambda):
            return self.kind(function.body, file)
        if isinstance(target, Definition) and isinstance(target.node, ast.FunctionDef):
            return self._any(returned(target.node), target.file)
        return _Kind.OTHER


def _added_to(name: str, scope: ast.AST) -> Iterable[ast.expr]:
    for node in descendants(scope):
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr="append"), args=[item]) if (
                owner == name
            ):
                yield item
            case ast.Assign(targets=[ast.Subscript(value=ast.Name(id=owner))], value=item) if owner == name:
                yield item
