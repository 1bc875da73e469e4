"""Runs the interpreter over a class: first `setup`, then each method."""

from __future__ import annotations

import ast
import re
from typing import Any

from nnx_codemod.analysis import post_init
from nnx_codemod.analysis.availability import dependence
from nnx_codemod.analysis.classes import SETUP_METHODS, ModuleClass
from nnx_codemod.analysis.eligibility import is_functional
from nnx_codemod.analysis.geometry import Geometry
from nnx_codemod.analysis.interpreter import (
    calls,
    construction,
    dry_run,
    expressions,
    functions,
    lifts,
    names,
    probes,
    statements,
)
from nnx_codemod.analysis.interpreter.mutation import check_given_objects
from nnx_codemod.analysis.interpreter.shared_parameters import SameSizes, share_parameters
from nnx_codemod.analysis.interpreter.state import Context, FoundFactory, Machine, Unmodelled, VariableId
from nnx_codemod.analysis.lifted_methods import scanned
from nnx_codemod.analysis.problems import Unsupported, quoted
from nnx_codemod.analysis.program import Line
from nnx_codemod.analysis.stored_data import declared_sizes
from nnx_codemod.analysis.symbols import (
    NONE,
    RNGS,
    SELF,
    Const,
    Dependence,
    Example,
    Field,
    Input,
    Query,
    Sym,
    Value,
    Var,
    text,
)
from nnx_codemod.analysis.values import (
    Arguments,
    Function,
    Opaque,
    Rest,
    Self,
    Seq,
    as_sequence,
    code_of,
    is_structural,
)
from nnx_codemod.project.file import defaults, parameters

_SCALAR_TYPES = re.compile(r"(Optional\[)?(int|float|bool|str)\]?( \| None)?")
_CONTAINER_TYPES = re.compile(r"(?i)(Optional\[)?(\w+\.)*(list|tuple|sequence|dict|mapping)\b")


class Interpreter(Machine):
    def __init__(self, cls: ModuleClass, context: Context, **options: Any):
        super().__init__(cls, context, **options)
        self.geometry.is_number = lambda value: names.is_number(self, value)
        self.geometry.may_be_one = lambda size: context.unit_widths.of_size(size, cls)
        self.geometry.is_inner = context.is_inner(cls)
        self.geometry.follows_module = lambda: bool(self.found.field_calls) or any(
            site.uses and not site.rule for site in self.found.sites
        )
        #: For each method that was run: its definition, its result, and what it showed of ranks.
        self.results: dict[str, tuple[ast.FunctionDef, Value, Geometry]] = {}
        self.same_sizes: SameSizes = []

    def evaluate(self, node: ast.expr) -> Value:
        return expressions.evaluate(self, node)

    def test(self, node: ast.expr) -> Sym:
        return expressions.test(self, node)

    def execute(self, body: list[ast.stmt]) -> None:
        statements.execute(self, body)

    def apply(
        self, function: Value, arguments: Arguments, node: ast.Call, *, is_direct: bool = False
    ) -> Value:
        effects = self.effects
        result = calls.apply(self, function, arguments, node, is_direct=is_direct)
        if self.is_dry and self.effects == effects and not is_direct and not is_structural(result):
            callee = code_of(function)
            code = callee and construction.written_call(callee, arguments)
            return (
                Example(code, Dependence.VALUE) if code and dependence(code) is Dependence.VALUE else result
            )
        return result


def interpret(
    cls: ModuleClass,
    context: Context,
    *,
    probing: bool = False,
    by_example: bool = False,
    reads_exports: bool = True,
    kind: type[Interpreter] = Interpreter,
) -> Interpreter:
    factories: frozenset[ast.Call] = frozenset()
    unmodelled: dict[VariableId, Dependence] = {}
    while True:
        m = kind(
            cls, context, probing=probing, by_example=by_example, factories=factories, unmodelled=unmodelled
        )
        m.reads_exports = reads_exports
        try:
            return _run(m)
        except Unmodelled as changed:
            unmodelled = unmodelled | changed.variables
        except FoundFactory as found:
            if found.node in factories:
                message = f"{quoted(found.node.func)} gives a layer in a way that cannot be followed"
                raise Unsupported("unusual-code", message, cls.node, cls.file) from None
            factories |= {found.node}


def _run(m: Interpreter) -> Interpreter:
    for name in SETUP_METHODS if m.cls.framework == "linen" else ("__init__",):
        found = m.cls.method(name)
        if found and name == post_init.NAME and post_init.keeps_post_init(m.cls, m.flows):
            _call_post_init(m)
        elif found:
            _run_method(m, *found)
    after_setup = m.path
    for node, owner in _methods(m.cls):
        if node in m.found.visited and not _is_entry_too(m, node, owner):
            continue
        if m.by_example and node in m.found.visited and node.name != "__call__":
            m.found.other_entries[node.name] = node
            continue
        m.entry, m.path = node.name, after_setup.copy()
        m.results[node.name] = (node, _run_method(m, node, owner), m.geometry)
    m.path = after_setup
    _wrap_watched(m)
    m.same_sizes = share_parameters(m)
    return m


def _wrap_watched(m: Machine) -> None:
    layers = m.flows.classes.watched_layers[m.cls]
    for site in m.found.sites if layers else ():
        if site.rule and (site.factory or site.rule.linen in layers):
            site.wrap("changed-from-outside", "an interceptor or a patch of Linen may change it")


def _call_post_init(m: Machine) -> None:
    changed = [Var(f"self.{name}") for name in sorted(post_init.changed_fields(m.cls))]
    m.emit(Line(text(SELF, f".{post_init.NAME}()"), tuple(changed), keep=True))
    m.attributes.update({var.name: var for var in changed})


def _methods(cls: ModuleClass) -> list[tuple[ast.FunctionDef, ModuleClass]]:
    """The methods that callers may use, `__call__` first and private helpers last."""
    names = dict.fromkeys(
        name for member in cls.lineage for name in member.own_methods if name not in SETUP_METHODS
    )
    methods = [found for name in names if (found := cls.method(name)) and found[1].framework]
    methods = [
        (node, owner)
        for node, owner in methods
        if not {"staticmethod", "classmethod"} & set(owner.decorators(node)) and not is_functional(node)
        if not node.name.startswith("__") or node.name == "__call__"
    ]
    return sorted(
        methods, key=lambda p: (p[0].name != "__call__", p[0].name[0] == "_", not p[1].is_compact(p[0]))
    )


def _is_entry_too(m: Machine, node: ast.FunctionDef, owner: ModuleClass) -> bool:
    """Whether a method that others call can also be called from outside."""
    if node.name.startswith("_") and node.name != "__call__":
        return False
    return (
        owner.is_compact(node)
        or not any(site.frame.node is node for site in m.found.sites)
        and not m.found.builders.get(node)
    )


def _run_method(m: Machine, node: ast.FunctionDef, owner: ModuleClass) -> Value:
    frame = functions.enter(m, Function(node, owner.file, owner=owner), None)
    variables, default = m.path.variables[frame], defaults(node.args)
    for arg in parameters(node.args):
        source = Input(node.name, arg.arg)
        given = default.get(arg.arg)
        if isinstance(given, ast.Constant):
            m.defaults[source] = Const(given.value)
        annotation = ast.unparse(arg.annotation) if arg.annotation else ""
        is_scalar = _SCALAR_TYPES.fullmatch(annotation) or isinstance(
            getattr(given, "value", None), int | float | str
        )
        if _CONTAINER_TYPES.match(annotation):
            m.geometry.containers |= {source}
        if m.defaults.get(source) == NONE:
            m.found.optional.add(source)
        variables[arg.arg] = Query(source, "value") if is_scalar else source
    variables["self"] = Self(code=SELF)
    if node.args.vararg:
        variables[node.args.vararg.arg] = Seq((Rest(),))
    if any(decorator.startswith("jax.vmap") for decorator in owner.decorators(node)):
        variables.update({name: Opaque() for name in variables if name != "self"})
    if node.name == "__init__":
        sizes = {size.name: next(iter(size.sources.values())) for size in declared_sizes(m.cls)}
        for name, spec in m.cls.fields.items():
            is_integer = spec.annotation is not None and ast.unparse(spec.annotation) == "int"
            is_example = getattr(sizes.get(name), "kind", "") == "example"
            variables[name] = (
                Var(name) if is_example else as_sequence(sizes.get(name) or Field(name, is_integer))
            )
        variables["rngs"] = RNGS
    if m.is_dry:
        dry_run.take_examples(m, frame)
    if m.cls.framework == "linen" and not m.in_setup:
        check_given_objects(m, frame)
    functions.unmodel_parameters(m, frame)
    probes.shadow_inputs(m, frame)
    scan = scanned(owner, node)
    return lifts.run_scanned(m, frame, scan) if scan else functions.run(m, frame)
