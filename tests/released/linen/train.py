import jax
import jax.numpy as jnp
from model import models

for model in models.values():
    model.init(jax.random.key(0), jnp.ones((2, 3, 4)))
