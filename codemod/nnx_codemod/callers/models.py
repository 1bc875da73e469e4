"""What the training code has to know of a converted class and the classes that it builds."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from nnx_codemod.callers.program import Program, is_read, is_within, keywords, positional
from nnx_codemod.project.file import defaults, parameters

_PLAIN_LAYERS = (
    "Linear LinearGeneral Conv ConvTranspose Einsum Embed LayerNorm RMSNorm GroupNorm InstanceNorm PReLU"
)
#: These hold only parameters, batch statistics and random streams.
_SIMPLE = {
    f"flax.nnx.{n}" for n in f"{_PLAIN_LAYERS} MultiHeadAttention BatchNorm Dropout Param LSTMCell".split()
}
_SIMPLE |= {"nnx_runtime.GRUCell", "nnx_runtime.GroupNorm"}
_CONTAINERS = {f"flax.nnx.{name}" for name in ("List", "Dict", "Sequential", "data", "vmap")}
_NO_ARRAYS = (
    "flax.nnx jax.nn math functools.partial len int float bool str tuple list range zip enumerate min max sum"
)
_SIZE_KEYWORDS = ("features", "kernel_size", "shape", "num_embeddings")
_JAX_TRANSFORMS = (
    "checkpoint remat jit vmap grad lax.scan lax.cond lax.switch lax.while_loop lax.fori_loop lax.map"
)


class Model:
    def __init__(self, program: Program, node: ast.ClassDef):
        self.program, self.node, self.name = program, node, node.name
        self.lineage = program.lineage(node)
        functions = [s for cls in reversed(self.lineage) for s in cls.body if isinstance(s, ast.FunctionDef)]
        self.methods = {function.name: function for function in functions}
        self.constructor = self.methods.get("__init__")
        self.parameters = (
            {a.arg: a for a in parameters(self.constructor.args)[1:]} if self.constructor else {}
        )

    def data(self, name: str) -> ast.Assign | None:
        """The statement that gives a piece of migration data. A class with its own constructor inherits none."""
        for cls in self.lineage:
            for statement in cls.body:
                if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name:
                    return statement
            if self.constructor in cls.body:
                break
        return None

    def table(self, name: str) -> dict[str, ast.expr]:
        statement = self.data(name)
        found = statement.value if statement else None
        return (
            {ast.literal_eval(k): v for k, v in zip(found.keys, found.values) if k}
            if isinstance(found, ast.Dict)
            else {}
        )

    @cached_property
    def sizes(self) -> dict[str, dict[str, ast.expr]]:
        """For each argument that the constructor gained: by method, how that method's arguments give it."""
        call = self.methods.get("__call__")
        names = [arg.arg for arg in parameters(call.args)[1:]] if call else []
        texts: dict[str, str | tuple[str, ...]] = {}
        if examples := self.data("linen_examples"):
            texts = {
                n: n if n in names else n.removeprefix("example_") for n in ast.literal_eval(examples.value)
            }
        elif sizes := self.data("linen_sizes"):
            texts = ast.literal_eval(sizes.value)
        elif self.constructor and self.parameters.get("in_features") in self.constructor.args.kwonlyargs:
            is_starred = call and len(positional(call)) == 1 and call.args.vararg
            texts = {"in_features": tuple(f"{n}{'[0]' * bool(is_starred)}.shape[-1]" for n in names[:1])}
        found: dict[str, dict[str, ast.expr]] = {size: {} for size in texts}
        for size, rules in texts.items():
            for rule in [rules] if isinstance(rules, str) else rules:
                method, colon, text = rule.partition(":")
                method, text = (
                    (method, text.strip()) if colon and method.isidentifier() else ("__call__", rule)
                )
                found[size].setdefault(method, ast.parse(text, mode="eval").body)
        return found

    def sizes_from(self, method: str) -> dict[str, ast.expr] | None:
        """`None` unless the method's arguments give every size."""
        rules = {size: by_method.get(method) for size, by_method in self.sizes.items()}
        own = {arg.arg for arg in parameters(self.methods[method].args)} if method in self.methods else set()
        for rule in rules.values():
            names = {n.id for n in ast.walk(rule) if isinstance(n, ast.Name)} if rule else {""}
            if names - {"prod", "len", "widths"} - (own - (self.parameters.keys() - self.sizes.keys())):
                return None
        return rules  # type: ignore[return-value]

    @cached_property
    def code(self) -> list[ast.AST]:
        """Every node of this class, and of the classes and functions that it names, directly or not."""
        found: list[ast.AST] = [self.node]
        for holder in found:
            named = (self.program.definition(node) for node in ast.walk(holder))
            found += [node for node in dict.fromkeys(named) if node and node not in found]
        return [node for holder in found for node in ast.walk(holder)]

    @cached_property
    def family(self) -> list[Model]:
        classes = [
            n for n in self.code[1:] if isinstance(n, ast.ClassDef) and self.program.is_module_class(n)
        ]
        return [self, *(Model(self.program, cls) for cls in classes)]

    def calls(self, *names: str) -> list[ast.Call]:
        """The family's calls of these library functions, through `partial` too."""
        found = [node for node in self.code if is_within(self.program.external(node), *names)]
        return [call for node in found if (call := self.program.enclosing(node, ast.Call))]

    def having(self, *names: str) -> list[ast.Assign]:
        return [data for model in self.family for name in names if (data := model.data(name))]

    @cached_property
    def streams(self) -> set[str]:
        """The names of the random streams that the family draws from when it is called."""
        calls = self.calls("flax.nnx.Dropout")
        calls += [
            c for c in self.calls("flax.nnx.MultiHeadAttention") if {"dropout_rate", "**"} & {*keywords(c)}
        ]
        names = [keywords(call).get("rng_collection", ast.Constant("dropout")) for call in calls]
        forks = [n.value for n in self.code if isinstance(n, ast.Attribute) and n.attr == "fork"]
        return {str(getattr(name, "value", "")) for name in names} | {getattr(n, "attr", "") for n in forks}

    @property
    def has_statistics(self) -> bool:
        return bool(self.calls("flax.nnx.BatchNorm"))

    @property
    def decodes(self) -> bool:
        options = [keywords(call).get("decode") for call in self.calls("flax.nnx.MultiHeadAttention")]
        options += [n.value for n in self.code if isinstance(n, ast.keyword) and n.arg == "decode"]
        return any(option and ast.unparse(option) != "False" for option in options)

    @property
    def has_own_state(self) -> bool:
        """Whether a first call may change variables, other than batch norm's."""
        kinds = ("BatchStat", "Cache", "Variable", "variable_type_from_name")
        own = self.calls(*(f"flax.nnx.{kind}" for kind in kinds), "nnx_runtime.SpectralNorm")
        custom = [n for n in self.code if isinstance(n, ast.Call) and self._is_variable_type(n.func)]
        return bool(own or custom or self.having("linen_flags", "linen_state") or self.decodes)

    def _is_variable_type(self, node: ast.expr) -> bool:
        return self.program.called(self.program.only_value(node)) == "flax.nnx.variable_type_from_name"

    @property
    def starts_its_state(self) -> bool:
        """Whether its constructor's dry run already makes the writes of Linen's `init`."""
        nodes = ast.walk(self.constructor) if self.constructor and self.data("linen_examples") else ()
        return any(getattr(node, "attr", "") == "set_value" for node in nodes)

    def raw_transform(self) -> ast.Call | None:
        """A JAX transform round a layer that draws or writes, which only works through the adapter."""
        for call in self.calls(*(f"jax.{name}" for name in _JAX_TRANSFORMS.split())):
            cls = self.program.enclosing(call, ast.ClassDef)
            closures = [getattr(self.program.target(a), "node", a) for a in call.args]
            used = {name for closure in closures for name in _own_attributes(closure)}
            for name, value in Model(self.program, cls).assignments() if cls else ():
                if name in used and self._draws_or_writes(value):
                    return call
        return None

    def _draws_or_writes(self, value: ast.expr) -> bool:
        children = [
            Model(self.program, c)
            for c in map(self.program.definition, ast.walk(value))
            if isinstance(c, ast.ClassDef)
        ]
        words = {getattr(node, "attr", None) or getattr(node, "arg", None) for node in ast.walk(value)}
        return bool(words & {"Dropout", "BatchNorm", "dropout_rate", "fork"}) or any(
            c.streams or c.has_statistics for c in children
        )

    def assignments(self) -> Iterator[tuple[str, ast.expr]]:
        """What the constructor puts in each attribute, or adds to it."""
        for node in ast.walk(self.constructor) if self.constructor else ():
            match node:
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    yield from ((name, value) for name in _own_attributes(target))
                case ast.Call(ast.Attribute(holder, "append"), [value]):
                    yield from ((name, value) for name in _own_attributes(holder))

    def _origins(self, value: ast.expr) -> list[ast.AST]:
        """The expression, and what the constructor gives to the local variables in it, other than as sizes."""
        found: list[ast.AST] = [value]
        for node in found:
            if isinstance(node, ast.Call) and self._builds(node):
                continue
            children = (
                []
                if getattr(node, "attr", "") in ("shape", "ndim", "dtype", "out_features")
                else [*ast.iter_child_nodes(node)]
            )
            for binding in self.program.bindings(node):
                children += [binding.value or binding.node] if not isinstance(binding.node, ast.alias) else []
                for use in binding.scope.uses(node.id):  # type: ignore[attr-defined]
                    if getattr(parent := self.program.parent(use), "attr", "") == "append":
                        children += getattr(self.program.parent(parent), "args", [])  # type: ignore[arg-type]
            found += [
                c for c in children if c not in found and not isinstance(c, ast.FunctionDef | ast.ClassDef)
            ]
        return found

    def _builds(self, call: ast.Call) -> bool:
        cls = self.program.definition(call.func)
        return (
            self.program.called(call) in _SIMPLE
            or isinstance(cls, ast.ClassDef)
            and self.program.is_module_class(cls)
        )

    def _layers(self, value: ast.expr) -> list[ast.Call]:
        calls = [node for node in self._origins(value) if isinstance(node, ast.Call)]
        return [
            c
            for c in calls
            if "rngs" in keywords(c)
            and self.program.called(c) != "flax.nnx.Dropout"
            or self.program.called(c) == "flax.nnx.Param"
        ]

    @cached_property
    def weighted(self) -> dict[str, list[ast.Call]]:
        """The attributes that may hold weights, with what builds them."""
        found: dict[str, list[ast.Call]] = {}
        for name, value in self.assignments():
            if layers := self._layers(value):
                found.setdefault(name, []).extend(layers)
        return found

    @property
    def is_simple(self) -> bool:
        """Whether one graphdef serves every call, and `init` gave exactly the constructor's weights."""
        special = "state on_use flags factories stacks jit intercepted fields".split()
        has_stacked_state = self.having("linen_lifts") and (self.streams or self.has_statistics)
        norms = self.calls("flax.nnx.BatchNorm")
        is_optional = norms and all(self.conditions(call) for call in norms)
        is_odd = self.having(*(f"linen_{n}" for n in special)) or self.has_own_state or self.is_partitioned
        return (
            not (is_odd or has_stacked_state or is_optional)
            and self.runs_every_layer
            and all(model._holds_no_constants() and not model._fixes_input_size() for model in self.family)
        )

    @property
    def is_partitioned(self) -> bool:
        found = self.calls("flax.nnx.with_partitioning", "nnx_runtime.unboxed")
        return bool(found) or any(getattr(node, "arg", "") == "out_sharding" for node in self.code)

    def _holds_no_constants(self) -> bool:
        given = defaults(self.constructor.args) if self.constructor else {}
        for node in (node for _, value in self.assignments() for node in self._origins(value)):
            if isinstance(node, ast.Call) and not self._builds(node):
                name = self.program.called(node)
                is_stream = getattr(node.func, "attr", "") in ("fork", "split") and "rngs" in ast.unparse(
                    node.func
                )
                is_factory = isinstance(node.func, ast.Call) and self.program.called(node.func) in _CONTAINERS
                is_layer = name.rpartition(".")[2][:1].isupper() and name not in _CONTAINERS
                if not (is_stream or is_factory) and (is_layer or not is_within(name, *_NO_ARRAYS.split())):
                    return False
            elif isinstance(node, ast.arg) and node.arg != "rngs" and node.arg != "self":
                annotation = ast.unparse(node.annotation).lower() if node.annotation else "any"
                has_plain_default = isinstance(given.get(node.arg), ast.Attribute)  # a dtype or a function
                if (
                    any(word in annotation for word in ("any", "array", "module", "tensor"))
                    and not has_plain_default
                ):
                    return False
        own = [
            s
            for cls in self.lineage
            for s in cls.body
            if getattr(s, "name", "") in ("__init__", "__post_init__")
        ]
        return len(own) <= 1 and self.program.library_bases(self.node) == {"flax.nnx.Module"}

    def _fixes_input_size(self) -> bool:
        """Whether something other than a weight's shape, such as a stride, may depend on an input's length."""
        widths = {
            s
            for s, rules in self.sizes.items()
            if all(ast.unparse(r).endswith("shape[-1]") for r in rules.values())
        }
        free = {self.parameters.get(size) for size in self.sizes.keys() - widths}
        options = [
            value for name, value in self.assignments() if name != "out_features" and not self._layers(value)
        ]
        for call in (call for calls in self.weighted.values() for call in calls):
            child = self.program.definition(call.func)
            sizes = Model(self.program, child).sizes if isinstance(child, ast.ClassDef) else {}
            options += [
                v for k, v in keywords(call).items() if k not in sizes and not k.endswith(_SIZE_KEYWORDS)
            ]
            options += call.args[0 if child else 3 :]
        found: list[ast.AST] = [node for option in options for node in ast.walk(option)]
        for node in found:
            for binding in self.program.bindings(node):
                source = (
                    binding.node if isinstance(binding.node, ast.arg) else self.program.parent(binding.node)
                )
                source = self.program.parent(source) if isinstance(source, ast.Tuple) else source
                value = getattr(source, "value", None) or getattr(source, "iter", source)
                if binding.scope.parent and not isinstance(value, ast.stmt):
                    found += [inner for inner in ast.walk(value) if inner not in found]  # type: ignore[arg-type]
        return not free.isdisjoint(found)

    @cached_property
    def runs_every_layer(self) -> bool:
        """Linen has no weights for a layer that `init` does not reach."""
        return all(model._runs_own_layers() for model in self.family)

    def _runs_own_layers(self) -> bool:
        run = [self.methods["__call__"]] if "__call__" in self.methods else []
        reads: list[ast.Attribute] = []
        for method in run:
            for node in ast.walk(method):
                if isinstance(node, ast.Attribute) and is_read(node) and ast.unparse(node.value) == "self":
                    reads.append(node)
                    if (
                        node.attr in self.methods
                        and self.methods[node.attr] not in run
                        and not self.conditions(node)
                    ):
                        run.append(self.methods[node.attr])
        for name, layers in self.weighted.items():
            built_if = set.intersection(*map(self.conditions, layers))
            is_child = any(self.program.definition(layer.func) for layer in layers)
            whole = [
                r
                for r in reads
                if r.attr == name and not (is_child and isinstance(self.program.parent(r), ast.Attribute))
            ]
            if not any(self.conditions(read) <= built_if and not self._picks_one(read) for read in whole):
                return False
        return True

    def _picks_one(self, read: ast.Attribute) -> bool:
        """Whether one item is taken by a key that the caller chooses, as with one head of several."""
        parent, method = self.program.parent(read), self.program.enclosing(read, ast.FunctionDef)
        names = ast.walk(parent.slice) if isinstance(parent, ast.Subscript) else ()
        arguments = {arg.arg for arg in parameters(method.args)} if method else set()
        return any(isinstance(node, ast.Name) and node.id in arguments for node in names)

    def conditions(self, node: ast.AST) -> set[str]:
        """The tests that decide whether a node runs, spelled alike in the constructor and in methods."""
        file, child, found = self.program.file(node), node, set()
        for outer in file.ancestors(node):
            if isinstance(outer, ast.If | ast.IfExp) and child is not outer.test:
                is_first = child is outer.body or isinstance(outer.body, list) and child in outer.body
                found.add(f"{is_first} {ast.unparse(outer.test)}".replace("self.", ""))
            elif isinstance(outer, ast.match_case | ast.While | ast.ExceptHandler):
                found.add(str(id(outer)))
            if isinstance(child, ast.stmt) and not isinstance(outer, ast.ClassDef | ast.Module):
                block = file.block_of(child)
                earlier = [s for s in block[: block.index(child)] if not isinstance(s, ast.FunctionDef)]
                found |= {
                    str(id(n))
                    for s in earlier
                    for n in ast.walk(s)
                    if isinstance(n, ast.Return | ast.Break | ast.Continue)
                }
            child = outer
        return found


def _own_attributes(node: ast.AST) -> list[str]:
    return [n.attr for n in ast.walk(node) if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "self"]
