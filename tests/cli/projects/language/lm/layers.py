import flax.linen as nn


class FeedForward(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(self.hidden)(x)))


class Layer(nn.Module):
    hidden: int

    def setup(self):
        self.norm = nn.LayerNorm()
        self.mlp = FeedForward(self.hidden)

    def __call__(self, x):
        return x + self.mlp(self.norm(x))
