"""Subclasses of layers that may get, through `*args` or `**options`, an option that the NNX layer lacks."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from nnx_codemod.discover.classes import ModuleClass
from nnx_codemod.discover.flows import Flows
from nnx_codemod.discover.layer_subclasses import base_rule, linen_only_options
from nnx_codemod.discover.option_keys import possible_keys
from nnx_codemod.discover.travel import RESULT, Spot, Travel
from nnx_codemod.project.outcomes import Reason
from nnx_codemod.project.problems import quoted, reason

_COPIES = ("clone", "copy")


def given_open_options(flows: Flows) -> Iterator[tuple[ModuleClass, Reason]]:
    travel = Travel(flows.classes)
    for cls in flows.classes.linen:
        if (rule := base_rule(cls)) is None or not (lacking := linen_only_options(rule)):
            continue
        for spot in travel.spots(travel.uses_of(cls.node, cls.file, RESULT)):
            call = _construction(spot, flows)
            for argument in (*call.args, *call.keywords) if call else ():
                if isinstance(argument, ast.keyword):
                    keys = {argument.arg} if argument.arg else possible_keys(argument.value, spot.file, flows)
                else:
                    keys = None if isinstance(argument, ast.Starred) else set()
                if keys is None or keys & lacking:
                    option = min(lacking if keys is None else keys & lacking)
                    message = f"it extends `nn.{rule.linen}`, and {quoted(argument)} may give it `{option}`"
                    yield cls, reason("linen-base", message, argument, spot.file)


def _construction(spot: Spot, flows: Flows) -> ast.Call | None:
    """The call that gives arguments to the class, or new ones to an instance."""
    file = spot.file
    user = file.parent(spot.node)
    if not spot.route and isinstance(user, ast.Attribute) and user.attr in _COPIES:
        return call if isinstance(call := file.parent(user), ast.Call) else None
    if not isinstance(user, ast.Call):
        return None
    binder = "dataclasses.replace" if not spot.route else "functools.partial"
    is_bound = user.args[:1] == [spot.node] and flows.index.external_name(user.func, file) == binder
    return user if is_bound or (spot.route == RESULT and user.func is spot.node) else None
