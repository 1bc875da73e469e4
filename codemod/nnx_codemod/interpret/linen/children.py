"""Calls of the project's own modules, by way of their summaries."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.python import access, callables, names, sequences
from nnx_codemod.interpret.python.branches import given, join, narrowed, over
from nnx_codemod.interpret.trace.declarations import is_size_field
from nnx_codemod.interpret.trace.dependencies import written
from nnx_codemod.interpret.trace.frames import Argument, Arguments, written_call
from nnx_codemod.interpret.trace.input_facts import source_of
from nnx_codemod.interpret.trace.sites import ChildSize, Layer, Site, Use, stored_code
from nnx_codemod.interpret.trace.summary import LEFT_OUT, FieldCall, MethodSummary, OutputSize, Summary
from nnx_codemod.project.file import defaults
from nnx_codemod.project.linen_names import linen_name
from nnx_codemod.project.nodes import descendants
from nnx_codemod.rules.layers import LAYERS
from nnx_codemod.symbolic.availability import is_call_time, is_unknown
from nnx_codemod.symbolic.spans import blurred, chain, rank_key, resized, root_of, shortest, unknown_shape
from nnx_codemod.symbolic.symbols import (
    NONE,
    SELF,
    TRUE,
    Axis,
    Cond,
    Const,
    Field,
    Global,
    Input,
    Op,
    Query,
    Resized,
    Span,
    Sym,
    Unknown,
    Value,
    all_of,
    cond,
    constant,
    rewrite,
    text,
    walk,
)
from nnx_codemod.symbolic.values import (
    Array,
    Choice,
    Each,
    Map,
    Method,
    Opaque,
    Seq,
    Shape,
    as_size,
    code_of,
    holds,
)

#: A closed form with more parts than this reads worse than the child's attribute.
_LONGEST_CLOSED_FORM = 7


def call_child(
    m: Machine, site: Site, summary: Summary, use: Use, arguments: Arguments, node: ast.Call
) -> Value:
    method = summary.methods[use.method]
    binding = _Binding(m, site, summary, _actuals(summary, method, arguments), arguments.is_open)
    m.escape(Seq(tuple(arguments.values)))
    for source, wanted in method.ranks.items():
        if isinstance(actual := binding.actual(source), Array | Input) and actual not in m.inputs.optional:
            m.geometry.with_rank(m.geometry.of(actual), wanted)
    for source, lowest in summary.pooled_inputs.items():
        if source.method == use.method and not m.is_dry:
            binding.check_rank(source, lowest)
    for source in method.arrays:
        binding.note_input(source, source in method.integral)
    for field_call in method.field_calls:
        binding.results[field_call.result.name] = binding.call_field(field_call, node)
    for size in summary.sizes:
        if use.method in size.sources:
            use.sizes[size.name] = code = binding.sym(size.sources[use.method])
            given_by = source_of(size.sources[use.method])
            if m.is_dry and given_by and size.is_optional and not summary.is_by_example and code != NONE:
                parts = (
                    replace(given_by, path=given_by.path[:depth]) for depth in range(len(given_by.path) + 1)
                )
                are_given = all_of(*(given(m, binding.actual(part)) for part in parts))
                is_flag = getattr(size.sources[use.method], "kind", "") == "given"
                use.sizes[size.name] = are_given if is_flag else cond(are_given, code, NONE)
    return binding.value(method.result)


def call_variants(
    m: Machine, site: Site, variants: tuple[Summary, ...], use: Use, arguments: Arguments, node: ast.Call
) -> Value:
    """A call of whichever class a factory built. They take the same sizes."""
    results = [call_child(m, site, summary, use, arguments, node) for summary in variants]
    if all(result == results[0] for result in results):
        return results[0]
    shapes = [result.shape for result in results if isinstance(result, Array) and result.shape]
    closed = [summary.methods[use.method].result for summary in variants]
    ends = [result.shape[-1:] for result in closed if isinstance(result, Array)]
    output_sizes = [
        end[0] for end in ends if end and isinstance(end[0], OutputSize) and end[0].in_constructor is not None
    ]
    if len(shapes) < len(results):
        return Opaque()
    if all(shape[-1] == shapes[0][-1] for shape in shapes) and not isinstance(shapes[0][-1], Span):
        width = shapes[0][-1]
    elif len(output_sizes) == len(variants) and not site.original.why_wrapped:
        width = ChildSize(site.ref, site.original, output_sizes[0], Unknown(), tuple(output_sizes[1:]))
    else:
        return Array(unknown_shape())
    is_one_rank = len({rank_key(shape) for shape in shapes}) == 1
    return Array((*(blurred(shapes[0][:-1]) if is_one_rank else unknown_shape()), width))


def result_of_factory(m: Machine, site: Site, value: Value) -> Value:
    """A layer of unknown class keeps the shape if every class that the project gives for it does."""
    flow = callables.flow_of(m, site.at.node.func) if site.at.frame is m.at.frame else ()
    rules = [LAYERS.get(linen_name(held.name)) for held in flow if held.kind != "unknown"]
    if rules and all(rule and rule.keeps_shape for rule in rules):
        m.note("keeps-width", f"`{site.label}` is taken to build a layer that keeps the shape", site.at.node)
        return Array(m.geometry.of_array(value))
    return Opaque()


def _actuals(summary: Summary, method: MethodSummary, arguments: Arguments) -> dict[str, Value]:
    spec = method.node.args
    positional = [arg.arg for arg in (*spec.posonlyargs, *spec.args)][1:]
    actuals = {name: argument.value for name, argument in arguments.bound(positional).items()}
    if spec.vararg and not arguments.starred:
        actuals[spec.vararg.arg] = Seq(
            tuple(given.value for given in arguments.positional[len(positional) :])
        )
    if spec.kwarg:
        named = {*positional, *(arg.arg for arg in (*spec.kwonlyargs, spec.vararg) if arg)}
        others = tuple((name, value) for name, value in actuals.items() if name not in named)
        actuals[spec.kwarg.arg] = Map(others, is_open=bool(arguments.double_starred))
    for name, default in defaults(spec).items():
        if name not in actuals and not arguments.is_open and isinstance(default, ast.Constant):
            actuals[name] = Const(default.value)
    return actuals


class _Binding:
    """Translates the terms of a child's summary into those of its parent."""

    def __init__(self, m: Machine, site: Site, summary: Summary, actuals: dict[str, Value], is_open: bool):
        self.m = m
        self.is_open = is_open
        self.site = site
        self.summary = summary
        self.actuals = actuals
        self.results: dict[str, Value] = {}
        self.fresh: dict[object, Sym] = {}

    def actual(self, source: Input) -> Value:
        value = self.results.get(source.name) or self.actuals.get(source.name) or Opaque()
        for kind, key in source.path:
            if kind == ".":
                value = over(self.m, value, lambda option, key=key: access.attribute_of(self.m, option, key))  # type: ignore[misc]
            else:
                value = sequences.subscripted(self.m, value, Const(key))
        return narrowed(self.m, value)

    def note_input(self, source: Input, is_integral: bool) -> None:
        """What the child uses as an array or an index is one here too."""
        actual = self.actual(source)
        if isinstance(actual, Input | Choice):
            self.m.geometry.of(actual)
        if is_integral and isinstance(actual, Input):
            self.m.inputs.integral.add(actual)

    def check_rank(self, source: Input, lowest: int) -> None:
        """The child takes this input to come from a module. If it does not, the child has to do without."""
        geometry = self.m.geometry
        shape = geometry.of(self.actual(source))
        if geometry.lowest_rank(shape) < lowest:
            if geometry.may_be_from_module(shape):
                geometry.pooled.append((shape, lowest))
            else:
                self.m.inputs.short_of_axes.add(self.summary.cls)

    def call_field(self, field_call: FieldCall, node: ast.Call) -> Value:
        m, held = self.m, self.site.given.fields.get(field_call.field)
        if held is None or not (holds(held.value, Layer) or isinstance(held.value, Field)):
            return Opaque()
        spec = field_call.arguments
        keywords = {name: Argument(self.value(argument.value)) for name, argument in spec.keywords.items()}
        extra = [self.value(argument.value) for argument in spec.double_starred]
        for mapping in extra:
            keywords |= {key: Argument(value) for key, value in getattr(mapping, "entries", ())}
        is_open = any(not isinstance(mapping, Map) or mapping.is_open for mapping in extra)
        positional = tuple(Argument(self.value(argument.value)) for argument in spec.positional)
        arguments = Arguments(positional, keywords, spec.starred, (Argument(Opaque()),) * is_open)
        if isinstance(held.value, Field):
            return callables.call_field(m, held.value, field_call.method, arguments)
        return m.apply(Method(held.value, field_call.method), arguments, node)

    def value(self, value: Value) -> Value:
        m = self.m
        if isinstance(value, Input):
            return self.actual(value)
        if isinstance(value, Array):
            return Array(self.shape(value.shape))
        if isinstance(value, Choice):
            test = self.sym(value.test)
            if known := constant(test):
                return self.value(value.then if known.value else value.otherwise)
            return join(m, test, self.value(value.then), self.value(value.otherwise))
        if isinstance(value, Seq):
            return self._sequence(value)
        if isinstance(value, Map):
            return Map(
                tuple((key, self.value(held)) for key, held in value.entries), value.kind, value.is_open
            )
        if isinstance(value, Sym):
            sym = self.sym(value)
            return Opaque() if is_unknown(sym) else sym
        return value if not isinstance(value, Opaque) else Opaque()

    def _sequence(self, value: Seq) -> Value:
        if sequences.is_shape(value):
            return Seq(self.shape(tuple(map(as_size, value.items))))
        items: list[Value] = []
        for item in value.items:
            guard = self.sym(item.guard) if isinstance(item, Each) and item.guard else TRUE
            inner = self.value(item.item if isinstance(item, Each) else item)
            if (known := constant(guard)) is None:
                items.append(Each(None, inner, guard))
            elif known.value:
                items.append(inner)
        widths = value.widths and self.sym(value.widths)
        return Seq(tuple(items), value.kind, None if widths is None or is_unknown(widths) else widths)

    def shape(self, shape: Shape) -> Shape:
        return chain(*(self._span(size) if isinstance(size, Span) else (self.sym(size),) for size in shape))

    def _span(self, span: Span) -> Shape:
        return self.m.geometry.slice(self._base(span.base), span.front or None, -span.back or None)

    def _base(self, base: Sym) -> Shape:
        if isinstance(base, Query):
            return self.m.geometry.of_array(self.actual(base.source))
        if isinstance(base, Resized):
            when = self.sym(base.when)
            when = TRUE if is_unknown(when) else when
            return tuple(self._once((base.step, size), resized(size, when)) for size in self._base(base.base))
        sym = self.sym(base)
        return self.m.geometry.expand((Span(self._once(base, Unknown()) if is_unknown(sym) else sym),))

    def _once(self, key: object, sym: Sym) -> Sym:
        """Unknowns of one call are not those of another."""
        return self.fresh.setdefault(key, sym)

    def sym(self, sym: Sym) -> Sym:
        return rewrite(sym, self._rule)

    def _rule(self, sym: Sym) -> Sym | None:
        m = self.m
        if isinstance(sym, OutputSize):
            return self._once(sym, self._output_size(sym))
        if isinstance(sym, Field):
            return self._field(sym.name)
        if isinstance(sym, Axis) and isinstance(root_of(sym.base), Query | Unknown):
            return self._of_input(sym.base, lambda shape: m.geometry.dim(shape, sym.index))
        if isinstance(sym, Op) and sym.name in ("prod", "len") and isinstance(span := sym.args[0], Span):
            measure = m.geometry.size if sym.name == "prod" else m.geometry.length
            return measure(self._span(span))
        if isinstance(sym, Span):
            return self._of_input(sym.base, lambda _: as_size(Seq(shortest(self._span(sym)))))
        if isinstance(sym, Query):
            return self._query(sym)
        if isinstance(sym, Cond) and (known := constant(self.sym(sym.test))):
            return self.sym(sym.then if known.value else sym.otherwise)
        if isinstance(sym, Op) and sym.name == "flag":
            test = self.sym(sym.args[0])
            return Op("flag", (test,)) if is_call_time(test) else test
        if isinstance(sym, Resized):
            when = self.sym(sym.when)
            return self._once(sym, resized(self.sym(sym.base), TRUE if is_unknown(when) else when))
        is_foreign = isinstance(sym, Global) and sym.file is not m.cls.file and not sym.is_built_in
        if isinstance(sym, Unknown) or sym == SELF or is_foreign:
            return self._once(sym, Unknown(sym.why) if isinstance(sym, Unknown) else Unknown())
        return None

    def _of_input(self, base: Sym, read: Callable[[Shape], Sym]) -> Sym:
        """A fact about an input's shape, which is `None` where the input is."""
        root = root_of(base)
        actual = self.actual(root.source) if isinstance(root, Query) else None
        if actual is not None and constant(actual) == NONE:
            return NONE
        size = read(self._base(base))
        if isinstance(actual, Choice) and constant(test := given(self.m, actual)) is None:
            is_passed_on = isinstance(test, Query)
            return size if is_call_time(test) or is_passed_on else cond(test, size, NONE)
        return size

    def _query(self, query: Query) -> Sym:
        actual = self.actual(query.source)
        if query.kind == "example":
            return self._example(query.source.name)
        if query.kind == "given":
            if (
                isinstance(actual, Input)
                and actual not in self.m.inputs.optional
                and actual in self.m.geometry.arrays
            ):
                return TRUE
            return given(self.m, actual)
        if query.kind == "len":
            return as_size(sequences.length(self.m, actual))
        if query.kind == "widths":
            return self._widths(actual)
        if query.kind == "dtype":
            if isinstance(actual, Input):
                return Query(actual, "dtype")
            is_example = self.m.is_dry and isinstance(actual, Sym)
            return text(as_size(actual), ".dtype") if is_example else Unknown("it needs its input's dtype")
        return as_size(Seq(self._base(query)) if query.kind == "shape" else actual)

    def _example(self, name: str) -> Sym:
        """The input itself, for a child that is built by example."""
        value = self.site.values.get(name) if name in self.summary.call_fields else self.actuals.get(name)
        default = defaults(self.summary.methods["__call__"].node.args).get(name)
        is_default = isinstance(default, ast.Constant) and value == Const(default.value)
        if (value is None or is_default) and not self.is_open:
            return LEFT_OUT
        if isinstance(value, Map) and not value.is_open and value.code is None:  # `**kwargs`
            value = written_call(text("dict"), Arguments.of([], **dict(value.entries)))
        code = stored_code(value) if value else None
        if code is None or not (self.m.is_dry or not is_call_time(code)) or holds(value or NONE, Layer):
            return Unknown("it is built by example, and there is no example of its input here")
        return code

    def _widths(self, value: Value) -> Sym:
        if isinstance(value, Choice):
            return cond(value.test, self._widths(value.then), self._widths(value.otherwise))
        if isinstance(value, Input):
            return Query(value, "widths")
        if self.m.is_dry and (code := code_of(value)):
            return text("[item.shape[-1] for item in ", code, "]")
        return sequences.widths_of(self.m, value) or Unknown("the widths of its inputs cannot be worked out")

    def _field(self, name: str) -> Sym:
        if name in self.site.given.fields:
            value = self.site.given.fields[name].value
            return as_size(value) if is_size_field(self.site, name) else code_of(value) or Unknown()
        spec = self.summary.cls.fields.get(name)
        if (
            spec is None
            or spec.default is None
            or self.site.given.arguments.is_open
            or self.site.target.factory
        ):
            return Unknown()
        is_literal = not any(isinstance(part, ast.Call | ast.Lambda) for part in descendants(spec.default))
        return (names.default_code(self.m, spec.default, spec.file) if is_literal else None) or Unknown()

    def _output_size(self, output_size: OutputSize) -> Sym:
        closed = self.sym(output_size.formula)
        used = [part.name for part in walk(output_size.formula) if isinstance(part, Field)]
        from_default = any(name not in self.site.given.fields for name in used)
        if (
            from_default
            and isinstance(output_size.formula, Field)
            and not self.site.target.lifts
            and not self.site.target.factory
        ):
            return text(
                self.site.ref, f".{output_size.formula.name}"
            )  # rather than repeat the child's default here
        is_foreign = any(
            isinstance(p, Global) and p.file is not self.m.cls.file and not p.is_built_in
            for p in walk(closed)
        )
        is_good = not is_unknown(closed) and not is_foreign
        is_short = sum(1 for _ in written(closed)) <= _LONGEST_CLOSED_FORM
        is_readable = (
            output_size.in_constructor is not None
            and self.m.reads_child_sizes
            and not self.site.original.why_wrapped
        )
        if is_readable and not (is_good and is_short):
            return ChildSize(self.site.ref, self.site.original, output_size, closed if is_good else Unknown())
        return Unknown() if is_foreign else closed
