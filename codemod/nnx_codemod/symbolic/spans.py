"""The forms that one shape can take around its `Span`. Nothing here needs to know a rank."""

from __future__ import annotations

from nnx_codemod.symbolic import arithmetic
from nnx_codemod.symbolic.symbols import (
    FALSE,
    TRUE,
    Axis,
    Resized,
    Span,
    Sym,
    Unknown,
    any_of,
    cond,
    constant,
)
from nnx_codemod.symbolic.values import Shape


def unknown_shape() -> Shape:
    return (Span(Unknown()),)


def resized(base: Sym, when: Sym = TRUE) -> Sym:
    """A size or `Span` that is unknown if `when` holds."""
    if (known := constant(when)) and not known.value:
        return base
    if isinstance(base, Span):
        return Span(resized(base.base, when), base.front, base.back)
    return Resized(root_of(base), any_of(_when(base), when))


def root_of(base: Sym) -> Sym:
    return root_of(base.base) if isinstance(base, Resized) else base


def _when(size: Sym) -> Sym:
    return any_of(_when(size.base), size.when) if isinstance(size, Resized) else FALSE


def axis_of(base: Sym, index: int) -> Sym:
    if isinstance(base, Resized):
        return base.rebuilt((axis_of(base.base, index), base.when))
    return Axis(base, index)


def span_in(shape: Shape) -> int | None:
    return next((i for i, size in enumerate(shape) if isinstance(size, Span)), None)


def rank(shape: Shape) -> int | None:
    return len(shape) if span_in(shape) is None else None


def split_span(shape: Shape) -> tuple[Shape, Span | None, Shape]:
    for at, size in enumerate(shape):
        if isinstance(size, Span):
            return shape[:at], size, shape[at + 1 :]
    return shape, None, ()


def tail_length(shape: Shape) -> int:
    """How many sizes are written out at the end."""
    _, span, tail = split_span(shape)
    return len(tail if span else shape)


def rank_key(shape: Shape) -> tuple[Sym | None, int]:
    """Equal for shapes of the same rank: a shape whose rank is unknown, and how many more axes this has."""
    span = split_span(shape)[1]
    return (root_of(span.base), len(shape) - 1 - span.front - span.back) if span else (None, len(shape))


def chain(*shapes: Shape) -> Shape:
    """One shape after another. All that lies between two spans is lost."""
    sizes = tuple(size for shape in shapes for size in shape)
    spans = [i for i, size in enumerate(sizes) if isinstance(size, Span)]
    return sizes if len(spans) < 2 else (*sizes[: spans[0]], *unknown_shape(), *sizes[spans[-1] + 1 :])


def write_out(shape: Shape, front: int = 0, back: int = 0) -> Shape:
    """`shape` with axes taken out of its span, which must have that many."""
    head, span, tail = split_span(shape)
    if span is None:
        return shape
    first = (axis_of(span.base, span.front + i) for i in range(front))
    last = (axis_of(span.base, -(span.back + i)) for i in range(back, 0, -1))
    return (*head, *first, Span(span.base, span.front + front, span.back + back), *last, *tail)


def fold_head(shape: Shape) -> Shape:
    """`shape` with the unchanged axes before its span put back into it."""
    head, span, tail = split_span(shape)
    while span and span.front and head and head[-1] == axis_of(span.base, span.front - 1):
        head, span = head[:-1], Span(span.base, span.front - 1, span.back)
    return (*head, span, *tail) if span else shape


def fold_tail(shape: Shape, keep: int = 0) -> Shape:
    head, span, tail = split_span(shape)
    while span and span.back and len(tail) > keep and tail[0] == axis_of(span.base, -span.back):
        tail, span = tail[1:], Span(span.base, span.front, span.back - 1)
    return (*head, span, *tail) if span else shape


def shortest(shape: Shape) -> Shape:
    """`shape` as one span, if its last size is known to be that of the same array."""
    match shape:
        case (Span(back=1) as span, last) if Axis(span.base, -1) in arithmetic.alternatives(last):
            return (Span(span.base, span.front),)
    return shape


def blurred(shape: Shape, keep: int = 0) -> Shape:
    """A shape of the same rank, in which only the last `keep` sizes are known, if they are written out."""
    keep = min(keep, tail_length(shape))
    kept = shape[len(shape) - keep :]
    root, extra = rank_key(shape)
    if root is None:
        return (*(Unknown() for _ in range(extra - keep)), *kept)
    extra -= keep
    return (*(Unknown() for _ in range(extra)), Span(resized(root), 0, max(-extra, 0)), *kept)


def opened(shape: Shape, count: int) -> Shape:
    """`shape` with its first `count` sizes written out, though the last of them may be the last of all."""
    shape = fold_tail(shape)
    if tail_length(shape):
        shape = blurred(shape)
    return write_out(shape, front=max(count - len(split_span(shape)[0]), 0))


def when_resized(shape: Shape) -> tuple[Span | None, Sym]:
    """The one span that `shape` equals, if any, unless the test holds."""
    head, span, tail = split_span(shape)
    if span is None:
        return None, TRUE
    roots = (*map(root_of, head), Span(root_of(span.base), span.front, span.back), *map(root_of, tail))
    folded = fold_head(fold_tail(roots))
    whens = map(_when, (*head, span.base, *tail))
    return (split_span(folded)[1], any_of(*whens)) if len(folded) == 1 else (None, TRUE)


def join_sizes(test: Sym, then: Sym, otherwise: Sym) -> Sym:
    if then == otherwise:
        return then
    if root_of(then) == root_of(otherwise):
        return resized(root_of(then), any_of(_when(then), _when(otherwise)))
    for first, second in ((then, otherwise), (otherwise, then)):
        if any(arithmetic.same(option, second) for option in arithmetic.alternatives(first)):
            return first
    return cond(test, then, otherwise)
