"""`explain` as users call it: its arguments, its names, its errors and JAX's transformations."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import layerkit
from layerkit import relevance as lrp
from layerkit.relevance import Epsilon, Flat, ZPlus, explain
from tests.relevance import oracles
from tests.relevance.oracles import explained, kinds
from tests.support import assert_close, normal

X, W1, B1, W2 = normal((4, 3), (3, 5), (5,), (5, 2))
HIDDEN = np.maximum(X @ W1 + B1, 0)
LOGITS = HIDDEN @ W2


def mlp(x):
    return jax.nn.relu(x @ W1 + B1[None]) @ W2


def expected_from(start):
    return oracles.gamma_rule(X, W1, B1, oracles.epsilon_rule(HIDDEN, W2, 0, start))


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(3, 5, rngs=rngs), nnx.Linear(5, 2, rngs=rngs)])
        self.layers[0].kernel[...], self.layers[0].bias[...] = jnp.array(W1), jnp.array(B1)
        self.layers[1].kernel[...] = jnp.array(W2)
        self.calls = nnx.Variable(jnp.array(0))

    def __call__(self, x):
        self.calls[...] += 1
        return self.layers[1](nnx.relu(self.layers[0](x)))

    def both(self, x):
        return self(x), x


LINEN = nn.Sequential([nn.Dense(5), nn.relu, nn.Dense(2, use_bias=False)])
VARIABLES = {"params": {"layers_0": {"kernel": W1, "bias": B1}, "layers_2": {"kernel": W2}}}


def equinox_network():
    model = eqx.nn.MLP(3, 2, 5, 1, use_final_bias=False, key=jax.random.key(0))
    arrays = [jnp.array(array) for array in (W1.T, B1, W2.T)]
    return eqx.tree_at(
        lambda m: (m.layers[0].weight, m.layers[0].bias, m.layers[1].weight), model, arrays
    )


def with_params(params, x):
    return jax.nn.relu(x @ params["w1"] + B1[None]) @ params["w2"]


def closure_over(model):
    return lambda x: model.both(x)[0]


PATHS = ["layers/0", "layers/1"]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: mlp, ["dense_0", "dense_1"]),
        (lambda: jax.tree_util.Partial(with_params, {"w1": W1, "w2": W2}), ["w1", "w2"]),
        (Network, PATHS),
        (lambda: closure_over(Network()), PATHS),
        (lambda: Network().__call__, PATHS),
        (lambda: functools.partial(nnx.jit(lambda model, x: model(x)), Network()), PATHS),
        (
            lambda: functools.partial(LINEN.apply, VARIABLES),
            ["Sequential/layers_0", "Sequential/layers_2"],
        ),
        (
            lambda: jax.jit(functools.partial(LINEN.apply, VARIABLES)),
            ["Sequential/layers_0", "Sequential/layers_2"],
        ),
        (lambda: jax.vmap(equinox_network()), PATHS),
    ],
)
def test_every_library_gives_the_same_answer(make, names):
    result = explain(make(), X, target=1)
    assert_close(result.output, LOGITS)
    assert_close(result.relevance, expected_from(LOGITS * [0, 1]))
    assert [layer.name for layer in result.layers if layer.kind == "dense"] == names


def test_the_model_is_not_mutated():
    model = Network()
    model.layers[0].parent = model
    for callable_ in (model, closure_over(model), eval("lambda x: model(x)", {"model": model})):
        explain(callable_, X)
    assert model.calls[...] == 0


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({}, LOGITS * (LOGITS.max(1, keepdims=True) == LOGITS)),
        ({"target": -2}, LOGITS * [1, 0]),
        ({"target": [0, 1, 1, 0]}, LOGITS * np.eye(2)[[0, 1, 1, 0]]),
        ({"output_relevance": np.array([1, -1])}, np.tile([1, -1], (4, 1))),
        ({"output_relevance": lambda y: y - y[:, ::-1]}, LOGITS - LOGITS[:, ::-1]),
    ],
)
def test_start(options, start):
    result = explain(mlp, X, **options)
    assert_close(result.start, start)
    assert_close(result.relevance, expected_from(start))


def test_a_target_for_each_sample_serves_all_its_positions():
    result = explain(lambda x: mlp(x).reshape(2, 2, 2), X, target=np.array([1, 0]))
    assert_close(result.start.reshape(4, 2), LOGITS * np.eye(2)[[1, 1, 0, 0]])


@pytest.mark.parametrize(
    "final",
    [
        jax.nn.sigmoid,
        jax.nn.softmax,
        jax.nn.log_softmax,
        lambda z: z - jax.nn.logsumexp(z, 1, keepdims=True),
        lambda z: jnp.exp(z - jax.nn.logsumexp(z, 1, keepdims=True)),
        lambda z: jnp.exp(z) / jnp.exp(z).sum(1)[:, None],
        lambda z: jnp.log(jax.nn.softmax(z)),
        lambda z: jax.nn.softmax(z.T, 0).T,
        lambda z: jax.vmap(jax.nn.softmax)(z),
        lambda z: jax.vmap(jax.nn.log_softmax, 1)(z.T),
        lambda z: jax.lax.map(jax.nn.sigmoid, z),
        lambda z: jax.nn.softmax(z, where=np.ones((4, 2), bool)),
    ],
)
def test_a_final_squashing_is_left_out(final):
    result = explained(lambda x: final(mlp(x)), X)
    assert_close(result.output, jax.jit(final)(LOGITS))
    assert_close(result.start, LOGITS)
    assert_close(result.relevance, expected_from(LOGITS))


def test_a_final_sigmoid_explains_the_logit():
    result = explain(lambda x: jax.nn.sigmoid(x @ jnp.array([-1.0, 1.0])), jnp.array([2.0, 1.0]))
    assert_close(result.relevance, np.array([-2, 1]))


def test_the_default_target_sees_through_a_saturated_sigmoid():
    assert explain(jax.nn.sigmoid, jnp.array([[40.0, 50.0]])).start.tolist() == [[0, 50]]


def test_each_call_of_a_shared_layer_is_its_own():
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, jnp.tanh, layer)
    result = explained(model, X, rules=lrp.epsilon_plus_flat())
    assert [layer.rule for layer in result.layers] == ["Flat", "pass", "Epsilon"]
    kernel = np.asarray(layer.kernel[...])
    hidden = oracles.epsilon_rule(np.tanh(X @ kernel), kernel, 0, result.output)
    assert_close(result.relevance, np.tile(hidden.mean(1, keepdims=True), 3))


def test_first_serves_each_branch_of_a_pytree():
    conv = layerkit.Conv3D(1, 5, 2, padding="VALID", rngs=nnx.Rngs(0))

    def model(x, weight):
        features = conv(x["scan"]).mean((1, 2, 3)) + weight * jnp.tanh(x["table"] @ W1)
        return jnp.where(x["known"], features, 0) @ W2

    x = {"scan": normal((4, 2, 2, 2, 1)), "table": X, "known": np.ones((4, 1), bool)}
    result = explained(model, x, 2.0, rules=lrp.epsilon_plus_flat())
    weighted = [layer.rule for layer in result.layers if layer.kind in ("conv", "dense")]
    assert weighted == ["Flat", "Flat", "Epsilon"]
    chex.assert_trees_all_equal_shapes(result.relevance, x)
    table = (2 * np.tanh(X @ W1) @ W2).sum(1, keepdims=True)
    assert_close(result.relevance["table"], np.tile(table / 3, 3), 1e-4)
    scan = result.output.sum(1, keepdims=True) - table
    assert_close(result.relevance["scan"].reshape(4, 8), np.tile(scan / 8, 8), 1e-4)


def test_by_name_goes_first_and_takes_any_callable():
    def damped(linear, x, kernel, bias, relevance):
        z, transpose = jax.vjp(lambda x: linear(x, kernel), x)
        return x * transpose(relevance / (z + bias + 0.5 * jnp.sign(z + bias)))[0]

    rules = lrp.epsilon_plus_flat(by_name={"*/0": damped, "layers/?": ZPlus()})
    result = explained(Network(), X, rules=rules)
    assert [layer.rule for layer in result.layers] == ["damped", "pass", "ZPlus"]
    hidden = oracles.z_plus_rule(HIDDEN, W2, np.zeros(2), LOGITS)
    assert_close(result.relevance, oracles.epsilon_rule(X, W1, B1, hidden, 0.5))


def test_a_sample_does_not_depend_on_its_batch():
    model = nnx.Sequential(Network(), nnx.LayerNorm(2, rngs=nnx.Rngs(0)))

    def run(x, target):
        return explain(model, x, target=target, rules=lrp.Gamma()).relevance

    targets = jnp.array([0, 1, 1, 0])
    assert_close(jax.jit(jax.vmap(run))(X, targets), jax.jit(run)(X, targets), 1e-4)


def test_jit_traces_once():
    @jax.jit
    @chex.assert_max_traces(1)
    def run(model, x, target):
        return explain(model, x, target=target)

    model = Network()
    for target in (0, 1):
        assert_close(run(model, X, target).relevance, expected_from(LOGITS * np.eye(2)[target]))


@pytest.mark.parametrize(
    "rule", [Epsilon(0.1), lrp.AlphaBeta(stabilizer=0.1), lrp.Gamma(stabilizer=0.1)], ids=repr
)
def test_gradients_match_finite_differences(rule, float64):
    @jax.jit
    def relevance(x, kernel, head):
        def model(x):
            y = nnx.max_pool(jnp.tanh(layerkit.conv3d.conv3d(x, kernel)), (1, 1, 2), (1, 1, 2))
            return jax.lax.scan(
                lambda h, t: (jnp.tanh(h @ head + t), None),
                y[:, 0, 0, 0],
                y[:, 0, 0].swapaxes(0, 1),
            )[0]

        return explain(model, x, target=0, rules=rule).relevance

    arguments = normal((2, 1, 1, 4, 2), (1, 1, 3, 2, 3), (3, 3), dtype=float)
    check_grads(relevance, arguments, 1, eps=1e-7, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit", "Manual"])
def test_a_batch_on_two_devices(axis_type):
    conv = nnx.Conv(1, 3, (2, 2, 2), rngs=nnx.Rngs(0))

    def model(x):
        y = nnx.max_pool(nnx.relu(conv(x)), (2, 2, 2), (2, 2, 2)).max((2, 3))
        steps = jax.lax.scan(lambda h, t: (jnp.tanh(h + t), None), y[:, 0], y.swapaxes(0, 1))
        return mlp(steps[0])

    def run(x):
        return explain(model, x, rules=lrp.epsilon_alpha2_beta1()).relevance

    x = normal((2, 4, 2, 2, 1))
    manual = axis_type == "Manual"
    mesh = jax.make_mesh((2,), ("n",), (jax.sharding.AxisType["Auto" if manual else axis_type],))
    sharded = jax.shard_map(run, mesh=mesh, in_specs=P("n"), out_specs=P("n")) if manual else run
    with jax.set_mesh(mesh):
        result = jax.jit(sharded)(jax.device_put(x, NamedSharding(mesh, P("n"))))
    assert_close(result, jax.jit(run)(x), 1e-4)


def test_an_empty_batch():
    assert explain(mlp, X[:0]).relevance.shape == (0, 3)


def test_nothing_is_absorbed_without_biases():
    rngs, noise = nnx.Rngs(0), nnx.initializers.normal(1.0)
    norm = layerkit.BatchNorm(5, use_running_average=True, bias_init=noise, rngs=rngs)
    model = nnx.Sequential(nnx.Linear(3, 5, bias_init=noise, rngs=rngs), norm, nnx.relu)
    result = explained(model, X, rules=Epsilon(0, bias="ignore"))
    assert kinds(result) == ["dense", "activation"]
    assert_close(result.relevance.sum(1), result.start.sum(1))


def running_product(x):
    return jnp.cumprod(x, 1)


def test_no_rule_names_the_operation_and_the_line():
    line = running_product.__code__.co_firstlineno + 1
    message = rf"(?s)'cumprod'.*test_explain.py:{line}:\s+return jnp.cumprod\(x, 1\).*as_activation"
    with pytest.raises(ValueError, match=message):
        explain(nnx.Sequential(running_product, jax.jit(mlp)), X)


@pytest.mark.parametrize(
    ("make", "symptom"),
    [
        (lambda: nnx.BatchNorm(3, rngs=nnx.Rngs(0)), "batch axis"),
        (lambda: layerkit.BatchNorm(3, rngs=nnx.Rngs(0)), "batch axis"),
        (
            lambda: jax.vmap(lambda x: x * jax.lax.rsqrt(jax.lax.pmean(x**2, "n")), axis_name="n"),
            "batch axis",
        ),
        (lambda: lambda x: x * jax.nn.sigmoid(jax.nn.standardize(x, 0)), "batch axis"),
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "random numbers"),
        (
            lambda: lambda x: x @ (W1 * jax.random.bernoulli(jax.random.key(0), 0.5, (3, 5))),
            "random",
        ),
        (
            lambda: lambda x: jax.lax.map(lambda r: r + jax.random.normal(jax.random.key(0)), x),
            "random",
        ),
    ],
)
def test_training_mode_is_refused(make, symptom):
    with pytest.raises(ValueError, match=rf"(?s)training mode.*{symptom}.*eval\(\).*vmap"):
        explain(make(), X)


def test_a_variance_over_a_named_axis_outside_is_refused():
    def model(x):
        return x * jax.lax.rsqrt(jax.lax.pmean(x**2, "n"))

    with pytest.raises(ValueError, match="training mode"):
        jax.vmap(lambda x: explain(model, x[None]).relevance, axis_name="n")(X)


def scanned_layers(x):
    return jax.lax.scan(lambda x, kernel: (x @ kernel, None), x, jnp.ones((2, 3, 3)))[0]


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (X, {}, TypeError, "model must be callable"),
        (lambda x: (x, x), {}, TypeError, r"lambda x: model\(x\)\[0\]"),
        (lambda x: {"logits": x}, {}, TypeError, r"lambda x: model\(x\)\['logits'\]"),
        (lambda x: x.argmax(1), {}, TypeError, "real scores"),
        (lambda x: x.sum(1), {}, ValueError, r"For samples.*For classes"),
        (lambda x: x.sum(1), {"target": 0}, ValueError, r"shape \(4,\), as long as x's first"),
        (lambda x: x.sum(), {"target": 0}, ValueError, "output is a scalar"),
        (lambda x: (x > 0) @ W1, {}, ValueError, "does not depend on x"),
        (lambda x: jax.nn.log_softmax(x) @ W1, {}, ValueError, "log-softmax that is not the last"),
        (lambda x: x / x[::-1], {}, ValueError, "a division of two tensors"),
        (
            lambda x: jax.lax.while_loop(lambda x: x.sum() > 9, jnp.tanh, x),
            {},
            ValueError,
            r"(?s)a while_loop.*lax.scan or lax.fori_loop",
        ),
        (mlp, {"target": 0, "output_relevance": 1.0}, ValueError, "Pass only one"),
        (mlp, {"target": 2}, ValueError, "target 2 is outside"),
        (mlp, {"target": [0, 1]}, ValueError, r"target has shape \(2,\)"),
        (mlp, {"target": np.eye(2)[[0, 1, 1, 0]]}, TypeError, "argmax"),
        (mlp, {"output_relevance": np.ones(4)}, ValueError, r"output_relevance has shape \(4,\)"),
        (mlp, {"rules": "epsilon"}, TypeError, "rules must be a rule"),
        (mlp, {"rules": lrp.epsilon_plus}, TypeError, r"Call it: epsilon_plus\("),
        (mlp, {"rules": lambda *arrays: arrays[-1]}, ValueError, r"input has shape \(4, 5\)"),
        (
            mlp,
            {"rules": lrp.epsilon_plus(by_name={"conv*": Flat()})},
            ValueError,
            "'dense_0', 'dense_1'",
        ),
        (scanned_layers, {"rules": lrp.epsilon_plus_flat()}, ValueError, "no layer can take"),
    ],
)
def test_bad_arguments(model, options, error, message):
    with pytest.raises(error, match=message):
        explain(model, X, **options)
