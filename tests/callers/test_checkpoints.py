"""What Linen saved is still of use after `callers` and `finish`."""

import flax
import pytest

RESUMING = """
class State(TrainState):
    epoch: int = 0

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        {body}
        return nn.Dense(1)(nn.Dropout(0.5, deterministic=True)(x))

net = Net()
params = net.init(KEY, X)["params"]
state = State.create(apply_fn=net.apply, params=params, tx=optax.adam(0.1))
if os.path.exists("saved"):
    with open("saved", "rb") as file:
        state = flax.serialization.from_bytes(state, file.read())
grads = jax.grad(lambda params: state.apply_fn({{"params": params}}, X).sum())(state.params)
state = state.apply_gradients(grads=grads, epoch=state.epoch + 10)
with open("saved", "wb") as file:
    file.write(flax.serialization.to_bytes(state))
print(state.step, state.epoch, state.apply_fn({{"params": state.params}}, X))
"""


@pytest.mark.parametrize(
    ("body", "rung"),
    [("x = nn.Dense(4)(x)", "values"), ("for width in (4, 5): x = nn.Dense(width)(x)", "functional")],
)
def test_a_run_that_linen_began_goes_on(project, body, rung):
    project.script(RESUMING.format(body=body.replace(": x", ":\n            x")))
    project.run(pin=False)
    saved = (project.root / "saved").read_bytes()
    expected = [project.run(pin=False) for _ in range(2)]
    (project.root / "saved").write_bytes(saved)
    assert [flow["rung"] for flow in project.migrate("", "callers")["flows"]] == [rung]
    assert not project.migrate("finish")["ties"]
    assert [project.run(pin=False) for _ in range(2)] == expected


MODEL = """
from flax import linen as nn

class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.GRUCell(3)(x, nn.Dense(2)(x))[1]
"""
SAVING = """
from model import Net

variables = Net().init(KEY, X)
with open("linen.msgpack", "wb") as file:
    file.write(flax.serialization.to_bytes(variables))
print(Net().apply(variables, X))
"""
LOADING = """
from flax import nnx
from model import Net

def build(rngs):
    return Net(in_features=3, rngs=rngs)

if __name__ == "__main__":
    model = build(nnx.Rngs(1))
    with open("nnx.msgpack", "rb") as file:
        nnx.update(model, flax.serialization.msgpack_restore(file.read()))
    print(model(X))
"""


def test_checkpoint_and_verify_work_after_finish(project, tmp_path_factory):
    original = tmp_path_factory.mktemp("original")
    (original / "model.py").write_text(MODEL)
    project.write("model.py", MODEL)
    project.script(SAVING)
    expected = project.run(pin=False)
    (project.root / "train.py").unlink()
    assert not project.migrate("", "finish")["ties"]
    assert "linen_" not in project.read("model.py") + project.read("exact_layers.py")

    project.script(LOADING)
    assert (
        project.command("checkpoint", "linen.msgpack", "nnx.msgpack", "--model", "train:build").exit_code == 0
    )
    assert "Dense_0" not in flax.serialization.msgpack_restore((project.root / "nnx.msgpack").read_bytes())
    assert project.run(pin=False) == expected
    verified = project.command("verify", "model.py", "--against", str(original), "--strict", "--mesh", "none")
    assert verified.exit_code == 0, verified.output
