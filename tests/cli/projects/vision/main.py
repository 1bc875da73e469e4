import jax
from nets import ResNet


def run(key):
    images = jax.random.normal(key, (2, 4, 4, 3))
    model = ResNet(depth=2)
    variables = model.init(key, images)
    return variables, model.apply(variables, images, train=True, mutable=["batch_stats"])
