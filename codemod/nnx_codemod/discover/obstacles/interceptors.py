"""Which classes the project's interceptors single out, if they pass every other call on unchanged.

Each interceptor is run on a module that fails all its class tests. On every path it has to return what the
intercepted method does, having looked at nothing but the module's class and identity.
"""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from enum import Enum, auto

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.flows import Flows
from nnx_codemod.project.file import File, is_docstring
from nnx_codemod.project.index import Definition
from nnx_codemod.project.linen_names import linen_name
from nnx_codemod.project.nodes import descendants

_ATTENTION = ("MultiHeadDotProductAttention", "MultiHeadAttention", "SelfAttention")
#: Flax's layers that extend another one, or run it inside them.
_ALSO_IN = {
    "Dense": ("GRUCell", "LSTMCell", "OptimizedLSTMCell", "SimpleCell"),
    **dict.fromkeys(("DenseGeneral", "LayerNorm", "MultiHeadDotProductAttention"), _ATTENTION),
}
_DEEPEST = 8


@dataclass
class Selection:
    classes: set[ModuleClass] = field(default_factory=set)
    #: Flax's layers, by Linen's names.
    layers: set[str] = field(default_factory=set)


class _Seen(Enum):
    """What an interceptor is given, and what it may derive from that."""

    NEXT = auto()
    ARGS = auto()
    KWARGS = auto()
    CONTEXT = auto()
    MODULE = auto()
    MODULE_ID = auto()
    MODULE_TYPE = auto()
    METHOD_NAME = auto()
    #: The result of the intercepted call.
    FORWARDED = auto()
    #: Anything that does not come from the call.
    OTHER = auto()


#: A dict is a record of such values, and a bool the known result of a test.
_Value = _Seen | bool | dict[str, "_Value"]
_Names = dict[str, _Value]
_Function = tuple[ast.FunctionDef | ast.Lambda, File]


class _Unclear(Exception):
    """The interceptor may treat modules in some other way."""


def selection(flows: Flows) -> Selection | None:
    """What all interceptors together select; `None` if one may do more than select by class."""
    index, found = flows.index, Selection()
    given: list[_Value] = [_Seen.NEXT, _Seen.ARGS, _Seen.KWARGS, _Seen.CONTEXT]
    try:
        for file in index.files(index.paths_with(b"intercept_methods")):
            for node in file.mentions.get("intercept_methods", ()):
                user = file.parent(node)
                if not isinstance(user, ast.Call) or user.func is not node or len(user.args) != 1:
                    raise _Unclear
                for function in _functions(flows, user.args[0], file):
                    if any(
                        result is not _Seen.FORWARDED for result in _Run(flows, found, *function).call(given)
                    ):
                        raise _Unclear
    except _Unclear:
        return None
    return Selection(found.classes, with_holders(found.layers))


def with_holders(layers: set[str]) -> set[str]:
    """These of Flax's layers, and those that run one of them."""
    return layers.union(*(_ALSO_IN.get(name, ()) for name in layers))


class _Run:
    """One call of an interceptor, or of a function that it calls."""

    def __init__(self, flows: Flows, found: Selection, node: ast.FunctionDef | ast.Lambda, file: File):
        self.flows, self.found, self.node, self.file = flows, found, node, file
        self.depth = 0
        self.results: list[_Value] = []
        #: What each container holds under the module's identity.
        self.stored: _Names = {}

    def call(self, values: list[_Value]) -> list[_Value]:
        """What it returns, on each path that does not raise."""
        node, is_method = self.node, isinstance(self.file.parent(self.node), ast.ClassDef)
        names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)][is_method:]
        decorators = set(map(ast.unparse, getattr(node, "decorator_list", ()))) - {
            "abc.abstractmethod",
            "abstractmethod",
        }
        # Under a converted parent, a module that stays Linen has a scope for its parent.
        reads_parent = any(getattr(part, "attr", "") == "parent" for part in descendants(node))
        if decorators or reads_parent or len(names) < len(values) or self.depth > _DEEPEST:
            raise _Unclear
        if isinstance(node, ast.Lambda):
            return [self._value(node.body, dict(zip(names, values)))]
        if self._block(node.body, dict(zip(names, values))):
            self.results.append(_Seen.OTHER)
        return self.results

    def _block(self, statements: list[ast.stmt], names: _Names) -> list[_Names]:
        """The variables on each path that reaches the end."""
        paths = [names]
        for statement in statements:
            paths = [after for before in paths for after in self._statement(statement, dict(before))]
        return paths

    def _statement(self, node: ast.stmt, names: _Names) -> list[_Names]:
        match node:
            case ast.Return(value=ast.expr() as value):
                self.results.append(self._value(value, names))
                return []
            case ast.Raise() if node in getattr(self.node, "body", ()) and not self.results:
                return []  # a method for subclasses to override
            case ast.If():
                test = self._test(node.test, names)
                arms = [
                    arm for arm, skipped in ((node.body, False), (node.orelse, True)) if test is not skipped
                ]
                return [after for arm in arms for after in self._block(arm, names)]
            case ast.Match() if self._value(node.subject, names) is _Seen.MODULE:
                for case in node.cases:
                    if self._matches(case.pattern, names):
                        if case.guard:
                            raise _Unclear
                        return self._block(case.body, names)
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(
                target=target, value=ast.expr() as value
            ):
                self._assign(target, self._value(value, names), names)
            case ast.Delete() if all(isinstance(target, ast.Name) for target in node.targets):
                pass
            case _ if not isinstance(node, ast.Pass) and not is_docstring(node):
                raise _Unclear
        return [names]

    def _assign(self, target: ast.expr, value: _Value, names: _Names) -> None:
        if isinstance(target, ast.Name):
            names[target.id] = value
        elif isinstance(target, ast.Subscript) and self._value(target.slice, names) is _Seen.MODULE_ID:
            container = ast.unparse(target.value)
            if self.stored.setdefault(container, value) != value or value is _Seen.FORWARDED:
                raise _Unclear
        else:
            raise _Unclear

    def _matches(self, pattern: ast.pattern, names: _Names) -> bool:
        if isinstance(pattern, ast.MatchOr):
            return any(self._matches(option, names) for option in pattern.patterns)
        if isinstance(pattern, ast.MatchClass):
            return self._select(pattern.cls)
        if not isinstance(pattern, ast.MatchAs):
            raise _Unclear
        names.update({pattern.name: _Seen.MODULE} if pattern.name else {})
        return pattern.pattern is None or self._matches(pattern.pattern, names)

    def _select(self, node: ast.expr) -> bool:
        """Note a class test, which the module fails."""
        flow = self.flows.of(node, self.file)
        if not flow or any(held.kind != "class" for held in flow):
            raise _Unclear
        for held in flow:
            if isinstance(held.node, ast.ClassDef) and held.file:
                self.found.classes.add(self.flows.classes.get(held.node, held.file))
            else:
                self.found.layers.add(linen_name(held.name))
        return False

    def _test(self, node: ast.expr, names: _Names) -> bool | None:
        value = self._value(node, names)
        if not isinstance(value, bool) and value is not _Seen.OTHER:
            raise _Unclear
        return value if isinstance(value, bool) else None

    def _value(self, node: ast.expr, names: _Names) -> _Value:
        match node:
            case ast.Constant() | ast.Name():
                return names.get(getattr(node, "id", ""), _Seen.OTHER)
            case ast.Attribute():
                return _attribute(self._value(node.value, names), node.attr)
            case ast.Subscript() if self._value(node.slice, names) is _Seen.MODULE_ID:
                return self.stored.get(ast.unparse(node.value), _Seen.OTHER)
            case ast.Tuple() | ast.List() | ast.Set():
                if all(self._value(item, names) is _Seen.OTHER for item in node.elts):
                    return _Seen.OTHER
            case ast.UnaryOp(op=ast.Not()):
                test = self._test(node.operand, names)
                return _Seen.OTHER if test is None else not test
            case ast.BoolOp():
                decisive, is_known = isinstance(node.op, ast.Or), True
                for operand in node.values:
                    if (test := self._test(operand, names)) is decisive:
                        return decisive
                    is_known &= test is not None
                return not decisive if is_known else _Seen.OTHER
            case ast.IfExp() if (test := self._test(node.test, names)) is not None:
                return self._value(node.body if test else node.orelse, names)
            case ast.Compare(ops=[op], comparators=[right]):
                return self._compare(self._value(node.left, names), op, right, names)
            case ast.Call():
                return self._call(node, names)
        raise _Unclear

    def _compare(self, left: _Value, op: ast.cmpop, node: ast.expr, names: _Names) -> _Value:
        is_negative = isinstance(op, ast.IsNot | ast.NotEq | ast.NotIn)
        if left is _Seen.MODULE_TYPE:
            return self._select(node) != is_negative
        right = self._value(node, names)
        if left is right and left in (_Seen.MODULE, _Seen.MODULE_ID):
            return not is_negative
        if left in (_Seen.OTHER, _Seen.METHOD_NAME, _Seen.MODULE_ID) and right is _Seen.OTHER:
            return _Seen.OTHER
        raise _Unclear

    def _call(self, node: ast.Call, names: _Names) -> _Value:
        spread = [arg.value for arg in node.args if isinstance(arg, ast.Starred)]
        spread += [keyword.value for keyword in node.keywords if not keyword.arg]
        if spread:
            given = [self._value(part, names) for part in (node.func, *spread)]
            if given != [_Seen.NEXT, _Seen.ARGS, _Seen.KWARGS] or (len(node.args), len(node.keywords)) != (
                1,
                1,
            ):
                raise _Unclear
            return self._forward(node)
        name = self.flows.index.external_name(node.func, self.file)
        if name == "isinstance" and len(node.args) == 2 and self._value(node.args[0], names) is _Seen.MODULE:
            return self._select(node.args[1])
        values = [self._value(arg, names) for arg in node.args]
        keywords = {keyword.arg or "": self._value(keyword.value, names) for keyword in node.keywords}
        if name in ("id", "type") and values == [_Seen.MODULE]:
            return _Seen.MODULE_ID if name == "id" else _Seen.MODULE_TYPE
        if name == "getattr" and values == [_Seen.MODULE, _Seen.METHOD_NAME]:
            return _Seen.NEXT
        if _is_record(self.flows.index.resolve(node.func, self.file)) and not values:
            return keywords
        if any(value is not _Seen.OTHER for value in keywords.values()):
            raise _Unclear
        results = []
        for function in _functions(self.flows, node.func, self.file):
            run = _Run(self.flows, self.found, *function)
            run.depth = self.depth + 1
            results += run.call(values)
        if not results or any(result != results[0] for result in results):
            raise _Unclear
        return results[0]

    def _forward(self, node: ast.Call) -> _Value:
        """Only a call whose result is returned at once is certain to be made just once."""
        user = self.file.parent(node)
        user = self.file.parent(user) if isinstance(user, ast.IfExp) else user
        if self.depth == 0 and isinstance(user, ast.Return | ast.Lambda):
            return _Seen.FORWARDED
        forwards = [part for part in descendants(self.node) if isinstance(part, ast.Starred)]
        if self.depth or len(forwards) > 1:
            raise _Unclear
        return _Seen.FORWARDED


def _attribute(owner: _Value, name: str) -> _Value:
    if owner is _Seen.OTHER:
        return owner
    known: _Names = owner if isinstance(owner, dict) else {}
    if owner is _Seen.CONTEXT:
        known = {"module": _Seen.MODULE, "method_name": _Seen.METHOD_NAME}
    elif owner is _Seen.MODULE:
        known = {"__class__": _Seen.MODULE_TYPE}
    if name not in known:
        raise _Unclear
    return known[name]


def _is_record(target: object) -> bool:
    """Whether it is a dataclass that only stores what it is given."""
    node = target.node if isinstance(target, Definition) else None
    return (
        isinstance(node, ast.ClassDef)
        and not node.bases
        and any("dataclass" in ast.unparse(decorator) for decorator in node.decorator_list)
        and not any(isinstance(statement, ast.FunctionDef) for statement in node.body)
    )


def _functions(flows: Flows, node: ast.expr, file: File) -> list[_Function]:
    """All that an expression may hold."""
    owner = next((outer for outer in file.ancestors(node) if isinstance(outer, ast.ClassDef)), None)
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self" and owner:
        if not (cls := flows.classes.get(owner, file)).framework:
            return _members(flows, cls, node.attr)
    found = []
    for held in flows.of(node, file):
        is_shifted = any(len(partial.args) > 1 for partial, _ in held.partials)
        if not isinstance(held.node, ast.FunctionDef | ast.Lambda) or held.file is None or is_shifted:
            raise _Unclear
        found.append((held.node, held.file))
    if not found:
        raise _Unclear
    return found


def _members(flows: Flows, base: ModuleClass, name: str) -> list[_Function]:
    """What `self.name` may be in a plain class or its subclasses: methods, or what their constructors are given."""
    index, family = flows.index, [base]
    found: list[_Function] = []
    for cls in family:
        method = cls.method(name)
        found += [(method[0], method[1].file)] if method else []
        for file in index.files(index.paths_mentioning([cls.name, name])):
            stores = (n for n in file.mentions.get(name, ()) if isinstance(n, ast.Attribute))
            if any(isinstance(n.ctx, ast.Store) and not _is_kept_argument(n, file) for n in stores):
                raise _Unclear
            for mention in file.mentions.get(cls.name, ()):
                if getattr(index.resolve(mention, file), "node", None) is not cls.node:
                    continue
                user = file.parent(mention)
                if isinstance(user, ast.ClassDef):
                    family.append(flows.classes.get(user, file))
                elif method or isinstance(user, ast.arg) or mention is getattr(user, "returns", None):
                    continue
                elif isinstance(user, ast.Call) and user.func is mention:
                    found += _functions(flows, _argument(cls, name, user), file)
                else:
                    raise _Unclear
        if cls.constant(name):
            raise _Unclear
    if not found:
        raise _Unclear
    return found


def _is_kept_argument(store: ast.Attribute, file: File) -> bool:
    """Whether it is `self.name = name` in a constructor."""
    statement, scope = file.statement_of(store), file.scope_of(store)
    is_plain = ast.unparse(statement) == f"self.{store.attr} = {store.attr}"
    return is_plain and getattr(scope.node, "name", "") == "__init__" and len(scope.lookup(store.attr)) == 1


def _argument(cls: ModuleClass, name: str, call: ast.Call) -> ast.expr:
    if constructor := cls.method("__init__"):
        names = [arg.arg for arg in constructor[0].args.args[1:]]
    else:
        statements = (statement for member in reversed(cls.mro) for statement in member.node.body)
        names = [ast.unparse(node.target) for node in statements if isinstance(node, ast.AnnAssign)]
    given = dict(zip(names, call.args)) | {keyword.arg or "": keyword.value for keyword in call.keywords}
    if name not in given or any(isinstance(arg, ast.Starred) for arg in call.args):
        raise _Unclear
    return given[name]
