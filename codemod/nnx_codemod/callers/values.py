"""The value rung, written out: `init` becomes a construction and a split, and `apply` a merge and a call.

The graphdef travels wherever the model or its `apply` did, and the weights travel as plain dicts.
"""

from __future__ import annotations

import ast
from ast import unparse

from nnx_codemod.callers.editor import Editor
from nnx_codemod.callers.program import Unfit, is_read, keywords, last_part, need, parts
from nnx_codemod.callers.sites import OPTIONS, Group
from nnx_codemod.callers.uses import Use

TRAIN_STATE = "flax.training.train_state.TrainState"
_MERGE = '''def {name}(graphdef, *states, key=None):
    """`nnx.merge` for a model that draws random numbers. They come from `key`."""
    streams = {nnx}.state({nnx}.merge(graphdef, [None] * graphdef.num_leaves), {nnx}.RngState)
    if key is not None:
        rngs = {nnx}.Rngs(key)
        streams = {nnx}.map_state(lambda path, _: rngs() if path[-1] == {key} else {zero}(0), streams)
    return {nnx}.merge(graphdef, streams, *states)'''


class Values:
    def __init__(self, group: Group, *, is_bare: bool, is_saved: bool):
        """`is_bare`: nothing looks into the variables, so they need no `{"params": ...}` round them."""
        self.group, self.program, self.editor, self.is_bare = group, group.program, group.editors.of, is_bare
        self.has_field = "apply_fn" in group.functions.places
        # `nnx.TrainState` would add its graphdef to what is saved.
        self.keeps_function = self.has_field and is_saved

    def write(self) -> None:
        group = self.group
        self._rename_variables()
        for use in group.uses:
            self._split(use)
        jitted = [call for statement in group.overrides for call in self._override(statement)]
        for member in group.transformed:
            if self.program.statement(member) not in group.overrides:
                self.editor(member).replace(
                    member, f"lambda variables, *args, **kwargs: {self._applied(member)}"
                )
        for member in group.passed:
            editor, graphdef = self.editor(member), self.editor(member)[member.value]
            if self.keeps_function:
                graphdef = editor.call(editor.spell("functools.partial"), self._merge(editor), graphdef)
            editor.replace(member, graphdef)
        for call in (call for call in group.applies if call not in jitted):
            self._apply(call, group.applies[call])
        if self.has_field and not self.keeps_function:
            self._swap_train_state()

    def _rename_variables(self) -> None:
        """A variable that held the model now holds its graphdef, and is named so where no caller names it."""
        program, kept = self.program, self.group.functions.places if self.keeps_function else ()
        fixed = {keyword.arg for keyword in program.all(ast.keyword)} - {"apply_fn"}
        variables = [place for place in self.group.places if not isinstance(place, str) and place not in kept]
        for scope, name in variables:
            nodes, editor = [scope.bindings[name][0].node, *scope.uses(name)], self.editor(scope.node)
            is_shared = any(program.file(read) is not scope.file for read in program.reads((scope, name)))
            is_shared |= any(name in s.names for s in program.all(ast.Global) + program.all(ast.Nonlocal))
            if name.endswith("def") or is_shared or isinstance(nodes[0], ast.arg) and name in fixed:
                continue
            around = [scope.node, *scope.file.ancestors(scope.node)]
            is_alone = sum(other.node in around for other, _ in variables) == 1
            is_alone &= not any("graphdef" in editor.variables.get(node, ()) for node in around)
            wish = "graphdef" if is_alone else f"{name}_graphdef"
            new = "graphdef" if name == "apply_fn" else editor.new_name(nodes[-1], wish, scope)
            editor.freed.setdefault(scope.node, set()).add(name)
            for node in nodes:
                editor.replace(node, new)

    def _split(self, use: Use) -> None:
        program, editor, model = self.program, self.editor(use.call), use.models[0]
        inits = sorted(self.group.inits[use], key=lambda call: (call.lineno, call.col_offset))
        need(len({(*map(unparse, init.args[1:]), *map(unparse, init.keywords)) for init in inits}) == 1)
        need(all(program.file(init) is editor.file for init in inits))
        graphdef, nnx = self.group.take_construction(use, inits[0]), editor.spell("flax.nnx")
        stem = f"{last_part(unparse(use.call.args[0])).lower()}_" * (len(self.group.uses) > 1)
        for init in inits:
            statement, built = program.statement(init), self.group.construction(use, init)
            whole = (
                program.parent(init)
                if unparse(program.parent(init)) == f"{unparse(init)}['params']"
                else init
            )
            is_bare = whole is not init or self.is_bare
            match statement:
                case ast.Assign([ast.Name(name)], value) if value is whole and is_bare:
                    states = {"Param": name}
                case _ if init is not inits[0] and not model.streams and not model.has_statistics:
                    states = {}
                case _:
                    states = {"Param": editor.new_name(init, f"{stem}params")}
            if model.has_statistics:
                states["BatchStat"] = editor.new_name(init, f"{stem}batch_stats")
            if model.streams:
                is_used = any(map(is_read, editor.file.mentions.get("_", ())))
                states["RngState"] = editor.new_name(init, "_streams") if is_used else "_"
            if states:
                split = editor.call(
                    f"{nnx}.split", built, *(f"{nnx}.{kind}" for kind in states if len(states) > 1)
                )
                editor.insert(statement, f"{graphdef}, {', '.join(states.values())} = {split}")
            kinds = {
                "params": states.get("Param", f"{nnx}.state({built})"),
                "batch_stats": states.get("BatchStat"),
            }
            trees = {
                editor.string(name): f"{nnx}.to_pure_dict({state})" for name, state in kinds.items() if state
            }
            entries = ", ".join(f"{name}: {tree}" for name, tree in trees.items())
            editor.replace(whole, [*trees.values()][0] if is_bare else f"{{{entries}}}")

    def _merge(self, editor: Editor) -> str:
        if not self.group.streams:
            return editor.spell("flax.nnx.merge")
        if "merge" not in editor.helpers:
            body, spell = editor.file.tree.body, editor.spell
            name = editor.helpers["merge"] = editor.new_name(body[0], "merge_model")
            code = _MERGE.format(
                name=name, nnx=spell("flax.nnx"), key=editor.string("key"), zero=spell("jax.numpy.uint32")
            )
            # After the last import or class that precedes the first model.
            uses = [
                node for flow in self.group.flows for node, _ in flow.reached if self.editor(node) is editor
            ]
            before = [s for s in body if (s.end_lineno or 0) < min(node.lineno for node in uses)]
            anchors = [s for s in before if isinstance(s, ast.Import | ast.ImportFrom | ast.ClassDef)]
            editor.insert(need(anchors)[-1], code, "after", gap=2)
        return editor.helpers["merge"]

    def _states(self, variables: ast.expr) -> list[str]:
        editor = self.editor(variables)
        if not self.group.has_statistics:
            return [editor[variables] if self.is_bare else self.group.entry(variables, "params")]
        pairs = (
            [*zip(variables.keys, variables.values)]
            if isinstance(variables, ast.Dict)
            else [(None, variables)]
        )
        need(all(key is None or getattr(key, "value", "") in ("params", "batch_stats") for key, _ in pairs))
        need(
            len(pairs) <= 2 and (pairs[0][0] or len(pairs) == 1)
        )  # a later entry would replace an earlier one
        return [editor[value] if key else f"*{editor[value]}.values()" for key, value in pairs]

    def _apply(self, call: ast.Call, receiver: ast.expr) -> None:
        group, editor, statement = self.group, self.editor(call), self.program.statement(call)
        arguments = [*self._states(need(call.args)[0]), *(f"key={key}" for key in [group.key(call)] if key)]
        if self.keeps_function and receiver is call.func:
            merged = editor.call(editor[receiver], *arguments)
        else:
            merged = editor.call(self._merge(editor), receiver, *arguments)
        if unparse(keywords(call).get("mutable", ast.Constant(False))) == "False":
            return editor.replace(call, group.invocation(call, merged))
        output, updates = group.unpacked(call)
        if unparse(updates) == "_":
            return editor.replace(statement, f"{editor[output]} = {group.invocation(call, merged)}")
        scope, nnx = self.program.scope(call), editor.spell("flax.nnx")
        model = editor.helpers[scope] = editor.helpers.get(scope) or editor.new_name(call, "model")
        statistics = (
            f"{editor.string('batch_stats')}: {nnx}.to_pure_dict({nnx}.state({model}, {nnx}.BatchStat))"
        )
        lines = [f"{model} = {merged}", f"{editor[output]} = {group.invocation(call, model)}"]
        editor.replace(statement, "\n".join([*lines, f"{editor[updates]} = {{{statistics}}}"]))

    def _applied(self, member: ast.Attribute) -> str:
        """The body of a function that stands for `model.apply` under a transform."""
        group, editor = self.group, self.editor(member)
        need(not group.streams and not group.has_statistics and not group.has_hidden(OPTIONS))
        need("static" not in unparse(self.program.parent(member)))
        weights = "variables" if self.is_bare else f"variables[{editor.string('params')}]"
        return f"{self._merge(editor)}({editor[member.value]}, {weights})(*args, **kwargs)"

    def _override(self, statement: ast.Assign) -> list[ast.Call]:
        """`model.apply = jax.jit(model.apply)` becomes a jitted function. Returns the calls that go to it."""
        program, editor = self.program, self.editor(statement)
        match statement:
            case ast.Assign(
                [ast.Attribute(ast.Name(name) as model)], ast.Call(jit, [ast.Attribute() as member], [])
            ):
                need(program.external(jit) == "jax.jit" and unparse(member) == f"{name}.apply")
                need(
                    editor.file.owns_its_lines(statement)
                    and statement in editor.file.block_of(program.statement(program.bindings(model)[0].node))
                )
            case _:
                raise Unfit(statement)
        name = editor.new_name(statement, name)
        header = f"@{editor[jit]}\ndef {name}(variables, *args, **kwargs):"
        editor.replace(statement, f"{header}\n    return {self._applied(member)}", gap=1)
        calls = [
            c
            for c, receiver in self.group.applies.items()
            if program.bindings(receiver) is program.bindings(model)
        ]
        for call in (calls := [call for call in calls if call.lineno > statement.lineno]):
            need(keywords(call).keys().isdisjoint(OPTIONS))
            editor.replace(call.func, name)
        return calls

    def _swap_train_state(self) -> None:
        """`apply_fn` becomes `graphdef`, which is what `nnx.TrainState` calls it."""
        program = self.program
        for node in (*program.all(ast.Name), *program.all(ast.Attribute)):
            if program.external(node) == TRAIN_STATE and is_read(node):
                self.editor(node).replace(node, self.editor(node).spell("flax.nnx.TrainState"))
                for binding in program.bindings(node)[:-1]:  # a subclass of the same name hides the import
                    self.editor(node).dropped_imports |= {*parts(binding.node, ast.alias)}
        for member in program.mentions("apply_fn", ast.Attribute):
            self.editor(member).replace(member, f"{self.editor(member)[member.value]}.graphdef")
        for keyword in (keyword for keyword in program.all(ast.keyword) if keyword.arg == "apply_fn"):
            is_first = unparse(program.parent(keyword)).partition("(apply_fn=")[0].endswith(".create")
            is_own = any(method.name == "create" for method in program.all(ast.FunctionDef))
            editor = self.editor(keyword)
            editor.replace(keyword, ("" if is_first and not is_own else "graphdef=") + editor[keyword.value])
        named = [node for node in program.all(ast.arg) if node.arg == "apply_fn"]
        for other in (*program.mentions("apply_fn", ast.Name), *named):
            editor, field = self.editor(other), program.parent(other)
            if isinstance(field, ast.AnnAssign) and isinstance(program.parent(field), ast.ClassDef):
                editor.replace(other, "graphdef")
                editor.replace(field.annotation, editor.spell("flax.nnx.GraphDef"))
            need(other in editor.edits.replaced)
        need(all(node.value != "apply_fn" for node in program.all(ast.Constant)))
