"""What calling code must know of a converted class, read from its source and migration data."""

from __future__ import annotations

import ast
from functools import cached_property

from nnx_codemod.callers.callables import parameter_names, positional_names
from nnx_codemod.callers.lookup import Lookup, literal
from nnx_codemod.project.file import parameters
from nnx_codemod.rules.layers import EXTENSIBLE

_SET_BY_ADAPTER = frozenset({"linen_flags", "linen_state", "linen_format"})
#: Methods of either kind of module whose effect depends on what `apply` allows.
_STATEFUL_METHODS = frozenset(
    [
        "sow",
        "perturb",
        "variable",
        "variables",
        "put_variable",
        "has_variable",
        "has_rng",
        "is_initializing",
        "is_mutable_collection",
    ]
)
_OTHER_VARIABLES = frozenset(
    f"flax.nnx.{name}"
    for name in ["BatchStat", "Cache", "Intermediate", "Perturbation", "Variable", "variable_type_from_name"]
)
_WITH_STATISTICS = ("BatchNorm", "SpectralNorm")


class ModelClass:
    def __init__(self, lookup: Lookup, node: ast.ClassDef):
        self.lookup = lookup
        self.node = node

    @cached_property
    def _ancestry(self) -> list[ast.ClassDef]:
        found = [self.node]
        for node in found:
            bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
            definitions = map(self.lookup.definition, bases)
            found += [base for base in definitions if isinstance(base, ast.ClassDef) and base not in found]
        return found

    @property
    def extends_a_layer(self) -> bool:
        bases = {self.lookup.external(base) for node in self._ancestry for base in node.bases}
        return any(rule.nnx in bases for rule in EXTENSIBLE.values())

    def method(self, name: str) -> ast.FunctionDef | None:
        statements = (statement for node in self._ancestry for statement in node.body)
        return next((s for s in statements if isinstance(s, ast.FunctionDef) and s.name == name), None)

    def data(self, name: str) -> ast.expr | None:
        constructor = self.method("__init__")
        owner = self.lookup.parent(constructor) if constructor else self.node
        bindings = self.lookup.file(owner or self.node).scope_in(owner or self.node).bindings.get(name)
        return bindings[-1].value if bindings else None

    @cached_property
    def fields(self) -> list[ast.arg]:
        constructor = self.method("__init__")
        return parameters(constructor.args)[1:] if constructor else []

    @property
    def takes_rngs(self) -> bool:
        return any(field.arg == "rngs" for field in self.fields)

    def stores(self, field: str) -> bool:
        """Whether the instance has this constructor argument as an attribute of the same name."""
        constructors = [
            s for node in self._ancestry for s in node.body if getattr(s, "name", "") == "__init__"
        ]
        assignments = (n for s in constructors for n in ast.walk(s) if isinstance(n, ast.Assign))
        return any(ast.unparse(node) == f"self.{field} = {field}" for node in assignments)

    @cached_property
    def sizes(self) -> dict[str, tuple[str, ...]] | None:
        """`linen_sizes`, with its default or the examples filled in. `None` if it is not literal."""
        if node := self.data("linen_examples"):
            examples, call = literal(node), self.method("__call__")
            if not isinstance(examples, tuple) or call is None:
                return None
            own = {arg.arg for arg in parameters(call.args)}
            return {name: (name if name in own else name.removeprefix("example_"),) for name in examples}
        if node := self.data("linen_sizes"):
            sizes = literal(node)
            if not isinstance(sizes, dict):
                return None
            return {name: (source,) if isinstance(source, str) else source for name, source in sizes.items()}
        constructor, call = self.method("__init__"), self.method("__call__")
        if not constructor or "in_features" not in [arg.arg for arg in constructor.args.kwonlyargs]:
            return {}
        inputs = positional_names(call)[1:] if call else []
        return {"in_features": (f"{inputs[0]}.shape[-1]",)} if inputs else None

    @cached_property
    def _reach(self) -> list[ast.AST]:
        return self.lookup.reach([self.node])

    @cached_property
    def _library_names(self) -> dict[str, ast.AST]:
        names = (node for node in self._reach if isinstance(node, ast.Name | ast.Attribute))
        return {self.lookup.external(node): node for node in names}

    @property
    def is_mixed(self) -> bool:
        return "nnx_runtime.LinenToNNX" in self._library_names

    @property
    def has_statistics(self) -> bool:
        return any(name.endswith(_WITH_STATISTICS) for name in self._library_names)

    @property
    def may_decode(self) -> bool:
        options = (node for node in self._reach if isinstance(node, ast.keyword) and node.arg == "decode")
        return any(literal(option.value) is not False for option in options)

    @cached_property
    def other_state(self) -> ast.AST | None:
        """Where the class, or one that it builds, behaves differently without the adapter."""
        for node in self._reach:
            if isinstance(node, ast.Name) and node.id in _SET_BY_ADAPTER:
                return node
            if isinstance(node, ast.Attribute) and node.attr in _STATEFUL_METHODS:
                return node
            if isinstance(node, ast.keyword) and node.arg == "sow_weights":
                return node
        return next((node for name, node in self._library_names.items() if name in _OTHER_VARIABLES), None)

    @cached_property
    def may_hold_arrays(self) -> bool:
        """Whether an attribute may be an array outside any variable, which some of NNX cannot take."""
        for node in self._reach:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute):
                value = node.value
                is_layer = isinstance(value, ast.Call) and (
                    self.lookup.called(value).startswith(("flax.nnx.", "nnx_runtime."))
                    and self.lookup.called(value) != "flax.nnx.data"
                    or isinstance(self.lookup.definition(value.func), ast.ClassDef)
                )
                if not is_layer and makes_arrays(self.lookup, value):
                    return True
        return False

    @cached_property
    def may_share_layers(self) -> bool:
        """False only if each layer goes to one place as it is built, so that the model is a tree."""
        functions = (node for node in self._reach if isinstance(node, ast.FunctionDef))
        return any(self._shares(f) for f in functions if f.name == "__init__" or "rngs" in parameter_names(f))

    def _shares(self, function: ast.FunctionDef) -> bool:
        holders = {"rngs"}
        for node in ast.walk(function):
            if isinstance(node, ast.BinOp) and self._builds(node):  # [layer] * n
                return True
            if (
                isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr)
                and node.value
                and self._builds(node.value)
            ):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if len(targets) > 1 or not isinstance(targets[0], ast.Name | ast.Attribute | ast.Subscript):
                    return True
                holders.add(ast.unparse(targets[0]).partition("[")[0])
        for node in ast.walk(function):
            if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in holders:
                if self._is_handed_on(node):
                    return True
            elif isinstance(node, ast.arg) and node.annotation and "Module" in ast.unparse(node.annotation):
                return True
        return False

    def _builds(self, value: ast.expr) -> bool:
        """Whether the expression may make a layer or a variable, rather than just ask for a shape."""
        if self.lookup.called(value).endswith("eval_shape"):
            return False
        if isinstance(value, ast.Call) and (
            self.lookup.called(value).removeprefix("flax.nnx.")[:1].isupper()
            or isinstance(self.lookup.definition(value.func), ast.ClassDef)
        ):
            return True
        children = (c.value if isinstance(c, ast.keyword) else c for c in ast.iter_child_nodes(value))
        return getattr(value, "id", "") == "rngs" or any(
            self._builds(c) for c in children if isinstance(c, ast.expr)
        )

    def _is_handed_on(self, node: ast.Name | ast.Attribute) -> bool:
        top: ast.AST = node
        while (
            isinstance(parent := self.lookup.parent(top), ast.Attribute | ast.Subscript)
            and parent.value is top
        ):
            top = parent
        if isinstance(getattr(top, "ctx", None), ast.Store) or getattr(parent, "func", None) is top:
            return False
        if getattr(node, "id", "") == "rngs":  # layers fork the streams that they are given
            return not isinstance(parent, ast.keyword | ast.Call)
        return not any(
            self.lookup.called(n).endswith("eval_shape") for n in self.lookup.file(node).ancestors(node)
        )


def makes_arrays(lookup: Lookup, node: ast.AST) -> bool:
    names = (lookup.called(part) for part in lookup.reach([node]))
    return any(name.startswith(("jax.numpy.", "jax.random.", "numpy.")) for name in names)
