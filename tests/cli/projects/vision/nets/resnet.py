from flax import linen as nn

from . import blocks


class ResNet(nn.Module):
    """A stem, residual blocks and a linear head."""

    depth: int
    classes: int = 3

    @nn.compact
    def __call__(self, images, train=False):
        x = blocks.ConvNorm(4)(images, train)
        for _ in range(self.depth):
            x = blocks.Residual(4)(x, train)
        return nn.Dense(self.classes)(x.mean(axis=(1, 2)))
