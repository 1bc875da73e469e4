"""A model with two parts that NNX cannot express, so that they stay in Linen."""

import jax
from flax import linen as nn


class Gain(nn.Module):
    """A learned scale, whose part in the result shows in a profile under its path."""

    @nn.compact
    def __call__(self, x):
        # An NNX module does not know where it is held.
        with jax.named_scope("/".join(self.path)):
            return x * self.param("scale", nn.initializers.ones, x.shape[-1:])


class SensorNet(nn.Module):
    """Predicts one number from a row of sensors, of shape (batch, sensors, channels)."""

    features: int = 4

    @nn.compact
    def __call__(self, x):
        # Each sensor has its own calibration, so the filters are not shared. NNX has no such layer.
        x = nn.ConvLocal(self.features, kernel_size=(3,), name="local")(x)
        x = Gain()(nn.tanh(x))
        x = nn.Dense(self.features, name="mix")(x)
        return nn.Dense(1, name="head")(x.mean(axis=1))[:, 0]
