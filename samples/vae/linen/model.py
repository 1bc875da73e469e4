"""A variational autoencoder for flat binary images."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Encoder(nn.Module):
    hidden: int
    latents: int

    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.Dense(self.hidden, name="fc")(x))
        mean = nn.Dense(self.latents, name="mean")(x)
        logvar = nn.Dense(self.latents, name="logvar")(x)
        return mean, logvar


class Decoder(nn.Module):
    hidden: int
    pixels: int

    @nn.compact
    def __call__(self, z):
        z = nn.relu(nn.Dense(self.hidden)(z))
        return nn.Dense(self.pixels)(z)


class VAE(nn.Module):
    pixels: int
    hidden: int = 32
    latents: int = 4
    noise_scale: float = 1.0  # 0 gives a plain autoencoder

    def setup(self):
        self.encoder = Encoder(self.hidden, self.latents)
        self.decoder = Decoder(self.hidden, self.pixels)

    def __call__(self, x):
        mean, logvar = self.encode(x)
        # The reparameterization trick keeps the sample differentiable.
        noise = jax.random.normal(self.make_rng("latent"), mean.shape)
        z = mean + self.noise_scale * noise * jnp.exp(0.5 * logvar)
        return self.decoder(z), mean, logvar

    def encode(self, x):
        """The mean and log-variance of each image's latent code."""
        return self.encoder(x)

    def decode(self, z):
        """The probability that each pixel is on."""
        return nn.sigmoid(self.decoder(z))
