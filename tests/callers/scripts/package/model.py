from flax import linen as nn


class Tagger(nn.Module):
    classes: int
    rate: float

    @nn.compact
    def __call__(self, x, *, training: bool):
        x = nn.BatchNorm(use_running_average=not training, momentum=0.5)(nn.Dense(8)(x))
        x = nn.Dropout(self.rate, deterministic=not training)(nn.relu(x))
        return nn.Dense(self.classes)(x)


def get_model(rate: float) -> nn.Module:
    return Tagger(classes=3, rate=rate)
