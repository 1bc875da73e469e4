"""Which functions, classes and modules an expression may hold, from all that the project passes to it.

This looks at syntax alone and ignores the order of statements, so it is cheap and works across the whole project.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nnx_codemod.discover.classes import Classes, ModuleClass
from nnx_codemod.discover.linen_values import LinenValues
from nnx_codemod.project.file import FUNCTIONS, Binding, File, defaults
from nnx_codemod.project.index import Definition, External, Target
from nnx_codemod.project.linen_names import LIFTS, MODULE_CLASSES, PARTITIONING, SCOPE_BOUND, linen_name
from nnx_codemod.project.nodes import child_nodes, descendants

ADAPTER = "nnx_runtime.NNXToLinen"
_MOST_ATTEMPTS = 3
_PASS_ITEMS_ON = frozenset({"list", "tuple", "reversed", "sorted", "enumerate", "zip", "dict"})


@dataclass(frozen=True)
class Held:
    """One thing that an expression may hold, directly or in a container."""

    #: `library` or `function`; `class` or `instance` of a module; or `unknown`.
    kind: str
    #: A library's dotted name, for `library` and for Flax's own layers.
    name: str = ""
    node: ast.AST | None = None
    file: File | None = None
    #: The `partial` calls that it went through.
    partials: frozenset[tuple[ast.Call, File]] = frozenset()


UNKNOWN = Held("unknown")
Flow = frozenset[Held]
_NOTHING: Flow = frozenset()


class Flows:
    def __init__(self, classes: Classes):
        self.classes = classes
        self.index = classes.index
        self.linen_values = LinenValues(classes)
        self._known: dict[object, Flow] = {}
        self._in_progress: set[object] = set()
        #: For the outermost question: what it has worked out, and which of that was asked for too early.
        self._recent: list[object] = []
        self._cyclic: set[object] = set()
        self._guesses: dict[object, Flow] = {}
        self._stored: dict[str, list[tuple[ast.expr, File]]] = {}
        self._builds: dict[ast.AST, bool] = {}

    def of_field(self, cls: ModuleClass, name: str) -> Flow:
        return self._once((cls, name), lambda: self._of_field(cls, name))

    def of(self, node: ast.AST, file: File) -> Flow:
        return self._once(node, lambda: self._of(node, file))

    def _once(self, key: object, compute: Callable[[], Flow]) -> Flow:
        """A cycle is first cut with nothing, and then with what that gave, until nothing more is found."""
        if key in self._known:
            if key in self._in_progress:
                self._cyclic.add(key)
            return self._known[key]
        for attempt in range(_MOST_ATTEMPTS):
            self._known[key] = self._guesses.get(key, _NOTHING)
            self._recent.append(key)
            self._in_progress.add(key)
            self._known[key] = compute()
            self._in_progress.remove(key)
            if self._in_progress:
                return self._known[key]
            found = {each: self._known[each] for each in self._cyclic if self._known[each]}
            if found == self._guesses or attempt == _MOST_ATTEMPTS - 1:
                break
            self._guesses = found
            while self._recent:
                del self._known[self._recent.pop()]
        self._recent, self._cyclic, self._guesses = [], set(), {}
        return self._known[key]

    def _of_field(self, cls: ModuleClass, name: str) -> Flow:
        return _union(self.of(node, file) for node, file in self.given_to(cls, name))

    def given_to(self, cls: ModuleClass, name: str) -> list[tuple[ast.expr, File]]:
        """The default of a field, and the expressions that the project gives it, other than constants."""
        spec = cls.fields[name]
        given = [(spec.default, spec.file)] if spec.default else []
        for member in self._subclasses.get(cls, [cls]):
            given += self._arguments.get((member, name), [])
        given += self._stored_under(name) if self.gets_unknown_keywords(cls, name) else []
        return given + self._arguments.get((None, name), [])

    def _stored_under(self, name: str) -> list[tuple[ast.expr, File]]:
        """Whatever the project puts under a name, as a keyword, a key or an attribute, may end up in `**options`."""
        if name not in self._stored:
            files = self.index.files(self.index.paths_mentioning([name]))
            found = (
                (value, file) for file in files for value in _values_under(name, file, self.classes.names)
            )
            self._stored[name] = [
                (value, file) for value, file in found if not isinstance(value, ast.Constant)
            ]
        return self._stored[name]

    def keys_of_field(self, cls: ModuleClass, name: str, seen: tuple[object, ...] = ()) -> set[object]:
        """The keys of the dicts that the project gives a field. `None` stands for any."""
        made = cls.fields[name].default_factory
        given = [(ast.Call(made, [], []), cls.fields[name].file)] if made else []
        keys: set[object] = {None} if self.gets_unknown_keywords(cls, name) else set()
        return keys.union(*(self._keys(*each, seen) for each in (*given, *self.given_to(cls, name))))

    def _keys(self, node: ast.AST | None, file: File, seen: tuple[object, ...]) -> set[object]:
        if node in seen or isinstance(node, ast.Constant):
            return set()
        keys: set[object] = set()
        match node:
            case ast.Dict():
                keys = {getattr(key, "value", None) for key in node.keys}
                parts: Sequence[ast.AST | None] = []
            case ast.Call(func=ast.Lambda(body=body)):
                parts = [body]
            case ast.Call() if _last_name(node.func) in ("dict", "FrozenDict", "freeze", "frozendict"):
                keys, parts = {keyword.arg for keyword in node.keywords}, node.args
            case ast.Name() if bindings := file.scope_of(node).lookup(node.id):
                users = (file.parent(use) for use in bindings[0].scope.uses(node.id))
                is_changed = any(
                    isinstance(user, ast.Subscript | ast.Attribute | ast.AugAssign) for user in users
                )
                parts = [None] if is_changed else [binding.value for binding in bindings]
            case ast.Attribute(value=ast.Name(id="self")):
                owner = next((n for n in file.ancestors(node) if isinstance(n, ast.ClassDef)), None)
                cls = owner and self.classes.get(owner, file)
                is_field = cls and cls.framework and node.attr in cls.fields
                return self.keys_of_field(cls, node.attr, (*seen, node)) if cls and is_field else {None}
            case _:
                return {None}
        return keys.union(*(self._keys(part, file, (*seen, node)) for part in parts))

    def gets_unknown_keywords(self, cls: ModuleClass, name: str) -> bool:
        """Whether the project builds it with `**options` that may set this field."""
        calls = (
            call for member in self._subclasses.get(cls, [cls]) for call in self._open_calls.get(member, ())
        )
        return any(
            name not in dict(_bound(args, call.keywords, cls.positional_fields)) for call, args in calls
        )

    @cached_property
    def _open_calls(self) -> dict[ModuleClass | None, list[tuple[ast.Call, list[ast.expr]]]]:
        calls = defaultdict(list)
        for file in self.classes.files.values():
            for call, cls, args in self._constructions(file):
                if not all(keyword.arg for keyword in call.keywords) and not any(_spread(call, file)):
                    calls[cls].append((call, args))
        return calls

    def _of(self, node: ast.AST, file: File) -> Flow:
        if isinstance(node, ast.Constant):
            return _NOTHING
        if isinstance(node, ast.Lambda):
            return frozenset([Held("function", node=node, file=file)])
        if isinstance(node, ast.Name) and (bindings := file.scope_of(node).lookup(node.id)):
            if not any(isinstance(binding.node, ast.alias) for binding in bindings):
                return _union(map(self._of_binding, bindings))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            return self._of_attribute(node, file)
        if isinstance(node, ast.Name | ast.Attribute):
            return self._of_target(self.index.resolve(node, file))
        if isinstance(node, ast.Call):
            return self._of_call(node, file)
        if parts := _parts(node):
            return _union(self.of(part, file) for part in parts)
        return _NOTHING if isinstance(node, ast.List | ast.Tuple | ast.Dict) else frozenset([UNKNOWN])

    def _of_target(self, target: Target) -> Flow:
        if isinstance(target, External):
            return frozenset(
                [Held("class" if linen_name(target.name) in MODULE_CLASSES else "library", target.name)]
            )
        if isinstance(target, Definition) and isinstance(target.node, ast.FunctionDef):
            return frozenset([Held("function", node=target.node, file=target.file)])
        if isinstance(target, Definition) and isinstance(target.node, ast.ClassDef):
            if self.classes.get(target.node, target.file).framework:
                return frozenset([Held("class", node=target.node, file=target.file)])
        return self._of_binding(target) if isinstance(target, Binding) else frozenset([UNKNOWN])

    def _of_binding(self, binding: Binding) -> Flow:
        node, file = binding.node, binding.scope.file
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return self._of_target(Definition(node, file))
        if binding.value:
            return self.of(binding.value, file) | self._appended(node, file)
        if isinstance(node, ast.arg) and isinstance(function := binding.scope.node, ast.FunctionDef):
            return self._of_parameter(node.arg, function, file)
        for parent in file.ancestors(node):
            if isinstance(parent, ast.For | ast.comprehension):
                return self.of(_iterated(node, parent.target, parent.iter), file)
            if isinstance(parent, ast.stmt):
                break
        return frozenset([UNKNOWN])

    def _appended(self, name: ast.AST, file: File) -> Flow:
        """What is put into a container after it is made."""
        added: list[ast.expr] = []
        for mention in file.mentions.get(getattr(name, "id", ""), ()):
            parent = file.parent(mention)
            user = file.parent(parent) if parent else None
            if (
                isinstance(parent, ast.Attribute)
                and parent.attr in ("append", "extend")
                and isinstance(user, ast.Call)
            ):
                added += user.args if file.scope_of(mention) is file.scope_of(name) else []
            elif (
                isinstance(parent, ast.Subscript) and isinstance(user, ast.Assign) and parent in user.targets
            ):
                added.append(user.value)
        return _union(self.of(node, file) for node in added)

    def _of_parameter(self, name: str, function: ast.FunctionDef, file: File) -> Flow:
        given = [(default, file)] if (default := defaults(function.args).get(name)) else []
        names = [arg.arg for arg in function.args.args if arg.arg not in ("self", "cls")]
        is_method = isinstance(file.parent(function), ast.ClassDef)
        users = [file] if is_method else dict.fromkeys([file, *self.classes.files.values()])
        for user in users if not function.name.startswith("__") else ():
            for mention in user.mentions.get(function.name, ()):
                is_ours = is_method or getattr(self.index.resolve(mention, user), "node", None) is function
                if is_ours and isinstance(call := user.parent(mention), ast.Call) and call.func is mention:
                    given += [
                        (node, user) for key, node in _bound(call.args, call.keywords, names) if key == name
                    ]
        return _union(self.of(node, user) for node, user in given) | {UNKNOWN}

    def _of_attribute(self, node: ast.Attribute, file: File) -> Flow:
        owner = next((n for n in file.ancestors(node) if isinstance(n, ast.ClassDef)), None)
        if owner is None:
            return frozenset([UNKNOWN])
        cls = self.classes.get(owner, file)
        if node.attr in cls.fields:
            return self.of_field(cls, node.attr)
        constant = cls.constant(node.attr)
        if constant and isinstance(constant[0], ast.Lambda):  # a method, which gets `self` first
            return frozenset([UNKNOWN])
        given = [(constant[0], constant[1].file)] if constant else []
        for member in cls.mro:
            for mention in member.file.mentions.get(node.attr, ()):
                statement = member.file.parent(mention)
                if isinstance(statement, ast.Assign) and mention in statement.targets:
                    if member.node in member.file.ancestors(mention):
                        given.append((statement.value, member.file))
        return _union(self.of(value, user) for value, user in given) if given else frozenset([UNKNOWN])

    def is_method(self, node: ast.expr, file: File) -> bool:
        """For `self.name`."""
        owner = next((n for n in file.ancestors(node) if isinstance(n, ast.ClassDef)), None)
        cls = owner and self.classes.get(owner, file)
        return not cls or not cls.framework or bool(cls.method(getattr(node, "attr", "")))

    def _of_call(self, node: ast.Call, file: File) -> Flow:
        name = self.index.external_name(node.func, file)
        if node.args and name == "functools.partial":
            held = self.of(node.args[0], file)
            return frozenset(replace(h, partials=h.partials | {(node, file)}) for h in held)
        if name in _PASS_ITEMS_ON or name in (f"{ADAPTER}.of", "jax.jit") or linen_name(name) in LIFTS:
            return _union(
                self.of(arg, file)
                for arg in [*node.args, *(k.value for k in node.keywords if name == "dict")]
            )
        if name == "getattr" and node.args:
            owner = self.index.external_name(node.args[0], file)
            return frozenset([Held("library", f"{owner}.*") if owner else UNKNOWN])
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("get", "values", "items") and not name:
            return self.of(node.func.value, file)
        results: set[Held] = set()
        for callee in self.of(node.args[0] if name == ADAPTER and node.args else node.func, file):
            if callee.kind == "class":
                results.add(Held("instance", callee.name, callee.node, callee.file))
            elif callee.kind == "function" and callee.node and callee.file:
                results.update(*(self.of(value, callee.file) for value in returned(callee.node)))
            else:
                results.add(Held("library", f"{callee.name}()") if callee.kind == "library" else UNKNOWN)
        return frozenset(results)

    @cached_property
    def _subclasses(self) -> dict[ModuleClass, list[ModuleClass]]:
        subclasses = defaultdict(list)
        for cls in self.classes.linen:
            for base in cls.lineage:
                subclasses[base].append(cls)
        return subclasses

    @cached_property
    def _arguments(self) -> dict[tuple[ModuleClass | None, str], list[tuple[ast.expr, File]]]:
        """What each field is given. `None` stands for calls through a factory, which could be of any class."""
        arguments = defaultdict(list)
        for file in self.classes.files.values():
            for call, cls, args in self._constructions(file):
                given = _bound(args, call.keywords, cls.positional_fields if cls else ())
                for name, node in (*given, *_spread(call, file)):
                    if not isinstance(node, ast.Constant):
                        arguments[cls, name].append((node, file))
        return arguments

    @cached_property
    def keywords_for_factories(self) -> frozenset[str | None]:
        """The keywords of all calls whose callee is held in a variable or a field. `None` stands for `**`."""
        calls = (found for file in self.classes.files.values() for found in self._constructions(file))
        return frozenset(keyword.arg for call, cls, _ in calls if cls is None for keyword in call.keywords)

    def _constructions(self, file: File) -> Iterator[tuple[ast.Call, ModuleClass | None, list[ast.expr]]]:
        for call in file.calls:
            callee, args = call.func, call.args
            if args and _last_name(callee) in ("partial", "NNXToLinen"):
                callee, args = args[0], args[1:]
            if not (args or call.keywords):
                continue
            if _last_name(callee) in self.classes.names and (cls := self.classes.of(callee, file)):
                yield call, cls, args
            elif call.keywords and _is_variable(callee, file):
                yield call, None, []

    def builds_layers(self, node: ast.AST, file: File) -> bool:
        """Whether running this code may construct a Linen module, or something only Linen can use."""
        if node not in self._builds:
            self._builds[node] = False
            self._builds[node] = any(self._is_builder(part, file) for part in evaluated_names(node))
        return self._builds[node]

    def _is_builder(self, node: ast.expr, file: File) -> bool:
        target = self.index.resolve(node, file)
        if isinstance(target, External):
            name = linen_name(target.name)
            return name in MODULE_CLASSES | LIFTS | SCOPE_BOUND | PARTITIONING or target.name.startswith(
                ADAPTER
            )
        if isinstance(target, Definition) and isinstance(target.node, ast.ClassDef):
            is_owner = isinstance(file.parent(node), ast.Attribute)
            return self.classes.get(target.node, target.file).framework == "linen" and not is_owner
        if isinstance(target, Definition):
            return self.builds_layers(target.node, target.file)
        if isinstance(target, Binding) and target.value and isinstance(target.scope.node, ast.Module):
            return self.builds_layers(target.value, target.scope.file)
        return False


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_variable(node: ast.expr, file: File) -> bool:
    """Whether a callee is held in a variable or a field, rather than defined or imported."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    bindings = file.scope_of(node).lookup(node.id) if isinstance(node, ast.Name) else []
    return not isinstance(node, ast.Name) or any(isinstance(b.node, ast.Name | ast.arg) for b in bindings)


def returned(function: ast.AST) -> list[ast.expr]:
    if isinstance(function, ast.Lambda):
        return [function.body]
    values, pending = [], list(child_nodes(function))
    for node in pending:
        if isinstance(node, ast.Return) and node.value:
            values.append(node.value)
        elif isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case) and not isinstance(
            node, FUNCTIONS
        ):
            pending += child_nodes(node)
    return values


def evaluated_names(root: ast.AST) -> Iterator[ast.expr]:
    """The names and dotted names in some code, other than those in annotations and `isinstance` tests."""
    pending = [root]
    for node in pending:
        if isinstance(node, ast.Name | ast.Attribute):
            yield node
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("isinstance", "issubclass"):
            continue
        skipped = (getattr(node, "annotation", None), getattr(node, "returns", None))
        pending += (child for child in child_nodes(node) if child not in skipped)


def _parts(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, ast.BoolOp | ast.Dict):
        return list(node.values)
    if isinstance(node, ast.List | ast.Tuple):
        return list(node.elts)
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.ListComp | ast.GeneratorExp):
        return [node.elt]
    return [node.value] if isinstance(node, ast.Subscript | ast.Starred | ast.DictComp) else []


def _iterated(name: ast.AST, target: ast.expr, iterable: ast.expr) -> ast.expr:
    """The container that a loop variable comes from, seen through `zip` and `enumerate`."""
    if isinstance(target, ast.Tuple) and isinstance(iterable, ast.Call):
        function = ast.unparse(iterable.func)
        sources = {"zip": iterable.args, "enumerate": [ast.Constant(0), *iterable.args]}.get(function, [])
        for part, source in zip(target.elts, sources):
            if name in descendants(part):
                return _iterated(name, part, source)
    return iterable


def _bound(
    args: list[ast.expr], keywords: list[ast.keyword], names: Iterable[str]
) -> list[tuple[str, ast.expr]]:
    return [*zip(names, args), *((keyword.arg, keyword.value) for keyword in keywords if keyword.arg)]


def _spread(call: ast.Call, file: File) -> Iterator[tuple[str, ast.expr]]:
    """The entries of `**options`, where that is a variable that holds a dict written out."""
    for mapping in (keyword.value for keyword in call.keywords if not keyword.arg):
        bindings = file.scope_of(mapping).lookup(mapping.id) if isinstance(mapping, ast.Name) else []
        for value in (binding.value for binding in bindings if binding.scope.file is file):
            if isinstance(value, ast.Call) and ast.unparse(value.func) == "dict":
                yield from _bound([], value.keywords, ())
            elif isinstance(value, ast.Dict):
                entries = zip(value.keys, value.values)
                yield from ((str(key.value), node) for key, node in entries if isinstance(key, ast.Constant))


def _values_under(name: str, file: File, modules: Container[str]) -> Iterator[ast.expr]:
    """Keywords that go straight to one of the `modules` do not count."""
    for node in descendants(file.tree):
        match node:
            case ast.Call(func=callee, keywords=keywords) if _last_name(callee) not in modules:
                yield from (keyword.value for keyword in keywords if keyword.arg == name)
            case ast.Dict(keys=keys, values=values):
                yield from (value for key, value in zip(keys, values) if getattr(key, "value", None) == name)
            case ast.Assign(targets=[ast.Attribute(value=owner, attr=key)], value=value) if key == name:
                yield from [value] * (ast.unparse(owner) != "self")
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=key))], value=value) if (
                key == name
            ):
                yield value


def _union(flows: Iterable[Flow]) -> Flow:
    return _NOTHING.union(*flows)
