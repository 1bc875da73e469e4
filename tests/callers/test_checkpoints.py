"""A rewritten script resumes from what its Linen version saved, and from what it saves itself."""

import ast
import shutil

import pytest

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

TRAINING = """
import pathlib
import orbax.checkpoint as ocp
from flax.training import checkpoints

class State(TrainState):
    batch_stats: dict

def train_step(state):
    def loss_fn(params):
        variables = {{"params": params, "batch_stats": state.batch_stats}}
        y, updates = state.apply_fn(variables, X, train=True, mutable=["batch_stats"])
        return jnp.mean((y - Y) ** 2), updates

    grads, updates = jax.grad(loss_fn, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads).replace(batch_stats=updates["batch_stats"])

path = pathlib.Path("saved", "run").resolve()
model = NNXToLinen(Normed)
variables = model.init(KEY, X)
state = State.create(
    apply_fn=model.apply, params=variables["params"], batch_stats=variables["batch_stats"], tx=optax.adam(0.1)
)
{restore}
state = train_step(state)
print(state.step, model.apply({{"params": state.params, "batch_stats": state.batch_stats}}, X))
{save}
"""
WAYS = {
    "bytes": (
        "if path.exists():\n    state = serialization.from_bytes(state, path.read_bytes())",
        "path.write_bytes(serialization.to_bytes(state))",
    ),
    "bytes of the parameters": (
        "if path.exists():\n    state = state.replace(params=serialization.from_bytes(state.params, path.read_bytes()))",
        "path.write_bytes(serialization.to_bytes(state.params))",
    ),
    "checkpoints module": (
        "state = checkpoints.restore_checkpoint(path, target=state)",
        "checkpoints.save_checkpoint(path, state, int(state.step))",
    ),
    "orbax checkpointer": (
        "saver = ocp.PyTreeCheckpointer()\nif path.exists():\n    state = saver.restore(path, item=state)",
        "saver.save(path, state, force=True)",
    ),
    "orbax manager": (
        "manager = ocp.CheckpointManager(path)\nif manager.latest_step():\n"
        "    state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(state))",
        "manager.save(int(state.step), args=ocp.args.StandardSave(state))\nmanager.close()",
    ),
}


def start(project, way):
    restore, save = WAYS[way]
    project.script(TRAINING.format(restore=restore, save=save))
    (project.root / "saved").mkdir()


@pytest.mark.parametrize("way", WAYS)
def test_training_continues_across_the_rewrite(project, way):
    start(project, way)
    first = project.run()
    shutil.copytree(project.root / "saved", project.root / "after_first")
    expected = [project.run(), project.run()]
    assert first != expected[0] != expected[1]
    shutil.rmtree(project.root / "saved")
    (project.root / "after_first").rename(project.root / "saved")

    (flow,) = project.rewrite().flows
    assert not flow.reasons and [note.code for note in flow.notes] == ["checkpoint-layout"]
    assert project.run() == pytest.approx(expected[0], rel=1e-4, abs=1e-5)

    # What was saved just now has NNX's layout, so the way back to Linen's is no longer needed.
    result = project.command("finish", ".")
    assert "nnx-codemod checkpoint" in result.stderr and "Nothing ties" in result.stdout
    assert not any(isinstance(node, ast.Try) for node in ast.walk(ast.parse(project.read())))
    assert project.run() == pytest.approx(expected[1], rel=1e-4, abs=1e-5)


def test_converted_checkpoint_loads_after_finish(project):
    start(project, "orbax manager")
    project.run()
    shutil.copytree(project.root / "saved" / "run", project.root / "linen")
    expected = project.run()
    shutil.rmtree(project.root / "saved" / "run")
    project.rewrite()
    project.write(
        "build.py", "import models\n\ndef model(rngs):\n    return models.Normed(in_features=3, rngs=rngs)\n"
    )

    result = project.command("checkpoint", "linen", "saved/run", "--model", "build:model")
    assert result.exit_code == 0, result.output
    assert "Nothing ties" in project.command("finish", ".").stdout
    assert project.run() == pytest.approx(expected, rel=1e-4, abs=1e-5)


def test_whole_variables_as_the_parameters_of_a_state(project):
    project.script("""
        import pathlib

        path = pathlib.Path("state.msgpack")
        model = NNXToLinen(MLP)
        state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, X), tx=optax.adam(0.1))
        if path.exists():
            state = serialization.from_bytes(state, path.read_bytes())
        print(model.apply(state.params, X))
        state = state.apply_gradients(grads=jax.grad(lambda p: model.apply(p, X).sum())(state.params))
        if not path.exists():
            path.write_bytes(serialization.to_bytes(state))
        """)
    first, resumed = project.run(), project.run()
    assert project.rewrite().texts
    assert first != resumed and project.run() == pytest.approx(resumed, rel=1e-4)


def test_finish_keeps_the_way_back_while_an_adapter_may_still_save(project):
    start(project, "bytes")
    project.rewrite()
    project.script("OLD = NNXToLinen.of(MLP)\n", name="old.py")
    before = project.read(), project.read("models.py")
    project.command("finish", ".")
    assert (project.read(), project.read("models.py")) == before
