"""What becomes of each public name of `flax.linen`, other than the layers in `rules.layers`."""

from __future__ import annotations

import re

ACTIVATIONS = frozenset(
    "celu elu gelu hard_sigmoid hard_silu hard_swish hard_tanh leaky_relu log_sigmoid log_softmax relu relu6 "
    "selu sigmoid silu soft_sign softmax softplus standardize swish tanh".split()
)

#: Those with an NNX name that computes the same.
RENAMED: dict[str, str] = {
    **{
        name: f"flax.nnx.{name}"
        for name in (
            *sorted(ACTIVATIONS),
            *"glu logsumexp one_hot avg_pool max_pool pool logical_axis_rules PARTITION_NAME initializers".split(),
            *"make_attention_mask make_causal_mask combine_masks".split(),
        )
    },
    **{name: f"flax.nnx.initializers.{name}" for name in ("zeros", "ones", "zeros_init", "ones_init")},
    "min_pool": "flax.nnx.min_pool",
    "normalize": "flax.nnx.standardize",
}

#: Initializer wrappers, which are rewritten where they reach a layer or `self.param`.
PARTITIONING = frozenset({"with_partitioning", "with_logical_partitioning"})

#: The boxes that those put round a value, and the classes that a project's own box may extend.
BOXES = frozenset({"Partitioned", "LogicallyPartitioned"})
BOX_BASES = BOXES | {"AxisMetadata"}

#: Lifted transforms that have an NNX form.
LIFTS = frozenset({"remat", "checkpoint", "jit", "scan", "vmap"})
LIFTED_CONTROL_FLOW = frozenset({"cond", "switch", "while_loop"})
LIFTED_GRADIENTS = frozenset({"custom_vjp", "vjp"})

#: Translated as part of the class.
STRUCTURE = frozenset({"Module", "compact", "nowrap", "share_scope", "RNNCellBase"})

#: These need no module scope, so they work unchanged inside an NNX module.
SCOPE_FREE = frozenset(
    "dot_product_attention dot_product_attention_weights merge_param with_logical_constraint get_partition_spec "
    "get_sharding logical_to_mesh logical_to_mesh_axes logical_to_mesh_sharding get_logical_axis_rules "
    "set_logical_axis_rules Partitioned LogicallyPartitioned unbox FrozenDict DenyList broadcast Variable "
    "enable_named_call disable_named_call override_named_call apply init init_with_output tabulate BatchApply".split()
)

#: These act on a Linen scope. Those that are listed here have no translation: a class that uses one stays Linen.
SCOPE_BOUND = (
    LIFTED_CONTROL_FLOW
    | LIFTED_GRADIENTS
    | frozenset(
        "compact_name_scope intercept_methods map_variables remat_scan fold_rngs named_call add_metadata_axis "
        "grad jvp value_and_grad".split()
    )
)

#: Matches the last part of each name that needs a Linen scope.
NEEDS_SCOPE = re.compile("|".join([*sorted(LIFTS | SCOPE_BOUND), "share_scope", r"\w+_with_axes"]))

#: Linen's own layers. One with no rule in `rules.layers` is held in `LinenToNNX`.
MODULE_CLASSES = frozenset(
    "BatchNorm Bidirectional Conv ConvLSTMCell ConvLocal ConvTranspose Dense DenseGeneral Dropout Einsum Embed "
    "Fp8DirectDotGeneralOp Fp8DotGeneral Fp8DotGeneralOp Fp8Einsum GRUCell GroupNorm InstanceNorm LSTMCell LayerNorm "
    "MGUCell MultiHeadAttention MultiHeadDotProductAttention NANOOFp8DotGeneralOp OptimizedLSTMCell PReLU RMSNorm "
    "RNN SelfAttention Sequential SimpleCell SpectralNorm WeightNorm".split()
)

SUBMODULES = frozenset(
    "activation attention batch_apply combinators dtypes fp8_ops kw_only_dataclasses linear meta module "
    "normalization pooling recurrent spmd stochastic summary transforms partitioning".split()
)

LINEN_NAMES = frozenset().union(
    RENAMED, PARTITIONING, LIFTS, LIFTED_CONTROL_FLOW, STRUCTURE, SCOPE_FREE, SCOPE_BOUND, MODULE_CLASSES
)

#: Attributes that `linen.Module` gives an instance.
MODULE_API = frozenset(
    "param variable variables has_variable get_variable put_variable make_rng has_rng is_initializing "
    "is_mutable_collection sow perturb scope parent name path apply init init_with_output lazy_init bind unbind "
    "clone copy tabulate module_paths _state".split()
)

#: Attributes of `nnx.Module` that a field, layer or method must not hide.
NNX_MODULE_API = frozenset("train eval sow perturb set_attributes iter_modules iter_children".split())

#: The collections that have a variable type of their own in NNX.
BUILT_IN_COLLECTIONS = {
    "params": "Param",
    "batch_stats": "BatchStat",
    "cache": "Cache",
    "intermediates": "Intermediate",
}

#: The spellings of JAX's map over the leaves of pytrees.
TREE_MAPS = frozenset({"jax.tree.map", "jax.tree_util.tree_map", "jax.tree_map"})

#: Prefixes of functions that give another result each time, so that a call of one cannot be moved or repeated.
IMPURE_FUNCTIONS = ("random.", "numpy.random.", "time.", "datetime.", "uuid.", "os.urandom", "next", "input")


def canonical(dotted: str) -> str:
    """One spelling for each thing: `flax.linen.linear.Dense` is `flax.linen.Dense`."""
    parts = dotted.split(".")
    if (
        parts[:2] == ["flax", "linen"]
        and len(parts) > 3
        and parts[2] in SUBMODULES
        and parts[3] in LINEN_NAMES
    ):
        del parts[2]
    return ".".join(parts)


def linen_name(dotted: str) -> str:
    """`Dense` for `flax.linen.Dense`; empty for anything outside Linen."""
    return dotted.removeprefix("flax.linen.") if dotted.startswith("flax.linen.") else ""


def stored_name(field: str) -> str:
    """The attribute that holds a field: its own name, unless `nnx.Module` has that."""
    if field not in NNX_MODULE_API:
        return field
    return {"train": "is_training", "eval": "is_evaluating"}.get(field, f"{field}_")


REMAT = ("flax.linen.remat", "flax.linen.checkpoint")


SCAN, VMAP = "flax.linen.scan", "flax.linen.vmap"
