"""Rewrites a family of classes: headers, fields, constructors, methods and migration data."""

from __future__ import annotations

import ast
import re

from nnx_codemod.design.plan import ClassPlan
from nnx_codemod.discover.attributes.derived_attributes import properties_of
from nnx_codemod.discover.classes import SETUP_METHODS, ModuleClass
from nnx_codemod.discover.lifted_methods import ScannedMethod, jitted, rematerialised, scanned
from nnx_codemod.discover.obstacles.eligibility import NORMALIZE, is_protocol
from nnx_codemod.discover.registries import registration
from nnx_codemod.emit.constructor import Constructor
from nnx_codemod.emit.init_body import InitBody
from nnx_codemod.emit.layer_subclass import LayerConstructor, write_methods
from nnx_codemod.emit.layout import Statement, lines_of, unformatted
from nnx_codemod.emit.methods import MethodEditor
from nnx_codemod.emit.migration_data import MigrationData
from nnx_codemod.emit.output import FileOutput, Outputs
from nnx_codemod.emit.places import sites_that_need_slots
from nnx_codemod.emit.properties import comments_in
from nnx_codemod.emit.slots import Slots
from nnx_codemod.interpret.trace.sites import Member
from nnx_codemod.project.file import File, is_docstring
from nnx_codemod.project.linen_names import RENAMED, linen_name
from nnx_codemod.project.nodes import child_nodes
from nnx_codemod.project.problems import Unsupported
from nnx_codemod.rules.layers.rule import LayerRule
from nnx_codemod.symbolic.symbols import constant

_MODULE_BASES = ("flax.linen.Module", "flax.linen.RNNCellBase")


def write_family(family: list[ClassPlan], outputs: Outputs) -> dict[ast.AST, File]:
    """Returns the functions outside the classes that were changed with them."""
    if rule := family[0].summary.layer:
        _write_layer_subclass(family[0], rule, outputs[family[0].cls.file])
        return {}
    _check_linen_subclasses(family)
    slots = Slots(family, set().union(*map(sites_that_need_slots, family)))
    for plan in family:
        respell_linen(plan.cls.node, outputs[plan.cls.file])
    editor = MethodEditor(family, slots, outputs)
    removed = editor.write()
    _check_norms_are_translated(editor)
    _check_shared_parameters(family, slots)
    for function, file in editor.helpers.items():
        respell_linen(function, outputs[file])
    constructors: dict[ModuleClass, tuple[Constructor, list[str]]] = {}
    for plan in family:
        cls, output = plan.cls, outputs[plan.cls.file]
        data = MigrationData(plan, slots, output)
        moved = {node for node in removed if cls.node in cls.file.ancestors(node)} | {
            n for n in removed if getattr(n, "name", "") in SETUP_METHODS
        }
        constructor = Constructor(
            plan, output, InitBody(plan, slots, output, data.recorded, moved).statements()
        )
        facts = data.statements()
        constructors[cls] = (constructor, facts)
        base, base_facts = (
            constructors.get(cls.lineage[1], (None, [])) if len(cls.lineage) > 1 else (None, [])
        )
        _write_class(
            cls,
            output,
            constructor,
            base,
            facts if facts != base_facts or base is None else None,
            facts,
            removed,
        )
        if decorator := registration(cls):
            _write_registration(cls, decorator, output)
    return editor.helpers


def _write_layer_subclass(plan: ClassPlan, rule: LayerRule, output: FileOutput) -> None:
    respell_linen(plan.cls.node, output)
    write_methods(plan.cls, rule, output)
    _write_class(plan.cls, output, LayerConstructor(plan, output, []), None, None, [], set())


def _check_linen_subclasses(family: list[ClassPlan]) -> None:
    """Such a subclass calls the children itself, with Linen's arguments, and gives the adapter no sizes."""
    for plan in (plan for plan in family if plan.cls.linen_subclasses):
        cls = plan.cls
        calls_differ = any(
            site.target.rule and not site.why_wrapped and not site.target.rule.is_plain for site in plan.sites
        )
        if (
            calls_differ
            or plan.constructor.sizes.arguments
            or plan.summary.factories
            or plan.summary.call_fields
        ):
            name = min(subclass.name for subclass in cls.linen_subclasses)
            raise Unsupported(
                "family", f"it shares code with `{name}`, which stays Linen", cls.node, cls.file
            )


def _check_shared_parameters(family: list[ClassPlan], slots: Slots) -> None:
    """A declaration that became a look-up has to find the same attribute in each class that runs it."""
    built = {slot.site.at.anchor for slot in slots.all}
    for site in (site for plan in family for site in plan.sightings):
        if site.same_as and site.same_as.at.node is not site.at.node and site.kind == "param":
            name = constant(site.given.name.value) if site.given.name else None
            member = Member("state", ("params", name.value if name else ""))
            if site.at.anchor in built or slots.members[member] != slots.of[site.same_as].name:
                raise site.problem(
                    "family", "classes that share this parameter keep it in different attributes"
                )


def _check_norms_are_translated(editor: MethodEditor) -> None:
    for method, cls in editor.methods.items():
        for node in editor.survivors.walk(method) if "_normalize" in cls.file.text else ():
            if isinstance(node, ast.Call) and cls.index.external_name(node.func, cls.file) == NORMALIZE:
                raise Unsupported(
                    "self-escapes", "it calls `_normalize` where that could not be followed", node, cls.file
                )


def respell_linen(root: ast.AST, output: FileOutput) -> None:
    """`nn.relu` as `nnx.relu`, and the like."""
    file, pending = output.file, [root]
    for node in pending:
        name = (
            linen_name(output.index.external_name(node, file))
            if isinstance(node, ast.Name | ast.Attribute)
            else ""
        )
        twin = "flax.nnx.Module" if name == "Module" else RENAMED.get(name)
        is_imported = (
            not isinstance(node, ast.Name)
            or any(isinstance(b.node, ast.alias) for b in file.scope_of(node).lookup(node.id))
            if twin
            else False
        )
        if twin and is_imported and isinstance(getattr(node, "ctx", None), ast.Load):
            output.edits.replace_span(*file.span(node), lambda twin=twin: output.imports.spell(twin))  # type: ignore[misc]
            if not isinstance(file.statement_of(node), ast.ClassDef | ast.FunctionDef):
                output.edits.touch(node)
        else:
            pending += child_nodes(node)


def _write_header(cls: ModuleClass, output: FileOutput) -> None:
    node, file = cls.node, cls.file
    dropped = {mixin.node for mixin in cls.bases if is_protocol(mixin)}
    parts, is_changed = [], False
    for base in node.bases:
        plain = base.value if isinstance(base, ast.Subscript) else base
        if getattr(cls.index.resolve(plain, file), "node", None) in dropped:
            is_changed = True
        elif cls.index.external_name(base, file) in _MODULE_BASES:
            parts.append(output.imports.spell("flax.nnx.Module"))
            output.edits.replace_span(*file.span(base), parts[-1], outermost=True)
        else:
            parts.append(file.source(base))
    if is_changed or node.keywords:
        everything = [*node.bases, *node.keywords]
        output.edits.replace_span(
            file.span(everything[0])[0], file.span(everything[-1])[1], ", ".join(parts), outermost=True
        )


def _write_class(
    cls: ModuleClass,
    output: FileOutput,
    constructor: Constructor,
    base: Constructor | None,
    changed_facts: list[str] | None,
    facts: list[str],
    removed: set[ast.stmt],
) -> None:
    node, file, edits, formatter = cls.node, cls.file, output.edits, output.formatter
    _write_header(cls, output)
    for method in (s for s in node.body if isinstance(s, ast.FunctionDef)):
        for decorator, name in zip(method.decorator_list, cls.decorators(method)):
            if (scan := scanned(cls, method)) and scan.decorator is decorator:
                _write_scan(scan, output)
            elif decorator is rematerialised(cls, method):
                _write_decorator(
                    decorator,
                    "flax.nnx.remat",
                    list(map(file.source, getattr(decorator, "keywords", ()))),
                    output,
                )
            elif name == "flax.linen.jit" and (static := jitted(cls, method)) is not None:
                _write_jit(decorator, static, output)
            elif linen_name(name):
                start, end = (
                    file.line_starts[decorator.lineno - 1],
                    file.line_starts[decorator.end_lineno or 0],
                )
                comments = (
                    f"{file.indent(method)}{comment}\n" for comment in file.comments_between(start, end)
                )
                edits.replace_span(start, end, "".join(comments))
    declarations = _declarations(cls)
    gone = [s for s in node.body if s in declarations or s in removed]
    is_inline = node.body[0].lineno == node.lineno
    indent = file.indent(node) + formatter.unit if is_inline else file.indent(node.body[0])
    setup = cls.own_methods.get("setup")
    docstring = file.source(setup.body[0]) if setup and is_docstring(setup.body[0]) else ""
    _keep_comments(constructor, [s for s in removed if node in file.ancestors(s)], declarations, file)
    text = constructor.text(
        base, indent, docstring, is_needed=changed_facts is not None or bool(constructor.comments)
    )
    kept = [s for s in node.body if s not in gone and not (text and _is_placeholder(s))]
    head = next((i for i, s in enumerate(kept) if isinstance(s, ast.FunctionDef)), len(kept))
    if text is None:
        for statement in gone if kept else gone[1:]:
            edits.remove(statement, with_comments=True)
        if gone and not kept:
            edits.replace_span(
                file.line_starts[file.first_line(gone[0]) - 1], file.span(gone[0])[1], f"{indent}pass"
            )
        return
    if is_inline:
        edits.replace_span(
            file.text.rindex(":", 0, file.span(node.body[0])[0]) + 1, file.span(node.body[-1])[1], ""
        )
    for statement in (s for s in node.body if s not in kept and not is_inline):
        edits.remove(statement, with_comments=True)
    above = [indent + line for line in (file.lines_above(setup) if setup else []) if line]
    text = "\n".join([*above, text]) + "\n"
    if head:
        offset, text = file.line_starts[kept[head - 1].end_lineno or 0], "\n" + text
    else:
        first = node.body[0]
        offset = file.line_starts[
            (
                (first.end_lineno or 0)
                if is_inline
                else file.first_line(first) - 1 - len(file.lines_above(first))
            )
        ]
    if head < len(kept) and "" not in file.lines_above(kept[head])[:1]:
        text += "\n"
    edits.replace_span(offset, offset, text)
    if facts:
        end = file.line_starts[_last_line(node, file)]
        edits.replace_span(
            end,
            end,
            "\n" + "\n".join(lines_of([Statement(code) for code in facts], formatter, indent)) + "\n",
        )


def _write_registration(cls: ModuleClass, decorator: ast.expr, output: FileOutput) -> None:
    """Whoever takes the class from the registry expects a Linen one, so the decorator gets the adapter."""
    file, indent = cls.file, cls.file.indent(cls.node)
    start, stop = file.line_starts[decorator.lineno - 1], file.line_starts[decorator.end_lineno or 0]
    comments = "".join(f"  {comment}" for comment in file.comments_between(file.span(decorator)[1], stop))
    code = output.formatter.statement(f"{file.source(decorator)}({output.adapter}.of({cls.name}))", indent)
    end = file.line_starts[_last_line(cls.node, file)]
    output.edits.replace_span(start, stop, "", outermost=True)
    gap = "\n" if indent else "\n\n"
    output.edits.replace_span(end, end, f"{gap}{output.formatter.indented(code, indent)}{comments}\n")


def _write_scan(scan: ScannedMethod, output: FileOutput) -> None:
    file, carry = output.file, output.imports.spell("flax.nnx.Carry")
    options = [
        f"in_axes=({', '.join(['None', carry, *map(str, scan.in_axes)])})",
        f"out_axes=({carry}, {scan.out_axis})",
        *map(file.source, scan.options),
    ]
    _write_decorator(scan.decorator, "flax.nnx.scan", options, output)


def _write_jit(old: ast.expr, static: dict[str, tuple[object, ...]], output: FileOutput) -> None:
    options = []
    for name, items in static.items():
        codes = [output.formatter.string(item) if isinstance(item, str) else str(item) for item in items]
        options.append(f"{name}=({', '.join(codes)}{',' * (len(codes) == 1)})")
    _write_decorator(old, "flax.nnx.jit", options, output)


def _write_decorator(old: ast.expr, name: str, options: list[str], output: FileOutput) -> None:
    file, formatter, code = output.file, output.formatter, output.imports.spell(name)
    if options:
        indent = file.indent(file.statement_of(old))
        code = formatter.indented(
            formatter.statement(f"{code}({', '.join(options)})", indent + " "), indent
        ).lstrip()
    comments = "".join(f"  {comment}" for comment in file.comments_between(*file.span(old)))
    output.edits.replace_span(*file.span(old), code + comments, outermost=True)


def _last_line(node: ast.ClassDef, file: File) -> int:
    """The end of a class, comments that are indented into it included."""
    last = line = node.end_lineno or 0
    while line < len(file.lines) and (
        not (text := file.lines[line]).strip() or re.match(rf"{file.indent(node)}\s+#", text)
    ):
        line += 1
        last = line if text.strip() else last
    return last


def _is_placeholder(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and ast.unparse(statement) == "..."
    )


def _declarations(cls: ModuleClass) -> set[ast.stmt]:
    """The statements that declare fields, with the strings that describe them."""
    found: set[ast.stmt] = set()
    previous = None
    for statement in cls.node.body:
        is_field = isinstance(statement, ast.AnnAssign) and "ClassVar" not in ast.unparse(
            statement.annotation
        )
        if is_field or (
            is_docstring(statement) and isinstance(previous, ast.AnnAssign) and previous in found
        ):
            found.add(statement)
        previous = statement
    return found


def _keep_comments(
    constructor: Constructor, removed: list[ast.stmt], declarations: set[ast.stmt], file: File
) -> None:
    """A comment whose statement has no counterpart in `__init__` still goes there."""
    moved = comments_in(properties_of(constructor.cls, constructor.plan.flows), file)
    written = "\n".join([*unformatted(constructor.body), *moved])
    anchors = [
        site.at.anchor
        for site in constructor.plan.sites
        if not site.at.in_setup
        and constructor.cls.node in site.at.anchor_frame.file.ancestors(site.at.anchor)
    ]
    lost: dict[str, None] = {}
    for node in sorted([*removed, *anchors], key=file.span):
        start, end = file.span(node)
        if isinstance(node, ast.stmt):
            start = file.line_starts[
                file.first_line(node)
                - 1
                - len(file.lines_above(node)) * (getattr(node, "name", "") != "setup")
            ]
            end = file.line_starts[node.end_lineno or 0]
        lost |= dict.fromkeys(
            comment for comment in file.comments_between(start, end) if comment not in written
        )
    constructor.comments = list(lost)
