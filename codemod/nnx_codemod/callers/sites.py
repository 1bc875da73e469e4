"""Finds the `init` and `apply` calls of models that can be followed to all their uses, and translates them."""

from __future__ import annotations

import ast
from ast import unparse
from collections.abc import Iterable, Sequence

from nnx_codemod.callers.editor import Editors
from nnx_codemod.callers.flow import Flow, Place, bound, sources
from nnx_codemod.callers.models import Model
from nnx_codemod.callers.program import Program, Unfit, is_read, is_spread, keywords, need, parts
from nnx_codemod.callers.proofs import has_one_graphdef
from nnx_codemod.callers.sizes import SizeCode, argument_of, is_pure, may_be_none
from nnx_codemod.callers.uses import Use, method_name
from nnx_codemod.project.file import defaults

OPTIONS = ("rngs", "mutable", "method")


class Group:
    """Constructions whose models reach the same variables or attributes, and so have to take one form."""

    def __init__(self, program: Program, uses: Iterable[Use], editors: Editors):
        self.program, self.uses, self.editors = program, [*uses], editors
        self.models = [model for use in self.uses for model in use.models]
        self.streams = {stream for model in self.models for stream in model.streams}
        self.has_statistics = any(model.has_statistics for model in self.models)
        self.inits: dict[Use, list[ast.Call]] = {use: [] for use in self.uses}
        #: Each call of `apply`, with the model or with the `apply` that was passed on.
        self.applies: dict[ast.Call, ast.expr] = {}
        #: Each `model.apply` that is passed on, each that is given to a transform, and each assignment to one.
        self.passed: list[ast.Attribute] = []
        self.transformed: list[ast.Attribute] = []
        self.overrides: list[ast.Assign] = []
        self.unknown: list[ast.expr] = []
        self.functions = Flow(program)
        for use in self.uses:
            for end in use.flow.ends:
                self._sort(use, end)
        for end in self.functions.ends:
            if isinstance(call := program.parent(end), ast.Call) and call.func is end:
                self.applies[call] = end
            else:
                self.unknown.append(end)
        self.flows = [*(use.flow for use in self.uses), self.functions]
        self.places: list[Place] = [*dict.fromkeys(place for flow in self.flows for place in flow.places)]

    def _sort(self, use: Use, end: ast.expr) -> None:
        program, member = self.program, self.program.parent(end)
        user = program.parent(member)
        match member, user:
            case ast.Attribute(attr="init"), ast.Call(func):
                is_jitted = program.called(user) == "jax.jit" and not user.keywords
                call = program.parent(user) if is_jitted else user
                is_called = isinstance(call, ast.Call) and call.func is (user if is_jitted else member)
                self.inits[use] += [call] if isinstance(call, ast.Call) else []
                self.unknown += [] if is_called else [end]
            case ast.Attribute(attr="apply"), ast.Call(func) if func is member:
                self.applies[user] = end
            case ast.Attribute(attr="apply"), ast.Assign() if not is_read(member):
                self.overrides.append(user)
            case ast.Attribute(attr="apply"), _ if program.called(user) in (
                "jax.jit",
                "jax.vmap",
                "jax.pmap",
            ):
                self.transformed.append(member)
            case ast.Attribute(attr="apply"), _:
                self.passed.append(member)
                self.functions.follow(member)
            case _:
                self.unknown.append(end)

    def check(self) -> None:
        """Raises `Unfit` unless every use is one of the known kinds, and nothing else reaches them."""
        need(not self.unknown and all(flow.is_direct for flow in self.flows))
        need(all(use.model and not use.is_class and not is_spread(use.call) for use in self.uses))
        need(len(self.streams) <= 1 and "" not in self.streams and all(map(has_one_graphdef, self.models)))
        reached = {node for flow in self.flows for node, _ in flow.reached}
        others = (source for place in self.places for source in sources(self.program, place))
        need(all(source in reached or unparse(source) == "None" for source in others))

    def take_construction(self, use: Use, init: ast.Call) -> str:
        """Removes the assignment of the model and returns its target, which must not be read before `init`."""
        program, editor, statement = self.program, self.editors.of(init), self.program.statement(use.call)
        match statement:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
                targets = dict(zip(values, names))
            case ast.Assign([name], value):
                targets = {value: name}
            case _:
                raise Unfit(statement)
        need(use.call in targets and targets.keys() <= {other.call for other in self.uses})
        gap = range((statement.end_lineno or 0) + 1, program.statement(init).lineno)
        need(not any(program.file(n) is editor.file and n.lineno in gap for n, _ in use.flow.reached))
        need(f"{unparse(targets[use.call])}.init" in map(unparse, parts(init.func, ast.Attribute)))
        editor.replace(statement, "")
        return editor[targets[use.call]]

    def construction(self, use: Use, init: ast.Call) -> str:
        """The call of the NNX constructor. It stands where `init` did, so its arguments must stay the same."""
        program, model, editor = self.program, use.models[0], self.editors.of(init)
        first, second = program.statement(use.call), program.statement(init)
        block = editor.file.block_of(second)
        need(first in block[: block.index(second)] and program.scope(init) is program.scope(use.call))
        need(isinstance(second, ast.Assign | ast.Return | ast.Expr) and init.args and not is_spread(init))
        need(all(map(editor.file.owns_its_lines, (first, second))))
        need(not any(isinstance(node, ast.IfExp | ast.BoolOp) for node in editor.file.ancestors(init)))
        arguments = [*use.call.args[1:], *(k for k in use.call.keywords if k.arg in model.parameters)]
        between = [n for s in block[block.index(first) + 1 : block.index(second)] for n in parts(s, ast.expr)]
        written = [node for node in between if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)]
        written += [node for node in between if getattr(node, "attr", "") in ("update", "append", "pop")]
        read = {unparse(node) for a in arguments for node in parts(a, ast.expr) if is_read(node)} - {"self"}
        need(read.isdisjoint(unparse(part) for node in written for part in parts(node, ast.expr)))
        need(not between or all(is_pure(program, argument) for argument in arguments))
        has_streams = self.entries(program.only_value(init.args[0]))
        seed = self.entry(init.args[0], "params") if has_streams else editor[init.args[0]]
        rngs = f"rngs={editor.spell('flax.nnx.Rngs')}({seed})"
        return editor.call(editor[use.call.args[0]], *arguments, *self._sizes(model, init), rngs)

    def _sizes(self, model: Model, init: ast.Call) -> list[str]:
        editor, function = self.editors.of(init), need(model.methods.get("__call__"))
        passed, rules = bound(function, init), model.sizes_from("__call__") or {}
        need(len(passed) == len(init.args) + len(init.keywords))
        given = defaults(function.args) | passed
        absent = {size for size, rule in rules.items() if unparse(given[argument_of(rule)]) == "None"}
        absent = {size for size in absent if may_be_none(model, "__call__", size, rules[size])}
        wanted = [argument_of(rule) for size, rule in rules.items() if size not in absent]
        need(all(name in passed or isinstance(given[name], ast.Constant) for name in wanted))
        spelled = {name: editor[value] if name in passed else unparse(value) for name, value in given.items()}
        for name, value in [*passed.items()][1:]:
            if not is_pure(self.program, value) and wanted.count(name) != 1:  # it has to run once, as before
                spelled[name] = editor.new_name(init, f"example_{name}")
                editor.insert(self.program.statement(init), f"{spelled[name]} = {editor[value]}")
        sizes = SizeCode(self.program, editor, given, spelled)
        return [f"{size}={'None' if size in absent else sizes.code(rule)}" for size, rule in rules.items()]

    def entries(self, node: ast.expr) -> dict[str, ast.expr]:
        """Those of a dict that is written out."""
        if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
            return {str(getattr(key, "value", "")): value for key, value in zip(node.keys, node.values)}
        is_call = isinstance(node, ast.Call) and self.program.called(node) == "dict" and not node.args
        return {**keywords(node)} if isinstance(node, ast.Call) and is_call and not is_spread(node) else {}

    def entry(self, node: ast.expr, key: str) -> str:
        found, editor = self.entries(node), self.editors.of(node)
        if key in found and all(is_pure(self.program, value) for name, value in found.items() if name != key):
            return editor[found[key]]
        return f"{editor[node]}[{editor.string(key)}]"

    def key(self, call: ast.Call) -> str | None:
        """The key that a call of `apply` gives to the model's one stream."""
        rngs = keywords(call).get("rngs")
        if rngs is None or not self.streams and is_pure(self.program, rngs):
            return None
        given = self.entries(self.program.only_value(rngs))
        return self.entry(rngs, need([name for name in (*self.streams, "params") if name in given])[0])

    def invocation(self, call: ast.Call, model: str) -> str:
        """The call of the NNX model that does what a call of `apply` did."""
        editor, method = self.editors.of(call), keywords(call).get("method")
        need(call.args and not isinstance(call.args[0], ast.Starred))
        need("**" not in keywords(call) or not self.has_hidden(OPTIONS[:2]))
        if method and all(method_name(method) in member.methods for member in self.models):
            model += f".{method_name(method)}".removesuffix(".__call__")
        elif method:
            others = [
                k.value for k in self.program.all(ast.keyword) if k.arg == "method" and k.value is not method
            ]
            need(isinstance(method, ast.Name) and others and all(isinstance(o, ast.Constant) for o in others))
            model = f"getattr({model}, {editor[method]} or {editor.string('__call__')})"
        return editor.call(model, *call.args[1:], *(k for k in call.keywords if k.arg not in OPTIONS))

    def has_hidden(self, options: Sequence[str]) -> bool:
        """Whether an option of `apply` is given anywhere but in a call of it, so that `**kwargs` may carry it."""
        program = self.program
        given = [
            k for k in program.all(ast.keyword) if k.arg in options and program.parent(k) not in self.applies
        ]
        named = [node for node in program.all(ast.Constant) if node.value in options]
        return not all(map(program.is_in_model, [*given, *named]))

    def unpacked(self, call: ast.Call) -> list[ast.expr]:
        """The two targets of `output, updates = apply(..., mutable=["batch_stats"])`."""
        need(unparse(keywords(call)["mutable"]).strip("[](),") == "'batch_stats'")
        need(all(model.has_statistics for model in self.models))
        match statement := self.program.parent(call):
            case ast.Assign([ast.Tuple([_, ast.Name()] as targets)]):
                return need(self.program.file(call).owns_its_lines(statement) and targets)
        raise Unfit(call)


def groups(program: Program, uses: Sequence[Use], editors: Editors) -> list[Group]:
    found: list[Group] = []
    for use in uses:
        places = {*Group(program, [use], editors).places}
        linked = [group for group in found if not places.isdisjoint(group.places)]
        found = [group for group in found if group not in linked]
        found.append(Group(program, [*(other for group in linked for other in group.uses), use], editors))
    return found
