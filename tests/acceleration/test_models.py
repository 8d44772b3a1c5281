"""Models of each library, their state, and what a call compiles."""

import contextlib
import copy
import functools
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

from layerkit import accelerate
from layerkit.acceleration import report
from layerkit.conv3d import sliding_window
from layerkit.relevance import explain
from tests.acceleration.compare import assert_same, replaced
from tests.acceleration.test_meaning import odd_gradient
from tests.support import assert_close, normal

X = normal((2, 6, 6, 2))
LAYERS = ["convolution", "norm statistics", "norm scaling", "max pool"]


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(2, 4, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.factor = 1.0

    def __call__(self, x, *, record=False):
        y = self.dropout(nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2)))
        if record:
            self.features = nnx.Intermediate(y)
        return self.factor * y


def assert_same_state(ours, theirs):
    states = [nnx.state(each, nnx.Not(nnx.RngKey)) for each in (ours, theirs)]
    assert jax.tree.structure(states[0]) == jax.tree.structure(states[1])
    assert_close(*states)


def test_an_nnx_module_shares_its_state_and_its_mode():
    original, twin = Network(), Network()
    model = accelerate(original)
    assert isinstance(model, Network)
    assert replaced(model, X) == LAYERS
    assert_close(model(X), twin(X))
    assert_close(nnx.jit(lambda model: model(X))(model), twin(X))
    assert_same_state(original, twin)
    for each in (original, twin):
        each.eval()
        each.factor = 2.0
        each.conv.kernel[...] *= 3
    assert_close(model(X, record=True), twin(X, record=True))
    assert_same_state(model, twin)
    for other in (nnx.clone(model), copy.deepcopy(model)):
        assert "layerkit_" in jax.jit(lambda model: model(X)).lower(other).as_text()


def train(model, optimizer):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.sin(model(X)).sum())(model)
    optimizer.update(model, gradients)
    return loss, model


STEPS = {
    "the model": lambda m, o: nnx.jit(train)(accelerate(m), o),
    "the step, inside jit": lambda *both: nnx.jit(accelerate(train))(*both),
    "the step, outside jit": lambda *both: accelerate(nnx.jit(train))(*both),
    "a closure": lambda model, optimizer: accelerate(lambda: train(model, optimizer))(),
}


def trained(step):
    model = Network()
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
    loss, returned = step(model, optimizer)
    assert vars(returned) is vars(model)
    return loss, nnx.state((model, optimizer), nnx.Not(nnx.RngKey))


@pytest.fixture(scope="module")
def without_accelerate():
    return trained(nnx.jit(train))


@pytest.mark.parametrize("what", STEPS)
def test_a_training_step_updates_the_model_and_the_optimizer(what, without_accelerate):
    assert_close(trained(STEPS[what]), without_accelerate)


CALLS = 0


def test_a_function_of_a_global_model_keeps_its_writes_to_globals(monkeypatch):
    monkeypatch.setitem(globals(), "MODEL", Network())

    @accelerate
    def function(x):
        global CALLS
        CALLS += 1
        return MODEL(x)  # noqa: F821

    function(X)
    assert CALLS == 1
    assert globals()["MODEL"].norm.mean[...].all()


def test_a_frozen_model_may_belong_to_an_outer_trace():
    model = Network()
    model.eval()
    assert_close(jax.jit(accelerate(model))(X), model(X))
    assert_close(jax.jit(lambda x: accelerate(model.__call__)(x))(X), model(X))


class LinenNetwork(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        y = nn.BatchNorm(not train)(nn.Conv(4, (3, 3), use_bias=False)(x))
        return nn.max_pool(nn.relu(y), (2, 2), (2, 2))


def linen():
    model = LinenNetwork()
    variables = model.init(jax.random.key(0), X, False)
    assert replaced(accelerate(model).apply, variables, X, False) == [LAYERS[0], *LAYERS[2:]]
    return lambda v, x: model.apply(v, x, True, mutable=["batch_stats"]), variables


def equinox():
    layers = eqx.nn.Conv2d(2, 4, 3, padding=1, key=jax.random.key(0)), eqx.nn.GroupNorm(2, 4)
    pool = eqx.nn.MaxPool2d(2, 2)
    return lambda m, x: jax.vmap(lambda x: pool(jax.nn.relu(m[1](m[0](x.T)))))(x), layers


def haiku():
    hk = pytest.importorskip("haiku")

    @hk.transform_with_state
    def network(x):
        y = hk.BatchNorm(True, True, 0.5)(hk.Conv2D(4, 3, with_bias=False)(x), is_training=True)
        return hk.max_pool(jax.nn.relu(y), (1, 2, 2, 1), (1, 2, 2, 1), "VALID")

    params, state = network.init(jax.random.key(0), X)
    return lambda params, x: network.apply(params, state, None, x), params


def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    layers = pytest.importorskip("keras").layers
    stack = [layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    model = pytest.importorskip("keras").Sequential(
        [layers.Input(X.shape[1:]), *stack, layers.MaxPool2D()]
    )
    weights, state = (
        [v.value for v in each]
        for each in (model.trainable_variables, model.non_trainable_variables)
    )
    return lambda weights, x: model.stateless_call(weights, state, x, training=True), weights


@pytest.mark.parametrize("make", [linen, equinox, haiku, keras])
def test_other_libraries(make):
    function, weights = make()
    assert replaced(function, weights, X) == LAYERS
    assert_same(function, weights, X)


def test_an_equinox_module_stays_a_pytree():
    original = eqx.nn.Conv2d(2, 4, 3, key=jax.random.key(0))
    model = eqx.tree_at(lambda m: m.bias, accelerate(original), original.bias + 1)
    assert_close(model(X[0].T), original(X[0].T) + 1)
    gradient = eqx.filter_grad(lambda model: model(X[0].T).sum())
    assert_close(gradient(model), gradient(original))


def test_a_keras_model_is_called_as_it_is():
    os.environ["KERAS_BACKEND"] = "jax"
    norms = [pytest.importorskip("keras").layers.BatchNormalization() for _ in range(2)]
    for _ in range(2):
        assert_close(accelerate(norms[0])(X, training=True), norms[1](X, training=True))
    assert_close(*(norm.get_weights() for norm in norms))


def test_a_bound_linen_module_that_may_change_is_refused():
    model = LinenNetwork()
    variables = jax.eval_shape(lambda: model.init(jax.random.key(0), X, False))
    with pytest.raises(TypeError, match="Accelerate the apply"):
        accelerate(model.bind(variables, mutable=["batch_stats"]))


class InOrder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.Dict({name: nnx.Linear(2, 2, rngs=rngs) for name in ("stem", "head")})

    def __call__(self, x):
        self.seen = nnx.Intermediate(x)
        return functools.reduce(lambda x, layer: layer(x), self.layers.values(), x)


def test_dicts_keep_their_order():
    @accelerate
    def function(scans, **more):
        return {"z": jnp.stack([*scans.values(), *more.values()]), "a": None}

    result = function({"t2": X, "t1": 2 * X}, pet=3 * X, ct=4 * X)
    assert list(result) == ["z", "a"]
    assert_close(result["z"], np.stack([X, 2 * X, 3 * X, 4 * X]))
    model, expected = InOrder(), InOrder()(X)
    assert_close(accelerate(model)(X), expected)
    assert list(model.layers) == ["stem", "head"]
    assert_close(explain(model, X).output, expected)


def test_a_shallow_copy_has_attributes_of_its_own():
    model = accelerate(Network())
    copy.copy(model).factor = 2.0
    assert model.factor == 1.0


def test_numpy_masks_and_shapes_stay_usable():
    function = accelerate(lambda x, mask, shape: x[mask].reshape(shape))
    mask = np.array([True, False])
    assert_close(function(X, mask, np.array([36, 2])), X[0].reshape(36, 2))


def test_gradients_without_jit_and_without_leaks():
    def loss(x):
        return jax.nn.relu(jax.nn.standardize(nn.max_pool(x, (2, 2)), (0, 1, 2)).T).sum()

    with jax.disable_jit():
        assert_close(jax.grad(accelerate(loss))(X), jax.grad(loss)(X))
    with jax.checking_leaks():
        jax.eval_shape(jax.grad(accelerate(loss)), X)


def test_what_is_not_an_array_is_static():
    @accelerate
    def function(x, axis, *, name):
        return {name: x.sum(axis), "rank": x.ndim, "nothing": None}

    result = function(X.astype(">f8"), 1, name="sums")
    assert (result["rank"], result["nothing"]) == (4, None)
    assert_close(result["sums"], X.sum(1))


@contextlib.contextmanager
def no_compilation():
    events = []

    def listen(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in events if "backend_compile" in event]


def test_a_second_call_does_not_compile():
    model, twin = accelerate(Network()), Network()
    weights = {"kernel": jnp.ones((2, 6, 3))}

    @accelerate
    def looped(x):
        step = functools.partial(
            jax.lax.conv, rhs=weights["kernel"], window_strides=(1,), padding="SAME"
        )
        return jax.lax.map(lambda x: jax.nn.relu(step(x)), x).sum()

    def run():
        return model(X), looped(X), jax.grad(looped)(X)

    first, expected = run(), [twin(X), twin(X)]
    weights["kernel"] *= 2
    with no_compilation():
        second = run()
    assert_close([first[0], second[0]], expected)
    assert_close(second[1:], [2 * first[1], 2 * first[2]])


def test_a_changed_number_in_a_custom_derivative_is_seen():
    x, kernel = normal((1, 2, 4), (2, 2, 1))
    loss = accelerate(lambda x, factor: odd_gradient(factor, x, kernel)[0].sum())
    assert_close(jax.grad(loss)(x, 3.0), 3 * jax.grad(loss)(x, 1.0))


def test_explain_and_sliding_window_take_an_accelerated_model():
    original = nnx.Sequential(nnx.Conv(2, 3, (3, 3), rngs=nnx.Rngs(0)), nnx.relu)
    model = accelerate(original)
    ours, expected = (jax.jit(explain)(each, X) for each in (model, original))
    assert [layer.name for layer in ours.layers] == ["layers/0", "activation_0"]
    np.testing.assert_array_equal(ours.relevance, expected.relevance)
    assert_close(sliding_window(model, X, (4, 4)), sliding_window(original, X, (4, 4)))


def test_the_report_prints_as_a_table():
    def function(x):
        with jax.named_scope("stem"):
            y = nnx.max_pool(x, (2, 2))
        return nnx.max_pool(y.astype(int), (2, 2))

    line = function.__code__.co_firstlineno + 3
    assert [row.split() for row in str(report(function, X)).splitlines()] == [
        ["layer", "input", "place", "outcome"],
        ["max", "pool", "float32[2,6,6,2]", "stem", "replaced"],
        f"max pool int32[2,5,5,2] test_models.py:{line} left: its type is int32".split(),
        ["1", "replaced,", "1", "left."],
    ]


@pytest.mark.parametrize("function", [accelerate, report])
def test_only_a_callable_is_taken(function):
    with pytest.raises(TypeError, match="function must be callable, got ndarray"):
        function(X)
