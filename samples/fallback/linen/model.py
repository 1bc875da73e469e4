"""A model with two parts that NNX cannot express, so that they stay in Linen."""

from flax import linen as nn


class DepthScale(nn.Module):
    """A learned scale that starts smaller the deeper the module sits."""

    @nn.compact
    def __call__(self, x):
        depth = len(self.scope.path)  # an NNX module does not know where it is
        scale = self.param("scale", nn.initializers.constant(1 / (1 + depth)), (x.shape[-1],))
        return x * scale


class SensorNet(nn.Module):
    """Predicts one number from a row of sensors, of shape (batch, sensors, channels)."""

    features: int = 4

    @nn.compact
    def __call__(self, x):
        # Each sensor has its own calibration, so the filters are not shared. NNX has no such layer.
        x = nn.ConvLocal(self.features, kernel_size=(3,), name="local")(x)
        x = DepthScale()(nn.tanh(x))
        x = nn.Dense(self.features, name="mix")(x)
        return nn.Dense(1, name="head")(x.mean(axis=1))[:, 0]
