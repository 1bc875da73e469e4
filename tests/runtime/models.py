"""Linen modules, and in `Converted` their NNX forms under the same names."""

import flax.linen as nn
from flax import nnx

from nnx_runtime import LinenToNNX

normal = nn.initializers.normal(1.0)


class Block(nn.Module):
    features: int
    rate: float = 0.5

    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(self.features)(x))
        x = x * self.param("gain", normal, (self.features,))
        return nn.Dropout(self.rate, deterministic=not train)(x)


class Net(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x, train=False):
        for width in self.widths:
            x = Block(width)(nn.Dense(4)(x), train)
        return nn.Dense(4, name="head")(x)


class Coder(nn.Module):
    latent: int

    def setup(self):
        self.encoder = Block(self.latent)
        self.decoders = [nn.Dense(4), nn.Dense(4)]
        self.unused = nn.Dense(4)
        self.offset = self.param("shift", normal, (4,))

    def decode(self, z):
        return self.decoders[1](self.decoders[0](z)) + self.offset

    def get_encoder(self):
        return self.encoder

    def __call__(self, x):
        return self.decode(self.encoder(x))


class Converted:
    class Block(nnx.Module):
        """A dense layer with the usual trimmings."""

        def __init__(self, features: int, rate: float = 0.5, *, in_features: int, rngs: nnx.Rngs):
            self.features = features
            self.rate = rate
            self.linear = nnx.Linear(in_features, features, rngs=rngs)
            self.norm = nnx.BatchNorm(features, rngs=rngs)
            self.gain = nnx.Param(normal(rngs.params(), (features,)))
            self.dropout = nnx.Dropout(rate, rngs=rngs)

        def __call__(self, x, train=False):
            x = self.norm(self.linear(x), use_running_average=not train)
            return self.dropout(x * self.gain[...], deterministic=not train)

        linen_names = {"norm": "BatchNorm_#", "linear": "Dense_#", "dropout": "Dropout_#"}

    class Net(nnx.Module):
        def __init__(self, widths, *, in_features, rngs):
            self.widths = widths
            self.blocks, self.linears = nnx.List(), nnx.List()
            for width in widths:
                self.linears.append(nnx.Linear(in_features, 4, rngs=rngs))
                self.blocks.append(self.make_block(width, rngs))
                in_features = width
            self.head = nnx.Linear(in_features, 4, rngs=rngs)

        def make_block(self, width, rngs):
            return Converted.Block(width, in_features=4, rngs=rngs)

        def __call__(self, x, train=False):
            for linear, block in zip(self.linears, self.blocks):
                x = block(linear(x), train)
            return self.head(x)

        linen_names = {"blocks[i]": "*_#", "linears[i]": "*_#"}

    class MixedNet(Net):
        """The same, with blocks that stayed Linen."""

        def make_block(self, width, rngs):
            return LinenToNNX(Block(width), rngs=rngs)

    class Coder(nnx.Module):
        def __init__(self, latent, *, in_features, rngs):
            self.latent = latent
            self.encoder = Converted.Block(latent, in_features=in_features, rngs=rngs)
            self.decoders = nnx.List([nnx.Linear(latent, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)])
            self.unused = nnx.Linear(4, 4, rngs=rngs)
            self.offset = nnx.Param(normal(rngs.params(), (4,)))

        def decode(self, z):
            return self.decoders[1](self.decoders[0](z)) + self.offset[...]

        def get_encoder(self):
            return self.encoder

        def __call__(self, x):
            return self.decode(self.encoder(x))

        linen_names = {"offset": "shift"}
