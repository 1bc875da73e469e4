import jax
import jax.numpy as jnp
from model import Noisy, Outer, Sharded, Tied

BATCH = 3


def main():
    key = jax.random.key(0)
    Outer().init(key, jnp.ones((BATCH, 8)))
    Noisy().init(key, jnp.ones((4, 6)), train=True)
    Tied().init(key, jnp.ones((2, 5), jnp.int32))
    Sharded().init(key, jnp.ones((16, 64)))
    raise SystemExit("the verifier must not run this")


if __name__ == "__main__":
    main()
