"""One rule for each of Linen's layers that has an NNX form."""

from nnx_codemod.rules.layers import attention, containers, convolution, linear, normalization, recurrent
from nnx_codemod.rules.layers.rule import LayerRule

LAYERS: dict[str, LayerRule] = {
    rule.linen: rule
    for module in (linear, convolution, normalization, attention, recurrent, containers)
    for rule in module.RULES
}

#: Those that a class of the project can extend in NNX as it did in Linen.
EXTENSIBLE: dict[str, LayerRule] = {
    name: LAYERS[name]
    for name in "BatchNorm Conv ConvTranspose Dense Embed GroupNorm InstanceNorm LayerNorm RMSNorm".split()
}
