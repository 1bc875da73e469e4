"""Runs one expression twice: through the shape rules, and through JAX."""

import ast
import functools
import math
import operator

import einops
import flax.linen
import jax
import jax.numpy as jnp

from nnx_codemod.rules import arrays
from nnx_codemod.rules.arrays.call import Call
from nnx_codemod.symbolic import symbols as s
from nnx_codemod.symbolic.arithmetic import Poly, Widest
from nnx_codemod.symbolic.geometry import Geometry
from nnx_codemod.symbolic.values import Array, Choice, Map, Opaque, Seq, as_size

MODULES = {"jnp": jnp, "jax": jax, "lax": jax.lax, "nn": flax.linen, "einops": einops}
OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.NotEq: "!="}
FUNCTIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "!=": operator.ne,
    "neg": operator.neg,
    "[]": operator.getitem,
    "or": lambda *tests: any(tests),
    "maybe": bool,
    "==": operator.eq,
    "list": lambda *items: list(items),
    "prod": math.prod,
    **{function.__name__: function for function in (len, sum, min, max)},
}


class Rules:
    """`x` and `y` are inputs, `h` and `k` are fields, and `dense(x, n)` stands for a layer."""

    def __init__(self, rank=None):
        self.geometry = Geometry()
        self.names = {"h": s.Field("h"), "k": s.Field("k"), "key": Opaque(), "mystery": Opaque()}
        for name in "xy":
            self.names[name] = s.Input("__call__", name)
            if rank is not None:
                self.geometry.with_rank(self.geometry.of(self.names[name]), rank)

    def run(self, source):
        return self.value(ast.parse(source, mode="eval").body)

    def shape(self, source):
        return self.geometry.of(self.run(source))

    def last_size(self, source):
        return self.geometry.dim(self.shape(source), -1)

    def values(self, nodes):
        found = []
        for node in nodes:
            found += self.value(node.value).items if isinstance(node, ast.Starred) else [self.value(node)]
        return tuple(found)

    def value(self, node):
        match node:
            case None:
                return None
            case ast.Constant(value):
                return s.Const(value)
            case ast.Name(name):
                return self.names[name]
            case ast.NamedExpr(target, value):
                self.names[target.id] = self.value(value)
                return self.names[target.id]
            case ast.Tuple(items) | ast.List(items):
                return Seq(self.values(items), type(node).__name__.lower())
            case ast.Dict(keys, values):
                return Map(tuple(zip((key.value for key in keys), self.values(values))))
            case ast.Slice(start, stop, step):
                return arrays.Slice(*map(self.value, (start, stop, step)))
            case ast.IfExp(test, then, otherwise):
                before, arms = self.geometry, []
                for arm in (then, otherwise):
                    self.geometry = before.copy()
                    arms.append((self.value(arm), self.geometry))
                self.geometry = arms[0][1].merged(arms[1][1])
                return Choice(self.value(test), arms[0][0], arms[1][0])
            case ast.Lambda():
                return node
            case ast.UnaryOp(ast.USub(), operand):
                return s.Op("neg", (self.value(operand),))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self.operation(op, self.value(left), self.value(right))
            case ast.Attribute(ast.Name("lax")):
                return Opaque()
            case ast.Attribute(owner, name):
                return arrays.attribute(self.geometry, self.value(owner), name)
            case ast.Subscript(owner, key):
                return self.item(self.value(owner), self.value(key))
        return self.call(node)

    def operation(self, op, left, right):
        if isinstance(left, Seq):
            return Seq(left.items + right.items)
        if isinstance(left, s.Sym) and isinstance(right, s.Sym):
            return s.Op(OPERATORS[type(op)], (left, right))
        return arrays.operator(self.geometry, op, left, right)

    def item(self, owner, key):
        if isinstance(owner, Map):
            return owner.get(key.value)
        if not isinstance(owner, Seq):
            return arrays.index(self.geometry, owner, key)
        if isinstance(key, arrays.Slice):
            return Seq(self.geometry.slice(owner.items, s.integer(key.start), s.integer(key.stop)))
        if isinstance(owner.items[0], s.Sym):
            return self.geometry.dim(owner.items, s.integer(key))
        return owner.items[s.integer(key)] if owner.is_fixed else Opaque()

    def invoke(self, function, args):
        self.names.update(zip((parameter.arg for parameter in function.args.args), args))
        return self.value(function.body)

    def call(self, node):
        root, _, rest = ast.unparse(node.func).partition(".")
        if root == "dense":
            value, width = self.values(node.args)
            return Array(self.geometry.changed(self.geometry.of(value), -1, lambda _: as_size(width)))
        if root in MODULES and "(" not in rest:
            rule, first = arrays.function_rule(f"{MODULES[root].__name__}.{rest}"), ()
        else:
            rule, first = arrays.method_rule(node.func.attr), (self.value(node.func.value),)
        args = (*first, *self.values(node.args))
        keywords = {keyword.arg: self.value(keyword.value) for keyword in node.keywords}
        return rule(Call(args, keywords, self.geometry, self.invoke)) or Opaque()


@functools.cache
def real_shape(source, shape, h, k):
    """What JAX says, or `None` if the expression does not fit these sizes."""

    def run(x, y, key):
        names = {"x": x, "y": y, "h": h, "k": k, "key": key, "mystery": x}
        return eval(
            source, {**MODULES, **names, "dense": lambda x, n: jax.lax.full((*x.shape[:-1], n), x.shape[-1])}
        )

    example = jax.ShapeDtypeStruct(shape, jnp.float32)
    try:
        return jax.eval_shape(run, example, example, jax.ShapeDtypeStruct((2,), jnp.uint32)).shape
    except (TypeError, ValueError, LookupError, AssertionError, ZeroDivisionError, einops.EinopsError):
        return None


class NotKnown(Exception):
    pass


def evaluate(sym, shape, fields):
    """The number that `__init__` would get. Unknown sizes in a shape of known rank are `None`."""

    def of(part):
        if (result := evaluate(part, shape, fields)) is None:
            raise NotKnown
        return result

    match sym:
        case s.Const(value):
            return value
        case s.Field(name):
            return fields[name]
        case s.Query(_, "shape"):
            return shape
        case s.Axis(base, index):
            return of(base)[index]
        case s.Span(base, front, back):
            return of(base)[front : max(len(of(base)) - back, 0)]
        case s.Resized(base, when):
            if not of(when):
                return of(base)
            return (None,) * len(of(base)) if isinstance(of(base), tuple) else None
        case s.Broadcast(preferred, _):
            return of(preferred)
        case Widest():
            return max(map(of, sym.parts))
        case s.Cond(test, then, otherwise):
            return of(then if of(test) else otherwise)
        case s.Op(name, args):
            if name == "prod" and None in of(args[0]):
                raise NotKnown
            return FUNCTIONS[name](*map(of, args))
        case Poly(terms):
            return sum(
                math.prod((factor, *((factor**0 * of(a)) ** p for a, p in atoms))) for atoms, factor in terms
            )
    assert isinstance(sym, s.Unknown), sym
    raise NotKnown


def claimed(sizes, shape, fields):
    """Each size as a number or `None`, with `...` for an unknown number of them."""
    found = []
    for size in sizes:
        try:
            value = evaluate(size, shape, fields)
        except (NotKnown, ZeroDivisionError):
            value = (...,) if isinstance(size, s.Span) else None
        found += value if isinstance(size, s.Span) else [value]
    return found


def check(source, shape, h, k):
    """Assert that all that the rules claim is true, with the rank known and hidden. False if JAX raises."""
    real = real_shape(source, shape, h, k)
    if real is None:
        return False
    for rank in (len(shape), None):
        rules = Rules(rank)
        sizes = rules.shape(source)
        claim = claimed(sizes, shape, {"h": h, "k": k})
        message = f"{source} on {shape}, h={h}, k={k}, rank {rank}: claimed {claim}, really {real}"
        assert rules.geometry.lowest_rank(sizes) <= len(real), message
        if ... in claim:
            at = claim.index(...)
            claim[at : at + 1] = [None] * (len(real) - len(claim) + 1)
        assert len(claim) == len(real), message
        assert all(size in (None, true) for size, true in zip(claim, real)), message
    return True
