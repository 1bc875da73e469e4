"""Follows a value to every expression that may hold it, with no regard to the order of statements.

Attributes are told apart by their names alone, which errs towards more uses.
"""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterator
from functools import cache

from nnx_codemod.callers.program import Program, Variable, is_read, keywords, parts, positional
from nnx_codemod.project.file import defaults, parameters

#: A variable, or the name of an attribute.
Place = Variable | str
#: Where the value lies within tuples, outermost first. `None` is any item of any container.
Nesting = tuple[int | None, ...]
#: These return a function that takes the same arguments as the one they are given.
_SAME_ARGUMENTS = ("jax.grad", "jax.value_and_grad", "jax.vmap", "jax.jit", "jax.pmap")
_DEEPEST = 3


class Flow:
    def __init__(self, program: Program):
        self.program = program
        self.reached: dict[tuple[ast.expr, Nesting], None] = {}
        self.places: dict[Place, None] = {}
        #: The expressions that use the value, rather than pass it on.
        self.ends: list[ast.expr] = []
        #: Whether it only ever moves by assignment, or as an argument of a function that is called by name.
        self.is_direct = True
        self._pending: deque[tuple[ast.expr, Nesting]] = deque()

    def follow(self, node: ast.expr, nesting: Nesting = ()) -> None:
        self._queue(node, nesting)
        self._run()

    def follow_variable(self, name: ast.AST) -> None:
        self._store(name, ())
        self._run()

    def _run(self) -> None:
        while self._pending:
            self._step(*self._pending.popleft())

    def _queue(self, node: ast.expr, nesting: Nesting) -> None:
        if (node, nesting) not in self.reached and len(nesting) <= _DEEPEST:
            self.reached[node, nesting] = None
            self._pending.append((node, nesting))

    def _step(self, node: ast.expr, nesting: Nesting) -> None:
        match parent := self.program.parent(node):
            case ast.Assign(targets):
                for target in targets:
                    self._store(target, nesting)
            case ast.AnnAssign(target) | ast.NamedExpr(target):
                self._store(target, nesting)
            case ast.Tuple(items) if not any(isinstance(item, ast.Starred) for item in items):
                self._queue(parent, (items.index(node), *nesting))
            case ast.Tuple() | ast.List() | ast.Dict() | ast.ListComp() | ast.DictComp():
                self._stray(parent, (None, *nesting))
            case ast.IfExp() | ast.BoolOp():
                self._stray(parent, nesting)
            case ast.Subscript(value, index) if value is node and nesting:
                if not isinstance(index, ast.Constant) or nesting[0] in (None, index.value):
                    self._stray(parent, nesting[1:])
            case ast.For(target) | ast.comprehension(target) if nesting:
                self.is_direct = False
                self._store(target, nesting[1:])
            case ast.Return():
                function = self.program.enclosing(parent, ast.FunctionDef)
                self.is_direct = False
                for call in calls_of(self.program, function) if function else ():
                    self._queue(call, nesting)
            case ast.Call() | ast.keyword() if getattr(parent, "func", None) is not node:
                self._pass(node, nesting)
            case _:
                self._end(node, nesting)

    def _stray(self, node: ast.expr, nesting: Nesting) -> None:
        self.is_direct = False
        self._queue(node, nesting)

    def _end(self, node: ast.expr, nesting: Nesting) -> None:
        self.is_direct &= not nesting
        self.ends.append(node)

    def _store(self, target: ast.AST, nesting: Nesting) -> None:
        match target:
            case ast.Name(name) if bindings := self.program.bindings(target):
                self._enter((bindings[0].scope, name), nesting)
            case ast.Attribute(_, name):
                self._enter(name, nesting)
            case ast.Tuple(items) | ast.List(items) if nesting:
                is_exact = nesting[0] is not None and not any(isinstance(i, ast.Starred) for i in items)
                self.is_direct &= is_exact
                for item in items[nesting[0] :][:1] if is_exact else items:
                    self._store(item, nesting[1:])
            case ast.Subscript(holder):
                self.is_direct = False
                self._store(holder, (None, *nesting))
            case _:
                self.is_direct = False

    def _enter(self, place: Place, nesting: Nesting) -> None:
        self.places[place] = None
        self.is_direct &= not nesting
        for read in reads(self.program, place):
            self._queue(read, nesting)

    def _pass(self, node: ast.expr, nesting: Nesting) -> None:
        program = self.program
        call = program.enclosing(node, ast.Call)
        assert call
        name = next((name for name, value in keywords(call).items() if value is node), None)
        functions = callees(program, call)
        for function, skipped in functions:
            given = [
                parameter for parameter, value in bound(function, call, skipped).items() if value is node
            ]
            if given:
                self._enter((program.file(function).scope_in(function), given[0]), nesting)
            else:
                self.is_direct = False
        if program.called(call) in ("dict", "list", "tuple"):
            self._stray(call, (None, *nesting) if name else nesting)
        elif name and name != "**" and is_record(program, call):
            self._enter(name, nesting)
        elif not functions:
            self._end(node, nesting)


@cache
def reads(program: Program, place: Place) -> list[ast.expr]:
    if not isinstance(place, str):
        return program.reads(place)
    return [
        node for node in program.mentions(place, ast.Attribute) if is_read(node) and not program.target(node)
    ]


def is_record(program: Program, call: ast.Call) -> bool:
    """Whether the call's keywords become attributes, as with a train state or another dataclass."""
    cls = program.definition(call.func)
    if isinstance(cls, ast.ClassDef):
        return not callees(program, call)
    last = ast.unparse(call.func).rpartition(".")[2]
    return last in ("create", "replace", "_replace", "cls", "TrainState") and not callees(program, call)


@cache
def callees(program: Program, call: ast.Call) -> list[tuple[ast.FunctionDef, int]]:
    """The project's functions that the call may run, each with the number of parameters that are bound already."""
    func = program.only_value(call.func)
    while isinstance(func, ast.Call) and program.called(func) in _SAME_ARGUMENTS and func.args:
        func = program.only_value(func.args[0])
    found = program.definition(func)
    classes: list[ast.ClassDef] | None
    if isinstance(found, ast.FunctionDef):
        return [(found, int(any(ast.unparse(d) == "classmethod" for d in found.decorator_list)))]
    if isinstance(found, ast.ClassDef):
        classes, name = program.lineage(found), "__init__"
    elif isinstance(func, ast.Attribute) and not program.target(func):
        owner, name = program.definition(func.value), func.attr
        classes = program.lineage(owner) if isinstance(owner, ast.ClassDef) else None
    else:
        return []
    methods = [m for m in program.methods.get(name, ()) if not classes or program.parent(m) in classes]
    methods.sort(key=lambda method: next((i for i, c in enumerate(classes or ()) if method in c.body), 0))
    is_static = [any(ast.unparse(d) == "staticmethod" for d in method.decorator_list) for method in methods]
    return [(method, int(not static)) for method, static in zip(methods, is_static)][: 1 if found else None]


def calls_of(program: Program, function: ast.FunctionDef) -> list[ast.Call]:
    return _calls(program).get(function, [])


@cache
def _calls(program: Program) -> dict[ast.FunctionDef, list[ast.Call]]:
    found: dict[ast.FunctionDef, list[ast.Call]] = {}
    for call in program.all(ast.Call):
        for function, _ in callees(program, call):
            found.setdefault(function, []).append(call)
    return found


def bound(function: ast.FunctionDef, call: ast.Call, skipped: int = 0) -> dict[str, ast.expr]:
    """The arguments by parameter, as far as no `*` or `**` hides that."""
    found = {}
    for name, argument in zip(positional(function)[skipped:], call.args):
        if isinstance(argument, ast.Starred):
            break
        found[name] = argument
    names = {parameter.arg for parameter in parameters(function.args)}
    return found | {name: value for name, value in keywords(call).items() if name in names}


def sources(program: Program, place: Place) -> Iterator[ast.AST]:
    """All that may be put in a place: an expression, or where that cannot be told, the node that binds it."""
    if isinstance(place, str):
        stores: list[ast.AST] = [n for n in program.mentions(place, ast.Attribute) if not is_read(n)]
        for call in program.all(ast.Call):
            if place in keywords(call) and is_record(program, call):
                yield keywords(call)[place]
    else:
        scope, name = place
        stores = [binding.node for binding in scope.bindings[name]]
        stores += [n for n in scope.uses(name) if not is_read(n) and n not in stores]  # by `global`
    for store in stores:
        parent = program.parent(store)
        if isinstance(store, ast.arg):
            yield from _arguments(program, store)
        elif isinstance(parent, ast.Assign | ast.AnnAssign):
            yield from filter(None, [parent.value])
        elif isinstance(parent, ast.Tuple) and isinstance(
            value := getattr(program.parent(parent), "value", 0), ast.Tuple
        ):
            yield value.elts[parent.elts.index(store)] if len(value.elts) == len(parent.elts) else store  # type: ignore[arg-type]
        else:
            yield store


def _arguments(program: Program, parameter: ast.arg) -> Iterator[ast.AST]:
    function = program.parent(program.parent(parameter))
    if not isinstance(function, ast.FunctionDef):
        yield parameter
        return
    calls = calls_of(program, function)
    for call in calls:
        skipped = dict(callees(program, call))[function]
        yield (defaults(function.args) | bound(function, call, skipped)).get(parameter.arg, call)
    # A function that is handed to `jit`, `partial` or a library has calls that cannot be seen, or static arguments.
    seen = {node for call in calls for node in (call.func, *ast.walk(program.only_value(call.func)))}
    named = [] if function.name == "__init__" else program.mentions(function.name, ast.expr)
    named = [
        n
        for n in named
        if program.definition(n) is function or isinstance(n, ast.Attribute) and not program.target(n)
    ]
    options = [k.arg or "" for node in (*function.decorator_list, *seen) for k in parts(node, ast.keyword)]
    if not seen.issuperset(named) or any("static" in option for option in options):
        yield parameter
