"""Recurrent cells as people write them by hand, each a `step(weights, state, x)`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

from tests.support import normal

B, T, F, H = 3, 7, 4, 5
X, STATE = normal((T, B, F), (2, B, H), seed=1)
MASK = normal((T, B), seed=2) > -0.5
WEIGHTS = dict(zip("WUbc", normal((F, 4 * H), (H, 4 * H), (4 * H,), (4 * H,)), strict=True))
WEIGHTS = {name: array / 2 for name, array in WEIGHTS.items()}


def block(array, index):
    return array[..., index * H : (index + 1) * H]


def sums(w, h, x):
    return x @ w["W"] + h @ w["U"] + w["b"]


def gate(w, index, h, x):
    return sums(jax.tree.map(lambda array: block(array, index), w), h, x)


def lstm_from(gates, c, squash=sigmoid):
    i, f, g, o = gates
    c = squash(f) * c + squash(i) * jnp.tanh(g)
    return c, squash(o) * jnp.tanh(c)


def lstm(w, state, x):
    return lstm_from(jnp.split(sums(w, state[1], x), 4, -1), state[0])


def lstm_in_another_order(w, state, x):
    o, g, f, i = (block(sums(w, state[1], x), index) for index in range(4))
    return lstm_from((i, f + 1, g, o), state[0])


def lstm_of_separate_gates(w, state, x):
    return lstm_from([gate(w, index, state[1], x) for index in (2, 0, 3, 1)], state[0])


def lstm_of_a_concatenation(w, state, x):
    total = jnp.concatenate([state[1], x], -1) @ jnp.concatenate([w["U"], w["W"]])
    return lstm_from(jnp.unstack(total.reshape(B, 4, H), axis=1), state[0])


def lstm_of_interleaved_gates(w, state, x):
    total = sums(w, state[1], x)
    return lstm_from([total[:, index::4] for index in range(4)], state[0])


def lstm_of_columns(w, state, x):
    total = w["W"].T @ x.T + w["U"].T @ state[1].T + w["b"][:, None]
    c, h = lstm_from(jnp.split(total, 4), state[0].T)
    return c.T, h.T


def lstm_of_an_einsum(w, state, x):
    total = jnp.einsum("bf,fgh->gbh", x, w["W"].reshape(F, 4, H))
    total += jnp.einsum("bk,kgh->gbh", state[1], w["U"].reshape(H, 4, H))
    return lstm_from([total[index] for index in range(4)], state[0])


def lstm_with_its_own_sigmoid(w, state, x):
    gates = jnp.split(sums(w, state[1], x), 4, -1)
    return lstm_from(gates, state[0], lambda z: 1 / (1 + jnp.exp(-z)))


def lstm_with_peepholes(w, state, x):
    (c, h), p = state, w["c"]
    i, f, g, o = jnp.split(sums(w, h, x), 4, -1)
    c = sigmoid(f + block(p, 1) * c) * c + sigmoid(i + block(p, 0) * c) * jnp.tanh(g)
    return c, sigmoid(o + c * block(p, 2)) * jnp.tanh(c)


def lstm_with_an_input_for_each_gate(w, state, x):
    return lstm_from([gate(w, i, state[1], jnp.sin(i * x)) for i in range(4)], state[0])


def gru(w, state, x, *, mix=lambda z, h, n: (1 - z) * n + z * h):
    (h,) = state
    r, z = (sigmoid(gate(w, index, h, x)) for index in (0, 1))
    n = jnp.tanh(block(x @ w["W"] + w["b"], 2) + r * block(h @ w["U"] + w["c"], 2))
    return (mix(z, h, n),)


def gru_that_replaces(w, state, x):
    return gru(w, state, x, mix=lambda z, h, n: h + z * (n - h))


def gru_that_resets_first(w, state, x):
    (h,) = state
    r, z = (sigmoid(gate(w, index, h, x)) for index in (3, 1))
    return (z * h + (1 - z) * jnp.tanh(gate(w, 0, r * h, x)),)


def rnn(w, state, x, activation=jnp.tanh):
    return (activation(gate(w, 0, state[0], x)),)


def rnn_with_relu(w, state, x):
    return rnn(w, state, x, jax.nn.relu)


def rnn_without_input(w, state, x):
    return (jnp.tanh(0.5 * (state[0] @ block(w["U"], 0)) - 0.25),)


def rnn_of_two_inputs(w, state, x):
    return (jnp.tanh(gate(w, 0, state[0], x) - np.float32(2) * x**2 @ block(w["W"], 1)),)


CELLS = {
    name: cell
    for name, cell in list(globals().items())
    if name.startswith(("lstm", "gru", "rnn")) and cell is not lstm_from
}


def kind_of(name):
    return name.split("_")[0].upper()


def state_for(name):
    return tuple(STATE[: 2 if kind_of(name) == "LSTM" else 1])
