"""Runs a function that one of Linen's transforms lifts, and finds out what it reaches of its module."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from nnx_codemod.interpret.machine import Machine
from nnx_codemod.interpret.trace.declarations import holds_modules
from nnx_codemod.interpret.trace.frames import Argument, Arguments, Function, Self
from nnx_codemod.interpret.trace.sites import Layer, Member, Site, Source, Variable
from nnx_codemod.project.file import File
from nnx_codemod.project.nodes import descendants
from nnx_codemod.symbolic.symbols import SELF, Field, Sym, Value, definition_of, text
from nnx_codemod.symbolic.values import Method, members


@dataclass
class Body:
    """What the functions under one transform do, besides computing."""

    m: Machine
    #: The transform's name in Linen, and the call that hands it the module.
    transform: str
    node: ast.Call
    module: Argument
    sites: dict[Site, None] = field(default_factory=dict)
    members: dict[Member, None] = field(default_factory=dict)
    #: Fields that hold modules, of which anything may be true.
    fields: dict[str, None] = field(default_factory=dict)
    #: One of the functions, which the others may hand the module to.
    may_call: ast.AST | None = None

    def __post_init__(self) -> None:
        m, value = self.m, self.module.value
        if m.in_setup or not m.at.frame.is_editable and m.cls.framework == "linen":
            self.refuse("is used in `setup`, or outside the class")
        held = definition_of(value) if isinstance(value, Sym) else value
        if isinstance(held, Field):
            self.fields[held.name] = None
        elif isinstance(held, Layer) and not held.path and not held.site.target.lifts:
            self.sites[held.site.original] = None
        elif not isinstance(held, Self):
            self.refuse("is given a module that cannot be followed")
        m.effects += 1
        m.lifts.runs_transforms = True

    def refuse(self, why: str) -> NoReturn:
        self.m.refuse("linen-transform", f"its `nn.{self.transform}` {why}", self.node)

    def run(self, function: Value, operands: list[Value], *, may_build: bool = False) -> Value:
        """Call `function` with the module and the operands."""
        m = self.m
        if isinstance(function, Method) and isinstance(function.owner, Self) and self.is_own:
            if method := m.cls.method(function.name):
                function = Function(method[0], method[1].file, owner=method[1])
        if not isinstance(function, Function) or not function.node.args.args:
            self.refuse("is given a function that cannot be followed")
        if getattr(function.node, "decorator_list", None):
            self.refuse("is given a decorated function")
        self._check_uses_of_module(function)
        made, outer = len(m.sites), (m.calls.visited, m.edits.members)
        m.calls.visited, m.edits.members = {}, {}
        try:
            arguments = Arguments((self.module, *map(Argument, operands)))
            result = m.apply(function, arguments, self.node)
        finally:
            visited, inner = m.calls.visited, m.edits.members
            m.calls.visited, m.edits.members = outer[0] | visited, outer[1] | inner
        self.members |= inner
        if new := m.sites[made:]:
            if not (may_build and self.is_own and function.frame):
                self.refuse("builds layers in a function that runs more than once, or for another module")
            self.sites |= dict.fromkeys(site.original for site in new)
        if self.is_own:
            self._note_attributes(visited)
            if new or inner:
                self._call_it_self(function)
        return result

    @property
    def is_own(self) -> bool:
        return isinstance(self.module.value, Self)

    def _uses_of_module(self, function: Function) -> list[ast.Name]:
        return function.file.scope_in(function.node).uses(function.node.args.args[0].arg)

    def _check_uses_of_module(self, function: Function) -> None:
        for name in self._uses_of_module(function) if self.is_own else ():
            if name.id != "self" and not self._is_followed(name, function.file):
                self.refuse(f"has a function that hands `{name.id}` to other code")

    def _is_followed(self, name: ast.Name, file: File) -> bool:
        parent = file.parent(name)
        if not isinstance(parent, ast.Call):
            return isinstance(parent, ast.Attribute)
        bindings = file.scope_of(name).lookup(getattr(parent.func, "id", ""))
        is_sibling = [binding.node for binding in bindings] == [self.may_call] and parent.args[:1] == [name]
        return is_sibling or self.m.index.external_name(parent.func, file) == "flax.linen.vjp"

    def _note_attributes(self, functions: Iterable[ast.AST]) -> None:
        m = self.m
        nodes = (node for function in functions for node in descendants(function))
        for name in dict.fromkeys(node.attr for node in nodes if isinstance(node, ast.Attribute)):
            if name in m.cls.fields and holds_modules(m, name):
                self.fields[name] = None
            for part in members(m.attributes.get(f"self.{name}") or SELF):
                if isinstance(part, Layer | Variable):
                    self.sites[part.site.original] = None

    def _call_it_self(self, function: Function) -> None:
        """What it builds or draws from is now an attribute, which has to be that of the transform's copy."""
        parameter = function.node.args.args[0]
        for node in (parameter, *self._uses_of_module(function)) if parameter.arg != "self" else ():
            self.m.rewrite(node, SELF)

    def written(self, function: Argument) -> Sym:
        """A function as NNX's transforms take it: never a bound method."""
        if function.node is None or function.frame is not self.m.at.frame:
            self.refuse("is given a function that cannot be followed")
        if isinstance(function.value, Method):
            return text("type(", SELF, f").{function.value.name}")
        return Source(function.node)

    def require_plain_layers(self) -> None:
        """A transform of NNX's can only be given variables that already exist, and drops what is sown."""
        if any(member.kind in ("sown", "state") for member in self.members):
            self.refuse("sows values, or looks variables up by name")
        for site in self.sites:
            if (
                site.target.summary
                and (site.target.summary.sows or not site.target.summary.is_eager)
                or _decodes(site)
            ):
                self.refuse(f"runs `{site.label}`, which sows values or is only built by its first call")
            if site.kind == "variable" and not site.at.in_setup:
                self.refuse("declares a variable")
            site.usage.must_be_native = (f"it runs under `nn.{self.transform}`", self.node)
            for inner in site.held:
                inner.usage.must_be_native = site.usage.must_be_native

    @property
    def collections(self) -> set[str]:
        """Those besides `params`."""
        return {name for site in self._with_held() for name in site.collections} - {"params"}

    @property
    def draws_keys(self) -> bool:
        asks = (
            m.kind == "stream" or m.kind == "flag" and m.key[0] != "is_initializing" for m in self.members
        )
        return any(asks) or any(site.draws_keys for site in self._with_held())

    def _with_held(self) -> list[Site]:
        sites = list(self.sites)
        for site in sites:
            sites += [inner for inner in site.held if inner not in sites]
        return sites


def _decodes(site: Site) -> bool:
    return "cache" in site.collections
