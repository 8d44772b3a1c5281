"""Each library's recurrent layers run on the kernels, with that library's meaning."""

import os

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from layerkit import accelerate
from tests.acceleration.compare import assert_same, count, lowered, replaced
from tests.support import assert_close, normal

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")

H, KEY = 5, jax.random.key(0)
X, STATE = normal((3, 7, 4), (3, H))
LENGTHS = np.array([7, 2, 5])
MASK = normal((3, 7), seed=1) > -0.5


@pytest.fixture(autouse=True)
def _as_the_libraries_need():
    with jax.numpy_rank_promotion("allow"):
        yield


def assert_replaced(function, weights, kinds, loops=0):
    """Random weights, so that no bias is zero and no two gates are alike."""
    leaves, tree = jax.tree.flatten(weights)
    weights = tree.unflatten(normal(leaf.shape, seed=i) / 2 for i, leaf in enumerate(leaves))
    assert replaced(function, weights, X) == kinds
    assert count("while", lowered(accelerate(function), weights, X)) == loops
    assert_same(function, weights, X)


LAST = {"seq_lengths": LENGTHS, "return_carry": True}
FLAX = [
    ("LSTMCell", "LSTM", {}),
    ("OptimizedLSTMCell", "LSTM", LAST),
    ("GRUCell", "GRU", LAST | {"reverse": True, "keep_order": True}),
    ("SimpleCell", "RNN", {"initial_carry": STATE}),
]


@pytest.mark.parametrize(("cell", "kind", "options"), FLAX)
def test_linen(cell, kind, options):
    layer = nn.RNN(getattr(nn, cell)(H))
    weights = jax.eval_shape(layer.init, KEY, X)
    assert_replaced(lambda weights, x: layer.apply(weights, x, **options), weights, [kind])


@pytest.mark.parametrize(("cell", "kind", "options"), FLAX)
def test_nnx(cell, kind, options):
    layer = nnx.RNN(getattr(nnx, cell)(4, H, rngs=nnx.Rngs(0)))
    structure, weights, rest = nnx.split(layer, nnx.Param, ...)

    def function(weights, x):
        return nnx.merge(structure, weights, rest, copy=True)(x, **options)

    assert_replaced(function, weights, [kind])


def test_an_accelerated_nnx_module_of_two_directions():
    rngs = nnx.Rngs(0)
    model = nnx.Bidirectional(*(nnx.RNN(nnx.GRUCell(4, H, rngs=rngs)) for _ in range(2)))
    assert replaced(model, X) == ["GRU", "GRU"]
    assert_close(accelerate(model)(X, seq_lengths=LENGTHS), model(X, seq_lengths=LENGTHS))


SEQUENCES = {"return_sequences": True, "return_state": True}
KERAS = {
    "LSTM": (lambda k: k.LSTM(H), {}, ["LSTM"]),
    "LSTM, masked": (lambda k: k.LSTM(H, **SEQUENCES), {"mask": MASK}, ["LSTM"]),
    "LSTM, dropout": (lambda k: k.LSTM(H, dropout=0.5, seed=1), {"training": True}, ["LSTM"]),
    "GRU": (lambda k: k.GRU(H, go_backwards=True, **SEQUENCES), {"initial_state": STATE}, ["GRU"]),
    "GRU, reset first": (lambda k: k.GRU(H, reset_after=False), {"mask": MASK}, ["GRU"]),
    "SimpleRNN": (lambda k: k.SimpleRNN(H, "relu", **SEQUENCES), {"mask": MASK}, ["RNN"]),
    "Bidirectional": (
        lambda k: k.Bidirectional(k.LSTM(H, return_sequences=True)),
        {"mask": MASK},
        ["LSTM", "LSTM"],
    ),
    "stacked": (lambda k: k.RNN([k.GRUCell(H), k.LSTMCell(3)]), {}, ["GRU", "LSTM"]),
}


@pytest.mark.parametrize("name", KERAS)
def test_keras(name):
    make, options, kinds = KERAS[name]
    layer = make(keras.layers)
    layer.build(X.shape)
    others = [variable.value for variable in layer.non_trainable_variables]

    def function(weights, x):
        return layer.stateless_call(weights, others, x, **options)[0]

    weights = [variable.value for variable in layer.trainable_variables]
    # Each draw of random numbers is a loop too.
    assert_replaced(
        function,
        weights,
        kinds,
        count("while", lowered(function, weights, X)) - len(kinds) + (name == "stacked"),
    )


def test_keras_fits_a_masked_stateful_model_as_before():
    def make():
        keras.utils.set_random_seed(0)
        layers = keras.layers
        recurrent = layers.GRU(H, dropout=0.2, stateful=True)
        return keras.Sequential(
            [keras.Input((7,), 3, "int32"), layers.Embedding(6, 4, mask_zero=True), recurrent]
        )

    tokens = np.where(MASK, np.arange(21).reshape(3, 7) % 5 + 1, 0)
    models = make(), accelerate(make())
    assert replaced(models[1], tokens) == ["GRU"]
    for model in models:
        model.compile("sgd", "mse")
        model.fit(tokens, STATE, 3, epochs=3, shuffle=False, verbose=0)
    assert_close(*([model.get_weights(), model.predict(tokens, 3, 0)] for model in models))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_equinox_under_vmap(kind):
    def function(cell, x):
        def step(state, x):
            state = cell(x, state)
            return state, state[0] if kind == "LSTM" else state

        zeros = jnp.zeros(H)
        return jax.vmap(lambda x: jax.lax.scan(step, (zeros,) * 2 if kind == "LSTM" else zeros, x))(
            x
        )

    assert_replaced(function, getattr(eqx.nn, f"{kind}Cell")(4, H, key=KEY), [kind])


@pytest.mark.parametrize(
    ("make", "kinds"),
    [
        (lambda: hk.LSTM(H), ["LSTM"]),
        (lambda: hk.GRU(H), ["GRU"]),
        (lambda: hk.VanillaRNN(H), ["RNN"]),
        (lambda: hk.DeepRNN([hk.LSTM(H), jax.nn.relu, hk.GRU(3), hk.Linear(2)]), ["LSTM", "GRU"]),
        (lambda: hk.ResetCore(hk.LSTM(H)), ["LSTM"]),
    ],
)
def test_haiku(make, kinds):
    @hk.without_apply_rng
    @hk.transform
    def model(x):
        core = make()
        inputs = (x, ~MASK) if isinstance(core, hk.ResetCore) else x
        return hk.dynamic_unroll(core, inputs, core.initial_state(len(x)), time_major=False)

    assert_replaced(model.apply, jax.eval_shape(model.init, KEY, X), kinds)
