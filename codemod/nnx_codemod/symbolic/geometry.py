"""Operations on shapes whose rank may be unknown."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.arithmetic import Poly, Widest
from nnx_codemod.symbolic.availability import dependence, is_gap, is_unknown, leaves
from nnx_codemod.symbolic.spans import (
    axis_of,
    blurred,
    chain,
    fold_head,
    fold_tail,
    join_sizes,
    rank,
    rank_key,
    resized,
    root_of,
    shortest,
    span_in,
    split_span,
    tail_length,
    unknown_shape,
    when_resized,
    write_out,
)
from nnx_codemod.symbolic.symbols import (
    TRUE,
    Axis,
    Broadcast,
    Const,
    Dependence,
    Field,
    Global,
    Input,
    Op,
    Query,
    Resized,
    SizeOrOne,
    Span,
    Sym,
    Unknown,
    Value,
    Var,
    any_of,
    constant,
    definition_of,
    text,
)
from nnx_codemod.symbolic.values import Array, Choice, Impossible, Opaque, Seq, Shape, as_sequence, as_size


@dataclass
class Geometry:
    """What the code so far has shown of the ranks, on the current path."""

    ranks: dict[Sym, int] = field(default_factory=dict)
    lowest_ranks: dict[Sym, int] = field(default_factory=dict)
    #: Inputs that were used as arrays. Shared by all paths.
    arrays: set[Input] = field(default_factory=set)
    #: Inputs that are declared as lists, tuples or dicts.
    containers: frozenset[Input] = frozenset()
    #: Whether a size may be read from a whole shape, if nothing shorter gives it.
    may_spell_shapes: bool = False

    #: Whether a build-time value is certainly a number, and so no array.
    is_number: Callable[[Value], bool] = lambda value: isinstance(value, Sym) and is_integer(value)

    #: Whether a size may be one, for all that the project shows.
    may_be_one: Callable[[Sym], bool] = lambda size: True

    #: Whether only modules build the class, and none gives it an array that may end at an axis which it pools.
    is_inner: bool = False
    #: Whether a module other than one of Flax's layers has been called so far.
    follows_module: Callable[[], bool] = lambda: False
    #: Arrays that were taken to go on after the axes that were pooled, each with the rank that this takes.
    pooled: list[tuple[Shape, int]] = field(default_factory=list)

    def copy(self) -> Geometry:
        return replace(self, ranks=dict(self.ranks), lowest_ranks=dict(self.lowest_ranks))

    def merged(self, other: Geometry) -> Geometry:
        ranks = {base: n for base, n in self.ranks.items() if other.ranks.get(base) == n}
        lowest = {base: min(n, other.lowest_ranks.get(base, 0)) for base, n in self.lowest_ranks.items()}
        return replace(self, ranks=ranks, lowest_ranks=lowest)

    def of(self, value: Value | None) -> Shape:
        """The shape of a value that is used as an array. A build-time expression counts as a scalar."""
        if isinstance(value, Array):
            return self.expand(value.shape)
        if isinstance(value, Input) and value not in self.containers:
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
        if isinstance(value, Sym) and dependence(value) is Dependence.VALUE:
            return self.of_array(value)
        return () if isinstance(value, Sym) and not isinstance(value, Unknown) else unknown_shape()

    def of_operand(self, value: Value | None) -> Shape:
        """Like `of`, where a build-time expression may as well be a table as a number."""
        if isinstance(value, Sym) and not constant(value) and not self.is_number(value):
            return unknown_shape()
        return self.of(value)

    def of_array(self, value: Value | None) -> Shape:
        """Like `of`, where a scalar makes no sense: a build-time expression is then an array."""
        if isinstance(value, Sym) and not constant(value):
            return self.expand((Span(text(value, ".shape")),))
        return self.of(value)

    def sizes(self, value: Value | None) -> Shape:
        """A value that is used as a shape. A lone expression may be an integer or a tuple, so it is unknown."""
        value = value and as_sequence(value)
        if isinstance(value, Seq):
            plain = Sym | Input | Array | Opaque | Choice
            parts = ((as_size(i),) if isinstance(i, plain) else unknown_shape() for i in value.items)
            return chain(*map(self.expand, parts))
        if isinstance(value, Choice):
            return self.join(value.test, self.sizes(value.then), self.sizes(value.otherwise))
        if isinstance(value, Sym) and (is_integer(value) or self.is_number(value)):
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

    def expose(self, shape: Shape, axis: int) -> tuple[Shape, int] | None:
        """`shape` with `axis` written out, and its position; `None` if that depends on an unknown rank.

        Counting from the front, an axis might also be the last one.
        """
        at = span_in(shape)
        if at is None:
            return (shape, axis % len(shape)) if -len(shape) <= axis < len(shape) else None
        exposed = self._from_back(shape, -axis) if axis < 0 else self._from_front(shape, axis)
        if exposed is None:
            return None
        return exposed, axis % len(exposed)

    def _from_back(self, shape: Shape, count: int) -> Shape | None:
        """`shape`, which has `count` axes or more, with that many written out at its end."""
        lowest = max(self.lowest_rank(shape), count)
        for form in (shape, fold_head(shape)):
            head = span_in(form)
            if head is None or count <= tail_length(form):
                return form
            if lowest - head >= count or (count == 1 and _ends_in_whole_input(form)):
                return write_out(form, back=count - tail_length(form))
        return None

    def _from_front(self, shape: Shape, axis: int) -> Shape | None:
        head = len(split_span(shape)[0])
        if axis < head:
            return shape
        lowest = self.lowest_rank(shape)
        for form in (shape, fold_tail(shape, keep=1)):
            if lowest - max(tail_length(form), 1) > axis:
                return write_out(form, front=axis - head + 1, back=0 if tail_length(form) else 1)
        return None

    def locate(self, shape: Shape, axes: Sequence[int]) -> tuple[Shape, list[int]] | None:
        """Like `expose`, for several axes that exist. It gives up sizes other than the last if that helps."""
        if rank(shape) is not None:
            fits = all(-len(shape) <= axis < len(shape) for axis in axes)
            return (shape, [axis % len(shape) for axis in axes]) if fits else None
        front, back = max([-1, *axes]) + 1, -min([0, *axes])
        self.at_least(shape, max(front, back))
        if front:
            if self.lowest_rank(shape) <= front:
                return None if front > len(split_span(shape)[0]) or back else (shape, list(axes))
            exposed = self.expose(shape, front - 1)
            exposed = exposed or self.expose(blurred(shape, keep=1), front - 1)
            if exposed is None:
                return None
            shape = exposed[0]
        if back:
            exposed = self.expose(shape, -back) or self.expose(self._vague(shape, tail_length(shape)), -back)
            if exposed is None or len(split_span(exposed[0])[0]) < front:
                return None
            shape = exposed[0]
        return shape, [axis % len(shape) for axis in axes]

    def locate_pooled(self, shape: Shape, axes: Sequence[int]) -> tuple[Shape, list[int]] | None:
        """Like `locate`, for axes that are about to be removed.

        Were time or space the last axis of what a module returned, the next layer would be sized by the batch.
        """
        lowest = max(axes, default=0) + 2
        is_pooling = {*axes} - {0} in ({1}, {1, 2}) and self.lowest_rank(shape) < lowest
        if is_pooling and self.may_be_from_module(shape):
            self.pooled.append((shape, lowest))
            shape = (Span(Unknown()), self.dim(shape, -1))  # so that nothing else is taken to have that rank
            self.at_least(shape, lowest)
        return self.locate(shape, axes)

    def may_be_from_module(self, shape: Shape) -> bool:
        root = rank_key(shape)[0]
        return (
            isinstance(root, Unknown | Query)
            if self.is_inner
            else isinstance(root, Unknown) and self.follows_module()
        )

    def _vague(self, shape: Shape, keep: int) -> Shape:
        """`shape` as one unknown span and its last `keep` sizes."""
        result = (Span(Unknown()), *shape[len(shape) - keep :])
        self.at_least(result, self.lowest_rank(shape))
        return result

    def changed(self, shape: Shape, axis: int | None, change: Callable[[Sym], Sym]) -> Shape:
        """`shape` with one size changed. An axis of `None` is not known."""
        found = None if axis is None else self.locate(shape, [axis])
        if found is None:
            return blurred(shape)
        shape, (at,) = found
        return (*shape[:at], change(shape[at]), *shape[at + 1 :])

    def dim(self, shape: Shape, axis: int) -> Sym:
        """`shape[axis]`."""
        self.at_least(shape, axis + 1 if axis >= 0 else -axis)
        head, span, tail = split_span(fold_tail(shape if axis < 0 else shortest(shape)))
        if span and not tail and axis >= len(head):
            # With nothing changed behind it, an axis from the front is right whichever axis it is.
            return axis_of(span.base, span.front + axis - len(head))
        if exposed := self.expose(shape, axis):
            size = exposed[0][exposed[1]]
            return arithmetic.nonempty(size) if axis == -1 else size
        if self.may_spell_shapes and not any(map(is_unknown, shape)):
            return Op("[]", (Op("tuple", shape), Const(axis)))
        return Unknown("it depends on the input's rank")

    def slice(self, shape: Shape, start: int | None, stop: int | None) -> Shape:
        """`shape[start:stop]`. Its bounds are taken to lie within the rank."""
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
        if not start:
            return shape
        head, span, tail = split_span(fold_tail(shape))
        if span and not tail and start > len(head):
            return (Span(span.base, span.front + start - len(head), span.back),)
        exposed = self.expose(shape, start - 1)
        return exposed[0][start:] if exposed else unknown_shape()

    def size(self, shape: Shape) -> Sym:
        """The number of elements."""
        return arithmetic.multiply(*(Op("prod", (s,)) if isinstance(s, Span) else s for s in shape))

    def length(self, shape: Shape) -> Sym:
        """The rank, as an expression."""
        for span in shape:
            if isinstance(span, Span):
                extra = len(shape) - 1 - span.front - span.back
                return arithmetic.add(Op("len", (Span(root_of(span.base)),)), Const(extra))
        return Const(len(shape))

    def aligned(self, left: Shape, right: Shape) -> tuple[Shape, Shape]:
        """Both shapes, with as many axes written out at the end of one as of the other, where they exist."""
        count = max(tail_length(left), tail_length(right), 1)
        return self._with_tail(left, count), self._with_tail(right, count)

    def _with_tail(self, shape: Shape, count: int) -> Shape:
        for depth in range(min(count, max(self.lowest_rank(shape), _ends_in_whole_input(shape))), 0, -1):
            if (exposed := self._from_back(shape, depth)) is not None:
                return exposed
        return shape

    def _exceeds_one(self, size: Sym) -> bool:
        return arithmetic.exceeds_one(size) or not self.may_be_one(size)

    def _wider(self, left: Sym, right: Sym, is_sum: bool) -> Sym:
        """The larger size is spelt out where that takes nothing from the inputs, and for a gate, which may well be one."""
        for one, other in ((left, right), (right, left)):
            if isinstance(one, SizeOrOne) and one.size and arithmetic.same(one.size, other):
                return other
        size = arithmetic.broadcast(left, right)
        from_inputs = any(isinstance(part, Query | Var) or is_gap(part) for part in leaves(size))
        if isinstance(size, Widest) and (is_unknown(size) or (is_sum and from_inputs)):
            return next(filter(self._exceeds_one, (left, right)), size)
        return size

    def broadcast(self, left: Shape, right: Shape, *, is_sum: bool = False) -> Shape:
        """The shape of an elementwise result."""
        if not left or not right or left == right:
            return left or right
        lowest = max(self.lowest_rank(left), self.lowest_rank(right))
        left, right = self.aligned(left, right)
        tail: Shape = ()
        while tail_length(left) and tail_length(right):
            tail = (self._wider(left[-1], right[-1], is_sum), *tail)
            left, right = left[:-1], right[:-1]
        if not left or not right or left == right:
            return (*(left or right), *tail)
        # One side has no more sizes written out. It is no wider there than the other, unless that is one.
        longer = max(left, right, key=tail_length)
        known = longer[len(longer) - tail_length(longer) :]
        tail = (*(size if self._exceeds_one(size) else Unknown() for size in known), *tail)
        if rank_key(left) == rank_key(right):
            return (*blurred(longer[: len(longer) - len(known)]), *tail)
        result = (Span(Unknown()), *tail)
        self.at_least(result, lowest)
        return result

    def join(self, test: Sym, then: Shape, otherwise: Shape) -> Shape:
        """The shape after a branch."""
        if then == otherwise:
            return then
        lowest = min(self.lowest_rank(then), self.lowest_rank(otherwise))
        then, otherwise = self.aligned(then, otherwise)
        tail: Shape = ()
        while tail_length(then) and tail_length(otherwise):
            tail = (join_sizes(test, then[-1], otherwise[-1]), *tail)
            then, otherwise = then[:-1], otherwise[:-1]
        if then == otherwise:
            return (*then, *tail)
        if rank_key(then) == rank_key(otherwise):
            (a, first), (b, second) = when_resized(then), when_resized(otherwise)
            if a == b and a is not None:
                return (resized(a, any_of(first, second)), *tail)
            return (*blurred(then), *tail)
        result = (Span(Unknown()), *tail)
        self.at_least(result, lowest)
        return result

    def differs(self, left: Shape, right: Shape) -> Sym:
        """`left != right`. Where spatial sizes are not known, a `maybe` test that errs towards true."""
        left, right = self.aligned(fold_head(left), fold_head(right))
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


def _ends_in_whole_input(shape: Shape) -> bool:
    """An input that is used as an array is taken to have an axis."""
    span = shape[-1] if shape else None
    return isinstance(span, Span) and not span.front + span.back and not is_unknown(root_of(span.base))


def spatial(geometry: Geometry, shape: Shape, count: int, when: Sym) -> Shape:
    """`shape` after a convolution or a pooling that changes the `count` axes before the last if `when` holds."""
    geometry.at_least(shape, count + 1)
    if (known := constant(when)) and not known.value:
        return shape
    found = geometry.locate(shape, [-count - 1])
    if found is None:
        return unknown_shape()
    shape, (first,) = found
    return (*shape[:first], *(resized(size, when) for size in shape[first:-1]), shape[-1])


def is_integer(sym: Sym) -> bool:
    """Whether `sym` is certainly a number and not a tuple."""
    sym = definition_of(sym)
    if isinstance(sym, Op) and sym.name in ("+", "*", "max", "min"):
        return (all if sym.name == "*" else any)(map(is_integer, sym.args))
    if isinstance(sym, Field | Global):
        return sym.is_integer
    if isinstance(sym, Op):
        return sym.name in ("-", "//", "%", "neg", "len", "prod", "sum")
    return isinstance(sym, Axis | Poly | Broadcast | Widest | Resized) or (
        isinstance(sym, Const) and type(sym.value) is int
    )
