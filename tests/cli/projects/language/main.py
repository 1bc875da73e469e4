import jax
from lm import model as models


def run(key):
    tokens = jax.random.randint(key, (2, 3), 0, 7)
    model = models.TiedModel(vocab=7, width=4)
    variables = model.init(key, tokens)
    return variables, model.apply(variables, tokens)
