"""Reads the `init` and `apply` calls of models that can be followed to all their uses."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field

from nnx_codemod.callers.editor import Editor
from nnx_codemod.callers.flow import Flow, Place, bound, sources
from nnx_codemod.callers.models import Model
from nnx_codemod.callers.program import Program, Unfit, is_read, is_spread, keywords
from nnx_codemod.callers.sizes import SizeCode, argument_of, is_pure, may_be_none
from nnx_codemod.callers.uses import Use, method_name
from nnx_codemod.project.file import defaults
from nnx_codemod.project.names import free_name

OPTIONS = ("rngs", "mutable", "method")
_TRANSFORMS = ("jax.jit", "jax.vmap", "jax.pmap")


@dataclass(eq=False)
class Group:
    """Constructions whose models reach the same variables or attributes, and so have to take one form."""

    program: Program
    uses: list[Use] = field(default_factory=list)
    inits: dict[Use, list[ast.Call]] = field(default_factory=dict)
    #: Each call of `apply`, with the model or with the `apply` that was passed on.
    applies: dict[ast.Call, ast.expr] = field(default_factory=dict)
    #: Each `model.apply` that is passed on, and each that is given to a transform.
    passed: list[ast.Attribute] = field(default_factory=list)
    transformed: list[ast.Attribute] = field(default_factory=list)
    #: Each `model.apply = ...`.
    overrides: list[ast.Assign] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.functions = Flow(self.program)

    @property
    def models(self) -> list[Model]:
        return [use.model for use in self.uses if use.model]

    @property
    def places(self) -> list[Place]:
        return [
            *dict.fromkeys(place for use in self.uses for place in use.flow.places),
            *self.functions.places,
        ]

    @property
    def streams(self) -> set[str]:
        return {stream for model in self.models for stream in model.streams}

    @property
    def has_statistics(self) -> bool:
        return any(model.has_statistics for model in self.models)

    def read(self) -> None:
        """Raises `Unfit` unless every use is one of the known kinds, and nothing else reaches them."""
        program = self.program
        for use in self.uses:
            if (
                use.is_class
                or not use.model
                or not use.model.is_simple
                or not use.flow.is_direct
                or is_spread(use.call)
            ):
                raise Unfit(use.call)
            self.inits[use] = []
            for end in use.flow.ends:
                self._read_end(use, end)
        for end in self.functions.ends:
            call = program.parent(end)
            if not isinstance(call, ast.Call) or call.func is not end or not self.functions.is_direct:
                raise Unfit(end)
            self.applies[call] = end
        reached = {
            node for flow in (self.functions, *(use.flow for use in self.uses)) for node, _ in flow.reached
        }
        for source in (source for place in self.places for source in sources(program, place)):
            if source not in reached and ast.unparse(source) != "None":
                raise Unfit(source)
        if len(self.streams) > 1 or "" in self.streams or not self.functions.is_direct:
            raise Unfit(self.uses[0].call)

    def _read_end(self, use: Use, end: ast.expr) -> None:
        program, member = self.program, self.program.parent(end)
        user = member and program.parent(member)
        if not isinstance(member, ast.Attribute) or member.attr not in ("init", "apply"):
            raise Unfit(end)
        is_called = isinstance(user, ast.Call) and user.func is member
        if member.attr == "init":
            if isinstance(user, ast.Call) and program.called(user) == "jax.jit" and not user.keywords:
                member, user = user, program.parent(user)
            if not isinstance(user, ast.Call) or user.func is not member or is_spread(user) or not user.args:
                raise Unfit(end)
            self.inits[use].append(user)
        elif is_called:
            self.applies[user] = end  # type: ignore[index]
        elif isinstance(user, ast.Assign) and not is_read(member):
            self.overrides.append(user)
        elif program.called(user) in _TRANSFORMS:
            self.transformed += [member] * (member not in self.transformed)
        elif member not in self.passed:
            self.passed.append(member)
            self.functions.follow(member)


def groups(program: Program, uses: Sequence[Use]) -> list[Group]:
    found: list[tuple[set[Place], list[Use]]] = []
    for use in uses:
        functions = Flow(program)
        for member in map(program.parent, use.flow.ends):
            if isinstance(member, ast.Attribute) and member.attr == "apply" and is_read(member):
                functions.follow(member)
        places = {*use.flow.places, *functions.places}
        linked = [entry for entry in found if entry[0] & places]
        found = [entry for entry in found if entry not in linked]
        found.append(
            (places.union(*(entry[0] for entry in linked)), [*(u for entry in linked for u in entry[1]), use])
        )
    return [Group(program, members) for _, members in found]


def construction(use: Use, init: ast.Call, editor: Editor) -> str:
    """The call of the NNX constructor. It stands where `init` did, so its arguments must not change before that."""
    program, model = use.program, use.model
    assert model
    first, second = program.statement(use.call), program.statement(init)
    block = editor.file.block_of(second)
    if first not in block[: block.index(second) + 1] or program.scope(init) is not program.scope(use.call):
        raise Unfit(init)
    if not all(
        isinstance(s, ast.Assign | ast.Return | ast.Expr) and editor.file.owns_its_lines(s)
        for s in (first, second)
    ):
        raise Unfit(init)
    arguments = [*use.call.args[1:], *(k for k in use.call.keywords if k.arg in model.parameters)]
    between = [n for s in block[block.index(first) + 1 : block.index(second)] for n in ast.walk(s)]
    read = {n.id for argument in arguments for n in ast.walk(argument) if isinstance(n, ast.Name)} - {"self"}
    read |= {
        ast.unparse(n) for argument in arguments for n in ast.walk(argument) if isinstance(n, ast.Attribute)
    }
    written = [n for n in between if isinstance(getattr(n, "ctx", None), ast.Store | ast.Del)]
    written += [
        n.func.value
        for n in between
        if isinstance(n, ast.Call)
        and isinstance(n.func, ast.Attribute)
        and n.func.attr in ("update", "append", "pop")
    ]
    is_changed = any(
        ast.unparse(part) in read for node in written for part in ast.walk(node) if isinstance(part, ast.expr)
    )
    is_conditional = any(isinstance(n, ast.IfExp | ast.BoolOp) for n in editor.file.ancestors(init))
    if (
        is_changed
        or is_conditional
        or between
        and not all(is_pure(program, argument) for argument in arguments)
    ):
        raise Unfit(init)
    key = program.only_value(init.args[0])
    seed = editor[init.args[0]]
    if isinstance(key, ast.Dict) or program.called(key) == "dict":
        seed = entry(program, editor, init.args[0], "params")
    return editor.call(
        editor[use.call.args[0]],
        *arguments,
        *_sizes(model, init, editor),
        f"rngs={editor.spell('flax.nnx.Rngs')}({seed})",
    )


def _sizes(model: Model, init: ast.Call, editor: Editor) -> list[str]:
    program, function = model.program, model.methods.get("__call__")
    if not function or {*OPTIONS} & keywords(init).keys():
        raise Unfit(init)
    passed = bound(function, init)
    given = defaults(function.args) | passed
    rules = model.sizes_from("__call__") or {}
    left_out = {
        s
        for s, r in rules.items()
        if may_be_none(model, "__call__", s, r) and ast.unparse(given[argument_of(r)]) == "None"
    }
    wanted = [argument_of(rule) for size, rule in rules.items() if size not in left_out]
    sizes, hoisted = SizeCode(program, editor, given), {}
    if len(passed) != len(init.args) + len(init.keywords) or any(
        not isinstance(given[n], ast.Constant) for n in wanted if n not in passed
    ):
        raise Unfit(init)
    for name, value in list(passed.items())[1:]:
        if not is_pure(program, value) and wanted.count(name) != 1:  # it has to run once, as before
            hoisted[name] = new_name(editor, init, f"example_{name}")
            editor.above[program.statement(init)].append(f"{hoisted[name]} = {editor[value]}")
    sizes.spelled = lambda name: hoisted.get(name) or (
        editor[given[name]] if name in passed else ast.unparse(given[name])
    )
    return [f"{size}={'None' if size in left_out else sizes.code(rule)}" for size, rule in rules.items()]


def new_name(editor: Editor, near: ast.AST, wish: str) -> str:
    """A name for a variable beside `near`, which hides no other."""
    scope = editor.file.scope_of(near)
    taken = editor.variables.setdefault(scope.node, set())
    for node in ast.walk(scope.node):
        # An inner function's own variable is no obstacle.
        if isinstance(node, ast.Name) and all(
            b.scope is scope or scope.node not in editor.file.ancestors(b.scope.node)
            for b in editor.file.scope_of(node).lookup(node.id)
        ):
            taken.add(node.id)
    outer = [
        editor.variables.get(node, set())
        for node in editor.file.ancestors(scope.node)
        if wish.endswith("graphdef")
    ]
    name = free_name(
        wish,
        (taken | scope.bindings.keys() | {n for names in outer for n in names})
        - editor.freed.get(scope.node, set()),
    )
    taken.add(name)
    editor.freed.get(scope.node, set()).discard(name)
    return name


def entries(program: Program, node: ast.expr) -> dict[str, ast.expr] | None:
    """Those of a dict that is written out."""
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        return {key.value: value for key, value in zip(node.keys, node.values)}  # type: ignore[union-attr]
    is_call = (
        isinstance(node, ast.Call)
        and program.called(node) == "dict"
        and not node.args
        and not is_spread(node)
    )
    return keywords(node) if is_call else None  # type: ignore[arg-type]


def entry(program: Program, editor: Editor, node: ast.expr, key: str) -> str:
    found = entries(program, node) or {}
    if key in found and all(is_pure(program, value) for name, value in found.items() if name != key):
        return editor[found[key]]
    return f"{editor[node]}[{editor.string(key)}]"


def key_of(group: Group, call: ast.Call, editor: Editor) -> str | None:
    """The key that a call of `apply` gives to the model's one stream."""
    rngs = keywords(call).get("rngs")
    if rngs is None or not group.streams and is_pure(group.program, rngs):
        return None
    given = entries(group.program, group.program.only_value(rngs)) or {}
    for stream in (*group.streams, "params"):
        if stream in given:
            return entry(group.program, editor, rngs, stream)
    raise Unfit(rngs)


def invocation(group: Group, call: ast.Call, editor: Editor, model: str) -> str:
    """The call of the NNX model that does what a call of `apply` did."""
    program, method = group.program, keywords(call).get("method")
    if (
        not call.args
        or isinstance(call.args[0], ast.Starred)
        or "**" in keywords(call)
        and has_hidden_options(group)
    ):
        raise Unfit(call)
    if method is not None:
        name = method_name(method)
        others = [
            keywords(c)["method"] for c in program.all(ast.Call) if "method" in keywords(c) and c is not call
        ]
        if name and all(name in member.methods for member in group.models):
            model += f".{name}" * (name != "__call__")
        elif (
            isinstance(method, ast.Name)
            and others
            and all(isinstance(other, ast.Constant) for other in others)
        ):
            model = f"getattr({model}, {editor[method]} or {editor.string('__call__')})"
        else:
            raise Unfit(method)
    return editor.call(model, *call.args[1:], *(k for k in call.keywords if k.arg not in OPTIONS))


def has_hidden_options(group: Group, options: Sequence[str] = OPTIONS[:2]) -> bool:
    """Whether an option of `apply` is given anywhere but in a call of it, so that `**kwargs` may carry it."""
    program = group.program
    named: list[ast.AST] = [
        k for k in program.all(ast.keyword) if k.arg in options and program.parent(k) not in group.applies
    ]
    named += [node for node in program.all(ast.Constant) if node.value in options]
    return any(not program.is_module_class(program.enclosing(node, ast.ClassDef)) for node in named)
