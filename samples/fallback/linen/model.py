"""A model with two parts that NNX cannot express, so that they stay in Linen."""

from flax import linen as nn


class DataScale(nn.Module):
    """A learned scale that starts where the first batch has unit variance."""

    @nn.compact
    def __call__(self, x):
        # An NNX constructor sees sizes, never data.
        scale = self.param("scale", lambda key: 1 / (1 + x.std(axis=(0, 1))))
        return x * scale


class SensorNet(nn.Module):
    """Predicts one number from a row of sensors, of shape (batch, sensors, channels)."""

    features: int = 4

    @nn.compact
    def __call__(self, x):
        # Each sensor has its own calibration, so the filters are not shared. NNX has no such layer.
        x = nn.ConvLocal(self.features, kernel_size=(3,), name="local")(x)
        x = DataScale()(nn.tanh(x))
        x = nn.Dense(self.features, name="mix")(x)
        return nn.Dense(1, name="head")(x.mean(axis=1))[:, 0]
