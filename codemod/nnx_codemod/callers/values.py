"""The value rung, written out: `init` becomes a construction and a split, and `apply` a merge and a call.

The graphdef travels wherever the model or its `apply` did, and the weights travel as plain dicts.
"""

from __future__ import annotations

import ast

from nnx_codemod.callers.editor import Editor, Editors
from nnx_codemod.callers.flow import Place, reads
from nnx_codemod.callers.names import saves_weights, weight_flow
from nnx_codemod.callers.program import Unfit, is_read, keywords
from nnx_codemod.callers.sites import (
    OPTIONS,
    Group,
    construction,
    entry,
    has_hidden_options,
    invocation,
    key_of,
    new_name,
)
from nnx_codemod.callers.uses import Use

TRAIN_STATE = "flax.training.train_state.TrainState"
_MERGE = '''

def {name}(graphdef, *states, key=None):
    """`nnx.merge` for a model that draws random numbers. They come from `key`."""
    streams = {nnx}.state({nnx}.merge(graphdef, [None] * graphdef.num_leaves), {nnx}.RngState)
    if key is not None:
        rngs = {nnx}.Rngs(key)
        streams = {nnx}.map_state(lambda path, _: rngs() if path[-1] == {key} else {zero}(0), streams)
    return {nnx}.merge(graphdef, streams, *states)'''


class Values:
    def __init__(self, group: Group, editors: Editors, *, is_bare: bool):
        """`is_bare`: nothing looks into the variables, so they need no `{"params": ...}` round them."""
        self.group, self.program, self.editors, self.is_bare = group, group.program, editors, is_bare
        self.renamed: dict[Place, str] = {}
        # `nnx.TrainState` would add its graphdef to what is saved.
        self.keeps_function = "apply_fn" in group.functions.places and saves_weights(self.program)

    def editor(self, node: ast.AST) -> Editor:
        return self.editors[self.program.file(node)]

    def write(self) -> None:
        group = self.group
        self._check_weights()
        self._rename_variables()
        for use in group.uses:
            self._split(use)
        jitted = {
            ast.unparse(statement.targets[0]): self._override(statement) for statement in group.overrides
        }
        for member in group.transformed:
            if self.program.statement(member) not in group.overrides:
                self.editor(member).replace(member, self._function(member))
        for member in group.passed:
            editor = self.editor(member)
            bound = (
                f"{editor.spell('functools.partial')}({self._merge(editor)}, {{}})"
                if self.keeps_function
                else "{}"
            )
            editor.replace(member, bound.format(editor[member.value]))
        for call, receiver in group.applies.items():
            override, name = jitted.get(ast.unparse(call.func), (None, ""))
            if (
                override
                and self.program.file(call) is self.program.file(override)
                and call.lineno > override.lineno
            ):
                self._call_jitted(call, name)
            else:
                self._apply(call, receiver)
        if "apply_fn" in group.functions.places and not self.keeps_function:
            self._swap_train_state()

    def _check_weights(self) -> None:
        """`nnx.merge` takes exactly the model's weights, in plain dicts. Linen also took more, and frozen ones."""
        known = {name for model in self.group.models for member in model.family for name in member.weighted}
        for end in weight_flow(self.program).ends:
            parent = self.program.parent(end)
            key = (
                getattr(getattr(parent, "slice", None), "value", None) if not is_read(parent or end) else None
            )
            is_new = (
                isinstance(key, str)
                and key not in {*known, "kernel", "bias", "embedding", "scale", "params"}
                and not key[-1:].isdigit()
            )
            if (
                is_new
                or self.program.called(parent).endswith((".freeze", ".FrozenDict"))
                or isinstance(parent, ast.BinOp)
                and isinstance(parent.op, ast.BitOr)
            ):
                raise Unfit(end)
        for node, _ in weight_flow(self.program).reached:
            if (
                isinstance(node, ast.Dict)
                and None in node.keys
                and "params" not in [getattr(k, "value", "") for k in node.keys]
            ):
                raise Unfit(node)

    def _rename_variables(self) -> None:
        """A variable that held the model now holds its graphdef, and is named so where no caller names it."""
        group, program = self.group, self.program
        by_keyword = {keyword.arg for keyword in program.all(ast.keyword)}
        places = [
            p
            for p in group.places
            if not isinstance(p, str) and not (self.keeps_function and p in group.functions.places)
        ]
        for scope, name in places:
            nodes = [*(binding.node for binding in scope.bindings[name]), *scope.uses(name)]
            is_shared = any(program.file(read) is not scope.file for read in reads(program, (scope, name)))
            is_named = isinstance(nodes[0], ast.arg) and name in by_keyword and name != "apply_fn"
            if (
                name.endswith("def")
                or is_shared
                or is_named
                or any(name in n.names for n in program.all(ast.Global))
            ):
                continue
            editor = self.editors[scope.file]
            is_alone = sum(other is scope for other, _ in places) == 1 and not any(
                o is not scope and o.node in scope.file.ancestors(scope.node) for o, _ in places
            )
            is_alone &= "graphdef" not in editor.variables.get(scope.node, ()) and name != "apply_fn"
            inner = scope.node.body[0] if isinstance(scope.node.body, list) else nodes[-1]  # type: ignore[attr-defined]
            new = (
                "graphdef"
                if name == "apply_fn"
                else new_name(editor, inner, "graphdef" if is_alone else f"{name}_graphdef")
            )
            self.renamed[scope, name] = new
            editor.freed.setdefault(scope.node, set()).add(name)
            for node in nodes:
                has_type = isinstance(node, ast.arg) and node.annotation
                editor.replace(node, f"{new}: {editor.spell('flax.nnx.GraphDef')}" if has_type else new)

    def _split(self, use: Use) -> None:
        program, editor, model = self.program, self.editor(use.call), use.model
        inits, statement = sorted(self.group.inits[use], key=editor.file.span), program.statement(use.call)
        assert model
        if not inits or len({(*map(ast.unparse, init.args[1:]),) for init in inits}) > 1:
            raise Unfit(use.call)
        target = remove_construction(self.group, use, inits[0], editor)
        nnx, has_rest = editor.spell("flax.nnx"), bool(model.streams or model.has_statistics)
        for init in inits:
            statement, parent = program.statement(init), program.parent(init)
            picked = (
                parent.slice.value
                if isinstance(parent, ast.Subscript) and isinstance(parent.slice, ast.Constant)
                else None
            )
            whole = parent if picked == "params" else init
            assert whole
            names = (
                statement.targets if isinstance(statement, ast.Assign) and statement.value is whole else []
            )
            is_direct = (
                len(names) == 1 and isinstance(names[0], ast.Name) and (whole is parent or self.is_bare)
            )
            built = construction(use, init, editor)
            if init is not inits[0] and not has_rest:
                weights = f"{nnx}.state({built})"
            else:
                stem = (
                    ast.unparse(use.call.args[0]).rpartition(".")[2].lower() + "_"
                    if len(self.group.uses) > 1
                    else ""
                )
                weights = editor[names[0]] if is_direct else new_name(editor, init, stem + "params")
                parts = [(weights, f"{nnx}.Param")] if has_rest else [(weights, "")]
                if model.has_statistics:
                    parts.append(
                        (statistics := new_name(editor, init, stem + "batch_stats"), f"{nnx}.BatchStat")
                    )
                if model.streams:
                    parts.append(
                        (
                            (
                                new_name(editor, init, "_")
                                if "_" in editor.file.mentions
                                and any(map(is_read, editor.file.mentions["_"]))
                                else "_"
                            ),
                            f"{nnx}.RngState",
                        )
                    )
                filters = "".join(f", {kind}" for _, kind in parts if kind)
                editor.above[statement].append(
                    f"{target}, {', '.join(n for n, _ in parts)} = {nnx}.split({built}{filters})"
                )
            code = f"{nnx}.to_pure_dict({weights})"
            if whole is init and not self.is_bare:
                rest = (
                    f", {editor.string('batch_stats')}: {nnx}.to_pure_dict({statistics})"
                    if model.has_statistics
                    else ""
                )
                code = f"{{{editor.string('params')}: {code}{rest}}}"
            editor.replace(whole, code)

    def _merge(self, editor: Editor) -> str:
        if not self.group.streams:
            return editor.spell("flax.nnx.merge")
        if "merge" not in editor.helpers:
            name = editor.helpers["merge"] = new_name(editor, editor.file.tree.body[0], "merge_model")
            code = _MERGE.format(
                name=name,
                nnx=editor.spell("flax.nnx"),
                key=editor.string("key"),
                zero=editor.spell("jax.numpy.uint32"),
            )
            first = min(
                n.lineno
                for n in (*self.group.applies, *self.group.passed)
                if self.program.file(n) is editor.file
            )
            body = editor.file.tree.body
            before = [s for s in body if s.end_lineno < first]  # type: ignore[operator]
            is_definition = isinstance(body[len(before)], ast.FunctionDef | ast.ClassDef)
            anchors = [
                s
                for s in before
                if isinstance(s, ast.Import | ast.ImportFrom | ast.ClassDef) or is_definition
            ]
            editor.below[anchors[-1]].append(code)
        return editor.helpers["merge"]

    def _states(self, variables: ast.expr, editor: Editor) -> list[str]:
        if self.is_bare:
            return [editor[variables]]
        if not self.group.has_statistics:
            return [entry(self.program, editor, variables, "params")]
        if not isinstance(variables, ast.Dict):
            return [f"*{editor[variables]}.values()"]
        if not {getattr(key, "value", None) for key in variables.keys} <= {"params", "batch_stats", None}:
            raise Unfit(variables)
        return [
            editor[value] if key else f"*{editor[value]}.values()"
            for key, value in zip(variables.keys, variables.values)
        ]

    def _apply(self, call: ast.Call, receiver: ast.expr) -> None:
        editor, mutable = self.editor(call), keywords(call).get("mutable")
        key = key_of(self.group, call, editor)
        arguments = (
            [*self._states(call.args[0], editor), *([f"key={key}"] if key else [])] if call.args else []
        )
        if self.keeps_function and receiver is call.func:
            merged = editor.call(editor[receiver], *arguments)
        else:
            merged = editor.call(self._merge(editor), receiver, *arguments)
        if mutable is None or ast.unparse(mutable) == "False":
            editor.replace(call, invocation(self.group, call, editor, merged))
            return
        statement, (output, updates) = self.program.statement(call), unpacked(self.group, call, editor)
        if ast.unparse(updates) == "_":
            editor.replace(statement, f"{editor[output]} = {invocation(self.group, call, editor, merged)}")
            return
        scope, nnx = self.program.scope(call).node, editor.spell("flax.nnx")
        model = editor.helpers[scope] = editor.helpers.get(scope) or new_name(editor, call, "model")
        statistics = (
            f"{{{editor.string('batch_stats')}: {nnx}.to_pure_dict({nnx}.state({model}, {nnx}.BatchStat))}}"
        )
        lines = [f"{model} = {merged}", f"{editor[output]} = {invocation(self.group, call, editor, model)}"]
        editor.replace(statement, "\n".join([*lines, f"{editor[updates]} = {statistics}"]))

    def _function(self, member: ast.Attribute) -> str:
        """`model.apply` as a function, for a transform."""
        editor = self.editor(member)
        if (
            self.group.streams
            or self.group.has_statistics
            or has_hidden_options(self.group, OPTIONS)
            or "static" in ast.unparse(self.program.parent(member) or member)
        ):
            raise Unfit(member)
        weights = "variables" if self.is_bare else f"variables[{editor.string('params')}]"
        return f"lambda variables, *args, **kwargs: {self._merge(editor)}({editor[member.value]}, {weights})(*args, **kwargs)"

    def _override(self, statement: ast.Assign) -> tuple[ast.Assign, str]:
        """`model.apply = jax.jit(model.apply)` becomes a jitted function."""
        editor, target, value = self.editor(statement), statement.targets[0], statement.value
        if self.program.called(value) != "jax.jit" or ast.unparse(value) != f"{ast.unparse(value.func)}({ast.unparse(target)})":  # type: ignore[attr-defined]
            raise Unfit(statement)
        assert (
            isinstance(target, ast.Attribute)
            and isinstance(value, ast.Call)
            and isinstance(value.args[0], ast.Attribute)
        )
        if not isinstance(target.value, ast.Name) or not editor.file.owns_its_lines(statement):
            raise Unfit(statement)
        name = new_name(editor, statement, target.value.id)
        body = self._function(value.args[0]).partition(": ")[2]
        editor.replace(
            statement, f"\n@{editor[value.func]}\ndef {name}(variables, *args, **kwargs):\n    return {body}"
        )
        return statement, name

    def _call_jitted(self, call: ast.Call, name: str) -> None:
        receiver = self.group.applies[call]
        overrides = [s.targets[0].value for s in self.group.overrides]  # type: ignore[attr-defined]
        if {*OPTIONS} & keywords(call).keys() or not any(
            self.program.bindings(receiver) is self.program.bindings(o) for o in overrides
        ):
            raise Unfit(call)
        self.editor(call).replace(call.func, name)

    def _swap_train_state(self) -> None:
        """`apply_fn` becomes `graphdef`, which is what `nnx.TrainState` calls it."""
        program = self.program
        states = [node for node, name in program.library_names.items() if name == TRAIN_STATE]
        states += [n.value for n, name in program.library_names.items() if name.startswith(f"{TRAIN_STATE}.")]  # type: ignore[attr-defined]
        for node in states:
            self.editor(node).replace(node, self.editor(node).spell("flax.nnx.TrainState"))
            self.editor(node).imports.shadowed.add(ast.unparse(node))
        for member in program.mentions("apply_fn", ast.Attribute):
            self.editor(member).replace(member, f"{self.editor(member)[member.value]}.graphdef")
        for keyword in program.all(ast.keyword):
            if keyword.arg == "apply_fn":
                call, editor = program.enclosing(keyword, ast.Call), self.editor(keyword)
                is_first = (
                    call
                    and not call.args
                    and call.keywords[0] is keyword
                    and getattr(call.func, "attr", "") == "create"
                )
                editor.replace(keyword, ("" if is_first else "graphdef=") + editor[keyword.value])
        others = [
            *program.mentions("apply_fn", ast.Name),
            *(a for a in program.all(ast.arg) if a.arg == "apply_fn"),
        ]
        others += [node for node in program.all(ast.Constant) if node.value == "apply_fn"]
        for other in others:
            editor, field = self.editor(other), program.parent(other)
            if isinstance(field, ast.AnnAssign) and isinstance(program.parent(field), ast.ClassDef):
                editor.replace(other, "graphdef")
                editor.replace(field.annotation, editor.spell("flax.nnx.GraphDef"))
            elif other not in editor.replaced:
                raise Unfit(other)


def remove_construction(group: Group, use: Use, init: ast.Call, editor: Editor) -> str:
    """Removes the assignment of the model, and returns its target, which must not be read before `init`."""
    program, statement = group.program, group.program.statement(use.call)
    if not isinstance(statement, ast.Assign) or len(statement.targets) != 1:
        raise Unfit(statement)
    pairs = [(statement.targets[0], statement.value)]
    if isinstance(statement.value, ast.Tuple) and isinstance(statement.targets[0], ast.Tuple):
        pairs = list(zip(statement.targets[0].elts, statement.value.elts))
    targets = {value: target for target, value in pairs}
    if not targets.keys() <= {other.call for other in group.uses} or use.call not in targets:
        raise Unfit(statement)
    start, end = statement.end_lineno or 0, program.statement(init).lineno
    is_early = any(program.file(n) is editor.file and start < n.lineno < end for n, _ in use.flow.reached)
    receiver = next(n for n in ast.walk(init.func) if getattr(n, "attr", "") == "init").value  # type: ignore[attr-defined]
    if is_early or ast.unparse(receiver) != ast.unparse(targets[use.call]):
        raise Unfit(init)
    editor.replace(statement, "")
    return editor[targets[use.call]]


def unpacked(group: Group, call: ast.Call, editor: Editor) -> list[ast.expr]:
    """The two targets of `output, updates = apply(..., mutable=["batch_stats"])`."""
    statement, mutable = group.program.parent(call), ast.unparse(keywords(call)["mutable"]).strip("[](),")
    match statement:
        case ast.Assign([ast.Tuple([_, ast.Name()] as targets)]) if mutable == "'batch_stats'":
            if all(model.has_statistics for model in group.models) and editor.file.owns_its_lines(statement):
                return targets
    raise Unfit(call)
