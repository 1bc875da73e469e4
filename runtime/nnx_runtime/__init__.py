"""What code converted by nnx-codemod needs at run time."""

from nnx_runtime.adapter.classes import NNXToLinen
from nnx_runtime.boxes import unboxed
from nnx_runtime.layers.attention import LinenAttention, exact_attention
from nnx_runtime.layers.gru import GRUCell
from nnx_runtime.layers.normalization import BatchNorm, GroupNorm, normalize
from nnx_runtime.layers.rnn import RNN
from nnx_runtime.layers.weight_norms import SpectralNorm, WeightNorm
from nnx_runtime.sharding import partition_specs
from nnx_runtime.weights import load_linen_variables, to_linen_variables
from nnx_runtime.wrapper.lazy_init import lazy_init
from nnx_runtime.wrapper.module import LinenToNNX

__all__ = [
    "RNN",
    "BatchNorm",
    "GRUCell",
    "GroupNorm",
    "LinenAttention",
    "LinenToNNX",
    "NNXToLinen",
    "SpectralNorm",
    "WeightNorm",
    "exact_attention",
    "lazy_init",
    "load_linen_variables",
    "normalize",
    "partition_specs",
    "to_linen_variables",
    "unboxed",
]
