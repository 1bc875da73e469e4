"""Names in generated code that several phases have to recognise."""

from __future__ import annotations

from nnx_codemod.symbolic.symbols import Library

DATA = Library("flax.nnx.data")
PARTITIONED = Library("<helper>.partitioned")
LOGICALLY_PARTITIONED = Library("<helper>.logically_partitioned")
#: A function that the codemod writes into the file; see `rewrite.helpers`.
FROZEN = Library("<helper>.frozen")
FIRST_FROM = "flax.nnx.module.first_from"
#: The attributes that `train()` and `eval()` set.
MODES = DETERMINISTIC, RUNNING_AVERAGE = "deterministic", "use_running_average"
