"""Random layers and inputs for the tests."""

import functools

import jax
import numpy as np
from scipy.special import softmax

from layerkit import recurrent
from layerkit.recurrent import (
    DenseParams,
    GRUParams,
    HeadParams,
    LSTMParams,
    LSTMState,
    NTMParams,
    NTMState,
    RNNParams,
)
from tests.support import normal

CELLS = ["lstm", "lstm_peepholes", "gru", "gru_reset_before", "rnn", "rnn_relu"]
MACHINES = ["ntm_lstm", "ntm_lstm_peepholes", "ntm_gru", "ntm_rnn", "ntm_dense"]
# The size of `random_machine`.
HIDDEN, ROWS, COLUMNS = 5, 6, 4


def layer(cell, implementation=None):
    """layerkit's function for one of `CELLS` or `MACHINES`."""
    if cell.startswith("ntm"):
        return functools.partial(recurrent.ntm, implementation=implementation)
    if cell.startswith("rnn"):
        activation = jax.nn.relu if cell == "rnn_relu" else jax.numpy.tanh
        return functools.partial(
            recurrent.rnn, activation=activation, implementation=implementation
        )
    if cell.startswith("lstm"):
        return functools.partial(recurrent.lstm, implementation=implementation)
    return functools.partial(
        recurrent.gru, reset_after=cell == "gru", implementation=implementation
    )


def random_inputs(
    cell, batch, steps, features, size, *, seed=0, bias=True, dtype=np.float32, **heads
):
    """Returns `params, x, state, initial_state`. `heads` are options of `random_machine`."""
    rng = np.random.default_rng(seed)

    def draw(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(dtype)

    if cell.startswith("ntm"):
        controller = cell.removeprefix("ntm_")
        params = random_machine(controller, features, size=size, bias=bias, dtype=dtype, **heads)
        shapes = jax.eval_shape(recurrent.ntm, params, draw(*batch, 0, features))[1]
        states = [jax.tree.map(lambda part: draw(*part.shape), shapes) for _ in range(2)]
        states = [NTMState(*s[:2], *(softmax(logits, axis=-1) for logits in s[2:])) for s in states]
        return params, draw(*batch, steps, features), *states

    width = {"lst": 4, "gru": 3, "rnn": 1}[cell[:3]] * size
    fields = [
        draw(features, width, scale=max(features, 1) ** -0.5),
        draw(size, width, scale=size**-0.5),
        draw(width) if bias else None,
    ]
    if cell.startswith("lstm"):
        params = LSTMParams(*fields, draw(3, size) if cell == "lstm_peepholes" else None)
        states = [LSTMState(draw(*batch, size), draw(*batch, size)) for _ in range(2)]
    else:
        params = RNNParams(*fields)
        if cell.startswith("gru"):
            params = GRUParams(*fields, draw(width) if bias else None)
        states = [draw(*batch, size) for _ in range(2)]
    return params, draw(*batch, steps, features), *states


def random_like(tree, seed=1):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape).astype(leaf.dtype), tree)


def random_flags(batch, steps, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "mask": rng.random((batch, steps)) < 0.7,
        "lengths": rng.integers(steps // 2, steps + 1, batch) * (np.arange(batch) != 2),
        "resets": rng.random((batch, steps)) < 0.25,
    }


def random_machine(
    controller,
    features,
    *,
    size=HIDDEN,
    memory=(ROWS, COLUMNS),
    reads=1,
    writes=1,
    reach=1,
    bias=True,
    dtype=np.float32,
):
    (rows, columns), cell = memory, "rnn" if controller == "dense" else controller
    params = random_inputs(cell, (), 1, features + reads * columns, size, bias=bias, dtype=dtype)[0]
    if controller == "dense":
        params = DenseParams(params.input_kernel, params.bias)

    def heads(count, width):
        shapes = (size, count, width), (count, width), (count, rows)
        kernel, *others = normal(*shapes, seed=width, dtype=dtype)
        return HeadParams(kernel * (HIDDEN / size) ** 0.5, *others)

    width = 3 + columns + 2 * reach + 1
    return NTMParams(params, heads(reads, width), heads(writes, width + 2 * columns))
