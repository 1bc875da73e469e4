"""Which objects a piece of code may change, from its syntax and that of the functions which it calls."""

from __future__ import annotations

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from nnx_codemod.discover.classes import Classes
from nnx_codemod.discover.flows import returned
from nnx_codemod.project.file import FUNCTIONS, Binding, File, defaults, parameters
from nnx_codemod.project.index import Definition
from nnx_codemod.project.linen_names import IMPURE_FUNCTIONS, MODULE_API
from nnx_codemod.project.nodes import child_nodes, descendants

#: Libraries whose functions and objects are known not to build Linen modules.
PLAIN_LIBRARIES = frozenset(
    "jax numpy scipy einops optax chex distrax tensorflow_probability absl ml_collections jaxtyping opt_einsum "
    "typing_extensions rlax jraph gin flax more_itertools sympy tensorflow torch h5py tree loguru numpyro".split()
) | frozenset(sys.stdlib_module_names)

#: Methods by which Python's containers, iterators and NumPy's arrays change.
MUTATORS = frozenset(
    "append extend insert pop remove reverse sort clear update setdefault popitem popleft".split()
)
_CHANGING_METHODS = MUTATORS | frozenset(
    "add discard appendleft extendleft rotate move_to_end subtract send fill put "
    "__next__ __setitem__ __delitem__ __iadd__".split()
)
_READING_METHODS = frozenset(
    name
    for kind in (str, tuple, frozenset, int, float, dict)
    for name in dir(kind)
    if name not in _CHANGING_METHODS
) | frozenset(
    "all any argmax argmin argsort astype clip conj cumsum dot flatten item max mean min nonzero prod ravel repeat "
    "reshape round set squeeze std sum swapaxes take tolist transpose var".split()
)
#: Library functions that change their first argument.
_CHANGING_FUNCTIONS = re.compile(
    r"next|itertools\.(islice|takewhile|dropwhile)|setattr|delattr|object\.__setattr__|(numpy\.)?random\.shuffle|heapq\.heap\w+|bisect\.insort\w*"
    r"|operator\.(setitem|delitem|iadd|iconcat|ior)|(list|dict|set)\.(?!get|copy|keys|items|values|fromkeys|index|count)\w+"
    r"|numpy\.(put\w*|copyto|fill_diagonal|place|\w+\.at)"
)
_SEEDED = re.compile(r"\.(RandomState|Random|default_rng|Generator)$")
_MAKE_ITERATORS = re.compile(r"iter|zip|map|filter|enumerate|reversed|itertools\..+")
#: Library functions whose result shares no mutable object with their arguments.
_MAKE_NEW_VALUES = re.compile(
    r"(jax|flax|numpy|scipy|einops|math|chex|optax)\..*|copy\.deepcopy"
    r"|abs|all|any|bool|float|hasattr|int|isinstance|len|max|min|range|repr|round|str|sum|type"
)
_GIVE_ITEMS = frozenset("get items values pop setdefault popitem copy".split())
_COPY = frozenset("list dict tuple set sorted copy.copy".split())


@dataclass(frozen=True)
class Change:
    """The object of an expression is changed in place, or advanced."""

    target: ast.expr
    #: False where code that cannot be read is merely handed the object.
    is_seen: bool = True
    #: Whether something inside the object may be what changes.
    is_deep: bool = True
    #: Whether it is changed by name, here or in a function that is passed it, as the interpreter can follow.
    is_plain: bool = False


@dataclass
class _FunctionEffects:
    #: The changes to the object of each parameter.
    parameters: dict[str, list[Change]] = field(default_factory=dict)
    #: Whether its result may be or hold an object that it was given.
    passes_on: bool = False
    #: Variables from outside it, and attributes of `self`, that it changes.
    outer: set[str] = field(default_factory=set)


def root_name(node: ast.expr) -> str | None:
    """`x` for `x.a[0]`, and `self.a` for `self.a[0]`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
            return f"self.{node.attr}"
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def evaluated(root: ast.AST) -> list[ast.AST]:
    """The nodes that run when `root` does: the bodies of the functions that it defines do not."""
    found = [root]
    for node in found:
        found += () if isinstance(node, FUNCTIONS) else child_nodes(node)
    return found


class Effects:
    def __init__(self, classes: Classes):
        self._classes = classes
        self._index = classes.index
        self._functions: dict[ast.AST, _FunctionEffects] = {}
        self._unrepeatable: dict[ast.expr, bool] = {}
        self._calls: dict[ast.Call, list[Change]] = {}

    def within(self, root: ast.AST, file: File) -> list[Change]:
        """All that running some code may change."""
        changes: list[Change] = []
        for node in evaluated(root):
            if isinstance(node, ast.Call):
                changes += self.of_call(node, file)
            elif isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
                changes.append(_direct(node.value))
            elif isinstance(node, ast.Attribute):
                changes += self.of_reading(node, file)
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                changes.append(replace(_direct(node.target), is_seen=is_in_place(node, file)))
        return changes

    def of_reading(self, node: ast.Attribute, file: File) -> list[Change]:
        """A property may change its object, and so may whoever gets hold of a method that does."""
        if getattr(file.parent(node), "func", None) is node or root_name(node.value) == "self":
            return []
        is_changing = node.attr in _CHANGING_METHODS and not self._index.resolve(node, file)
        return [Change(node.value)] if is_changing or self._changes_its_object(node.attr) else []

    def of_call(self, call: ast.Call, file: File) -> list[Change]:
        """What the call itself may change, leaving aside the evaluation of its arguments."""
        if call not in self._calls:
            self._calls[call] = self._of_call(call, file)
        return self._calls[call]

    def _of_call(self, call: ast.Call, file: File) -> list[Change]:
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        callbacks = [change for given in arguments for change in self._of_callback(given, arguments, file)]
        if found := self._callee(call.func, file):
            return callbacks + self.of_passing(call, *found) + _outer_changes(self.of_function(*found[:2]))
        name = self._index.external_name(call.func, file)
        if _CHANGING_FUNCTIONS.fullmatch(name or ast.unparse(call.func)):
            return callbacks + [replace(_direct(given), is_plain=False) for given in call.args[:1]]
        if name and (name.partition(".")[0] in PLAIN_LIBRARIES or "." not in name):
            return callbacks + [Change(keyword.value) for keyword in call.keywords if keyword.arg == "out"]
        if self._classes.of(call.func, file) or (root_name(call.func) or "")[5:] in MODULE_API:
            return callbacks
        if isinstance(made := self._index.resolve(call.func, file), Definition) and isinstance(
            made.node, ast.ClassDef
        ):
            constructor = self._classes.get(made.node, made.file).method("__init__")
            return callbacks + (
                self.of_passing(call, constructor[0], constructor[1].file, 1) if constructor else []
            )
        if isinstance(call.func, ast.Attribute) and not name:
            owner = call.func.value
            is_functional = getattr(getattr(owner, "value", None), "attr", "") == "at"  # `x.at[0].add(1)`
            if call.func.attr in _READING_METHODS or is_functional:
                return callbacks
            if self._changes_its_object(call.func.attr):
                return [*callbacks, Change(owner), *(Change(node, is_seen=False) for node in arguments)]
            if call.func.attr in _CHANGING_METHODS and root_name(owner) != "self":
                return [*callbacks, _direct(owner)]
        handed = [getattr(call.func, "value", call.func), *arguments]
        return callbacks + [Change(node, is_seen=False) for node in handed]

    def _changes_its_object(self, method: str) -> bool:
        """Whether some plain class beside the modules has a method of this name that does."""
        return any(self._changes_self(*found) for found in self._plain_methods.get(method, ()))

    def _changes_self(self, method: ast.FunctionDef, file: File) -> bool:
        effects = self.of_function(method, file)
        return bool(effects.outer) or any(change.is_seen for change in effects.parameters.get("self", ()))

    @cached_property
    def _plain_methods(self) -> dict[str, list[tuple[ast.FunctionDef, File]]]:
        methods = defaultdict(list)
        for file in self._classes.files.values():
            for cls in (self._classes.get(node, file) for node in file.classes):
                for node in () if cls.framework else cls.node.body:
                    if (
                        isinstance(node, ast.FunctionDef)
                        and not node.name.startswith("__")
                        and node.name not in _CHANGING_METHODS
                    ):
                        methods[node.name].append((node, file))
        return methods

    def of_passing(
        self, call: ast.Call, function: ast.FunctionDef | ast.Lambda, file: File, skipped: int
    ) -> list[Change]:
        """The arguments that this function changes. It has `skipped` parameters before those of the call."""
        effects = self.of_function(function, file)
        names = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)][skipped:]
        given = [*zip(names, call.args), *((keyword.arg, keyword.value) for keyword in call.keywords)]
        changes = [
            Change(
                node,
                each.is_seen,
                each.is_deep or not variable_name(node),
                each.is_plain and bool(variable_name(node)),
            )
            for name, node in given
            for each in effects.parameters.get(name or "", ())
        ]
        if effects.parameters:  # where starred arguments go is not known
            spread = [node for node in call.args if isinstance(node, ast.Starred)] + call.args[len(names) :]
            changes += [Change(node, is_seen=False) for node in spread]
        return changes

    def _of_callback(self, given: ast.expr, others: list[ast.expr], file: File) -> list[Change]:
        """Whoever is handed a function may call it, with anything else that it is handed."""
        if (found := self._callee(given, file)) is None:
            return []
        effects = self.of_function(*found[:2])
        is_seen = any(change.is_seen for changes in effects.parameters.values() for change in changes)
        return _outer_changes(effects) + [Change(node) for node in others if is_seen and node is not given]

    def _callee(self, node: ast.expr, file: File) -> tuple[ast.FunctionDef | ast.Lambda, File, int] | None:
        if isinstance(node, ast.Lambda):
            return node, file, 0
        if isinstance(node, ast.Attribute) and root_name(node.value) == "self":
            owner = next((n for n in file.ancestors(node) if isinstance(n, ast.ClassDef)), None)
            if found := owner and self._classes.get(owner, file).method(node.attr):
                return found[0], found[1].file, int("staticmethod" not in found[1].decorators(found[0]))
        target = self._index.resolve(node, file)
        if isinstance(target, Definition) and isinstance(target.node, ast.FunctionDef):
            return target.node, target.file, 0
        if isinstance(target, Binding) and isinstance(target.value, ast.Lambda):
            return target.value, target.scope.file, 0
        return None

    def of_function(self, function: ast.FunctionDef | ast.Lambda, file: File) -> _FunctionEffects:
        if function in self._functions:
            return self._functions[function]
        effects = self._functions[function] = _FunctionEffects()  # a recursive call sees what is known so far
        own = file.scope_in(function).bindings
        given = {arg.arg for arg in parameters(function.args)}
        packed = {arg.arg for arg in (function.args.vararg, function.args.kwarg) if arg}
        #: For each variable, the parameters and outer variables that it may be or be part of; and that it may hold.
        same: dict[str, set[str]] = {name: {name} for name in given - packed}
        held: dict[str, set[str]] = {name: {name} for name in packed}

        def origins(node: ast.AST, *, is_deep: bool = True) -> set[str]:
            names = self.shared_names(node, file)
            inner = {each for name in names if is_deep for each in held.get(name, ())}
            return inner | {each for name in names for each in same.get(name, {name} - own.keys())}

        body = function.body if isinstance(function.body, list) else [function.body]
        for statement in body:
            nodes = sorted(evaluated(statement), key=lambda node: getattr(node, "lineno", 0))
            for node in nodes * (1 + isinstance(statement, ast.For | ast.While)):
                if isinstance(node, ast.Global | ast.Nonlocal):
                    effects.outer.update(node.names)
                for names, value, is_item in _flows_in(node):
                    is_new = is_item or (not hasattr(node, "iter") and self.is_new_container(value, file))
                    reached = origins(value)
                    for name in names:
                        (held if is_new else same).setdefault(name, set()).update(reached)
            for change in self.within(statement, file):
                for name in origins(change.target, is_deep=change.is_deep):
                    is_plain = change.is_plain and variable_name(change.target) == name and name not in packed
                    is_deep = change.is_deep or variable_name(change.target) != name
                    if name in given:
                        effects.parameters.setdefault(name, []).append(
                            Change(change.target, change.is_seen, is_deep, is_plain)
                        )
                    elif change.is_seen:
                        effects.outer.add(name)
            if isinstance(statement, ast.Assign) and self.is_new_container(statement.value, file):
                same.update(
                    (target.id, set()) for target in statement.targets if isinstance(target, ast.Name)
                )
        effects.passes_on = is_generator(function) or any(
            origins(value) & given for value in returned(function)
        )
        return effects

    def keeps_state(self, function: ast.FunctionDef | ast.Lambda, file: File) -> bool:
        """Whether it changes the default of a parameter, which lasts from call to call."""
        changed = self.of_function(function, file).parameters
        return any(
            self.is_new_container(default, file) and any(change.is_seen for change in changed.get(name, ()))
            for name, default in defaults(function.args).items()
        )

    def is_new_container(self, node: ast.expr, file: File) -> bool:
        """Whether it makes a new container. The items may still be shared, which only a deeper change shows."""
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.Tuple | ast.BinOp) or is_container(node)
        return self._index.external_name(node.func, file) in _COPY or getattr(node.func, "attr", "") == "copy"

    def shared_names(self, node: ast.AST, file: File) -> set[str]:
        """The variables whose objects, or parts of them, the value of an expression may be or hold."""
        if isinstance(node, ast.Attribute) and node.attr in ("shape", "dtype", "ndim", "size"):
            return set()
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and (name := root_name(node)):
            return {name}
        if isinstance(node, ast.Compare | ast.UnaryOp | ast.JoinedStr | ast.Lambda):
            return set()
        parts = child_nodes(node)
        if isinstance(node, ast.Call):
            parts = self._passed_on(node, file)
        elif isinstance(node, ast.BinOp):  # of lists, if its parts matter
            parts = [part for part in parts if isinstance(part, ast.List | ast.Tuple)]
        elif isinstance(node, ast.ListComp | ast.DictComp | ast.GeneratorExp):
            parts = [generator.iter for generator in node.generators]
        elif isinstance(node, ast.IfExp):
            parts = [node.body, node.orelse]
        elif isinstance(node, ast.Subscript):
            parts = [node.value]
        return {name for part in parts for name in self.shared_names(part, file)}

    def _passed_on(self, call: ast.Call, file: File) -> list[ast.AST]:
        arguments: list[ast.AST] = [*call.args, *call.keywords]
        if found := self._callee(call.func, file):
            return arguments if self.of_function(*found[:2]).passes_on else []
        name = self._index.external_name(call.func, file)
        if name:
            return [] if _MAKE_NEW_VALUES.fullmatch(name) else arguments
        if isinstance(call.func, ast.Attribute) and call.func.attr in _GIVE_ITEMS:
            return [call.func.value, *call.args[1:]]
        is_object = isinstance(self._index.resolve(call.func, file), Definition)
        return arguments if is_object and not self._classes.of(call.func, file) else []

    def is_iterator(self, node: ast.expr, file: File, seen: frozenset[ast.AST] = frozenset()) -> bool:
        """Whether the expression shows that its value is, or holds, an iterator or another object that any use may change."""
        if isinstance(node, ast.IfExp):
            return self.is_iterator(node.body, file, seen) or self.is_iterator(node.orelse, file, seen)
        if isinstance(node, ast.Name):
            values = (b.value for b in file.scope_of(node).lookup(node.id) if b.value and b.value not in seen)
            return any(self.is_iterator(value, file, seen | {value}) for value in values)
        if not isinstance(node, ast.Call):
            items = (
                child_nodes(node) if isinstance(node, ast.List | ast.Tuple | ast.Dict | ast.Attribute) else ()
            )
            return isinstance(node, ast.GeneratorExp) or any(
                isinstance(item, ast.expr) and self.is_iterator(item, file, seen) for item in items
            )
        if isinstance(made := self._index.resolve(node.func, file), Definition) and isinstance(
            made.node, ast.ClassDef
        ):
            cls = self._classes.get(made.node, made.file)
            methods = (
                (part, base.file)
                for base in cls.mro
                for part in base.node.body
                if isinstance(part, ast.FunctionDef)
            )
            return not cls.framework and any(
                self._changes_self(*each) for each in methods if "init" not in each[0].name
            )
        if self._index.external_name(node.func, file) == "functools.partial":
            return any(self.is_iterator(given, file, seen) for given in node.args)
        found = self._callee(node.func, file)
        if found is None or found[0] in seen:
            return bool(_MAKE_ITERATORS.fullmatch(self._index.external_name(node.func, file)))
        return is_generator(found[0]) or any(
            self.is_iterator(result, found[1], seen | {found[0]}) for result in returned(found[0])
        )

    def is_unrepeatable(self, callee: ast.expr, file: File) -> bool:
        """Whether a function draws on a clock or on a global generator of random numbers."""
        if callee not in self._unrepeatable:
            self._unrepeatable[callee] = self.reaches(callee, file, self._is_impure)
        return self._unrepeatable[callee]

    def _is_impure(self, node: ast.expr, file: File) -> bool:
        if (found := self._callee(node, file)) and self.keeps_state(*found[:2]):
            return True
        name = self._index.external_name(node, file)
        return "." in name and name.startswith(IMPURE_FUNCTIONS) and not _SEEDED.search(name)

    def reaches(self, root: ast.AST, file: File, test: Callable[[ast.expr, File], bool]) -> bool:
        """Whether the test holds for a name in this code, or in a function of the project that it leads to."""
        pending, seen = [(root, file)], {root}
        for code, home in pending:
            for node in descendants(code):
                if isinstance(node, ast.Name | ast.Attribute):
                    if test(node, home):
                        return True
                    if (found := self._callee(node, home)) and found[0] not in seen:
                        seen.add(found[0])
                        pending.append(found[:2])
        return False


def is_container(node: ast.expr) -> bool:
    return isinstance(node, ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp)


def is_in_place(node: ast.AugAssign, file: File) -> bool:
    """Whether it shows that its variable holds a container, or a slice, which of a NumPy array is a view."""
    bindings = file.scope_of(node.target).lookup(getattr(node.target, "id", ""))
    keys = (binding.value.slice for binding in bindings if isinstance(binding.value, ast.Subscript))
    return is_container(node.value) or any(isinstance(key, ast.Slice) for key in keys)


def is_generator(function: ast.FunctionDef | ast.Lambda) -> bool:
    body = function.body if isinstance(function.body, list) else [function.body]
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for each in body for node in evaluated(each))


def _direct(owner: ast.expr) -> Change:
    is_named = bool(variable_name(owner))
    return Change(owner, is_deep=not is_named, is_plain=is_named)


def _flows_in(node: ast.AST) -> Iterator[tuple[list[str], ast.expr, bool]]:
    """Variables, a value that they get, and whether it is only put into their objects."""
    if isinstance(
        node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For | ast.comprehension | ast.NamedExpr
    ):
        value = getattr(node, "iter", None) or getattr(node, "value", None)
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        for part in (part for target in targets if value for part in descendants(target)):
            if isinstance(getattr(part, "ctx", None), ast.Store) and (name := root_name(part)):  # type: ignore[arg-type]
                assert value is not None
                is_unpacked = isinstance(value, ast.Tuple | ast.List) and part not in targets
                whole = ast.Subscript(value, value, ast.Load()) if is_unpacked else value
                yield [name], whole, not isinstance(part, ast.Name) or isinstance(node, ast.AugAssign)
    elif (
        isinstance(node, ast.Call)
        and isinstance(node.func, ast.Attribute)
        and node.func.attr in _CHANGING_METHODS
    ):
        if name := root_name(node.func.value):
            yield from (
                ([name], given, True) for given in (*node.args, *(each.value for each in node.keywords))
            )


def _outer_changes(effects: _FunctionEffects) -> list[Change]:
    return [Change(ast.parse(name, mode="eval").body) for name in sorted(effects.outer)]


def variable_name(node: ast.expr) -> str | None:
    """`x` or `self.x`."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self":
        return f"self.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None
