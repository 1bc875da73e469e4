"""With real keys, on every rung: the key that the program passes decides each draw."""

import pytest

NET = """
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(64, kernel_init=nn.initializers.zeros, bias_init=nn.initializers.ones)(x)
        return nn.Dropout(0.5, deterministic=False)(x) + 2 * nn.Dropout(0.5, deterministic=False)(x)

"""
#: Each prints, for the seeds 1, 2 and 1, a sum that depends on the masks, and how many values the output has.
DRAWS = "jnp.stack([(y * jnp.arange(64)).sum(), jnp.bincount(y[0].astype(int), length=7).astype(bool).sum()])"
BY_VALUE = f"""
variables = net.init(KEY, X)
for seed in (1, 2, 1):
    y = net.apply(variables, X, rngs={{"dropout": jax.random.PRNGKey(seed)}})
    print({DRAWS})
"""
SCRIPTS = {
    "objects": f"""
@jax.jit
def step(state, key):
    def loss_fn(params):
        y = state.apply_fn({{"params": params}}, X, rngs={{"dropout": key}})
        return y.sum(), {DRAWS}

    grads, draws = jax.grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads), draws

net = Net()
params = net.init(KEY, X)["params"]
state = TrainState.create(apply_fn=net.apply, params=params, tx=optax.sgd(0.0))
for seed in (1, 2, 1):
    state, draws = step(state, jax.random.PRNGKey(seed))
    print(draws)
""",
    "values": "net = Net()" + BY_VALUE,
    "functional": "net = [Net][0]()" + BY_VALUE,
}


@pytest.mark.parametrize("rung", SCRIPTS)
def test_equal_keys_give_equal_masks_and_layers_differ(project, rung):
    project.script("np.set_printoptions(suppress=True)\n" + NET + SCRIPTS[rung])
    assert [flow["rung"] for flow in project.migrate("", "callers")["flows"]] == [rung]
    first, values, second, _, again, _ = project.run(pin=False).numbers
    assert first == again != second
    assert values == 4  # two layers with one mask would give two


@pytest.mark.parametrize("rung", ["values", "functional"])
def test_a_draw_without_a_key_raises(project, rung):
    project.script(NET + SCRIPTS[rung] + "net.apply(variables, X)\n")
    assert [flow["rung"] for flow in project.migrate("", "callers")["flows"]] == [rung]
    with pytest.raises((TypeError, ValueError)):
        project.run(pin=False)
