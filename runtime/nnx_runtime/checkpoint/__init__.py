"""Move checkpoints between the Linen and NNX layouts. `nnx-codemod checkpoint` runs this package."""

from nnx_runtime.checkpoint.model import drop_weights
from nnx_runtime.checkpoint.train_state import load_train_state
from nnx_runtime.checkpoint.tree import CheckpointError

__all__ = ["CheckpointError", "drop_weights", "load_train_state"]
