"""Recurrent layers, layerkit's and other libraries', against loops in NumPy (Arras et al. 2017)."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

from layerkit import LSTM, NTM, recurrent
from layerkit.relevance import Epsilon, epsilon_plus, explain
from tests.relevance.oracles import explained, kinds, sigmoid
from tests.support import assert_close, normal

pytestmark = pytest.mark.usefixtures("float64")

STEPS, FEATURES, UNITS = 4, 2, 3
X, W, U, B = normal((2, STEPS, FEATURES), (FEATURES, 12), (UNITS, 12), (12,), dtype=float)
# Without stabilisers it does not matter how a library splits a gate's sum into layers.
EXACT = epsilon_plus(dense=Epsilon(0), stabilizer=0)


def ratio(relevance, total):
    return np.divide(relevance, total, out=np.zeros_like(total), where=total != 0)


def lstm_by_loops(x):
    """The relevance of the sum of all outputs, for one sequence."""
    h, c, saved = np.zeros(UNITS), np.zeros(UNITS), []
    for x_t in x:
        i, f, g, o = np.split(x_t @ W + h @ U + B, 4)
        kept, written = sigmoid(f) * c, sigmoid(i) * np.tanh(g)
        c, previous = kept + written, h
        h = sigmoid(o) * np.tanh(c)
        saved.append((previous, g, kept, written, h))
    at_x, at_h, at_c, cell = np.zeros_like(x), 0, 0, slice(2 * UNITS, 3 * UNITS)
    for t, (previous, g, kept, written, h) in reversed(list(enumerate(saved))):
        per_unit = ratio(at_c + at_h + h, kept + written)
        at_c, per_input = kept * per_unit, ratio(written * per_unit, g)
        at_x[t], at_h = x[t] * (W[:, cell] @ per_input), previous * (U[:, cell] @ per_input)
    return at_x


def gru_by_loops(x):
    h, saved, new = np.zeros(UNITS), [], slice(2 * UNITS, 3 * UNITS)
    for x_t in x:
        (x_r, x_z, x_n, _), (h_r, h_z, h_n, _) = np.split(x_t @ W + B, 4), np.split(h @ U, 4)
        r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
        total, previous = x_n + r * h_n, h
        h = (1 - z) * np.tanh(total) + z * previous
        saved.append((previous, r, z, total, h))
    at_x, at_h = np.zeros_like(x), 0
    for t, (previous, r, z, total, h) in reversed(list(enumerate(saved))):
        per_unit = ratio(at_h + h, h)
        per_input = ratio((1 - z) * np.tanh(total) * per_unit, total)
        at_x[t] = x[t] * (W[:, new] @ per_input)
        at_h = previous * (z * per_unit + U[:, new] @ (r * per_input))
    return at_x


def nnx_rnn(kind, **params):
    cell = kind(FEATURES, UNITS, param_dtype=float, rngs=nnx.Rngs(0))
    nnx.update(cell, jax.tree.map(jnp.array, params))
    return nnx.RNN(cell)


def linen_rnn(kind, gates, biased):
    params = {}
    for side, kernel in (("i", W), ("h", U)):
        for gate, part, bias in zip(gates, np.split(kernel, 4, 1), np.split(B, 4), strict=False):
            params[side + gate] = {"kernel": part, "bias": bias * (side == biased)}
    model = nn.RNN(kind(UNITS, param_dtype=float))
    return lambda x: model.apply({"params": {"cell": params}}, x)


def equinox_lstm():
    cell = eqx.tree_at(
        lambda cell: (cell.weight_ih, cell.weight_hh, cell.bias),
        eqx.nn.LSTMCell(FEATURES, UNITS, key=jax.random.key(0)),
        tuple(map(jnp.array, (W.T, U.T, B))),
    )

    def step(state, x_t):
        state = cell(x_t, state)
        return state, state[0]

    return jax.vmap(lambda x: jax.lax.scan(step, (jnp.zeros(UNITS),) * 2, x)[1])


def our_lstm(x, **options):
    return recurrent.lstm(recurrent.LSTMParams(W, U, B), x, **options)[0]


def our_gru(x):
    return recurrent.gru(recurrent.GRUParams(W[:, :9], U[:, :9], B[:9]), x)[0]


MODELS = {
    "layerkit lstm": lambda: our_lstm,
    "nnx lstm": lambda: nnx_rnn(
        nnx.OptimizedLSTMCell, dense_i={"kernel": W}, dense_h={"kernel": U, "bias": B}
    ),
    "linen lstm": lambda: linen_rnn(nn.LSTMCell, "ifgo", "h"),
    "linen optimized lstm": lambda: linen_rnn(nn.OptimizedLSTMCell, "ifgo", "h"),
    "equinox lstm": equinox_lstm,
    "layerkit gru": lambda: our_gru,
    "nnx gru": lambda: nnx_rnn(
        nnx.GRUCell, dense_i={"kernel": W[:, :9], "bias": B[:9]}, dense_h={"kernel": U[:, :9]}
    ),
    "linen gru": lambda: linen_rnn(nn.GRUCell, "rzn", "i"),
}


@pytest.mark.parametrize("name", MODELS)
def test_matches_loops(name):
    by_loops = lstm_by_loops if "lstm" in name else gru_by_loops
    result = explained(MODELS[name](), X, rules=EXACT)
    assert_close(result.relevance, np.array([by_loops(x) for x in X]), 1e-9)
    assert "product" not in kinds(result)


def test_masked_steps_are_as_if_absent_even_with_nan():
    mask = np.array([[True, False, True, True], [False, True, True, False]])
    padded = np.where(mask[..., None], X, np.nan)
    result = explained(
        lambda x, mask: our_lstm(x, mask=mask, reverse=True), padded, mask, rules=EXACT
    )
    expected = np.zeros_like(X)
    for sample, valid in enumerate(mask):
        expected[sample, valid] = lstm_by_loops(X[sample, valid][::-1])[::-1]
    assert_close(result.relevance, expected, 1e-9)


def test_a_module_names_its_layers_and_a_learned_state_absorbs():
    options = {"learn_initial_state": True, "peepholes": True, "param_dtype": float}
    model = LSTM(FEATURES, UNITS, **options, rngs=nnx.Rngs(0))
    model.layer_0.forward.initial_cell[...] = jnp.ones(UNITS)
    with pytest.raises(TypeError, match=r"lambda x: model\(x\)\[0\]"):
        explain(model, X)
    result = explained(lambda x: model(x)[0], X, rules=EXACT)
    dense = {layer.name: layer.relevance.shape for layer in result.layers if layer.kind == "dense"}
    assert dense == {
        "layer_0/forward/input_kernel": (2, STEPS, 4 * UNITS),
        "layer_0/forward/hidden_kernel": (STEPS, 2, 4 * UNITS),
    }
    assert (
        sum(abs(layer.absorbed) for layer in result.layers if layer.kind == "initial_state") > 0.1
    )


def ntm_by_loops(params, x, weights):
    """For a dense controller and one head of each kind, given where the heads were."""
    (kernel, bias), _, (edit_kernel, edit_bias, _) = jax.tree.map(np.asarray, params)
    edit_kernel, edit_bias = edit_kernel[:, 0, -4:], edit_bias[0, -4:]
    h, memory, saved = np.zeros(UNITS), np.full((5, 2), 1e-6), []
    for x_t, read, write in zip(x, *weights, strict=True):
        erase, add = np.split(h @ edit_kernel + edit_bias, 2)
        kept, written = (
            memory * (1 - np.outer(write, sigmoid(erase))),
            np.outer(write, np.tanh(add)),
        )
        memory = kept + written
        inputs = np.concatenate([x_t, read @ memory])
        saved.append((h, add, kept, written, read, inputs))
        h = np.tanh(inputs @ kernel + bias)
    at_x, at_h, at_memory = np.zeros_like(x), h, 0
    for t, (h, add, kept, written, read, inputs) in reversed(list(enumerate(saved))):
        at_inputs = inputs * (kernel @ ratio(at_h, inputs @ kernel + bias))
        at_x[t], recalled = at_inputs[:FEATURES], inputs[FEATURES:]
        at_memory += read[:, None] * (kept + written) * ratio(at_inputs[FEATURES:], recalled)
        per_unit = ratio(at_memory, kept + written)
        at_memory = kept * per_unit
        at_h = h * (edit_kernel[:, 2:] @ ratio((written * per_unit).sum(0), add))
    return at_x


def test_the_ntms_addressing_weights_are_gates():
    arrays = normal((FEATURES + 2, UNITS), (UNITS,), (UNITS, 1, 8), (1, 8), (1, 5), dtype=float)
    writing = normal((UNITS, 1, 12), (1, 12), (1, 5), seed=1, dtype=float)
    reading, writing = recurrent.HeadParams(*arrays[2:]), recurrent.HeadParams(*writing)
    params = recurrent.NTMParams(recurrent.DenseParams(*arrays[:2]), reading, writing)
    states = recurrent.ntm(params, X, return_states=True)[2]
    result = explained(lambda x: recurrent.ntm(params, x)[0][:, -1], X, rules=EXACT)

    for sample, x in enumerate(X):
        weights = [
            np.concatenate([jax.nn.softmax(head.initial_logits), later[sample, :-1, 0]])
            for head, later in ((reading, states.read_weights), (writing, states.write_weights))
        ]
        assert_close(result.relevance[sample], ntm_by_loops(params, x, weights), 1e-9)
    assert np.abs(result.relevance[:, 0]).min() > 1e-6


def test_an_ntm_module_with_masks_and_several_heads_has_only_gates():
    model = NTM(FEATURES, UNITS, memory_shape=(5, 2), read_heads=2, write_heads=2, rngs=nnx.Rngs(0))
    result = explained(lambda x, n: model(x, lengths=n)[0], X, np.array([4, 2]))
    assert not {"softmax", "attention", "product"} & set(kinds(result))
    assert "half" not in {layer.rule for layer in result.layers}
    assert (result.relevance != 0).all(-1).tolist() == [[True] * 4, [True, True, False, False]]


def by_scan(keep, content):
    return jax.lax.scan(lambda h, t: (t[0] * h + t[1], None), 0 * content[0], (keep, content))[0]


def by_associative_scan(keep, content):
    def join(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return jax.lax.associative_scan(join, (keep, content))[1][-1]


@pytest.mark.parametrize("run", [by_scan, by_associative_scan])
@pytest.mark.parametrize(
    "gate", [lambda z: jnp.exp(-jax.nn.softplus(-z)), lambda z: jax.nn.hard_sigmoid(z - 0.5)]
)
def test_a_decaying_state_leaves_its_relevance_to_the_step_that_wrote_it(run, gate):
    steps, content = np.full((32, 1, 1), 3.0), np.eye(32, 1)[..., None]
    result = explained(lambda x: run(gate(x[0]), x[1]), (steps, content))
    assert_close(result.relevance, (0 * steps, content * result.output), 1e-3)


FLAGS = {
    "mask": np.array([[0, 1, 0, 1], [1, 1, 1, 0]], bool),
    "resets": np.array([[0, 0, 1, 0], [0, 1, 0, 0]], bool),
}


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("lstm", {}),
        ("lstm", FLAGS | {"reverse": True, "hold_outputs": True}),
        ("gru", FLAGS | {"return_states": True}),
    ],
)
def test_the_forward_pass_runs_on_the_native_kernels(cell, options):
    kind, width = (recurrent.LSTMParams, 12) if cell == "lstm" else (recurrent.GRUParams, 9)
    params = kind(*(np.float32(array[..., :width]) for array in (W, U, B)))

    def relevance(x, implementation):
        def model(x):
            results = getattr(recurrent, cell)(params, x, implementation=implementation, **options)
            return jnp.concatenate([y.reshape(2, -1) for y in jax.tree.leaves(results)], 1)

        return explain(model, x, output_relevance=lambda y: y, rules=Epsilon(0.01)).relevance

    run, x = jax.jit(relevance, static_argnums=1), np.float32(X)
    assert "recurrent_forward" in run.lower(x, "native").as_text()
    assert_close(run(x, "native"), run(x, "xla"), 1e-4)
