"""Bad input is refused while tracing, with the argument's name and what was expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerkit
from layerkit.recurrent import generate, gru, lstm, ntm, rnn, temperature_sampler, unroll
from tests.recurrent import samples
from tests.recurrent.samples import random_machine

PARAMS, X, STATE, _ = samples.random_inputs("lstm_peepholes", (2,), 5, 3, 4)
GRU_PARAMS = samples.random_inputs("gru", (), 1, 3, 4)[0]
RNN_PARAMS = samples.random_inputs("rnn", (), 1, 3, 4)[0]
MACHINE = random_machine("dense", 3)
TOKENS = np.zeros(2, int)


def add(total, x_t):
    return total + x_t, x_t


def with_heads(name, **fields):
    return MACHINE._replace(**{name: getattr(MACHINE, name)._replace(**fields)})


def sample(feedback, **options):
    def step(state, token):
        return state, jnp.ones((2, 7))

    return generate(step, TOKENS, None, **{"length": 3, "feedback": feedback, **options})


def build(kind, **options):
    return kind(3, 4, rngs=nnx.Rngs(0), **options)


VALUE_ERRORS = [
    (lambda: lstm(PARAMS, X, mask=np.ones((5, 2))), "mask", "(5, 2)", "(2, 5)"),
    (lambda: lstm(PARAMS, X, mask=np.ones((2, 5, 1))), "mask", "(2, 5, 1)", "(2, 5)"),
    (lambda: lstm(PARAMS, X, resets=np.ones(5)), "resets", "(5,)", "(2, 5)"),
    (lambda: lstm(PARAMS, X, lengths=[1, 2, 3]), "lengths", "(3,)", "(2,)"),
    (lambda: lstm(PARAMS, X[0, 0]), "x has", "(3,)", "(*batch, T, F)"),
    (lambda: lstm(PARAMS, X[..., :2]), "input_kernel", "(3, 16)", "(2, 16)", "(2, 5, 2)"),
    (lambda: lstm(PARAMS._replace(hidden_kernel=np.ones((16, 4))), X), "(16, 4)", "(H, 4H)"),
    (lambda: lstm(PARAMS._replace(bias=np.ones(4)), X), "bias", "(4,)", "(16,)"),
    (lambda: lstm(PARAMS._replace(peephole=np.ones(12)), X), "peephole", "(12,)", "(3, 4)"),
    (lambda: lstm(PARAMS, X, STATE.hidden), "state", "(2, 4)", "LSTMState(cell=(2, 4)"),
    (lambda: lstm(PARAMS, X[:1], STATE), "state.cell", "(2, 4)", "(1, 4)"),
    (lambda: lstm(PARAMS, X, truncate_gradient=-1), "truncate_gradient", "-1", "None"),
    (lambda: lstm(PARAMS, X, implementation="cudnn"), "implementation", "'cudnn'"),
    (lambda: gru(GRU_PARAMS, X, np.ones((1, 2, 4))), "state", "(1, 2, 4)", "(2, 4)"),
    (lambda: gru(GRU_PARAMS, X, initial_state=np.ones(5)), "initial_state", "(5,)", "(4,)"),
    (lambda: gru(GRU_PARAMS._replace(hidden_bias=np.ones(4)), X), "hidden_bias", "(4,)", "(12,)"),
    (lambda: rnn(RNN_PARAMS, X, activation=jnp.sum), "activation", "()", "(2, 4)"),
    (lambda: rnn(RNN_PARAMS, X, activation=jnp.sin, implementation="native"), "sin", "jnp.tanh"),
    (lambda: ntm(MACHINE, X[..., :2]), "controller.input_kernel", "(7, 5)", "(6, 5)"),
    (
        lambda: ntm(with_heads("read_heads", bias=np.ones(10)), X),
        "read_heads",
        "(10,)",
        "(5, 1, 10)",
    ),
    (lambda: ntm(with_heads("read_heads", initial_logits=np.ones((1, 9))), X), "(1, 9)", "(1, 6)"),
    (
        lambda: ntm(with_heads("write_heads", kernel=np.ones((2, 1, 18))), X),
        "(2, 1, 18)",
        "(5, 1, 18)",
    ),
    (lambda: ntm(MACHINE._replace(write_heads=MACHINE.read_heads), X), "(5, 1, 10)", "2M more"),
    (lambda: unroll(add, X, np.ones(3)), "state", "(3,)", "(2,)"),
    (lambda: unroll(add, X, np.ones((2, 1))), "step was given", "(2, 1)", "(2, 3)"),
    (lambda: unroll(add, (X, X[:, :4]), None), "x have", "(2, 5, 3)", "(2, 4, 3)"),
    (lambda: unroll(add, X, None, time_axis=3), "time_axis is 3", "0 and 2"),
    (lambda: unroll(add, None, None), "no array", "generate"),
    (lambda: unroll(lambda s, x: (s, x.sum()), X, None), "output", "()", "(2,)"),
    (lambda: sample(temperature_sampler(1)), "needs a key"),
    (lambda: sample(temperature_sampler(-1)), "temperature", "-1"),
    (lambda: sample(temperature_sampler(np.zeros(3))), "temperature", "(3,)", "(2,)"),
    (lambda: sample(temperature_sampler(0), length=-1), "length", "-1"),
    (lambda: sample(lambda y, key: y), "first", "(2,)", "(2, 7)"),
    (lambda: build(layerkit.LSTM, num_layers=2)(X, STATE), "tuple of 2", "(2, 4)"),
    (lambda: build(layerkit.GRU)(X, STATE.hidden), "tuple of 1", "(2, 4)"),
    (lambda: build(layerkit.GRU, num_layers=0), "num_layers", "0"),
    (lambda: build(layerkit.RNN, dropout_rate=1.5), "dropout_rate", "1.5"),
    (lambda: build(layerkit.NTM, controller="mlp"), "controller", "'mlp'", "'dense'"),
    (lambda: build(layerkit.NTM, memory_shape=128), "memory_shape", "128"),
]

TYPE_ERRORS = [
    (lambda: lstm(GRU_PARAMS, X), "LSTMParams", "GRUParams"),
    (lambda: lstm(PARAMS, X * 1j), "x must be real"),
    (lambda: lstm(PARAMS, X, lengths=np.ones(2)), "lengths", "float32"),
    (lambda: jax.jit(lambda flag: lstm(PARAMS, X, reverse=flag))(True), "reverse", "static"),
    (lambda: lstm(PARAMS, X, truncate_gradient=2.5), "truncate_gradient", "2.5"),
    (lambda: rnn(RNN_PARAMS, X, activation="relu"), "activation", "'relu'"),
    (lambda: ntm(MACHINE._replace(controller={}), X), "params.controller", "dict"),
    (lambda: unroll(lambda state, x: x, X, None), "pair", "(2, 3)"),
    (lambda: build(layerkit.LSTM)(X, seq_lengths=[1, 2]), "seq_lengths"),
]


@pytest.mark.parametrize(
    ("error", "call", "fragments"),
    [
        pytest.param(error, call, fragments, id=fragments[0])
        for error, cases in ((ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS))
        for call, *fragments in cases
    ],
)
def test_refusal(error, call, fragments):
    with pytest.raises(error) as raised:
        jax.eval_shape(call)
    assert [fragment for fragment in fragments if fragment not in str(raised.value)] == []


def test_native_refuses_float64(float64):
    with pytest.raises(ValueError, match="float64"):
        lstm(PARAMS, np.float64(X), implementation="native")
