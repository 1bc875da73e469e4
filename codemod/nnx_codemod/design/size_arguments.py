"""Turns the facts about inputs that `__init__` reads into named keyword arguments, as few as will do."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from nnx_codemod.interpret.trace.dependencies import settled
from nnx_codemod.interpret.trace.input_facts import describe, source_of
from nnx_codemod.interpret.trace.summary import SizeArgument, example_name
from nnx_codemod.interpret.trace.trace import ClassTrace
from nnx_codemod.symbolic.symbols import NONE, Axis, Const, Input, Op, Query, Span, Sym, text

_MOST_AXES = 2
_CARRY_NAMES = ("carry", "state", "hidden", "h")


class SizeArguments:
    def __init__(self, trace: ClassTrace, facts: Iterable[Sym]):
        self._m = trace
        self.arguments: list[SizeArgument] = []
        self._by_fact: dict[str, SizeArgument] = {}
        grouped: dict[Input, dict[str, Sym]] = defaultdict(dict)
        for fact in map(self._normal, facts):
            grouped[source_of(fact) or Input("", "")].setdefault(describe(fact), fact)
        for source in sorted(grouped, key=self._position):
            self._add_input(source, list(grouped[source].values()))
        self.arguments.sort(key=lambda argument: argument.is_optional)

    def _position(self, source: Input) -> tuple[int, int, str]:
        node = self._m.results[source.method][0]
        names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)]
        position = names.index(source.name) if source.name in names else len(names)
        return list(self._m.results).index(source.method), position, str(source)

    def _starts_with_carry(self) -> bool:
        names = [arg.arg for arg in next(iter(self._m.results.values()))[0].args.args[1:3]]
        return len(names) == 2 and names[0] in _CARRY_NAMES and names[1] in ("x", "inputs", "input")

    def _rank(self, source: Input) -> int | None:
        found = self._m.results.get(source.method)
        return found[2].ranks.get(Query(source, "shape")) if found else None

    def _normal(self, fact: Sym) -> Sym:
        source = source_of(fact)
        if isinstance(fact, Axis) and source and (rank := self._rank(source)):
            index = fact.index % rank
            return Axis(Query(source, "shape"), -1 if index == rank - 1 else index)
        return fact

    def _add_input(self, source: Input, facts: list[Sym]) -> None:
        of_shape = [fact for fact in facts if not isinstance(fact, Query) or fact.kind == "shape"]
        is_whole = any(isinstance(fact, Span | Query) for fact in of_shape) or len(of_shape) > _MOST_AXES
        is_whole |= len(of_shape) > 1 and any(getattr(fact, "name", "") == "prod" for fact in of_shape)
        chosen: list[Sym] = [Span(Query(source, "shape"))] if is_whole else sorted(of_shape, key=describe)
        chosen += [fact for fact in facts if isinstance(fact, Query) and fact.kind not in ("shape", "given")]
        for fact in chosen or facts:
            optional = self._m.inputs.optional
            is_optional = source in optional or Input(source.method, source.name) in optional
            argument = SizeArgument(self._name(source, fact), {source.method: fact}, is_optional)
            self.arguments.append(argument)
            self._by_fact[f"{source.method}:{describe(fact)}"] = argument

    def _name(self, source: Input, fact: Sym) -> str:
        if isinstance(fact, Query) and fact.kind == "example":
            return example_name(self._m.cls, source.name)
        words = [source.name, *(str(key) for _, key in source.path)]
        stem = re.sub(
            r"\W+", "_", words[-1] if len(words) > 1 and words[-1].isidentifier() else "_".join(words)
        ).strip("_")
        stem = self._m.inputs.names.get(source) or stem
        if source.path == (("[]", -1),) and source.name.endswith("shape"):
            stem = source.name.removesuffix("shape") + "features"
        if source.path == (("[]", 1),) and source.name in _CARRY_NAMES:  # an LSTM's `h`
            stem = self._m.inputs.names.get(source) or source.name
        is_first = self._position(source)[:2] == (0, 1 + self._starts_with_carry()) and not source.path
        prefix = "input" if is_first else stem
        if isinstance(fact, Query):
            names = {"given": f"has_{stem}", "len": f"num_{stem}", "dtype": f"{prefix}_dtype"}
            wishes = [(names | {"widths": f"{prefix}_widths"}).get(fact.kind, stem)]
        elif isinstance(fact, Span):
            wishes = [f"{prefix}_shape"]
        elif isinstance(fact, Op) and fact.name == "len":
            wishes = [f"{prefix}_rank"]
        elif isinstance(fact, Axis) and fact.index != -1:
            wishes = [
                name
                for name in [self._m.inputs.axis_names.get(fact), _axis_word(fact.index, self._rank(source))]
                if name
            ]
            wishes.append(f"{stem}_{wishes[-1] if wishes else f'dim{abs(fact.index)}'}")
        else:
            wishes = ["in_features", "input_features"] * is_first + [f"{stem}_features"]
        taken = {*self._m.cls.fields, *(argument.name for argument in self.arguments), "rngs", "self"}
        wishes += [f"{stem}_{wishes[0]}", *(f"{wishes[0]}_{n}" for n in range(2, 99))]
        return next(wish for wish in wishes if wish not in taken)

    def also_from(self, known: Sym, other: Sym) -> None:
        """Note that another method's input gives the same size."""
        first, second = source_of(known), source_of(other)
        if (
            first
            and second
            and (argument := self._by_fact.get(f"{first.method}:{describe(self._normal(known))}"))
        ):
            if second.method not in argument.sources and type(known) is type(other):
                argument.sources[second.method] = self._normal(other)
                self._by_fact.setdefault(f"{second.method}:{describe(self._normal(other))}", argument)

    def exact_name(self, fact: Sym) -> str | None:
        """The argument that is just this fact."""
        source = source_of(fact)
        argument = source and self._by_fact.get(f"{source.method}:{describe(self._normal(fact))}")
        return argument.name if argument else None

    def code(self, fact: Sym) -> Sym | None:
        """A fact as `__init__` writes it, if its arguments tell it."""
        source = source_of(fact)
        assert source is not None
        if name := self.exact_name(fact):
            return text(name)
        if isinstance(fact, Query) and fact.kind == "given":
            own = (a for a in self.arguments if source_of(a.sources.get(source.method, NONE)) == source)
            argument = next(own, None)
            return Op("is not", (text(argument.name), NONE)) if argument else None
        whole = self._by_fact.get(f"{source.method}:{source}.shape")
        if whole is None or (isinstance(fact, Query) and fact.kind != "shape"):
            return None
        shape = text(whole.name)
        if isinstance(fact, Op):
            span = settled(fact.args[0])
            return Op(fact.name, (self.code(span) or shape,))
        if isinstance(fact, Axis):
            size = Op("[]", (shape, Const(fact.index)))
            return size
        return Span(shape, fact.front, fact.back) if isinstance(fact, Span) else shape


def _axis_word(index: int, rank: int | None) -> str | None:
    if rank == 4:
        return {0: "batch_size", 1: "height", 2: "width"}.get(index)
    return {0: "length", 1: "seq_len", -2: "seq_len"}.get(index)
