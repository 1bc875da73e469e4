"""The places where a program uses a converted class through the adapter, and those that have to stay on it."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import cached_property

from nnx_codemod.callers.flow import Flow
from nnx_codemod.callers.models import Model
from nnx_codemod.callers.program import ADAPTER, Program, Unfit, is_within, keywords

#: What a Linen module offers and the value rung does not.
_LINEN_ONLY = "clone copy unbind lazy_init variables module_paths name parent scope replace".split()
_INSPECTING = ("flax.linen", "nnx_runtime", "dataclasses", "isinstance", "issubclass", "type", "vars", "gin")
_UNSUPPORTED_DATA = ("linen_on_use", "linen_stacks", "linen_intercepted", "linen_format")
_FLAGS = ("is_initializing", "has_rng", "is_mutable_collection")


@dataclass(eq=False)
class Use:
    """`NNXToLinen(Class, ...)`, or `NNXToLinen.of(Class)`."""

    program: Program
    call: ast.Call

    @property
    def is_class(self) -> bool:
        return self.program.called(self.call) != ADAPTER

    @cached_property
    def model(self) -> Model | None:
        """`None` if the class is only known when the program runs."""
        cls = self.program.definition(self.call.args[0])
        return Model(self.program, cls) if isinstance(cls, ast.ClassDef) else None

    @cached_property
    def models(self) -> list[Model]:
        """All that it may be."""
        if self.model:
            return [self.model]
        found = [
            Model(self.program, c) for c in self.program.all(ast.ClassDef) if self.program.is_module_class(c)
        ]
        return [model for model in found if "rngs" in model.parameters]

    @cached_property
    def flow(self) -> Flow:
        flow = Flow(self.program)
        flow.follow(self.call)
        return flow

    @cached_property
    def is_factory(self) -> bool:
        """Whether the class goes straight to a converted class, which builds it with its sizes."""
        parent = self.program.parent(self.call)
        if not self.is_class or not self.model or not isinstance(parent, ast.keyword):
            return False
        tables = (Model(self.program, cls).table("linen_factories") for cls in self.program.all(ast.ClassDef))
        return any(parent.arg in table for table in tables) and list(self.model.sizes) == ["in_features"]


def find_uses(program: Program) -> list[Use]:
    """Those inside a model are the compiler's to remove."""
    calls = [c for c in program.all(ast.Call) if program.called(c) in (ADAPTER, f"{ADAPTER}.of") and c.args]
    return [Use(program, c) for c in calls if not program.is_module_class(program.enclosing(c, ast.ClassDef))]


def check(use: Use) -> None:
    """Raises `Unfit` if the use depends on something that only the adapter does."""
    for model in use.models:
        _check_model(use, model)
    program = use.program
    for end in use.flow.ends:
        parent = program.parent(end)
        user = program.enclosing(end, ast.Call) if isinstance(parent, ast.keyword) else parent
        receiver = (
            program.definition(user.func) if isinstance(user, ast.Call) and user.func is not end else None
        )
        if (
            isinstance(parent, ast.Attribute)
            and parent.attr in _LINEN_ONLY
            or isinstance(parent, ast.ClassDef)
        ):
            raise Unfit(parent, f"{quote(end)} is used as a Linen module", "linen-interface")
        if use.is_factory or program.called(user) == "flax.linen.apply" and len(user.args) == 2:  # type: ignore[union-attr]
            continue
        is_held = isinstance(receiver, ast.ClassDef) and program.is_module_class(receiver)
        if is_held or is_within(program.called(user), *_INSPECTING) and user.func is not end:  # type: ignore[union-attr]
            raise Unfit(end, f"{quote(end)} is given to {quote(user.func)}", "module-argument")  # type: ignore[union-attr]
    for node, _ in use.flow.reached:
        if program.is_module_class(program.enclosing(node, ast.ClassDef)) and isinstance(node, ast.Name):
            raise Unfit(node, f"{quote(node)} is used inside another module", "module-argument")
    _check_arguments(use)
    for call in program.all(ast.Call):
        given = keywords(call).keys()
        if "capture_intermediates" in given or program.called(call).endswith("DenyList"):
            raise Unfit(
                call, f"{quote(call.func)} filters what is collected, as only Linen can", "linen-interface"
            )
        if getattr(call.func, "attr", "") in ("init", "bind") and "mutable" in given:
            raise Unfit(call, f"{quote(call.func)} is given `mutable`", "linen-interface")


def _check_model(use: Use, model: Model) -> None:
    program = use.program
    for node in model.code:
        name = program.external(node)
        if is_within(name, ADAPTER, "nnx_runtime.LinenToNNX"):
            raise Unfit(node, f"`{model.name}` holds a part that is still Linen", "mixed-model")
    for member in model.family:
        if any(is_within(base, "flax.linen") for base in program.library_bases(member.node)):
            raise Unfit(member.node, f"`{member.name}` is still Linen", "mixed-model")
        for flag in member.table("linen_flags").values():
            if not ast.literal_eval(flag).startswith(_FLAGS):
                raise Unfit(flag, f"`{member.name}` asks `{ast.literal_eval(flag)}`", "needs-adapter")
    for data in model.having(*_UNSUPPORTED_DATA):
        raise Unfit(data, f"only the adapter follows {quote(data.targets[0])}", "needs-adapter")
    if call := model.raw_transform():
        raise Unfit(call, f"{quote(call.func)} closes over a layer that draws or writes", "needs-adapter")
    if model.is_partitioned and (model.having("linen_lifts") or "'axes'" in map(ast.unparse, model.code[1:])):
        raise Unfit(
            model.node, f"`{model.name}` has stacked or `param_with_axes` partitions", "needs-adapter"
        )
    is_plain = "rngs" in model.parameters and "__post_init__" not in model.methods
    if (
        use.model
        and not use.is_factory
        and not (is_plain and "flax.nnx.Module" in program.library_bases(model.node))
    ):
        raise Unfit(model.node, f"`{model.name}` has an unusual constructor", "constructor-arguments")
    inits = [
        c for c in program.all(ast.Call) if getattr(c.func, "attr", "") == "init" and "method" in keywords(c)
    ]
    for method in [
        "__call__" * ("__call__" in model.methods),
        *(method_name(keywords(c)["method"]) for c in inits),
    ]:
        if (
            use.model
            and (method in model.methods or method is None)
            and model.sizes_from(method or "") is None
        ):
            message = f"the arguments of `{method or 'init'}` do not give every size of `{model.name}`"
            raise Unfit(use.call, message, "constructor-arguments")


def _check_arguments(use: Use) -> None:
    """A module or a layer's class that is passed in has no sizes, and the adapter is what finds them."""
    program, parent = use.program, use.program.parent(use.call)
    holder = parent if program.called(parent) == "functools.partial" else use.call
    assert isinstance(holder, ast.Call)
    found: list[ast.AST] = [n for a in (*holder.args[1:], *holder.keywords) for n in ast.walk(a)]
    is_open = use.is_class and holder is use.call or "**" in keywords(holder)
    if not use.is_factory and any(_takes_modules(model) for model in use.models if use.model) and is_open:
        found += [
            n
            for n in program.library_names
            if n is not use.call.func and not program.enclosing(n, ast.ClassDef)
        ]
    for node in found:
        name, cls, call = program.external(node), program.definition(node), program.parent(node)
        is_layer = (
            name.startswith("flax.linen.")
            and name.rpartition(".")[2][0].isupper()
            and not name.endswith(".Module")
        )
        is_adapter = name == ADAPTER or name == f"{ADAPTER}.of" and not Use(program, call).is_factory  # type: ignore[arg-type]
        is_linen = isinstance(cls, ast.ClassDef) and "flax.linen.Module" in program.library_bases(cls)
        if (is_layer or is_adapter or is_linen) and not isinstance(call, ast.Attribute):
            raise Unfit(node, f"{quote(node)} may be among its arguments", "module-argument")
        if any(map(_takes_modules, use.models)):
            values = [binding.value for binding in program.bindings(node) if binding.value]
            found += [n for value in values for n in ast.walk(value) if n not in found]


def _takes_modules(model: Model) -> bool:
    """Whether it calls an argument that is not evidently a function."""
    if model.data("linen_factories"):
        return True
    arguments = {
        name: ast.unparse(arg.annotation or ast.Name("Any")) for name, arg in model.parameters.items()
    }
    suspects = {
        name for name, text in arguments.items() if "Module" in text or "Any" in text or "Callable" in text
    }
    calls = [n.func for n in ast.walk(model.node) if isinstance(n, ast.Call)]
    is_called = any(ast.unparse(func).startswith(f"self.{name}") for func in calls for name in suspects)
    return is_called or any("Module" in text for text in arguments.values())


def method_name(node: ast.expr) -> str | None:
    """The method that `method=` names, if that is evident."""
    if isinstance(node, ast.Constant):
        return str(node.value or "__call__")
    return node.attr if isinstance(node, ast.Attribute) else None


def quote(node: ast.AST) -> str:
    text = ast.unparse(node).partition("\n")[0]
    return f"`{text if len(text) <= 50 else text[:47] + '...'}`"
