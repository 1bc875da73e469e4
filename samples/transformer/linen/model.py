"""A decoder-only transformer language model."""

import dataclasses

import jax.numpy as jnp
from flax import linen as nn


@dataclasses.dataclass(frozen=True)
class Config:
    vocab_size: int = 16
    max_len: int = 12
    width: int = 32
    num_heads: int = 4
    num_layers: int = 2
    dropout_rate: float = 0.1


class FeedForward(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x, deterministic: bool):
        hidden = nn.Dense(4 * self.config.width, name="up")(x)
        hidden = nn.gelu(hidden)
        out = nn.Dense(x.shape[-1], name="down")(hidden)
        return nn.Dropout(self.config.dropout_rate)(out, deterministic=deterministic)


class Block(nn.Module):
    """A pre-norm transformer block."""

    config: Config

    @nn.compact
    def __call__(self, x, mask, deterministic: bool):
        attention = nn.MultiHeadDotProductAttention(
            num_heads=self.config.num_heads,
            dropout_rate=self.config.dropout_rate,
        )
        y = nn.LayerNorm(name="attention_norm")(x)
        x = x + attention(y, mask=mask, deterministic=deterministic)
        y = nn.LayerNorm(name="mlp_norm")(x)
        return x + FeedForward(self.config, name="mlp")(y, deterministic)


class LanguageModel(nn.Module):
    """Maps tokens of shape (batch, length) to logits for each next token."""

    config: Config

    @nn.compact
    def __call__(self, tokens, deterministic: bool = True):
        config = self.config
        embed = nn.Embed(config.vocab_size, config.width, name="embed")
        positions = self.param("positions", nn.initializers.normal(0.02), (config.max_len, config.width))
        x = embed(tokens) + positions[: tokens.shape[1]]

        mask = nn.make_causal_mask(tokens, dtype=jnp.bool_)
        for i in range(config.num_layers):
            x = Block(config, name=f"block_{i}")(x, mask, deterministic)

        x = nn.LayerNorm(name="final_norm")(x)
        return embed.attend(x)  # the output layer is tied to the embedding
