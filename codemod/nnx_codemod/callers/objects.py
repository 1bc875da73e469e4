"""The object rung, for one model whose `TrainState` only ever goes through jitted steps in one function.

The state becomes `model, optimizer`. Any use of it that is not listed here leaves the program to the value rung.
"""

from __future__ import annotations

import ast
from ast import unparse

from nnx_codemod.callers.flow import calls_of
from nnx_codemod.callers.program import Unfit, is_read, is_spread, keywords, need, one, parts, positional
from nnx_codemod.callers.sites import Group
from nnx_codemod.callers.values import TRAIN_STATE
from nnx_codemod.project.file import Scope

_SUMMARIES = ("jax.tree.leaves", "jax.tree_util.tree_leaves", "optax.global_norm", "optax.tree.norm")
#: Optax's words for what sees the structure of the weights.
_STRUCTURAL = ("mask", "multi_transform", "partition", "lookahead")


class Objects:
    def __init__(self, group: Group):
        self.group, self.program, self.use = group, group.program, one(group.uses)
        self.editor = group.editors.of(self.use.call)
        self.file, self.nnx = self.editor.file, self.editor.spell("flax.nnx")
        #: The nodes whose part in the flow has been rewritten.
        self.done: set[ast.AST] = set()
        self.steps: dict[ast.FunctionDef, str] = {}

    def write(self) -> None:
        group, program = self.group, self.program
        need(
            not group.transformed
            and all(program.file(n) is self.file for f in group.flows for n, _ in f.reached)
        )
        optax = [f"{program.called(call)} {[*keywords(call)]}" for call in program.all(ast.Call)]
        need(not any(word in call for call in optax if call.startswith("optax") for word in _STRUCTURAL))
        self.start = self._create()
        self._follow(program.scope(self.start), unparse(self.start.targets[0]), may_train=True)
        need(self.steps and self.done.issuperset(group.applies))

    def _claim(self, scope: Scope) -> None:
        """The names must be free for the objects."""
        old = {*(node for node, _ in self.use.flow.reached), *ast.walk(self.program.statement(self.use.call))}
        names = {
            getattr(n, "id", None) or getattr(n, "arg", None) for n in ast.walk(scope.node) if n not in old
        }
        need(names.isdisjoint(("model", "optimizer")))

    def _count(self, name: ast.expr) -> int:
        """How often a local variable is written or read."""
        return len(one({b.scope for b in self.program.bindings(name)}).uses(unparse(name)))

    def _assignment(self, value: ast.AST) -> ast.Assign:
        statement = self.program.parent(value)
        if (
            isinstance(statement, ast.Assign)
            and len(statement.targets) == 1
            and self.file.owns_its_lines(statement)
        ):
            return statement
        raise Unfit(value)

    def _create(self) -> ast.Assign:
        """Builds both objects. Returns the statement that assigned the state in the function that trains it."""
        group, program, editor = self.group, self.program, self.editor
        init, create = one(group.inits[self.use]), need(program.enclosing(one(group.passed), ast.Call))
        need(getattr(create.func, "attr", "") == "create" and not create.args)
        self._remove_class(parts(create.func, ast.expr)[1])
        is_picked = unparse(program.parent(init)) == f"{unparse(init)}['params']"
        first, fields = self._assignment(program.parent(init) if is_picked else init), keywords(create)
        weights, kinds = unparse(first.targets[0]), ("params", "batch_stats")[: 1 + group.has_statistics]
        expected = {"params": weights} if is_picked else {kind: f"{weights}[{kind!r}]" for kind in kinds}
        need({name: unparse(fields[name]) for name in fields.keys() - {"apply_fn", "tx"}} == expected)
        need(self._count(first.targets[0]) == 1 + len(expected))
        self._claim(program.scope(init))
        group.take_construction(self.use, init)
        editor.replace(first, f"model = {group.construction(self.use, init)}")
        optimizer = f"{self.nnx}.Optimizer(model, {editor[need(fields.get('tx'))]}, wrt={self.nnx}.Param)"
        need(program.statement(create) in self.file.block_of(first))
        if isinstance(last := program.parent(create), ast.Return):
            function = need(program.enclosing(last, ast.FunctionDef))
            need(
                not function.decorator_list and not function.returns and parts(function, ast.Return) == [last]
            )
            editor.replace(last, f"return model, {optimizer}")
            start = self._assignment(one(self._calls(function)))
            self._claim(program.scope(start))
            editor.replace(start, f"model, optimizer = {editor[start.value]}")
        else:
            editor.replace(start := self._assignment(create), f"optimizer = {optimizer}")
        need(isinstance(start.targets[0], ast.Name))
        self.done.add(start.targets[0])
        return start

    def _remove_class(self, name: ast.expr) -> None:
        """A subclass may only add `batch_stats`."""
        if isinstance(cls := self.program.definition(name), ast.ClassDef):
            need(
                [unparse(getattr(s, "target", s)) for s in cls.body] == ["batch_stats"]
                and cls in self.file.classes
            )
            need(self.program.reads((self.program.scope(cls), cls.name)) == [name])
            self.editor.replace(cls, "")
            name = one(cls.bases)
        need(self.program.external(name) == TRAIN_STATE)

    def _calls(self, function: ast.FunctionDef) -> list[ast.Call]:
        """All of them, of a function that is used in no other way."""
        calls, reads = calls_of(self.program, function), self.program.reads(
            (self.program.scope(function), function.name)
        )
        need({*reads} == {call.func for call in calls} and not any(map(is_spread, calls)))
        return need(all(self.program.file(node) is self.file for node in (function, *calls)) and calls)

    def _follow(self, scope: Scope, state: str, *, may_train: bool = False) -> None:
        """Rewrites each use of a variable that holds the state, which must be the latest whenever it is read."""
        program, editor, nodes = self.program, self.editor, scope.uses(state)
        need(all(program.file(read) is self.file for read in program.reads((scope, state))))
        need(not may_train or all(program.scope(node) is scope for node in nodes))
        for call in [call for call in self.group.applies if call not in self.done]:
            if any(node in nodes for node in ast.walk(program.only_value(need(call.args)[0]))):
                need(keywords(call).keys().isdisjoint(("rngs", "mutable")))
                self._consume(call, state, f"{state}.params")
        for node in (node for node in nodes if node not in self.done and is_read(node)):
            match parent := program.parent(node):
                case ast.Attribute(attr="step") if may_train or scope.node in self.steps:
                    editor.replace(parent, "optimizer.step[...]")
                case ast.Attribute(attr="params") if program.called(program.parent(parent)) in _SUMMARIES:
                    editor.replace(parent, f"{self.nnx}.state(model, {self.nnx}.Param)")
                case ast.Call(args=[first, *_]) if may_train and first is node:
                    self._pass(parent, state)
                case _:
                    raise Unfit(node)
            self.done.add(node)
        need(self.done.issuperset(nodes))

    def _consume(self, call: ast.Call, state: str, params: str) -> None:
        """Checks that a call of `apply` is given the model's own weights, and drops the dict that held them."""
        variables = self.program.only_value(need(call.args)[0])
        statistics = {"batch_stats": f"{state}.batch_stats"} if self.group.has_statistics else {}
        need(
            {k: unparse(v) for k, v in self.group.entries(variables).items()}
            == {"params": params, **statistics}
        )
        if variables is not call.args[0]:
            statement = self._assignment(variables)
            block = self.file.block_of(statement)
            need(
                self._count(call.args[0]) == 2
                and self.program.statement(call) in block[block.index(statement) :][:2]
            )
            self.editor.replace(statement, "")
        self.editor.replace(call, self.group.invocation(call, "model"))
        self.done |= {call, *ast.walk(call.func), *ast.walk(variables)}

    def _pass(self, call: ast.Call, state: str) -> None:
        """The state goes to a function that reads it, or to a step that returns the next one first."""
        program, editor, function = self.program, self.editor, self.program.definition(call.func)
        if not isinstance(function, ast.FunctionDef) or not function.args.args:
            raise Unfit(call)
        is_step = any(node.attr == "apply_gradients" for node in parts(function, ast.Attribute))
        if (parameter := function.args.args[0]) not in self.done:
            self.done.add(parameter)
            firsts = [program.bindings(need(other.args)[0]) for other in self._calls(function)]
            need(all(first is program.bindings(call.args[0]) for first in firsts))
            need(is_step or [*map(program.external, function.decorator_list)] in ([], ["jax.jit"]))
            self._claim(self.file.scope_in(function))
            if not is_step:
                editor.replace(parameter, "model")
            else:
                others = unparse(function.args).removeprefix(unparse(parameter))
                editor.edits.headers[function] = editor.code(
                    f"def {function.name}(model, optimizer{others}):"
                )
                self._bind(function)
                self._update(function, parameter.arg)
            self._follow(self.file.scope_in(function), parameter.arg)
        if not is_step:
            return editor.replace(call.args[0], "model")
        statement = self._assignment(call)
        first, *rest = getattr(statement.targets[0], "elts", statement.targets)
        need(unparse(first) == state)
        self.done.add(first)
        results = f"{', '.join(editor[target] for target in rest)} = " if rest else ""
        editor.replace(statement, results + editor.call(self.steps[function], *call.args[1:], *call.keywords))

    def _bind(self, function: ast.FunctionDef) -> None:
        """`nnx.jit` would walk the model on every call, so the step is bound to it once."""
        decorator, options = one(function.decorator_list), []
        if isinstance(decorator, ast.Call) and self.program.called(decorator) == "functools.partial":
            need(unparse(one(decorator.keywords)) in ("donate_argnums=0", "donate_argnums=(0,)"))
            decorator, options = one(decorator.args), ["donate_argnums=0"]
        need(self.program.external(decorator) == "jax.jit" and not function.returns)
        need(
            function.lineno < self.start.lineno
            or self.program.scope(function) is not self.program.scope(self.start)
        )
        self.editor.edits.dropped.add(function.decorator_list[0])
        name = self.steps[function] = self.editor.new_name(self.start, f"jit_{function.name}")
        bound = self.editor.call(
            f"{self.nnx}.jit_partial", function.name, "model", "optimizer", *options, "graph=False"
        )
        self.editor.insert(self.start, f"{name} = {bound}", "after")

    def _update(self, function: ast.FunctionDef, state: str) -> None:
        """The step ends with `apply_gradients`, and a `return` with the new state first."""
        editor, last = self.editor, function.body[-1]
        update = one([c for c in parts(function, ast.Call) if unparse(c.func) == f"{state}.apply_gradients"])
        value = need(isinstance(last, ast.Return) and last.value)
        first, *rest = getattr(value, "elts", [value])
        if first is not update:
            statement = self._assignment(update)
            need(statement is function.body[-2] and unparse(statement.targets[0]) == unparse(first))
            editor.replace(statement, "")
            self.done.add(statement.targets[0])
        need({state, unparse(first)}.isdisjoint(node.id for item in rest for node in parts(item, ast.Name)))
        self._gradient(function, state, update)
        result = f"\nreturn {', '.join(editor[item] for item in rest)}" if rest else ""
        editor.replace(last, f"optimizer.update(model, {editor[keywords(update)['grads']]}){result}")
        self.done |= {first, *ast.walk(update.func)}

    def _gradient(self, function: ast.FunctionDef, state: str, update: ast.Call) -> None:
        """Its gradients are those of an inner `loss_fn(params)`, with one call of `apply`."""
        program, editor, calls = self.program, self.editor, parts(function, ast.Call)
        apply = one([call for call in calls if call in self.group.applies])
        gradient = one([call for call in calls if program.called(call) in ("jax.grad", "jax.value_and_grad")])
        evaluation = one([call for call in calls if program.only_value(call.func) is gradient])
        loss, assigned = need(program.enclosing(apply, ast.FunctionDef)), self._assignment(evaluation)
        need(program.definition(one(gradient.args)) is loss and keywords(gradient).keys() <= {"has_aux"})
        need(loss in function.body and assigned in function.body and program.statement(apply) in loss.body)
        need(program.scope(apply).node is loss and self._count(gradient.args[0]) == 1)
        need(unparse(one(evaluation.args)) == f"{state}.params" and not evaluation.keywords)
        grads = need(keywords(update).get("grads"))
        need(unparse(grads) in map(unparse, parts(assigned.targets[0], ast.Name)) and self._count(grads) == 2)
        need(keywords(update).keys() == {"grads", *["batch_stats"] * ("mutable" in keywords(apply))})
        self._consume(apply, state, params := one(positional(loss)))
        need(self.done.issuperset(self.file.scope_in(loss).uses(params)))
        for node in (loss.args.args[0], evaluation.args[0]):
            editor.replace(node, "model")
        self.done |= {*ast.walk(evaluation.args[0])}
        editor.replace(gradient.func, self.nnx + program.called(gradient).removeprefix("jax"))
        if key := self.group.key(apply):
            # On a copy where that loses no statistics, so that the step does not return the streams.
            copy = "" if "mutable" in keywords(apply) else f"model = {self.nnx}.clone(model)\n"
            editor.insert(program.statement(apply), f"{copy}{self.nnx}.reseed(model, default={key})")
        if "mutable" not in keywords(apply):
            return
        # The statistics went from `apply`, as the loss's only extra output, to `apply_gradients`.
        (output, inner), last = self.group.unpacked(apply), one(parts(loss, ast.Return))
        match last.value, assigned.targets[0]:
            case ast.Tuple([value, extra]), ast.Tuple([ast.Tuple([result, outer]) as pair, _]):
                need(unparse(keywords(update)["batch_stats"]) == f"{unparse(outer)}['batch_stats']")
                need(unparse(extra) == unparse(inner) and self._count(inner) == self._count(outer) == 2)
                editor.replace(program.statement(apply), f"{editor[output]} = {editor[apply]}")
                editor.replace(last, f"return {editor[value]}")
                editor.replace(pair, editor[result])
                editor.replace(gradient, editor.call(editor[gradient.func], *gradient.args))
            case _:
                raise Unfit(update)
