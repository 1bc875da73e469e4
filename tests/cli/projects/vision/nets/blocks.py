import flax.linen as nn


class ConvNorm(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(self.width, (3, 3), use_bias=False)(x)
        return nn.BatchNorm(use_running_average=not train)(x)


class Residual(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x, train):
        # The shortcut needs the widths to agree.
        return nn.relu(x + ConvNorm(self.width, name="branch")(x, train))
