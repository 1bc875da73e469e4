"""Why a flow stays on the adapter, and the notes on one that was rewritten."""

from __future__ import annotations

from nnx_codemod.report.codes import Code

CODES: dict[str, Code] = {
    "flow-escapes": Code(
        "The model or its weights reach code that is not understood",
        "In NNX the model, its weights and its `apply` are one mutable object. Code that stores them, or hands "
        "them to a library, a method or a callback, would get something other than it expects.",
        "Pass them only to plain functions of the project that are called by name, or rewrite this flow by hand.",
    ),
    "class-as-value": Code(
        "The model's class is stored or passed on",
        "Whatever receives the class constructs it with Linen's arguments, in a place that cannot be followed.",
        "Construct the model by the name of its class and pass the module on, or rewrite the receiver by hand.",
    ),
    "several-weight-sets": Code(
        "One model runs with several sets of weights",
        "An NNX model is updated in place, so an earlier or second set of weights (a target network, a moving "
        "average, the best so far) needs a model of its own.",
        "Rewrite by hand: `nnx.clone(model)` makes the second model, and `nnx.update` refreshes it.",
    ),
    "weights-by-name": Code(
        "Weights are chosen by name",
        "NNX names weights after attributes (`linears/0`), not as Linen does (`Dense_0`). A mask, a label or a "
        "look-up by name would choose other weights, or none, often without an error.",
        "Rewrite by hand, with a filter such as `nnx.PathContains`. `linen_names` in each class maps the names.",
    ),
    "raw-transform": Code(
        "The model passes through a JAX transform other than plain `jit` or `grad`",
        "`scan`, `vmap`, `pmap` and their like, and `jit` with shardings, need to be told how to treat an NNX "
        "model's state. A wrong choice loses updates or repeats dropout masks silently.",
        "Rewrite by hand with the transform's NNX form, such as `nnx.scan` with the model in the carry.",
    ),
    "other-collections": Code(
        "The model uses state other than parameters and batch norm statistics",
        "Caches, sown values, custom variables and tests of what is mutable depend on what each `apply` allows. "
        "A direct call has no such switch.",
        "Rewrite by hand: set the class's flags, allocate caches, and use `nnx.capture` for sown values.",
    ),
    "repeated-key": Code(
        "One random key is given to `apply` more than once",
        "Linen then repeats the same noise. An NNX model draws from its own stream, so the noise would differ.",
        "If the noise should vary, derive a new key for each call. If not, rewrite by hand with `nnx.reseed`.",
    ),
    "several-configurations": Code(
        "One set of weights is used by modules that may be configured differently",
        "An NNX model holds both its configuration and its weights.",
        "Construct the module once, and pass what differs, such as a training flag, to the call.",
    ),
    "no-init": Code(
        "The weights do not come from an `init` that could be followed",
        "The NNX constructor needs the input sizes, which are read from the example input of `init`.",
        "Construct the model by hand and fill it with `nnx_runtime.load_linen_variables`.",
    ),
    "constructor-arguments": Code(
        "The NNX constructor call cannot be written",
        "An argument is a Linen module or layer that the adapter translates, or `init` does not show every size.",
        "Write the constructor call by hand; `linen_sizes` in the class says what each new argument is.",
    ),
    "custom-train-state": Code(
        "The train state holds or does more than a model and an optimizer",
        "Only parameters, batch statistics and keys for `rngs=` have a place in the model and `nnx.Optimizer`.",
        "Keep the other values in variables of their own, and move the methods to functions.",
    ),
    "unknown-optimizer": Code(
        "The optimizer could not be checked",
        "It must be built from Optax's transformations, in sight, to be sure that it does not depend on names.",
        "Build it from `optax` calls in the project, without `*args` or `**kwargs`.",
    ),
    "checkpoint-shared": Code(
        "Other code may read the checkpoints that this flow saves",
        "The rewritten flow would save in NNX's layout, which code that stays as it is cannot restore.",
        "Resolve what keeps the restoring code from being rewritten, or restore into the model's own state.",
    ),
    "unsupported-form": Code(
        "The use is written in a form that cannot be rewritten",
        "An in-place update needs a statement of its own, and results that hold weights must be unpacked at once.",
        "Give the use a plain assignment on its own line, with its arguments written out.",
    ),
    "flow-excluded": Code(
        "The flow reaches a file that must not change",
        "A flow is rewritten whole or not at all, and one of its files is excluded or read-only.",
        "Include the file, or rewrite the flow by hand.",
    ),
    "slow-jit": Code(
        "A step in a loop uses plain `nnx.jit`",
        "`nnx.jit` walks the model on every call, which costs milliseconds. `nnx.jit_partial` avoids that, but "
        "takes no gradients as arguments and cannot donate a model that holds plain arrays.",
        "If the step is short, merge it into one function that can be bound once with `nnx.jit_partial`.",
    ),
    "checkpoint-layout": Code(
        "Checkpoints are now saved in NNX's layout",
        "Those that Linen wrote still load, until `nnx-codemod finish` removes that path. Random streams are "
        "not saved.",
        "Convert the checkpoints that you want to keep with `nnx-codemod checkpoint`.",
    ),
    "all-layers-counted": Code(
        "A sum over the weights now covers every layer",
        "Linen had no weights for a layer that `init` never ran. NNX creates them, so counts and norms include them.",
        "Nothing, unless the model builds layers that it does not use.",
    ),
}
