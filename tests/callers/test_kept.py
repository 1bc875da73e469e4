"""Flows that stay on the adapter, untouched, with the use that blocked them marked `# here`."""

import textwrap

import pytest

START = """\
model = NNXToLinen(MLP)
params = model.init(KEY, X)
"""
STATE = START + """\
state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.sgd(0.1))

def gradients(params):
    return jax.grad(lambda p: model.apply(p, X).sum())(params)

def step(state):
    return state.apply_gradients(grads=gradients(state.params))

"""
NORMED = """\
model = NNXToLinen(Normed)
variables = model.init(KEY, X)
"""

CASES = {
    "several-weight-sets": [
        (STATE, "state = step(state)\nmodel.apply(params, X)  # here"),
        (STATE, "step(state)\nmodel.apply(state.params, X)  # here"),
        (STATE, "if Y[0]:\n    step(state)\nmodel.apply(state.params, X)  # here"),
        (STATE, "for i in X:\n    model.apply(params, X)  # here\n    state = step(state)"),
        (
            STATE,
            "for i in X:\n    state = step(state)\n    if i[0]:\n        params = state.params\nmodel.apply(params, X)  # here",
        ),
        (
            STATE,
            "for i in X:\n    new = step(state)\n    if i[0]:\n        break\n    state = new\nprint(state.step)  # here",
        ),
        (
            STATE,
            "best = None\nfor i in X:\n    if i[0]:\n        best = state.params\nmodel.apply(best, X)  # here",
        ),
        (
            STATE,
            "try:\n    new = step(state)\n    assert Y[0]\n    state = new\nexcept AssertionError:\n    print(state.step)  # here",
        ),
        (STATE, "state = state.replace(params=model.init(KEY, Y))  # here"),
        (START, "slow = jax.tree.map(lambda p: p / 2, params)\nmodel.apply(slow, X)  # here"),
        (START, "slow = optax.incremental_update(params, params, 0.1)  # here"),
        (
            START,
            "def loss(p):\n    y = model.apply(params, X)  # here\n    return (model.apply(p, X) - y).sum()\njax.grad(loss)(params)",
        ),
        (
            START,
            "def loss(p, q):\n    y = model.apply(q, X)  # here\n    return (model.apply(p, X) - y).sum()\njax.grad(loss)(params, params)",
        ),
        (START, "tx = optax.sgd(0.1)\na = tx.init(params)\nb = tx.init(params)  # here"),
        (
            NORMED,
            "y, new = model.apply(variables, X, True, mutable='batch_stats', rngs=KEY)\nmodel.apply(variables, X)  # here",
        ),
        (
            NORMED,
            "y, new = model.apply({'params': variables['params']}, X, True, mutable='batch_stats')  # here",
        ),
    ],
    "weights-by-name": [
        (START, "print(params['params']['Dense_0'])  # here"),
        (START, "for name in params['params']:  # here\n    print(name)"),
        (START, "jax.tree.map_with_path(lambda path, p: p, params)  # here"),
        (START, "s = optax.adamw(0.1, mask=lambda p: {'params': True}).init(params)  # here"),
        (START, "s = optax.add_decayed_weights(0.1, {'params': True}).init(params)  # here"),
        (
            START,
            "def make():\n    return optax.chain(optax.multi_transform({}, {}))  # here\ns = make().init(params)",
        ),
    ],
    "raw-transform": [
        (START, "jax.lax.scan(lambda p, x: (p, x), params, X)  # here"),
        (START, "jax.vmap(model.apply, in_axes=(None, 0))(params, X)  # here"),
        (START, "jax.vmap(lambda x: model.apply(params, x))(X)  # here"),
        (START, "@functools.partial(jax.pmap, axis_name='d')\ndef f(p):\n    return p\nf(params)  # here"),
        (START, "f = jax.jit(lambda p: model.apply(p, X), in_shardings=None)  # here\nf(params)"),
        (START, "@jax.jit\ndef f(key):\n    return model.apply(params, X, True, rngs=key)  # here\nf(KEY)"),
        (
            START,
            "def f(p, x):\n    return model.apply(p, x).sum()\njax.grad(f, argnums=(0, 1))(params, X)  # here",
        ),
    ],
    "flow-escapes": [
        (STATE, "policy = functools.partial(state.apply_fn, state.params)  # here"),
        (STATE, "history = []\nhistory.append(state)  # here"),
        (STATE, "np.state = state  # here"),
        (STATE, "state = step(state)\nCALLBACKS = [step]  # here"),
        (STATE, "state = step(state)\ndef resume(other):\n    return step(other)  # here"),
        (STATE, "state = step(state)\nclass Logger:\n    def log(self):\n        print(state.step)  # here"),
        (START, "print(jax.tree.leaves(params)[0])  # here"),
        (START, "later = (model.apply(params, x) for x in X)  # here"),
        (START, "del params['params']  # here"),
        (START, "def f(*trees):\n    return trees\nf(params)  # here"),
        ("", "def build():\n    return NNXToLinen(MLP).init(KEY, X)  # here"),
        (
            "",
            "def build():\n    global params\n    params = NNXToLinen(MLP).init(KEY, X)  # here\nparams = None",
        ),
    ],
    "class-as-value": [
        ("", "MODELS = {'mlp': NNXToLinen.of(MLP)}  # here"),
    ],
    "repeated-key": [
        (START, "for x in X:\n    model.apply(params, x, True, rngs={'dropout': KEY})  # here"),
        (
            START,
            "def f(p):\n    return model.apply(p, X, True, rngs=jax.random.key(1))  # here\nf(params)\nf(params)",
        ),
        (
            START,
            "for i in range(2):\n    key = jax.random.fold_in(KEY, i)\n    for x in X:\n        model.apply(params, x, rngs=key)  # here",
        ),
    ],
    "several-configurations": [
        (START, "NNXToLinen(MLP, rate=0.5).apply(params, X)  # here"),
        ("", "m = NNXToLinen(MLP)\nif Y[0]:\n    m = NNXToLinen(Normed)\nv = m.init(KEY, X)  # here"),
        (
            "",
            "params = NNXToLinen(MLP, np.n).init(KEY, X)\nnp.n = 2\nNNXToLinen(MLP, np.n).apply(params, X)  # here",
        ),
    ],
    "other-collections": [
        (START, "y, new = model.apply(params, X, mutable=['intermediates'])  # here"),
        (START, "y, new = model.apply(params, X, mutable=True)  # here"),
        (START, "model.apply(params, X, capture_intermediates=True)  # here"),
        (
            "",
            "class Sows(MLP):\n    def f(self):\n        self.sow('a', 'b', 1)  # here\nv = NNXToLinen(Sows).init(KEY, X)",
        ),
        ("", "class Flag(MLP):\n    linen_flags = {}  # here\nv = NNXToLinen(Flag).init(KEY, X)"),
    ],
    "custom-train-state": [
        (
            START,
            "class S(TrainState):\n    epoch: int\ns = S.create(apply_fn=None, params=params, tx=optax.sgd(1), epoch=0)\nprint(s.epoch)  # here",
        ),
        (
            START,
            "class S(TrainState):\n    def f(self):  # here\n        pass\ns = S.create(apply_fn=None, params=params, tx=optax.sgd(1))",
        ),
    ],
    "unknown-optimizer": [
        (
            "",
            "def train(tx):\n    p = NNXToLinen(MLP).init(KEY, X)\n    s = TrainState.create(apply_fn=None, params=p, tx=tx)  # here",
        ),
        (
            STATE.replace("state = T", "# "),
            "s = optax.sgd(1).init(params)\nu, s = optax.sgd(2).update(gradients(params), s)  # here",
        ),
    ],
    "no-init": [
        ("", "NNXToLinen(MLP).apply(np.load('weights'), X)  # here"),
        ("", "model = NNXToLinen(MLP)  # here"),
    ],
    "constructor-arguments": [
        ("", "v = NNXToLinen(MLP, name='mlp').init(KEY, X)  # here"),
        ("", "import flax.linen as nn\nv = NNXToLinen(MLP, nn.Dense(3)).init(KEY, X)  # here"),
        ("", "v = NNXToLinen(MLP).init(KEY, X, method='encode')  # here"),
        ("", "v = NNXToLinen(MLP).init(KEY, *[X])  # here"),
        ("from flax import nnx\nclass Own(nnx.Linear): ...\n", "v = NNXToLinen(Own, 2).init(KEY, X)  # here"),
    ],
    "unsupported-form": [
        (STATE, "if Y[0]: state = step(state)  # here"),
        (STATE, "y, state = model.apply(state.params, X), step(state)  # here"),
        (START, "model.apply(params, X, **{})  # here"),
        (START, "model.apply(params, X, method=lambda m, x: x)  # here"),
        (NORMED, "both = model.apply(variables, X, True, mutable='batch_stats')  # here"),
    ],
    "checkpoint-shared": [
        (START, "data = serialization.to_bytes(params)\nprint(serialization.msgpack_restore(data))  # here"),
    ],
}


@pytest.mark.parametrize(
    ("code", "script"),
    [
        pytest.param(code, start + rest + "\n", id=f"{code}-{number}")
        for code, cases in CASES.items()
        for number, (start, rest) in enumerate(cases)
    ],
)
def test_flow_stays_whole_and_names_the_use(project, code, script):
    project.script(script)
    lines = project.read().split("\n")
    result = project.rewrite()

    assert not result.texts
    assert result.flows and all(flow.reasons for flow in result.flows)
    reasons = [reason for flow in result.flows for reason in flow.reasons]
    assert any(
        reason.code == code and lines[reason.line - 1].endswith("# here") for reason in reasons
    ), reasons


def test_the_common_start_of_these_scripts_blocks_nothing(project):
    project.script(STATE + "for _ in X:\n    state = step(state)\n" + NORMED.replace("model", "normed"))
    assert [flow.outcome for flow in project.rewrite().flows] == ["rewritten", "rewritten"]


def test_function_shared_with_a_kept_flow_keeps_both(project):
    project.script(textwrap.dedent("""
        def size(params):
            return sum(p.size for p in jax.tree.leaves(params))

        first, second = NNXToLinen(MLP).init(KEY, X), NNXToLinen(Normed).init(KEY, X)
        print(size(first["params"]), size(second["params"]), second["params"]["Dense_0"])
        """))
    result = project.rewrite()
    assert not result.texts
    assert [flow.reasons[0].code for flow in result.flows] == ["flow-escapes", "weights-by-name"]


def test_a_kept_flow_does_not_hold_back_another(project):
    project.script(START + "print(params['params']['Dense_0'])\n" + NORMED.replace("model", "normed"))
    assert [flow.outcome for flow in project.rewrite().flows] == ["kept", "rewritten"]
    assert START in project.read() and "normed = Normed(" in project.read()


@pytest.mark.parametrize("user", ["from train import params as p", "import train\nprint(train.params)"])
def test_weights_that_another_file_imports(project, user):
    project.script(START)
    project.write("report.py", user + "\n")
    (flow,) = project.rewrite().flows
    assert [(reason.code, reason.path.name) for reason in flow.reasons] == [("flow-escapes", "report.py")]
