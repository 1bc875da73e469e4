"""The object rung, for one model whose `TrainState` only ever goes through jitted steps in one function.

The state becomes `model, optimizer`. Any use of it that is not listed here leaves the program to the value rung.
"""

from __future__ import annotations

import ast
from typing import Literal, TypeVar

from nnx_codemod.callers.editor import Editor
from nnx_codemod.callers.flow import calls_of
from nnx_codemod.callers.program import Unfit, is_read, is_spread, keywords, positional
from nnx_codemod.callers.sites import Group, construction, entries, invocation, key_of, new_name
from nnx_codemod.callers.values import TRAIN_STATE, remove_construction, unpacked
from nnx_codemod.project.file import Scope

Found = TypeVar("Found")
_SUMMARIES = ("jax.tree.leaves", "jax.tree_util.tree_leaves", "optax.global_norm", "optax.tree.norm")


class Objects:
    def __init__(self, group: Group, editor: Editor):
        self.group, self.program, self.editor, self.file = group, group.program, editor, editor.file
        self.nnx = editor.spell("flax.nnx")
        #: The nodes whose part in the flow has been rewritten.
        self.done: set[ast.AST] = set()
        self.steps: dict[ast.FunctionDef, str] = {}

    def need(self, found: Found | Literal[False] | None) -> Found:
        if not found:
            raise Unfit(self.group.uses[0].call)
        return found

    def write(self) -> None:
        group, program = self.group, self.program
        self.need(len(group.passed) == 1 and len(group.inits[group.uses[0]]) == 1 and not group.transformed)
        self.need(all(program.file(call) is self.file for call in group.applies))
        for call in program.all(ast.Call):  # a mask or a label sees the structure of the weights
            name = program.called(call)
            self.need(
                not name.startswith("optax")
                or not any(
                    w in f"{name} {[*keywords(call)]}" for w in ("mask", "multi_t", "partition", "lookahead")
                )
            )
        self.assignment = self._create()
        scope, state = program.scope(self.assignment), ast.unparse(self.assignment.targets[0])
        self.done.add(self.assignment.targets[0])
        self._follow(scope, state, may_train=True)
        self.need(self.steps and all(call in self.done for call in group.applies))

    def _claim(self, scope: Scope, *names: str) -> None:
        """The names must be free for the objects."""
        old = {node for node, _ in self.group.uses[0].flow.reached} | {self.program.statement(self.group.uses[0].call).targets[0]}  # type: ignore[attr-defined]
        for node in ast.walk(scope.node):
            name = getattr(node, "id", None) or isinstance(node, ast.arg) and node.arg
            self.need(name not in names or node in old)

    def _create(self) -> ast.Assign:
        """Builds both objects. Returns the statement that assigned the state in the function that trains it."""
        program, editor, use = self.program, self.editor, self.group.uses[0]
        init, create = self.group.inits[use][0], self.need(program.enclosing(self.group.passed[0], ast.Call))
        fields = keywords(create)
        self.need(isinstance(create.func, ast.Attribute) and create.func.attr == "create" and not create.args)
        self._remove_class(create.func.value)  # type: ignore[attr-defined]
        first, second = program.statement(init), program.statement(create)
        self.need(
            isinstance(first, ast.Assign)
            and isinstance(first.targets[0], ast.Name)
            and first in self.file.block_of(second)
        )
        assert isinstance(first, ast.Assign)
        weights, is_picked = ast.unparse(first.targets[0]), first.value is not init
        self.need(not is_picked or ast.unparse(first.value) == f"{ast.unparse(init)}['params']")
        expected = (
            {"params": weights}
            if is_picked
            else {k: f"{weights}[{k!r}]" for k in ("params", "batch_stats")[: 1 + self.group.has_statistics]}
        )
        self.need(
            {k: ast.unparse(v) for k, v in fields.items() if k not in ("apply_fn", "tx")} == expected
            and "tx" in fields
        )
        scope = program.scope(init)
        self.need(len(scope.uses(weights)) == 1 + len(expected))
        self._claim(scope, "model", "optimizer")
        remove_construction(self.group, use, init, editor)
        editor.replace(first, f"model = {construction(use, init, editor)}")
        optimizer = f"{self.nnx}.Optimizer(model, {editor[fields['tx']]}, wrt={self.nnx}.Param)"
        self.need(getattr(second, "value", None) is create and self.file.owns_its_lines(second))
        if isinstance(second, ast.Return):
            function = self.need(program.enclosing(second, ast.FunctionDef))
            self.need(
                not function.decorator_list
                and not function.returns
                and sum(isinstance(n, ast.Return) for n in ast.walk(function)) == 1
            )
            calls = self._calls(function)
            self.need(len(calls) == 1)
            editor.replace(second, f"return model, {optimizer}")
            second = self.need(isinstance(outer := program.parent(calls[0]), ast.Assign) and outer)
            self._claim(program.scope(second), "model", "optimizer")
            editor.replace(second, f"model, optimizer = {editor[calls[0]]}")
        else:
            editor.replace(second, f"optimizer = {optimizer}")
        self.need(
            isinstance(second, ast.Assign)
            and len(second.targets) == 1
            and isinstance(second.targets[0], ast.Name)
        )
        self.need(
            second in getattr(program.scope(second).node, "body", ())
            or isinstance(program.parent(second), ast.If)
            and not program.scope(second).parent
        )
        return second  # type: ignore[return-value]

    def _remove_class(self, name: ast.expr) -> None:
        """A subclass may only add `batch_stats`."""
        cls = self.program.definition(name)
        if isinstance(cls, ast.ClassDef):
            is_plain = [ast.unparse(getattr(s, "target", s)) for s in cls.body] == ["batch_stats"] and len(
                cls.bases
            ) == 1
            self.need(
                is_plain
                and self.program.file(cls) is self.file
                and self.program.reads((self.program.scope(cls), cls.name)) == [name]
            )
            self.editor.replace(cls, "")
            name = cls.bases[0]
        self.need(self.program.external(name) == TRAIN_STATE)

    def _calls(self, function: ast.FunctionDef) -> list[ast.Call]:
        """All of them, of a function that is used in no other way."""
        calls = calls_of(self.program, function)
        self.need(self.program.file(function) is self.file and not any(map(is_spread, calls)))
        self.need(
            {*self.program.reads((self.program.scope(function), function.name))}
            == {call.func for call in calls}
        )
        return calls

    def _follow(self, scope: Scope, state: str, *, may_train: bool = False) -> None:
        """Rewrites each use of a variable that holds the state, which must be the latest whenever it is read."""
        program, editor = self.program, self.editor
        self.need(all(program.file(read) is self.file for read in program.reads((scope, state))))
        nodes = sorted(scope.uses(state), key=self.file.span)
        for call in self.group.applies:
            if call not in self.done and any(node in nodes for node in ast.walk(self._variables(call))):
                self.need(
                    "rngs" not in keywords(call)
                    and ast.unparse(keywords(call).get("mutable", ast.Constant(False))) == "False"
                )
                self._consume(call, state, f"{state}.params")
                editor.replace(call, invocation(self.group, call, editor, "model"))
        for node in nodes:
            parent = program.parent(node)
            if node in self.done or not is_read(node):
                continue
            self.need(
                not may_train
                or program.enclosing(node, ast.Lambda) is None
                and program.enclosing(node, ast.FunctionDef) in (scope.node, None)
            )
            if isinstance(parent, ast.Attribute) and parent.attr == "step":
                self.need(may_train or scope.node in self.steps)
                editor.replace(parent, "optimizer.step[...]")
            elif (
                isinstance(parent, ast.Attribute)
                and parent.attr == "params"
                and program.called(program.parent(parent)) in _SUMMARIES
            ):
                editor.replace(parent, f"{self.nnx}.state(model, {self.nnx}.Param)")
            else:
                self.need(may_train and isinstance(parent, ast.Call) and parent.args[:1] == [node])
                self._pass(parent, state)  # type: ignore[arg-type]
            self.done.add(node)
        self.need(all(node in self.done for node in nodes))

    def _variables(self, call: ast.Call) -> ast.expr:
        return self.program.only_value(self.need(call.args)[0])

    def _consume(self, call: ast.Call, state: str, params: str) -> None:
        """Checks that a call of `apply` is given the model's own weights, and drops the dict that held them."""
        variables = self._variables(call)
        given = {name: ast.unparse(value) for name, value in (entries(self.program, variables) or {}).items()}
        self.need(
            given
            == {"params": params}
            | ({"batch_stats": f"{state}.batch_stats"} if self.group.has_statistics else {})
        )
        if variables is not call.args[0]:
            statement = self.program.statement(variables)
            self.need(
                len(self.program.scope(statement).uses(ast.unparse(call.args[0]))) == 2
                and self.file.owns_its_lines(statement)
            )
            self.need(
                self.file.block_of(statement)[self.file.block_of(statement).index(statement) + 1]
                is self.program.statement(call)
            )
            self.editor.replace(statement, "")
        self.done |= {call, *ast.walk(call.func), *ast.walk(variables)}

    def _pass(self, call: ast.Call, state: str) -> None:
        """The state goes to a function that reads it, or to a step that returns the next one first."""
        editor, function = self.editor, self.program.definition(call.func)
        self.need(isinstance(function, ast.FunctionDef) and positional(function))
        assert isinstance(function, ast.FunctionDef)
        scope, parameter = self.file.scope_in(function), function.args.args[0]
        is_step = any(getattr(node, "attr", "") == "apply_gradients" for node in ast.walk(function))
        if parameter not in self.done:
            self.done.add(parameter)
            self.need(
                all(
                    c.args and self.program.bindings(c.args[0]) is self.program.bindings(call.args[0])
                    for c in self._calls(function)
                )
            )
            self._claim(scope, "model", "optimizer")
            editor.replace(parameter, "model, optimizer" if is_step else "model")
            self.need(
                is_step or [self.program.external(d) for d in function.decorator_list] in ([], ["jax.jit"])
            )
            if is_step:
                self._step(function, parameter.arg)
            self._follow(scope, parameter.arg)
        if not is_step:
            editor.replace(call.args[0], "model")
            return
        statement = self.program.parent(call)
        self.need(isinstance(statement, ast.Assign) and self.file.owns_its_lines(statement))
        assert isinstance(statement, ast.Assign)
        first, *rest = getattr(statement.targets[0], "elts", statement.targets)
        self.need(ast.unparse(first) == state and len(rest) == len(getattr(function.body[-1].value, "elts", [0])) - 1)  # type: ignore[attr-defined]
        self.done.add(first)
        results = f"{', '.join(editor[target] for target in rest)} = " if rest else ""
        editor.replace(statement, results + editor.call(self.steps[function], *call.args[1:], *call.keywords))

    def _step(self, function: ast.FunctionDef, state: str) -> None:
        """`loss_fn(params)`, its gradient, `apply_gradients`, and a `return` with the state first."""
        program, editor, last = self.program, self.editor, function.body[-1]
        self._bind(function)
        calls = [node for node in ast.walk(function) if isinstance(node, ast.Call)]
        applies = [call for call in calls if call in self.group.applies]
        gradients = [call for call in calls if program.called(call) in ("jax.grad", "jax.value_and_grad")]
        updates = [call for call in calls if ast.unparse(call.func) == f"{state}.apply_gradients"]
        self.need(len(applies) == len(gradients) == len(updates) == 1 and isinstance(last, ast.Return))
        (apply,), (gradient,), (update,) = applies, gradients, updates
        loss = program.definition(self.need(gradient.args)[0])
        self.need(
            loss in function.body
            and program.enclosing(apply, ast.FunctionDef) is loss
            and keywords(gradient).keys() <= {"has_aux"}
        )
        assert isinstance(loss, ast.FunctionDef) and isinstance(last, ast.Return)
        self.need(
            program.statement(apply) in loss.body
            and program.scope(apply).node is loss
            and len(program.reads((program.scope(loss), loss.name))) == 1
        )
        (params,) = self.need(len(positional(loss)) == 1 and positional(loss))
        self._consume(apply, state, params)
        self.need(all(node in self.done for node in self.file.scope_in(loss).uses(params)))
        editor.replace(loss.args.args[0], "model")
        editor.replace(gradient.func, f"{self.nnx}.{program.called(gradient).removeprefix('jax.')}")
        evaluated = [c for c in calls if program.only_value(c.func) is gradient]
        self.need([[ast.unparse(a) for a in c.args] for c in evaluated] == [[f"{state}.params"]])
        editor.replace(evaluated[0].args[0], "model")
        if key := key_of(self.group, apply, editor):
            editor.above[program.statement(apply)].append(f"{self.nnx}.reseed(model, default={key})")
        editor.replace(apply, invocation(self.group, apply, editor, "model"))
        grads = self.need(keywords(update).get("grads"))
        outputs = self.need(
            isinstance(assigned := program.parent(evaluated[0]), ast.Assign)
            and assigned in function.body
            and assigned.targets[0]
        )
        self.need(
            isinstance(grads, ast.Name)
            and any(ast.unparse(n) == ast.unparse(grads) for n in ast.walk(outputs))
        )
        self.need(len(self.file.scope_in(function).uses(ast.unparse(grads))) == 2)
        self.need(keywords(update).keys() == {"grads", *["batch_stats"] * ("mutable" in keywords(apply))})
        if "mutable" in keywords(apply):
            self._drop_statistics(loss, apply, gradient, assigned, update)  # type: ignore[arg-type]
        first, *rest = getattr(last.value, "elts", [last.value])
        statement = program.statement(update)
        if statement is not last:
            self.need(
                statement is function.body[-2]
                and ast.unparse(statement) == f"{ast.unparse(first)} = {ast.unparse(update)}"
            )
            editor.replace(statement, "")
            self.done.add(statement.targets[0])  # type: ignore[attr-defined]
        self.need(
            (statement is not last or first is update)
            and not any(
                getattr(n, "id", "") in (state, ast.unparse(first)) for r in rest for n in ast.walk(r)
            )
        )
        result = f"\nreturn {', '.join(editor[item] for item in rest)}" if rest else ""
        editor.replace(last, f"optimizer.update(model, {editor[grads]}){result}")
        self.done |= {first, *ast.walk(update.func), *ast.walk(evaluated[0].args[0])}

    def _drop_statistics(
        self,
        loss: ast.FunctionDef,
        apply: ast.Call,
        gradient: ast.Call,
        assigned: ast.Assign,
        update: ast.Call,
    ) -> None:
        """They went from `apply`, as the loss's only extra output, to `apply_gradients`. Now they change in place."""
        editor, (output, inner) = self.editor, unpacked(self.group, apply, self.editor)
        match loss.body[-1], assigned.targets[0]:
            case ast.Return(ast.Tuple([value, extra]) as returned), ast.Tuple(
                [ast.Tuple([result, outer]) as pair, _]
            ):
                self.need(
                    ast.unparse(extra) == ast.unparse(inner)
                    and ast.unparse(keywords(update)["batch_stats"]) == f"{ast.unparse(outer)}['batch_stats']"
                )
                self.need(
                    all(len(self.program.scope(name).uses(ast.unparse(name))) == 2 for name in (inner, outer))
                )
                self.need(sum(isinstance(node, ast.Return) for node in ast.walk(loss)) == 1)
                editor.replace(self.program.statement(apply), f"{editor[output]} = {editor[apply]}")
                editor.replace(self.program.statement(returned), f"return {editor[value]}")
                editor.replace(pair, editor[result])
                editor.replace(gradient, editor.call(editor[gradient.func], *gradient.args))
            case _:
                raise Unfit(update)

    def _bind(self, function: ast.FunctionDef) -> None:
        """`nnx.jit` would walk the model on every call, so the step is bound to it once."""
        (decorator,) = self.need(len(function.decorator_list) == 1 and function.decorator_list)
        options = ""
        if isinstance(decorator, ast.Call) and self.program.called(decorator) == "functools.partial":
            self.need(
                [ast.unparse(k).strip("(),").replace("(", "") for k in decorator.keywords]
                == ["donate_argnums=0"]
            )
            options, decorator = "donate_argnums=0, ", decorator.args[0]
        self.need(
            self.program.external(decorator) == "jax.jit"
            and (
                function.lineno < self.assignment.lineno
                or self.program.scope(function) is not self.program.scope(self.assignment)
            )
        )
        self.editor.undecorated.add(function)
        name = self.steps[function] = new_name(self.editor, self.assignment, f"jit_{function.name}")
        self.editor.below[self.assignment].append(
            f"{name} = {self.nnx}.jit_partial({function.name}, model, optimizer, {options}graph=False)"
        )
