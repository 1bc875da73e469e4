import flax.linen as nn
from lm.layers import Layer as DecoderLayer


class Trunk(nn.Module):
    vocab: int
    width: int

    def setup(self):
        self.embed = nn.Embed(self.vocab, self.width)
        self.layers = [DecoderLayer(2 * self.width) for _ in range(2)]

    def __call__(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return x


class TiedModel(Trunk):
    def __call__(self, tokens):
        return self.embed.attend(super().__call__(tokens))
