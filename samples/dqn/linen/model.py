"""The action-value network."""

from flax import linen as nn


class QNetwork(nn.Module):
    """Maps observations to one value for each action."""

    num_actions: int
    hidden: int = 32

    @nn.compact
    def __call__(self, observations):
        x = nn.Dense(self.hidden)(observations)
        x = nn.relu(nn.LayerNorm()(x))
        return nn.Dense(self.num_actions)(x)
