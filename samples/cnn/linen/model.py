"""A small convolutional classifier."""

from collections.abc import Sequence

from flax import linen as nn


class ConvBlock(nn.Module):
    """Convolution, batch norm and ReLU, then halves the resolution."""

    features: int

    @nn.compact
    def __call__(self, x, train: bool):
        x = nn.Conv(self.features, kernel_size=(3, 3), use_bias=False)(x)  # the norm has a bias
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        x = nn.relu(x)
        return nn.max_pool(x, window_shape=(2, 2), strides=(2, 2))


class CNN(nn.Module):
    """Maps images of shape (batch, height, width, channels) to logits."""

    num_classes: int
    widths: Sequence[int] = (8, 16)
    dropout_rate: float = 0.1

    @nn.compact
    def __call__(self, x, train: bool):
        for width in self.widths:
            x = ConvBlock(width)(x, train)
        x = x.reshape((x.shape[0], -1))  # flatten
        x = nn.relu(nn.Dense(32, name="hidden")(x))
        x = nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        return nn.Dense(self.num_classes, name="head")(x)
