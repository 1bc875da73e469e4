"""Summaries of classes that are NNX already."""

from __future__ import annotations

from nnx_codemod.analysis.classes import ModuleClass
from nnx_codemod.analysis.interpreter.state import Context
from nnx_codemod.analysis.summary import Summary


def summarise_converted(cls: ModuleClass, context: Context) -> Summary | None:
    return None
