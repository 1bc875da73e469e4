"""Flows that are rewritten: each script is run before and after, and must print the same numbers."""

import pytest

#: Each script, with what its rewrite must contain.
SCRIPTS = {
    "methods and bind": (
        """
        net = NNXToLinen(MLP, 5)
        variables = jax.jit(net.init)(jax.random.PRNGKey(3), X)
        print(net.apply(variables, X), net.hidden)
        print(net.apply(variables, X, method=net.encode), net.apply(variables, x=X, method="encode"))
        print(net.apply(variables, X, method=NNXToLinen.of(MLP).encode))
        bound = net.bind(variables)
        print(bound(X), bound.encode(X))
        """,
        ["net = MLP(5, in_features=X.shape[-1], rngs=nnx.Rngs(3))", "print(net(X), net.encode(X))"],
    ),
    "module constructed again for each apply": (
        """
        def predict(params, x):
            return NNXToLinen(MLP, hidden=2).apply({"params": params}, x)

        print(predict(NNXToLinen.of(MLP)(2).init(KEY, jnp.ones([1, 3]))["params"], X))
        """,
        ["def predict(model, x):", "model = MLP(2, in_features=3, rngs=nnx.Rngs(KEY))"],
    ),
    "module passed to the function that initialises it": (
        """
        def create(model, key, tx):
            return TrainState.create(apply_fn=model.apply, params=model.init(key, X), tx=tx)

        def main(width):
            model = NNXToLinen(MLP, width)
            state = create(model, KEY, optax.sgd(0.1))
            grads = jax.grad(lambda params: state.apply_fn(params, X).sum())(state.params)
            state = state.apply_gradients(grads=grads)
            print(model.apply(state.params, X), state.step - 5)

        main(3)
        """,
        ["make_model = functools.partial(MLP, width)", "nnx.grad(lambda model: model(X).sum())(model)"],
    ),
    "argument changed between construction and init": (
        """
        def main():
            width = 2
            model = NNXToLinen(MLP, width)
            width = 7
            print(model.apply(model.init(KEY, X), X, method="encode").shape, width)

        def grow():
            global size
            size += 1

        main()
        size, sizes = 1, [1]
        by_name = NNXToLinen(MLP, size)
        by_length = NNXToLinen(MLP, len(sizes))
        grow(), sizes.append(1)
        print(by_name.apply(by_name.init(KEY, X), X, method="encode").shape)
        print(by_length.apply(by_length.init(KEY, X), X, method="encode").shape)
        """,
        ["partial(MLP, width)"],
    ),
    "example input with a side effect": (
        """
        batches = iter([X, 2 * X, 3 * X])
        model = NNXToLinen(MLP)
        variables = model.init(KEY, next(batches))
        print(model.apply(variables, next(batches)))
        del variables, batches
        """,
        ["example_x = next(batches)", "del batches"],
    ),
    "step by hand, static module": (
        """
        def loss_fn(params, model, x):
            return jnp.mean((model.apply(params, x) - Y) ** 2)

        @functools.partial(jax.jit, static_argnums=(0, 3))
        def step(model, x, params, rate):
            loss, grads = jax.value_and_grad(loss_fn)(params, model, x)
            assert isinstance(rate, float)
            return jax.tree.map(lambda p, g: p - rate * g, params, grads), loss, optax.tree.norm(grads)

        def main():
            model = NNXToLinen(MLP)
            params = model.init(KEY, X)
            for _ in range(3):
                params, loss, norm = step(model, X, params, 0.1)
                print(loss, norm)

        main()
        """,
        ["def step(model, x, rate):", "nnx.jit_partial(step, model, static_argnums=2, graph=False)"],
    ),
    "epochs in a function, donation, names that clash": (
        """
        def train_step(params, opt_state, optimizer, model, x, *, scale):
            def loss_fn(params):
                return scale * jnp.mean((model.apply(params, x) - Y) ** 2), x.sum()

            grads, total = jax.grad(loss_fn, has_aux=True)(params)
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return optax.apply_updates(params, updates), opt_state

        fast_step = jax.jit(
            train_step, static_argnames=("optimizer", "model", "scale"), donate_argnames=("params", "opt_state")
        )

        def run_epoch(model, optimizer, params, opt_state):
            for x in (X, -X):
                params, opt_state = fast_step(params, opt_state, optimizer, model, x, scale=2)
            return params, opt_state

        def main():
            model = NNXToLinen(MLP)
            optimizer = optax.adamw(0.1, mask=lambda tree: jax.tree.map(lambda p: p.ndim > 1, tree))
            params = model.init(KEY, X)
            opt_state = optimizer.init(params)
            for _ in range(2):
                params, opt_state = run_epoch(model, optimizer, params, opt_state)
                print(model.apply(params, X))

        main()
        """,
        [
            "def run_epoch(jit_train_step):",
            "optimizer.update(model",
            'static_argnames="scale"',
            "donate_argnums=0",
            "tx = optax",
        ],
    ),
    "statistics kept and discarded": (
        """
        def forward(variables, x):
            y, updates = model.apply(variables, x, train=True, mutable=["batch_stats"])
            return y, {**variables, **updates}

        model = NNXToLinen(Normed)
        variables = model.init(KEY, X)
        y, _ = model.apply(variables, 9 + X, train=True, mutable=["batch_stats"])
        print(y, model.apply(variables, 5 * X, train=True, mutable="batch_stats")[0], model.apply(variables, X))
        y, variables = forward(variables, 3 + X)
        print(y, model.apply(variables, X))
        """,
        ["y = nnx.clone(model)(9 + X, train=True)", "y = forward(model, 3 + X)"],
    ),
    "output of init, two constructions through one function": (
        """
        class TrainState(TrainState):
            batch_stats: dict

        def start(module):
            y, variables = module.init_with_output(KEY, 2 * X, train=True)
            print(y)
            stats = variables["batch_stats"]
            return TrainState.create(apply_fn=module.apply, params=variables["params"], batch_stats=stats, tx=optax.sgd(1))

        start(NNXToLinen(Normed))
        state = start(NNXToLinen(Normed))
        print(state.apply_fn({"params": state.params, "batch_stats": state.batch_stats}, X))
        """,
        ["y = nnx.clone(model)(2 * X, train=True)", "= start(Normed)"],
    ),
    "two models": (
        """
        def create():
            teacher, student = NNXToLinen(MLP, 6), NNXToLinen(MLP, 2)
            teacher_params = teacher.init(KEY, X)
            student_state = TrainState.create(apply_fn=student.apply, params=student.init(KEY, X), tx=optax.sgd(0.1))

            @jax.jit
            def step(student_state, teacher_params):
                def loss_fn(params):
                    return jnp.sum((student.apply(params, X) - teacher.apply(teacher_params, X)) ** 2)

                loss, grads = jax.value_and_grad(loss_fn)(student_state.params)
                return student_state.apply_gradients(grads=grads), loss

            for _ in range(3):
                student_state, loss = step(student_state, teacher_params)
                print(loss)

        create()
        """,
        ["optimizer.update(student, grads)"],
    ),
    "step made by a factory, key in the state": (
        """
        class State(TrainState):
            key: jax.Array

        def make_step(model):
            @jax.jit
            def step(state: State, x: jax.Array) -> tuple[State, jax.Array]:
                key, dropout_key = jax.random.split(state.key)
                loss_fn = lambda p: model.apply(p, x, train=True, rngs={"dropout": dropout_key}).sum()
                loss, grads = jax.value_and_grad(loss_fn)(state.params)
                return state.apply_gradients(grads=grads, key=key), loss

            return step

        def main():
            model = NNXToLinen(MLP)
            state = State.create(apply_fn=model.apply, params=model.init(KEY, X), tx=optax.sgd(0.1), key=KEY)
            step = make_step(model)
            while state.step < 3:
                state, loss = step(state, X)
                print(f"{state.step} {loss}")

        main()
        """,
        [
            "def step(model: nnx.Module, optimizer: nnx.Optimizer, x: jax.Array) -> jax.Array:",
            "jit_partial(step",
        ],
    ),
    "gradients returned from one jit to another": (
        """
        @jax.jit
        def gradients(state, x):
            return jax.grad(lambda params: state.apply_fn({"params": params}, x).sum())(state.params)

        @jax.jit
        def update(state, grads):
            return state.apply_gradients(grads=jax.tree.map(jnp.sign, grads))

        model = NNXToLinen(MLP)
        state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, X)["params"], tx=optax.sgd(0.1))
        for _ in range(2):
            grads = gradients(state, X)
            state = update(state, grads)
        print(state.apply_fn({"params": state.params}, X))
        print(sum(jax.tree.leaves(jax.tree.map(jnp.size, state.params))))
        print(jax.grad(lambda x: state.apply_fn({"params": state.params}, x).sum())(X))
        """,
        [
            "@nnx.jit\ndef update(model, optimizer, grads):",
            "jit_gradients(X)",
            "jax.grad(lambda x: model(x).sum())",
        ],
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_script_prints_the_same(project, name):
    script, expected = SCRIPTS[name]
    project.script(script)
    before = project.run()
    result = project.rewrite()

    assert [flow.reasons for flow in result.flows] == [()] * len(result.flows)
    text = project.read()
    for snippet in expected:
        assert snippet in text, text
    assert "NNXToLinen" not in text and "apply" not in text
    assert before and project.run() == pytest.approx(before, rel=1e-4, abs=1e-6), text
    assert not project.rewrite().texts


@pytest.mark.parametrize(
    ("constructor", "mode"),
    [
        ("self.a = self.b = MLP(in_features=3, rngs=rngs)", "graph_updates"),
        ("self.a = MLP(in_features=3, rngs=rngs); self.b = nnx.Sequential(self.a.linear)", "graph_updates"),
        ("self.a = nnx.Sequential(*[nnx.Linear(3, 3, rngs=rngs)] * 2)", "graph_updates"),
        ("self.a = nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.relu); self.sizes = [3]", "graph"),
        ("self.a = nnx.Linear(3, 3, rngs=rngs); self.c = jnp.ones(3)", None),
    ],
)
def test_the_jit_form_suits_the_model(project, constructor, mode):
    project.script(f"""
        from flax import nnx

        class Net(nnx.Module):
            def __init__(self, *, rngs):
                {constructor}

            def __call__(self, x):
                return self.a(x)

        @functools.partial(jax.jit, donate_argnums=0)
        def step(state):
            return state.apply_gradients(grads=jax.grad(lambda p: state.apply_fn(p, X).sum())(state.params))

        model = NNXToLinen(Net)
        state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, X), tx=optax.sgd(0.1))
        for _ in range(2):
            state = step(state)
        print(state.step)
        """)
    (flow,) = project.rewrite().flows
    assert (
        f"donate_argnums=0, {mode}=False" if mode else "@nnx.jit(donate_argnums=(0, 1))"
    ) in project.read()
    assert [note.code for note in flow.notes] == ([] if mode else ["slow-jit"])
    assert project.run() == [2]


def test_tabulate(project):
    project.script("""
        import flax.linen as nn

        model = NNXToLinen(MLP)
        before = model.tabulate(KEY, X, train=False, depth=1)
        variables = model.init(KEY, X)
        after = nn.tabulate(model, KEY)(X)
        print(int("Linear" in before), int("Linear" in after))
        """)
    project.rewrite()
    assert "after = nnx.tabulate(model, X)" in project.read()
    assert project.run() == [1, 1]


def test_wrapped_children_get_their_dry_run(project):
    project.script("""
        import flax.linen as nn
        from flax import nnx
        from nnx_runtime import LinenToNNX

        class Mixed(nnx.Module):
            def __init__(self, *, rngs):
                self.local = LinenToNNX(nn.ConvLocal(1, (2,), kernel_init=nn.initializers.ones), rngs=rngs)

            def __call__(self, x):
                return self.local(x[None])

        model = NNXToLinen(Mixed)
        state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, X), tx=optax.sgd(0.1))
        state = state.apply_gradients(grads=jax.grad(lambda p: model.apply(p, X).sum())(state.params))
        print(model.apply(state.params, X))
        """)
    before = project.run()
    project.rewrite()
    assert "lazy_init(model, X)\noptimizer = " in project.read()
    assert project.run() == pytest.approx(before, rel=1e-4)
