"""Operations on shapes whose rank may be unknown."""

from __future__ import annotations

from dataclasses import dataclass, field

from nnx_codemod.analysis import arithmetic
from nnx_codemod.analysis.symbols import (
    FALSE,
    TRUE,
    Axis,
    Broadcast,
    Const,
    Input,
    Op,
    Poly,
    Query,
    Resized,
    Span,
    Sym,
    Unknown,
    Value,
    any_of,
    cond,
    constant,
    definition_of,
    is_unknown,
    text,
)
from nnx_codemod.analysis.values import Array, Choice, Impossible, Opaque, Seq, Shape, as_sequence, as_size


def unknown_shape() -> Shape:
    return (Span(Unknown()),)


def resized(base: Sym, when: Sym = TRUE) -> Sym:
    """A size or `Span` that is unknown if `when` holds."""
    if constant(when) == FALSE:
        return base
    if isinstance(base, Span):
        return Span(resized(base.base, when), base.front, base.back)
    return Resized(base.base, any_of(base.when, when)) if isinstance(base, Resized) else Resized(base, when)


def root_of(base: Sym) -> Sym:
    return base.base if isinstance(base, Resized) else base


def axis_of(base: Sym, index: int) -> Sym:
    return Resized(Axis(base.base, index), base.when) if isinstance(base, Resized) else Axis(base, index)


def span_in(shape: Shape) -> int | None:
    return next((i for i, size in enumerate(shape) if isinstance(size, Span)), None)


def rank(shape: Shape) -> int | None:
    return len(shape) if span_in(shape) is None else None


@dataclass
class Geometry:
    """What the code so far has shown of the ranks, on the current path."""

    ranks: dict[Sym, int] = field(default_factory=dict)
    lowest_ranks: dict[Sym, int] = field(default_factory=dict)
    #: Inputs whose rank would have settled something. Shared by all paths, like the next.
    wanted: set[Input] = field(default_factory=set)
    #: Inputs that were used as arrays.
    arrays: set[Input] = field(default_factory=set)

    def copy(self) -> Geometry:
        return Geometry(dict(self.ranks), dict(self.lowest_ranks), self.wanted, self.arrays)

    def merged(self, other: Geometry) -> Geometry:
        ranks = {base: n for base, n in self.ranks.items() if other.ranks.get(base) == n}
        lowest = {base: min(n, other.lowest_ranks.get(base, 0)) for base, n in self.lowest_ranks.items()}
        return Geometry(ranks, lowest, self.wanted, self.arrays)

    def of(self, value: Value | None) -> Shape:
        """The shape of a value that is used as an array. A build-time expression counts as a scalar."""
        if isinstance(value, Array):
            return self.expand(value.shape)
        if isinstance(value, Input):
            self.arrays.add(value)
            return self.expand((Span(Query(value, "shape")),))
        if isinstance(value, Choice):
            arms = [arm for arm in (value.then, value.otherwise) if arm not in (Const(None), Impossible())]
            if len(arms) == 2:
                return self.join(value.test, self.of(arms[0]), self.of(arms[1]))
            return self.of(arms[0]) if arms else unknown_shape()
        if isinstance(value, Seq) and value.is_fixed and value.items:
            return (Const(len(value.items)), *self.of(value.items[0]))
        if isinstance(value, Opaque):
            return self.expand((Span(value.shape),))
        return () if isinstance(value, Sym) and not isinstance(value, Unknown) else unknown_shape()

    def of_array(self, value: Value | None) -> Shape:
        """Like `of`, where a scalar makes no sense: a build-time expression is then an array."""
        if isinstance(value, Sym) and not constant(value):
            return self.expand((Span(text(value, ".shape")),))
        return self.of(value)

    def sizes(self, value: Value | None) -> Shape:
        """A value that is used as a shape. A lone expression may be an integer or a tuple, so it is unknown."""
        value = value and as_sequence(value)
        if isinstance(value, Seq):
            sizes = tuple(as_size(item) for item in value.items)
            is_plain = all(isinstance(item, Sym | Input | Array | Opaque | Choice) for item in value.items)
            if is_plain and sum(isinstance(size, Span) for size in sizes) < 2:
                return self.expand(sizes)
            last = max(
                i for i, item in enumerate(value.items) if isinstance(item, Span) or not isinstance(item, Sym)
            )
            return (Span(Unknown()), *sizes[last + 1 :])
        if isinstance(value, Choice):
            return self.join(value.test, self.sizes(value.then), self.sizes(value.otherwise))
        if isinstance(value, Sym) and is_integer(value):
            return (value,)
        return unknown_shape()

    def expand(self, shape: Shape) -> Shape:
        at = span_in(shape)
        if at is None:
            return shape
        span = shape[at]
        assert isinstance(span, Span)
        total = self.ranks.get(root_of(span.base))
        if total is None or total < span.front + span.back:
            return shape
        axes = (axis_of(span.base, -1 if i == total - 1 else i) for i in range(span.front, total - span.back))
        return (*shape[:at], *axes, *shape[at + 1 :])

    def with_rank(self, shape: Shape, wanted: int) -> Shape:
        """`shape`, which the code has just shown to have this rank."""
        span = next((size for size in shape if isinstance(size, Span)), None)
        if span and wanted >= len(shape) - 1:
            self.ranks.setdefault(root_of(span.base), wanted - (len(shape) - 1) + span.front + span.back)
            shape = self.expand(shape)
        return shape if rank(shape) == wanted else tuple(Unknown() for _ in range(wanted))

    def at_least(self, shape: Shape, lowest: int) -> None:
        """Note that the code has just shown `shape` to have at least this rank."""
        for span in shape:
            if isinstance(span, Span):
                total = lowest - (len(shape) - 1) + span.front + span.back
                self.lowest_ranks[root_of(span.base)] = max(
                    total, self.lowest_ranks.get(root_of(span.base), 0)
                )

    def lowest_rank(self, shape: Shape) -> int:
        span = next((size for size in shape if isinstance(size, Span)), None)
        if span is None:
            return len(shape)
        return len(shape) - 1 + max(self.lowest_ranks.get(root_of(span.base), 0) - span.front - span.back, 0)

    def want_rank(self, shape: Shape) -> None:
        for span in shape:
            if isinstance(span, Span) and isinstance(base := root_of(span.base), Query):
                self.wanted.add(base.source)

    def expose(self, shape: Shape, axis: int, *, assume_inner: bool = False) -> tuple[Shape, int] | None:
        """`shape` with `axis` written out, and its position; `None` if that depends on an unknown rank.

        Counting from the front, an axis might also be the last one. `assume_inner` says that it is not.
        """
        at = span_in(shape)
        if at is None:
            return (shape, axis % len(shape)) if -len(shape) <= axis < len(shape) else None
        span, tail = shape[at], len(shape) - at - 1
        assert isinstance(span, Span)
        if axis < 0:
            more = max(-axis - tail, 0)
            axes = (axis_of(span.base, -(span.back + i)) for i in range(more, 0, -1))
            shape = (*shape[:at], Span(span.base, span.front, span.back + more), *axes, *shape[at + 1 :])
            return shape, len(shape) + axis
        if axis < at:
            return shape, axis
        if not assume_inner and self.lowest_rank(shape) - max(tail, 1) <= axis:
            self.want_rank(shape)
            return None
        more = axis - at + 1
        axes = (axis_of(span.base, span.front + i) for i in range(more))
        return (*shape[:at], *axes, Span(span.base, span.front + more, span.back), *shape[at + 1 :]), axis

    def dim(self, shape: Shape, axis: int) -> Sym:
        """`shape[axis]`."""
        # With nothing changed behind it, an axis from the front is right whichever axis it is.
        is_plain = bool(shape) and isinstance(shape[-1], Span)
        exposed = self.expose(
            shape, axis, assume_inner=is_plain or (axis == 0 and self.lowest_rank(shape) > 1)
        )
        if exposed:
            return exposed[0][exposed[1]]
        if axis == 0 and shape and isinstance(span := shape[0], Span):
            # Most likely the batch. It cannot size a layer, but it cancels in a reshape.
            return resized(axis_of(span.base, span.front))
        return Unknown("it depends on the input's rank")

    def slice(self, shape: Shape, start: int | None, stop: int | None) -> Shape:
        """`shape[start:stop]`."""
        if rank(shape) is not None:
            return shape[start:stop]
        if stop is not None and stop >= 0:
            if start is None or start >= 0:
                return tuple(self.dim(shape, axis) for axis in range(start or 0, stop))
            return unknown_shape()
        if start is not None and start < 0:
            return tuple(self.dim(shape, axis) for axis in range(start, stop or 0))
        if stop:
            shape, position = self.expose(shape, stop) or (unknown_shape(), 1)
            shape = shape[:position]
        if start:
            exposed = self.expose(shape, start - 1, assume_inner=start == 1 or isinstance(shape[-1], Span))
            shape = exposed[0][start:] if exposed else unknown_shape()
        return shape

    def size(self, shape: Shape) -> Sym:
        """The number of elements."""
        return arithmetic.multiply(*(Op("prod", (s,)) if isinstance(s, Span) else s for s in shape))

    def length(self, shape: Shape) -> Sym:
        """The rank, as an expression."""
        for span in shape:
            if isinstance(span, Span):
                self.want_rank(shape)
                extra = len(shape) - 1 - span.front - span.back
                return arithmetic.add(Op("len", (Span(root_of(span.base)),)), Const(extra))
        return Const(len(shape))

    def aligned(self, left: Shape, right: Shape) -> tuple[Shape, Shape]:
        """Both shapes, with as many axes written out at the end of one as of the other."""
        tails = [len(s) - 1 - at if (at := span_in(s)) is not None else len(s) for s in (left, right)]
        count = max(*tails, 1)
        first, second = ((self.expose(s, -count) or (s, 0))[0] for s in (left, right))
        return first, second

    def broadcast(self, left: Shape, right: Shape, *, is_sum: bool = True) -> Shape:
        """The shape of an elementwise result."""
        if not left or not right or left == right:
            return left or right
        lowest = [self.lowest_rank(left), self.lowest_rank(right)]
        left, right = self.aligned(left, right)
        tail: list[Sym] = []
        while left and right and not isinstance(left[-1], Span) and not isinstance(right[-1], Span):
            tail.insert(0, arithmetic.broadcast(left[-1], right[-1], is_sum=is_sum))
            left, right = left[:-1], right[:-1]
        if left and right and left != right:
            spans = [s[-1] for s in (left, right) if len(s) == 1 and isinstance(s[-1], Span)]
            keys = {(root_of(s.base), s.front, s.back) for s in spans}
            if len(spans) == 2 and len(keys) == 1:
                return (spans[1] if is_unknown(spans[0]) else spans[0], *tail)
            result = (Span(Unknown()), *tail)
            self.at_least(result, max(lowest))
            return result
        # Axes that were written out only for the comparison may not exist, but then they are the other's.
        return (*(left or right), *tail)

    def join(self, test: Sym, then: Shape, otherwise: Shape) -> Shape:
        """The shape after a branch."""
        if then == otherwise:
            return then
        lowest = min(self.lowest_rank(then), self.lowest_rank(otherwise))
        then, otherwise = self.aligned(then, otherwise)
        tail: list[Sym] = []
        while then and otherwise and not isinstance(then[-1], Span) and not isinstance(otherwise[-1], Span):
            tail.insert(0, join_sizes(test, then[-1], otherwise[-1]))
            then, otherwise = then[:-1], otherwise[:-1]
        if then == otherwise:
            return (*then, *tail)
        if (
            len(then) == len(otherwise) == 1
            and isinstance(a := then[0], Span)
            and isinstance(b := otherwise[0], Span)
        ):
            if (root_of(a.base), a.front, a.back) == (root_of(b.base), b.front, b.back):
                return (Span(join_sizes(test, a.base, b.base), a.front, a.back), *tail)
        result = (Span(Unknown()), *tail)
        self.at_least(result, lowest)
        return result

    def differs(self, left: Shape, right: Shape) -> Sym:
        """`left != right`. Where spatial sizes are not known, a `maybe` test that errs towards true."""
        left, right = self.aligned(left, right)
        if rank(left) is not None and rank(right) is not None and len(left) != len(right):
            return TRUE
        if len(left) != len(right) or span_in(left) != span_in(right):
            return Unknown("it compares whole shapes")
        exact, loose = [], []
        for a, b in zip(left, right):
            if isinstance(a, Span) and isinstance(b, Span):
                if (root_of(a.base), a.front, a.back) != (root_of(b.base), b.front, b.back):
                    return Unknown("it compares whole shapes")
                a, b = a.base, b.base
            if a == b or arithmetic.same(a, b):
                continue
            if root_of(a) == root_of(b):
                loose += [size.when for size in (a, b) if isinstance(size, Resized)]
            else:
                exact.append(Op("!=", (a, b)))
        if constant(any_of(*loose)) == TRUE:
            return Unknown("it compares whole shapes")
        test = any_of(*exact, *loose)
        return Op("maybe", (test,)) if loose and not constant(test) else test


def join_sizes(test: Sym, then: Sym, otherwise: Sym) -> Sym:
    if then == otherwise:
        return then
    if root_of(then) == root_of(otherwise):
        whens = [size.when if isinstance(size, Resized) else FALSE for size in (then, otherwise)]
        return resized(root_of(then), any_of(*whens))
    for first, second in ((then, otherwise), (otherwise, then)):
        if any(arithmetic.same(option, second) for option in arithmetic.alternatives(first)):
            return first
    return cond(test, then, otherwise)


def is_integer(sym: Sym) -> bool:
    """Whether `sym` is certainly a number and not a tuple."""
    sym = definition_of(sym)
    if isinstance(sym, Op) and sym.name in ("+", "*", "max", "min"):
        return (all if sym.name == "*" else any)(map(is_integer, sym.args))
    if isinstance(sym, Op):
        return sym.name in ("-", "//", "%", "neg", "len", "prod", "sum")
    return isinstance(sym, Axis | Poly | Broadcast | Resized) or (
        isinstance(sym, Const) and type(sym.value) is int
    )
