"""One rule for each of Linen's layers that has an NNX twin."""

from nnx_codemod.rules.layers import attention, containers, convolution, linear, normalization, recurrent
from nnx_codemod.rules.layers.rule import LayerRule

LAYERS: dict[str, LayerRule] = {
    rule.linen: rule
    for module in (linear, convolution, normalization, attention, recurrent, containers)
    for rule in module.RULES
}
