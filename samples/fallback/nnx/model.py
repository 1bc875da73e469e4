"""A model with two parts that NNX cannot express, so that they stay in Linen."""

from flax import linen as nn
from flax import nnx
from nnx_runtime import LinenToNNX


class DataScale(nn.Module):
    """A learned scale that starts where the first batch has unit variance."""

    @nn.compact
    def __call__(self, x):
        # An NNX constructor sees sizes, never data.
        scale = self.param("scale", lambda key: 1 / (1 + x.std(axis=(0, 1))))
        return x * scale


class SensorNet(nnx.Module):
    """Predicts one number from a row of sensors, of shape (batch, sensors, channels)."""

    def __init__(self, features: int = 4, *, rngs: nnx.Rngs):
        self.features = features
        self.local = LinenToNNX(nn.ConvLocal(features, kernel_size=(3,)), rngs=rngs)
        self.data_scale = LinenToNNX(DataScale(), rngs=rngs)
        self.mix = nnx.Linear(features, features, rngs=rngs)
        self.head = nnx.Linear(features, 1, rngs=rngs)

    def __call__(self, x):
        # Each sensor has its own calibration, so the filters are not shared. NNX has no such layer.
        x = self.local(x)
        x = self.data_scale(nnx.tanh(x))
        x = self.mix(x)
        return self.head(x.mean(axis=1))[:, 0]

    linen_names = {"data_scale": "DataScale_#"}
