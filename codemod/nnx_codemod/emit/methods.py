"""Edits the methods of a family of classes, and the helpers that they call."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from nnx_codemod.design.layers.call_edits import NORM_OPTIONS, CallEdit, signature
from nnx_codemod.design.layers.variable_code import variable_type
from nnx_codemod.design.plan import ClassPlan
from nnx_codemod.discover.attributes import post_init
from nnx_codemod.discover.attributes.derived_attributes import properties_of
from nnx_codemod.discover.classes import SETUP_METHODS, ModuleClass
from nnx_codemod.discover.flows import Flows
from nnx_codemod.discover.obstacles.eligibility import FUNCTIONAL_API, is_functional
from nnx_codemod.discover.obstacles.renamed_fields import is_own
from nnx_codemod.emit.attribute_reads import new_read, renamed_read
from nnx_codemod.emit.code import PRECEDENCE, Renderer
from nnx_codemod.emit.custom_gradients import write_custom_gradient
from nnx_codemod.emit.dead_code import Survivors
from nnx_codemod.emit.empty_arms import skip_empty_arms
from nnx_codemod.emit.lookups import Lookups
from nnx_codemod.emit.output import FileOutput, Outputs
from nnx_codemod.emit.properties import write_properties
from nnx_codemod.emit.signatures import add_arguments, add_parameters
from nnx_codemod.emit.slots import Slots
from nnx_codemod.interpret.trace.sites import Member, Site, Source
from nnx_codemod.interpret.trace.summary import FLAG
from nnx_codemod.project.file import File, is_docstring
from nnx_codemod.project.linen_names import MODULE_API, stored_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.project.problems import Unsupported, quoted
from nnx_codemod.symbolic.symbols import ATOM, Sym, text, walk

K = TypeVar("K", bound=ast.AST)
V = TypeVar("V")


class _MethodRenderer(Renderer):
    def __init__(self, output: FileOutput, anchor: ast.stmt, slots: Slots):
        super().__init__(output, anchor)
        self.slots = slots

    def member(self, member: Member) -> str:
        return self.slots.members[member]


class MethodEditor:
    def __init__(self, family: list[ClassPlan], slots: Slots, outputs: Outputs):
        self.family = family
        self.slots = slots
        self.outputs = outputs
        self.classes = [plan.cls for plan in family]
        self.rewrites = _agreed((plan.methods.rewrites for plan in family), lambda code: code)
        self.call_edits = _agreed((plan.methods.call_edits for plan in family), signature)
        changes = {node: change for plan in family for node, change in plan.methods.changes.items()}
        self.survivors = Survivors({}, {*self.call_edits, *self.rewrites}, changes)
        self.lookups = Lookups(slots, outputs, self.survivors)
        self._note_replacements()
        #: The methods that remain, and the functions outside the classes that are edited too.
        self.methods = {
            node: cls for cls in self.classes for node in cls.node.body if isinstance(node, ast.FunctionDef)
        }
        keeps_post_init = post_init.keeps_post_init(self.classes[0], family[0].flows)
        inlined = ("setup",) if keeps_post_init else SETUP_METHODS
        self.survivors.removed |= {node for node in self.methods if node.name in inlined}
        for cls in self.classes if keeps_post_init else ():
            self.survivors.removed.update(post_init.call_of_linens(cls))
        self.helpers = {
            frame.node: frame.file for slot in slots.all for frame in slot.route if not frame.is_editable
        }

    def _note_replacements(self) -> None:
        replaced = self.survivors.replaced
        for node, (code, _) in self.rewrites.items():
            replaced.setdefault(node, [part.node for part in walk(code) if isinstance(part, Source)])
            if isinstance(node, ast.Call) and isinstance(code, Member) or isinstance(node, ast.Attribute):
                self.survivors.has_effects.discard(node)
        for node, (edit, _) in self.call_edits.items():
            if edit.replacement is not None:
                replaced[node] = [part.node for part in walk(edit.replacement) if isinstance(part, Source)]
            elif edit.added:
                replaced[node] = [node, *(value for _, value in edit.added)]
        for plan in self.family:
            self.survivors.removed.update(plan.methods.dropped)
            self.survivors.has_effects.update(plan.methods.effectful_calls - set(replaced))

    def write(self) -> set[ast.stmt]:
        """Make the edits. Returns the statements that are gone."""
        self._sweep()
        self.lookups.plan_loops()
        self._sweep()
        self._remove_builders()
        self._check_nothing_is_left()
        self.lookups.write()
        self._sweep()
        for function, file in self._functions():
            if lost := self.survivors.lost_change(function, file):
                message = f"{quoted(lost)} serves a layer, and changes something that the call also uses"
                raise Unsupported("unusual-code", message, lost, file)
        for node, (code, file) in self.rewrites.items():
            self._replace(node, code, file)
        for node, (edit, file) in self.call_edits.items():
            self._edit_call(node, edit, file)
        self._write_custom_gradients()
        self._write_factory_flags()
        for plan in self.family:
            self._write_late_variables(plan)
            self._write_call_fields(plan)
            self._write_layer_fields(plan)
        for method, cls in self.methods.items():
            if method not in self.survivors.removed:
                self._edit_attributes(method, cls)
            else:
                self._rename_fields(method, cls)
        for cls in self.classes:
            self._write_properties(cls)
        for function, file in self._functions():
            self._remove_statements(function, file)
        return self.survivors.removed

    def _functions(self) -> list[tuple[ast.AST, File]]:
        """Methods and helpers, and the functions inside them."""
        roots: dict[ast.AST, File] = {
            **{node: cls.file for node, cls in self.methods.items()},
            **self.helpers,
        }
        return [
            (node, file)
            for root, file in roots.items()
            for node in self.survivors.walk(root)
            if isinstance(node, ast.FunctionDef)
        ]

    def _sweep(self) -> None:
        touched = {
            parent
            for node in self.survivors.replaced
            for file in self._files()
            for parent in file.ancestors(node)
        }
        for function, file in reversed(self._functions()):
            if function in touched and isinstance(function, ast.FunctionDef):
                self.survivors.sweep(function, file)

    def _files(self) -> set[File]:
        return {cls.file for cls in self.classes} | set(self.helpers.values())

    def _remove_builders(self) -> None:
        """A method that only built layers has become part of `__init__`."""
        builders = {
            node
            for plan in self.family
            for node, only in plan.methods.builders.items()
            if only and node in self.methods
        }
        builders -= {node for plan in self.family for node, only in plan.methods.builders.items() if not only}
        self.survivors.removed |= {node for node in builders if isinstance(node, ast.stmt)}
        while True:
            mentioned = {
                getattr(node, "attr", "") for method in self.methods for node in self.survivors.walk(method)
            }
            needed = {
                node for node in builders if isinstance(node, ast.FunctionDef) and node.name in mentioned
            }
            if not needed & self.survivors.removed:
                return
            self.survivors.removed -= needed

    def _check_nothing_is_left(self) -> None:
        """Code that the interpreter never reached may still need a Linen scope."""
        found = [plan.methods for plan in self.family]
        reached, flows = set().union(*(each.calls for each in found)), self.family[0].flows
        followed = {
            *self.survivors.replaced,
            *(site.at.node for each in self.family for site in each.sightings),
        }
        followed.update(call for each in found for calls in each.calls_of.values() for call in calls)
        late = {site.at.node.func for plan in self.family for site in plan.sites if site.decision.is_late}
        roots: dict[ast.AST, File] = {
            **{node: cls.file for node, cls in self.methods.items() if _is_bound(node, cls)},
            **self.helpers,
        }
        for root, file in roots.items():
            for node in self.survivors.walk(root):
                if isinstance(node, ast.Call) and node not in followed:
                    _check_callee(node, file, flows)
                if (
                    isinstance(node, ast.Attribute)
                    and getattr(node.value, "id", "") == "self"
                    and node.attr in MODULE_API - {"sow", "perturb"}
                    and node not in late
                ):
                    if not any(node.attr in cls.fields for cls in self.classes):
                        raise Unsupported(
                            "module-api",
                            f"it uses `self.{node.attr}` where it could not be translated",
                            node,
                            file,
                        )
                if (
                    isinstance(node, ast.Call)
                    and node not in reached
                    and flows.builds_layers(node.func, file)
                ):
                    raise Unsupported(
                        "unusual-code",
                        f"{quoted(node.func)} is called in code that could not be followed",
                        node,
                        file,
                    )
        editable = {*self.methods, *self.helpers}
        for node, (edit, file) in self.call_edits.items():
            if edit and not editable & set(file.ancestors(node)):
                raise Unsupported(
                    "outside-helper",
                    "a function outside the class calls its layer, and would have to change",
                    node,
                    file,
                )

    def _render(self, node: ast.AST, file: File) -> _MethodRenderer:
        return _MethodRenderer(self.outputs[file], file.statement_of(node), self.slots)

    def _rescue_comments(self, node: ast.AST, code: Sym, file: File) -> None:
        """Those that the new text does not repeat go above the statement."""
        lost = file.comments_between(*file.span(node))
        for part in (part for part in walk(code) if lost and isinstance(part, Source)):
            lost = [comment for comment in lost if comment not in file.source(part.node)]
        gone = {*self.survivors.removed, *(slot.site.at.anchor for slot in self.slots.all)}
        if lost and gone.isdisjoint((node, *file.ancestors(node))):
            self.outputs[file].edits.insert_before(file.statement_of(node), "\n".join(lost))

    def _replace(self, node: ast.AST, code: Sym, file: File) -> None:
        self._rescue_comments(node, code, file)
        output, render = self.outputs[file], self._render(node, file)
        indent, parent = file.indent(file.statement_of(node)), file.parent(node)
        is_operand = isinstance(parent, ast.BinOp | ast.Compare | ast.Attribute | ast.Subscript)
        is_bound = isinstance(parent, ast.UnaryOp | ast.BoolOp | ast.IfExp | ast.Starred)
        level = ATOM if is_operand else PRECEDENCE["or"] if is_bound else 0
        output.edits.replace(
            node,
            lambda: output.formatter.indented(render(code, level), indent).removeprefix(indent),
        )

    def _edit_call(self, node: ast.Call, edit: CallEdit, file: File) -> None:
        output = self.outputs[file]
        if edit.replacement is not None:
            self._replace(node, edit.replacement, file)
            return
        for position, name in edit.named:
            argument = node.args[position]
            start = file.span(argument)[0]
            while (
                file.text[:start].rstrip().endswith("(")
                and not file.text[:start].rstrip().endswith(",")
                and position
            ):
                start = len(file.text[:start].rstrip()) - 1
            output.edits.replace_span(start, start, f"{name}=")
            output.edits.touch(node)
        for keyword in node.keywords:
            if new := dict(edit.renamed).get(keyword.arg or ""):
                start = file.span(keyword)[0]
                output.edits.replace_span(start, start + len(keyword.arg or ""), new)
        if edit.added or edit.written:
            render = self._render(node, file)
            add_arguments(
                output,
                node,
                lambda: [*(f"{name}={render(Source(value))}" for name, value in edit.added), *edit.written],
            )

    def _write_custom_gradients(self) -> None:
        customs = {c.node: c for plan in self.family for c in plan.methods.custom_gradients.values()}
        for node, custom in customs.items():
            self._rescue_comments(node, text(*map(Source, (custom.function, *custom.rules))), custom.file)
            write_custom_gradient(custom, self.outputs[custom.file], self._render(node, custom.file))

    def _write_factory_flags(self) -> None:
        """The flag that Linen code put in a factory's `partial` comes with the call."""
        flagged = [
            s for s in self.family if any(factory.has_flag for factory in s.summary.factories.values())
        ]
        for method, cls in {
            found[0]: found[1] for s in flagged if (found := s.cls.method("__call__"))
        }.items():
            output, inside = self.outputs[cls.file], set(descendants(method))
            add_parameters(output, method, [f"{FLAG}=None"])
            if any(
                f"**{NORM_OPTIONS}" in e.written for node, (e, _) in self.call_edits.items() if node in inside
            ):
                first = next(s for s in method.body if not is_docstring(s))
                entry = f"{output.formatter.string(FLAG)}: {FLAG}"
                line = f"{NORM_OPTIONS} = {{}} if {FLAG} is None else {{{entry}}}"
                output.edits.insert_before(
                    first, output.formatter.statement(line, cls.file.indent(first)), above_comments=True
                )

    def _write_late_variables(self, plan: ClassPlan) -> None:
        for site in (
            site for site in plan.sites if site.decision.is_late and self.slots.of[site].site is site
        ):
            self._write_late_variable(site, f"self.{self.slots.of[site].name}")

    def _write_late_variable(self, site: Site, attribute: str) -> None:
        file = site.at.frame.file
        output, statement, render = (
            self.outputs[file],
            file.statement_of(site.at.node),
            self._render(site.at.node, file),
        )
        function, *rest = (given.node for given in site.given.arguments.positional)
        kind, unit = render(variable_type(site.given.collection)), output.formatter.unit

        def allocation() -> str:
            arguments = [render(Source(node)) for node in rest if node]
            arguments += [
                f"{name}={render(Source(given.node))}"
                for name, given in site.given.arguments.keywords.items()
                if given.node
            ]
            assert function is not None
            is_thunk = isinstance(function, ast.Lambda) and not function.args.args
            value = (
                render(Source(function.body))
                if is_thunk and isinstance(function, ast.Lambda)
                else f"{render(Source(function), ATOM)}({', '.join(arguments)})"
            )
            line = output.formatter.statement(f"{attribute} = {kind}({value})", file.indent(statement) + unit)
            return f"if {attribute} is None:\n{output.formatter.indented(line, unit)}"

        output.edits.insert_before(statement, allocation)
        output.edits.replace(site.at.node, attribute)
        self.survivors.removed.discard(statement)
        if isinstance(statement, ast.Expr):
            output.edits.remove(statement)

    def _write_call_fields(self, plan: ClassPlan) -> None:
        """A field that parents only know at call time can be given with the call too."""
        names = sorted(plan.summary.call_fields)
        if not names:
            return
        method, output = plan.cls.own_methods["__call__"], self.outputs[plan.cls.file]
        add_parameters(output, method, [f"{name}=None" for name in names])
        first = next(s for s in method.body if not is_docstring(s))
        lines = [f"{name} = self.{stored_name(name)} if {name} is None else {name}" for name in names]
        output.edits.insert_before(
            first,
            "\n".join(output.formatter.statement(line, plan.cls.file.indent(first)) for line in lines),
            above_comments=True,
        )

    def _write_layer_fields(self, plan: ClassPlan) -> None:
        for node, file, site, name in plan.methods.layer_fields:
            if site.target.rule and not site.why_wrapped and (new := site.target.rule.renamed.get(name)):
                end = file.span(node)[1]
                self.outputs[file].edits.replace_span(end - len(name), end, new)

    def _write_properties(self, cls: ModuleClass) -> None:
        properties, output = properties_of(cls, self.family[0].flows), self.outputs[cls.file]
        related = [plan for plan in self.family if cls in plan.cls.lineage]
        if properties.derived:
            readers = {site.at.node: site.given.reader for plan in related for site in plan.sites}
            write_properties(
                cls,
                properties,
                output,
                lambda node: (
                    readers.get(node) if isinstance(node, ast.Call) else new_read(node, related, output)
                ),
            )

    def _rename_fields(self, method: ast.FunctionDef, cls: ModuleClass) -> None:
        """The method is gone, but parts of its text may be repeated elsewhere, as a layer's flag is."""
        related = [plan for plan in self.family if cls in plan.cls.lineage]
        for node in descendants(method):
            if (
                isinstance(node, ast.Attribute)
                and is_own(node, cls)
                and (code := renamed_read(node, related))
            ):
                self.outputs[cls.file].edits.replace_span(*cls.file.span(node), code)

    def _edit_attributes(self, method: ast.FunctionDef, cls: ModuleClass) -> None:
        output = self.outputs[cls.file]
        related = [plan for plan in self.family if cls in plan.cls.lineage]
        for node in descendants(method):
            if not isinstance(node, ast.Attribute) or not is_own(node, cls):
                continue
            if node.attr in FUNCTIONAL_API and is_functional(method):
                output.edits.replace(node.value, f"{output.adapter}.like(self)")
            elif method.name == "__call__" and any(node.attr in plan.summary.call_fields for plan in related):
                output.edits.replace(node, node.attr)
            elif code := new_read(node, related, output):
                output.edits.replace(node, code)

    def _remove_statements(self, function: ast.AST, file: File) -> None:
        edits, removed = self.outputs[file].edits, self.survivors.removed
        pending = [function]
        for owner in pending:
            if isinstance(owner, ast.If) and (rest := skip_empty_arms(owner, removed, self.outputs[file])):
                owner = ast.If(owner.test, rest, [])
            for block in (getattr(owner, "body", []), getattr(owner, "orelse", [])):
                gone = [statement for statement in block if statement in removed]
                pending += [s for s in block if s not in removed and not isinstance(s, ast.FunctionDef)]
                if gone and len(gone) == len(block):
                    if block is not getattr(owner, "body", None):
                        end = file.line_starts[owner.body[-1].end_lineno]  # type: ignore[attr-defined]
                        edits.replace_span(end, file.line_starts[block[-1].end_lineno], "")
                        continue
                    edits.replace(gone.pop(), "pass")
                is_leading = True
                for statement in block:
                    if statement in gone:
                        following = block[block.index(statement) + 1 :][:1]
                        above = file.lines_above(statement)
                        has_gap = following and file.lines_above(following[0])[:1] == [""]
                        edits.remove(
                            statement,
                            with_comments=True,
                            keep_blank=not has_gap and not is_leading and "" in above,
                        )
                        if is_leading and has_gap and following[0] not in gone:
                            edits.remove_blank_lines_above(following[0])
                    else:
                        is_leading = False


def _check_callee(node: ast.Call, file: File, flows: Flows) -> None:
    if name := flows.linen_values.scope_bound.get(node.func):
        message = f"{quoted(node.func)} may be or call `{name}`, which needs a Linen scope"
        raise Unsupported("linen-transform", message, node, file)
    if name := flows.linen_values.layer_builders.get(node.func):
        message = f"{quoted(node.func)} may be a function that builds `{name}`"
        raise Unsupported("layer-building-callable", message, node, file)


def _is_bound(method: ast.FunctionDef, cls: ModuleClass) -> bool:
    return not is_functional(method) and not {"staticmethod", "classmethod"} & set(cls.decorators(method))


def _agreed(
    tables: Iterable[Mapping[K, tuple[V, File]]], key: Callable[[V], object]
) -> dict[K, tuple[V, File]]:
    """The edits that the classes of a family ask of the methods that they share."""
    merged: dict[K, tuple[V, File]] = {}
    for table in tables:
        for node, (edit, file) in table.items():
            if key(merged.setdefault(node, (edit, file))[0]) != key(edit):
                raise Unsupported(
                    "family", "classes that share this line need it changed in different ways", node, file
                )
    return merged
