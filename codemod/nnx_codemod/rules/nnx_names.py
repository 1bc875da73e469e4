"""Names in generated code that several phases have to recognise."""

from __future__ import annotations

from nnx_codemod.symbolic.symbols import Library

DATA = Library("flax.nnx.data")
PARTITIONED = Library("flax.nnx.with_partitioning")
#: A function that the codemod writes into the file; see `rewrite.helpers`.
FROZEN = Library("<helper>.frozen")
