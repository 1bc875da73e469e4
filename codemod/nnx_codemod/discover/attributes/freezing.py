"""Linen keeps the lists in a field or an attribute as tuples, and the dicts as `FrozenDict`s. Where does that show?"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.flows import Flows, returned
from nnx_codemod.project.file import FUNCTIONS, File
from nnx_codemod.project.index import Definition
from nnx_codemod.project.nodes import descendants

#: How deep a container lies in a value, and whether it is a `list` or a `dict`.
Container = tuple[int, str]
OUTER_LIST: Container = (0, "list")
_DEEPEST = 3
_SEQUENCE_TYPES = re.compile(r"(?i)sequence|list|tuple|iterable|collection|shape")
_MAPPING_TYPES = re.compile(r"[Dd]ict$|Mapping")
_FROZEN_METHODS = ("unfreeze", "pop", "copy", "pretty_repr", "tree_flatten_with_keys")
_COMPARING_METHODS = ("get", "setdefault", "index", "count", "add", "format")
_SEE_TYPES = re.compile(
    r"isinstance|type|hash|str|repr|format|set|frozenset|json\..*|(jax|flax|optax)\..*(tree|dict).*"
)
_PASS_ITEMS_ON = ("enumerate", "zip", "reversed", "sorted", "list", "tuple", "iter", "dict")


def in_field(flows: Flows, cls: ModuleClass, name: str) -> set[Container]:
    """The containers that have to be frozen in a field."""
    if ast.unparse(cls.fields[name].annotation or ast.Pass()) in ("int", "float", "bool", "str"):
        return set()
    uses = _Uses(flows, cls, name)
    return uses.certain | (uses.possible and uses.possible & _Contents(flows).of_field(cls, name))


def in_value(flows: Flows, source: ast.expr, file: File) -> set[Container]:
    """All that an expression is seen to give."""
    return _Contents(flows).of(source, file)


def in_attribute(flows: Flows, cls: ModuleClass, name: str, source: ast.expr, file: File) -> set[Container]:
    """The same for a value that `setup` stores."""
    uses, contents = _Uses(flows, cls, name), _Contents(flows)
    held = contents.of(source, file) if uses.possible else set()
    return (uses.possible & held) | (uses.certain if contents.is_partial else set())


def _is_tuple(node: ast.expr) -> bool:
    whole = node.value if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice) else node
    return isinstance(whole, ast.Tuple) or getattr(whole, "attr", "") == "shape"


def _deeper(containers: Iterable[Container], by: int = 1) -> set[Container]:
    return {(depth + by, kind) for depth, kind in containers if 0 <= depth + by <= _DEEPEST}


class _Contents:
    """The containers that a value is seen to hold."""

    def __init__(self, flows: Flows):
        self._flows = flows
        self._seen: set[object] = set()
        #: Whether some of it comes from code that cannot be read.
        self.is_partial = False

    def of_field(self, cls: ModuleClass, name: str) -> set[Container]:
        spec = cls.fields[name]
        made = self.of(ast.Call(spec.default_factory, [], []), spec.file) if spec.default_factory else set()
        return self._all(self._flows.given_to(cls, name)) | made | _annotated(spec.annotation)

    def _all(self, sources: Iterable[tuple[ast.AST | None, File]]) -> set[Container]:
        return {found for node, file in sources if node for found in self.of(node, file)}

    def of(self, node: ast.AST, file: File) -> set[Container]:
        if node in self._seen:
            return set()
        self._seen.add(node)

        def parts(*nodes: ast.AST | None) -> set[Container]:
            return self._all((part, file) for part in nodes)

        match node:
            case ast.List(elts=items):
                return {OUTER_LIST} | _deeper(parts(*items))
            case ast.Tuple(elts=items):
                return _deeper(parts(*items))
            case ast.ListComp(elt=item):
                return {OUTER_LIST} | _deeper(parts(item))
            case ast.GeneratorExp(elt=item):
                return _deeper(parts(item))
            case ast.Dict(values=items):
                return {(0, "dict")} | _deeper(parts(*items))
            case ast.DictComp(value=item):
                return {(0, "dict")} | _deeper(parts(item))
            case ast.BinOp(left=a, right=b) | ast.IfExp(body=a, orelse=b):
                return parts(a, b)
            case ast.BoolOp(values=items):
                return parts(*items)
            case ast.Subscript(value=whole, slice=ast.Slice()):
                return parts(whole)
            case ast.Subscript(value=whole) | ast.Starred(value=whole):
                return _deeper(parts(whole), -1)
            case ast.Name(id=name):
                return self._of_variable(node, name, file)
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                owner = next((n for n in file.ancestors(node) if isinstance(n, ast.ClassDef)), None)
                if owner and name in (cls := self._flows.classes.get(owner, file)).fields:
                    return self.of_field(cls, name)
                stores = (file.parent(each) for each in file.mentions.get(name, ()))
                return parts(*(store.value for store in stores if isinstance(store, ast.Assign)))
            case ast.Call():
                return self._of_call(node, file)
        self.is_partial |= isinstance(node, ast.Attribute)
        return set()

    def _of_variable(self, node: ast.AST, name: str, file: File) -> set[Container]:
        bindings = file.scope_of(node).lookup(name)
        self.is_partial |= not all(binding.value for binding in bindings)
        users = (file.parent(file.parent(use) or use) for b in bindings[:1] for use in b.scope.uses(name))
        added = [
            user.value if isinstance(user, ast.Assign) else user.args[-1]
            for user in users
            if isinstance(user, ast.Assign) or isinstance(user, ast.Call) and user.args
            if isinstance(user, ast.Assign) or getattr(user.func, "attr", "") in ("append", "insert")
        ]
        made = self._all((binding.value, file) for binding in bindings)
        return made | _deeper(self._all((item, file) for item in added))

    def _of_call(self, node: ast.Call, file: File) -> set[Container]:
        name, method = self._flows.index.external_name(node.func, file), getattr(node.func, "attr", "")
        if name in ("list", "sorted", "tuple", "dict"):
            items = {found for found in self._all((arg, file) for arg in node.args) if found[0]}
            items |= _deeper(self._all((keyword.value, file) for keyword in node.keywords))
            return items | ({(0, "dict")} if name == "dict" else set() if name == "tuple" else {OUTER_LIST})
        if method in ("split", "tolist"):
            return {OUTER_LIST}
        functions = [(h.node, h.file) for h in self._flows.of(node.func, file) if h.node and h.file]
        self.is_partial |= not functions and not name.startswith(("jax.", "flax.", "numpy."))
        return self._all((v, at) for f, at in functions if isinstance(f, FUNCTIONS) for v in returned(f))


def _annotated(node: ast.AST | None) -> set[Container]:
    """Callers pass lists whichever kind of sequence the annotation names."""
    if isinstance(node, ast.BinOp | ast.Tuple):
        return {found for part in ast.iter_child_nodes(node) for found in _annotated(part)}
    inner = _annotated(node.slice) if isinstance(node, ast.Subscript) else set()
    name = ast.unparse(node.value if isinstance(node, ast.Subscript) else node or ast.Pass())
    if _MAPPING_TYPES.search(name):
        return {(0, "dict")} | _deeper(inner)
    if _SEQUENCE_TYPES.search(name):
        return {OUTER_LIST} | _deeper(inner)
    return set() if name.endswith("Callable") else inner


class _Uses:
    """The containers of `self.name` whose type some code of the class may tell."""

    def __init__(self, flows: Flows, cls: ModuleClass, name: str):
        self._flows = flows
        self._seen: set[tuple[ast.AST, int]] = set()
        self.possible: set[Container] = set()
        #: Those that it compares with or adds to a tuple, and so expects.
        self.certain: set[Container] = set()
        family = flows.classes.family_of(cls)
        for member in dict.fromkeys(base for each in (cls, *family) for base in each.mro):
            for node in member.file.mentions.get(name, ()):
                if isinstance(node.ctx, ast.Load) and ast.unparse(node) == f"self.{name}":
                    if member.node in member.file.ancestors(node):
                        self._follow(node, member.file, 0)

    def _shows(self, depth: int, *, is_deep: bool = False) -> None:
        depths = range(depth, _DEEPEST + 1 if is_deep else depth + 1)
        self.possible |= {(level, kind) for level in depths for kind in ("list", "dict")}

    def _follow(self, node: ast.AST, file: File, depth: int) -> None:
        """`node` gives a part of the value that lies this deep."""
        if (node, depth) in self._seen or abs(depth) > _DEEPEST:
            return
        self._seen.add((node, depth))
        match user := file.parent(node):
            case ast.Subscript(value=whole, slice=key) if whole is node:
                self._follow(user, file, depth + (not isinstance(key, ast.Slice)))
            case ast.Attribute(attr=method):
                if method in _FROZEN_METHODS:
                    self.possible.add((depth, "dict"))
                if method in ("get", "values", "items"):
                    inner = {"get": 1, "values": 0, "items": -1}[method]
                    self._follow(file.parent(user) or user, file, depth + inner)
            case ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                pass
            case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[whole]) if whole is node:
                self._shows(depth + 1, is_deep=True)
            case ast.BinOp(op=ast.Mult()) | ast.IfExp() | ast.BoolOp():
                self._follow(user, file, depth)
            case ast.BinOp() | ast.Compare() | ast.AugAssign():
                self._with_others(user, node, depth)
            case ast.Tuple() | ast.List() | ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                self._follow(user, file, depth - 1)
            case ast.Dict(values=values) if node in values:
                self._follow(user, file, depth - 1)
            case ast.Starred():
                self._follow(user, file, depth + 1)
            case (
                ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) | ast.NamedExpr(target=target)
            ):
                self._follow_target(target, file, depth)
            case ast.For(target=target) | ast.comprehension(target=target):
                self._follow_target(target, file, depth + 1)
            case ast.Call() | ast.keyword():
                self._follow_argument(node, file, depth)
            case ast.Subscript() | ast.Dict() | ast.Set() | ast.FormattedValue() | ast.Return():
                if not any(isinstance(outer, ast.Raise | ast.Assert) for outer in file.ancestors(node)):
                    self._shows(depth, is_deep=True)

    def _with_others(self, user: ast.AST, node: ast.AST, depth: int) -> None:
        others = [
            part for part in ast.iter_child_nodes(user) if isinstance(part, ast.expr) and part is not node
        ]
        is_arithmetic = not isinstance(getattr(user, "op", ast.Add()), ast.Add | ast.Mod | ast.BitOr)
        is_formatting = isinstance(getattr(user, "op", None), ast.Mod)
        if is_arithmetic or (all(isinstance(other, ast.Constant) for other in others) and not is_formatting):
            return
        self._shows(depth, is_deep=True)
        if depth == 0 and any(map(_is_tuple, others)):
            self.certain.add(OUTER_LIST)

    def _follow_target(self, target: ast.expr, file: File, depth: int) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for part in target.elts:
                self._follow_target(part, file, depth + 1)
        elif isinstance(target, ast.Name):
            bindings = file.scope_of(target).lookup(target.id)
            for use in (use for binding in bindings[:1] for use in binding.scope.uses(target.id)):
                if isinstance(use.ctx, ast.Load) or isinstance(file.parent(use), ast.AugAssign):
                    self._follow(use, file, depth)

    def _follow_argument(self, node: ast.AST, file: File, depth: int) -> None:
        call = next(outer for outer in file.ancestors(node) if isinstance(outer, ast.Call))
        keyword = getattr(file.parent(node), "arg", "")
        name = self._flows.index.external_name(call.func, file)
        if name in _PASS_ITEMS_ON:
            self._follow_items(call, file, depth - (name in ("enumerate", "zip")), depth + 1)
        elif name == "isinstance":
            kinds = ast.unparse(call.args[-1]).lower()
            if ("tuple" in kinds) != ("list" in kinds):
                self.possible.add((depth, "list"))
                self.certain |= {OUTER_LIST} if depth == 0 else set()
            self.possible |= {(depth, "dict")} if "dict" in kinds else set()
        elif (
            getattr(call.func, "attr", "") in _COMPARING_METHODS
            or _SEE_TYPES.fullmatch(name)
            or (name.startswith("numpy.") and keyword in ("axis", "axes"))
        ):
            self._shows(depth, is_deep=True)
        elif found := self._function(call.func, file):
            function, home, skipped = found
            names = [arg.arg for arg in function.args.args[skipped:]]
            parameter = keyword or dict(zip(call.args, names)).get(node)  # type: ignore[call-overload]
            if any("compact" not in ast.unparse(each) for each in function.decorator_list):
                self._shows(depth, is_deep=True)  # a cache or `jit` hashes it
            for use in descendants(function):
                if isinstance(use, ast.Name) and use.id == parameter:
                    self._follow_target(use, home, depth)

    def _follow_items(self, call: ast.Call, file: File, depth: int, level: int) -> None:
        """The result is a new container, so only what lies in it counts."""
        before = set(self.possible), set(self.certain)
        self._follow(call, file, depth)
        self.possible = before[0] | {found for found in self.possible if found[0] >= level}
        self.certain = before[1]

    def _function(self, callee: ast.expr, file: File) -> tuple[ast.FunctionDef, File, int] | None:
        """A function of the project, with its file and the number of parameters that are already bound."""
        if isinstance(callee, ast.Attribute) and ast.unparse(callee.value) == "self":
            owner = next(outer for outer in file.ancestors(callee) if isinstance(outer, ast.ClassDef))
            method = self._flows.classes.get(owner, file).method(callee.attr)
            return (method[0], method[1].file, 1) if method else None
        found = self._flows.index.resolve(callee, file)
        if isinstance(found, Definition) and isinstance(found.node, ast.FunctionDef):
            return found.node, found.file, 0
        return None
