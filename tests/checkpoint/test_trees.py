"""The forms that a saved tree takes, and what is refused."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.core import freeze

from nnx_runtime import lazy_init, to_linen_variables
from nnx_runtime.checkpoint import CheckpointError, load_train_state
from tests.checkpoint import models as m


def restored(model, pure):
    state = nnx.state(model)
    nnx.replace_by_pure_dict(state, pure)
    nnx.update(model, state)
    return model


def there_and_back(tmp_path, tree, function=m.Net):
    source = m.save(tmp_path / "linen", tree)
    summary = m.run(source, tmp_path / "nnx", function)
    m.run(tmp_path / "nnx", tmp_path / "back", function, to="linen")
    assert (tmp_path / "back").read_bytes() == source.read_bytes()
    return m.load(tmp_path / "nnx"), summary.notes


def refusal(tmp_path, tree, function=m.Net, **options):
    with pytest.raises(CheckpointError) as caught:
        m.run(m.save(tmp_path / "source", tree), tmp_path / "out", function, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    assert str(caught.value).startswith(str(tmp_path / "source"))
    return str(caught.value)


@pytest.mark.parametrize("wrap", [dict, freeze])
def test_variables_become_the_models_state(tmp_path, wrap):
    variables = m.variables_of(m.LinenNet)
    state, notes = there_and_back(tmp_path, wrap(variables))
    assert set(state) == {"linears", "norm", "head"} and not notes
    m.assert_computes_as(m.LinenNet, variables, restored(m.Net(rngs=nnx.Rngs(0)), state))


def test_bare_params_need_no_other_collection(tmp_path):
    params = m.variables_of(m.LinenNet)["params"]
    state, notes = there_and_back(tmp_path, params)
    m.assert_identical(state["linears"]["1"], params["Dense_1"])
    assert notes == ["the model's batch_stats is not in the checkpoint"]


def test_train_state_becomes_model_and_optimizer(tmp_path):
    state = m.net_state()
    tree, _ = there_and_back(tmp_path, state)
    assert set(tree) == {"model", "optimizer", "ema"}
    model, optimizer = m.net_and_optimizer(nnx.Rngs(0))
    restored(model, tree["model"])
    m.assert_computes_as(m.LinenNet, {"params": state.params, "batch_stats": state.batch_stats}, model)
    adam, expected = restored(optimizer, tree["optimizer"]).opt_state[1][0][0], state.opt_state[1][0][0]
    assert (optimizer.step.get_value(), adam.count.get_value()) == (7, expected.count)
    m.assert_identical(adam.nu["head"]["kernel"].get_value(), expected.nu["out"]["kernel"])
    m.assert_identical(tree["ema"]["head"], state.ema["out"])


def by_rank(params):
    return jax.tree.map(lambda x: "matrix" if x.ndim > 1 else "vector", params)


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.MultiSteps(optax.adamw(optax.linear_schedule(1, 0, 5)), 2),
        optax.inject_hyperparams(optax.adam)(0.1),
        optax.multi_transform({"matrix": optax.adam(0.1), "vector": optax.sgd(0.1, 0.9)}, by_rank),
    ],
    ids=["sgd", "adafactor", "multi-steps", "injected", "multi-transform"],
)
def test_optimizer_state_is_what_nnx_would_save(tmp_path, tx):
    tree, _ = there_and_back(tmp_path, m.net_state(tx))
    optimizer = nnx.eval_shape(lambda: nnx.Optimizer(m.Net(rngs=nnx.Rngs(0)), tx, wrt=nnx.Param))

    def shapes(pure):
        flat = jax.tree_util.tree_flatten_with_path(pure)[0]
        return {jax.tree_util.keystr(path, simple=True, separator="/"): np.shape(x) for path, x in flat}

    assert shapes(tree["optimizer"]) == shapes(nnx.to_pure_dict(nnx.state(optimizer)))


def test_train_state_whose_params_are_variables_inside_a_larger_tree(tmp_path):
    variables = m.variables_of(m.LinenNet)
    opt_state = m.filled(jax.eval_shape(optax.adam(0.1).init, {"params": variables["params"]}))
    state = {"step": 3, "params": variables, "opt_state": opt_state, "scale": None}
    tree, notes = there_and_back(tmp_path, {"state": state, "run": "a", "key": np.zeros(2, np.uint32)})
    assert set(tree["state"]) == {"model", "optimizer", "scale"}
    m.assert_identical(
        tree["state"]["optimizer"]["opt_state"]["0"]["mu"]["head"], opt_state[0].mu["params"]["out"]
    )
    assert notes == ["kept as they are: run, key"]


def test_tied_scanned_and_boxed_weights(tmp_path):
    variables = m.variables_of(m.LinenStack)
    assert isinstance(variables["params"]["layers"]["Dense_0"]["kernel"], nn.Partitioned)
    state, notes = there_and_back(tmp_path, variables, m.Stack)
    assert set(state) == {"decoder", "layers"}
    assert notes == ["no weights, as for a layer that never ran: params/unused"]
    model = restored(m.Stack(rngs=nnx.Rngs(0)), state)
    m.assert_computes_as(m.LinenStack, nn.unbox(variables), model)
    with pytest.raises(LookupError, match="drop_weights"):
        model.unused(m.X)
    (tmp_path / "linen_layout.nnx.json").unlink()
    m.run(tmp_path / "nnx", tmp_path / "unrecorded", m.Stack, to="linen")
    m.assert_identical(serialization.from_state_dict(variables, m.load(tmp_path / "unrecorded")), variables)


@pytest.mark.parametrize("name, layer", [("out", "model.head"), ("Dense_1", "model.linears.1")])
def test_a_layer_that_would_stay_random_is_refused(tmp_path, name, layer):
    variables = m.variables_of(m.LinenNet)
    del variables["params"][name]
    with pytest.raises(CheckpointError, match=f"no weights for {layer}, which"):
        m.run(m.save(tmp_path / "linen", variables), tmp_path / "nnx")
    assert not (tmp_path / "nnx").exists()


def initialized_outer(rngs):
    model = m.Outer(rngs=rngs)
    lazy_init(model, m.X)
    return model


@pytest.mark.parametrize("function", [m.Outer, initialized_outer])
def test_wrapped_children_with_and_without_lazy_init(tmp_path, function):
    variables = m.variables_of(m.LinenOuter)
    state = {**variables, "ema": m.filled(variables["params"], 1), "step": 1}
    tree, _ = there_and_back(tmp_path, state, function)
    model = restored(nnx.eval_shape(lambda: initialized_outer(nnx.Rngs(0))), tree["model"])
    m.assert_identical(to_linen_variables(model), variables)
    m.assert_identical(tree["ema"]["body"]["linen_variables"], {"params": state["ema"]["LinenCounted_0"]})
    (tmp_path / "linen_layout.nnx.json").unlink()
    m.run(tmp_path / "nnx", tmp_path / "unrecorded", function, to="linen")
    m.assert_identical(m.load(tmp_path / "unrecorded"), state)


def test_a_model_that_is_one_wrapper(tmp_path):
    def wrapper():
        return m.LinenToNNX(m.LinenNet())

    variables = m.variables_of(m.LinenNet)
    state, _ = there_and_back(tmp_path, variables, wrapper)
    m.assert_identical(state, {"linen_variables": variables})


def test_a_wrapped_variable_called_value(tmp_path):
    class Holder(nnx.Module):
        def __init__(self):
            self.mu = m.LinenToNNX(nn.Dense(1))

    layer = {"value": np.zeros(1), "kernel": np.ones(1)}
    state, _ = there_and_back(tmp_path, {"mu": {"inner": layer, "boxed": {"value": np.ones(2)}}}, Holder)
    m.assert_identical(state["mu"]["linen_variables"]["params"], {"inner": layer, "boxed": np.ones(2)})


def test_names_that_look_like_structure(tmp_path):
    class Odd(nnx.Module):
        def __init__(self, rngs):
            self.step = nnx.Param(np.zeros(2))
            self.value = nnx.Linear(1, 1, rngs=rngs)
            self.inner = nnx.Dict(value=nnx.Linear(1, 2, rngs=rngs))
            self.table = nnx.Param({"a": np.zeros(1), "value": np.zeros(3)})

    params = m.filled(to_linen_variables(nnx.eval_shape(lambda: Odd(nnx.Rngs(0))))["params"])
    tree, _ = there_and_back(tmp_path, {"step": 4, "params": params}, Odd)
    params["inner"] = {"value": params.pop("inner_value")}
    m.assert_identical(tree, {"step": 4, "model": params})


@pytest.mark.parametrize("index", [int, str])
def test_a_state_saved_by_nnx_loses_its_keys(tmp_path, index):
    state = m.filled(nnx.to_pure_dict(nnx.state(m.Net(rngs=nnx.Rngs(0)), m.WEIGHTS)))
    state["dropout"] = {"rngs": {"count": np.uint32(1), "key": np.zeros(2, np.uint32)}}
    state["linears"] = {index(i): layer for i, layer in state["linears"].items()}
    (tmp_path / "nnx").write_bytes(serialization.msgpack_serialize(state))
    summary = m.run(tmp_path / "nnx", tmp_path / "linen", to="linen")
    del state["dropout"]
    expected = to_linen_variables(restored(m.Net(rngs=nnx.Rngs(0)), state))
    m.assert_identical(m.load(tmp_path / "linen"), expected)
    assert "left out 2 arrays" in summary.notes[0]


def test_a_record_of_another_tree_is_ignored(tmp_path):
    variables = m.variables_of(m.LinenNet)
    m.run(m.save(tmp_path / "bare", variables["params"]), tmp_path / "nnx")
    m.run(m.save(tmp_path / "full", variables), tmp_path / "other")
    (tmp_path / "other").replace(tmp_path / "nnx")
    summary = m.run(tmp_path / "nnx", tmp_path / "back", to="linen")
    m.assert_identical(m.load(tmp_path / "back"), variables)
    assert "was ignored" in summary.notes[0]


def test_every_mismatch_is_listed_with_the_nearest_name(tmp_path):
    variables = m.variables_of(m.LinenNet)
    params = variables["params"]
    params["output"] = params.pop("out")
    params["Dense_0"]["kernel"] = np.zeros((4, 3))
    del variables["batch_stats"]["BatchNorm_0"]["var"]
    message = refusal(tmp_path, variables)
    assert "missing batch_stats/BatchNorm_0/var" in message
    assert "missing params/out/bias (nearest: params/output/bias)" in message
    assert "unexpected params/output/kernel (nearest: params/out/kernel)" in message
    assert "params/Dense_0/kernel has shape (4, 3), expected (3, 4)" in message


def test_copies_and_moments_are_checked_too(tmp_path):
    state = serialization.to_state_dict(m.net_state(optax.adam(0.1)))
    del state["ema"]["out"], state["opt_state"]["0"]["mu"]["Dense_0"]["bias"]
    state["opt_state"]["0"]["nu"]["out"]["kernel"] = np.zeros((2, 5))
    message = refusal(tmp_path, state)
    assert "missing ema/out/kernel" in message and "missing opt_state/0/mu/Dense_0/bias" in message
    assert "opt_state/0/nu/out/kernel has shape (2, 5), expected (5, 2)" in message


def test_another_optimizer_is_refused_if_the_function_gives_one(tmp_path):
    message = refusal(tmp_path, m.net_state(optax.adam(0.1)), m.net_and_optimizer)
    assert "does not fit the optimizer" in message and "unexpected optimizer/opt_state/0/count" in message


def test_a_missing_collection_needs_consent(tmp_path):
    params = {"params": m.variables_of(m.LinenNet)["params"]}
    assert "--without batch_stats" in refusal(tmp_path, params)
    m.run(tmp_path / "source", tmp_path / "out", without=("batch_stats",))
    assert set(m.load(tmp_path / "out")["norm"]) == {"scale", "bias"}


def test_a_collection_that_the_model_lacks_is_refused(tmp_path):
    variables = m.variables_of(m.LinenStack) | {"batch_stats": {"norm": {"mean": np.zeros(1)}}}
    assert "unexpected batch_stats/norm/mean" in refusal(tmp_path, variables, m.Stack)


@pytest.mark.parametrize("to", ["nnx", "linen"])
def test_another_models_weights_are_refused(tmp_path, to):
    message = refusal(tmp_path, {f"layer{i}": np.zeros(1) for i in range(30)}, to=to)
    assert "unexpected layer0" in message and "missing " in message and "... and 5 more" in message


@pytest.mark.parametrize("under_params", [True, False])
def test_a_larger_models_weights_are_refused(tmp_path, under_params):
    params = m.variables_of(m.LinenNet)["params"]
    larger = {"params": {"body": params}} if under_params else {"body": params, "top": params["out"]}
    unexpected = "params/body/out/kernel" if under_params else "top/kernel"
    assert f"unexpected {unexpected}" in refusal(tmp_path, larger, without=("batch_stats",))


def test_the_wrong_direction_is_named(tmp_path):
    assert "in the linen layout already" in refusal(tmp_path, m.variables_of(m.LinenNet), to="linen")


@pytest.mark.parametrize("form", [lambda state: state, serialization.to_state_dict])
def test_load_train_state(form):
    state = m.net_state()
    model, optimizer = m.net_and_optimizer(nnx.Rngs(0))
    load_train_state(model, optimizer, form(state))
    m.assert_identical(to_linen_variables(model), {"params": state.params, "batch_stats": state.batch_stats})
    mu = optimizer.opt_state[1][0][0].mu
    m.assert_identical(mu["linears"][1]["kernel"][...], state.opt_state[1][0][0].mu["Dense_1"]["kernel"])
    assert optimizer.step[...] == 7


def test_load_train_state_changes_nothing_on_a_mismatch():
    model, optimizer = m.net_and_optimizer(nnx.Rngs(0))
    with pytest.raises(CheckpointError, match="does not fit the optimizer"):
        load_train_state(model, optimizer, m.net_state(optax.adam(0.1)))
    assert not model.head.kernel[...].any()


@pytest.mark.parametrize("linen_class, cls", [(m.LinenOuter, m.Outer), (m.LinenStack, m.Stack)])
def test_load_train_state_follows_wrapped_and_unused_layers(linen_class, cls):
    variables, tx = nn.unbox(m.variables_of(linen_class)), optax.trace(0.5)
    trace = m.filled(variables["params"], 1)
    model = cls(rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    load_train_state(model, optimizer, {**variables, "opt_state": optax.TraceState(trace), "step": 1})
    optimizer.update(model, jax.tree.map(np.zeros_like, nnx.state(model, nnx.Param)))
    expected = jax.tree.map(lambda weight, moment: weight + 0.5 * moment, variables["params"], trace)
    m.assert_identical(nn.unbox(to_linen_variables(model))["params"], expected)
