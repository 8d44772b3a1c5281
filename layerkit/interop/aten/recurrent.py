"""Stacked and bidirectional LSTMs, GRUs and RNNs, on layerkit's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit import recurrent
from layerkit.interop.aten.random import dropout
from layerkit.interop.aten.table import Array, translates

# One direction of one layer: from its weights, input and state to its outputs and last state.
Layer = Callable[..., tuple[Array, Sequence[Array]]]


def _summed(biases: Sequence[Array]) -> Array | None:
    return biases[0] + biases[1] if biases else None


def _lstm(kernels: Any, biases: Any, rest: Any, x: Array, state: Any, reverse: bool) -> Any:
    params = recurrent.LSTMParams(kernels[0], kernels[1], _summed(biases))
    start = recurrent.LSTMState(cell=state[1], hidden=state[0])
    if rest:
        y, last = _projected_lstm(params, rest[0].T, x, start, reverse)
    else:
        y, last = recurrent.lstm(params, x, start, reverse=reverse)
    return y, (last.hidden, last.cell)


def _projected_lstm(
    params: recurrent.LSTMParams, projection: Array, x: Array, start: Any, reverse: bool
) -> tuple[Any, ...]:
    """`proj_size`: the hidden state is projected before it is fed back (Sak et al. 2014)."""

    def step(state: recurrent.LSTMState, projected: Array) -> tuple[Any, Array]:
        i, f, g, o = jnp.split(projected + state.hidden @ params.hidden_kernel, 4, -1)
        cell = jax.nn.sigmoid(f) * state.cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = (jax.nn.sigmoid(o) * jnp.tanh(cell)) @ projection
        return recurrent.LSTMState(cell, hidden), hidden

    projected = x @ params.input_kernel
    projected = projected if params.bias is None else projected + params.bias
    return recurrent.unroll(step, projected, start, reverse=reverse)


def _gru(kernels: Any, biases: Any, _: Any, x: Array, state: Any, reverse: bool) -> Any:
    y, last = recurrent.gru(recurrent.GRUParams(*kernels, *biases), x, state[0], reverse=reverse)
    return y, (last,)


def _rnn(
    activation: Any, kernels: Any, biases: Any, _: Any, x: Array, state: Any, reverse: bool
) -> Any:
    params = recurrent.RNNParams(kernels[0], kernels[1], _summed(biases))
    y, last = recurrent.rnn(params, x, state[0], activation=activation, reverse=reverse)
    return y, (last,)


def stack(
    layer: Layer,
    x: Array,
    state: Array | Sequence[Array],
    weights: Sequence[Array],
    has_biases: bool,
    depth: int,
    dropout_rate: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
    *,
    key: Any,
) -> list[Array]:
    """Returns the outputs, and each part of the last state, stacked over layers and directions."""
    parts = state if isinstance(state, Sequence) else [state]
    directions = 1 + is_bidirectional
    count = len(weights) // (depth * directions)
    x = x if is_batch_first else x.swapaxes(0, 1)
    last_states = []
    for level in range(depth):
        if level and is_training and dropout_rate:
            x = dropout(x, dropout_rate, True, key=jax.random.fold_in(key, level))
        outputs = []
        for index in range(level * directions, (level + 1) * directions):
            own = weights[index * count : (index + 1) * count]
            groups = [w.T for w in own[:2]], own[2 : 2 + 2 * has_biases], own[2 + 2 * has_biases :]
            y, last = layer(*groups, x, [part[index] for part in parts], index % directions == 1)
            outputs.append(y)
            last_states.append(last)
        x = jnp.concatenate(outputs, -1)
    stacked = map(jnp.stack, zip(*last_states, strict=True))
    return [x if is_batch_first else x.swapaxes(0, 1), *stacked]


def _is_dropping(*args: Any) -> bool:
    depth, rate, is_training = args[4:7]
    return depth > 1 and rate > 0 and is_training


_LAYERS: dict[str, Layer] = {
    "lstm.input": _lstm,
    "gru.input": _gru,
    "rnn_tanh.input": functools.partial(_rnn, jnp.tanh),
    "rnn_relu.input": functools.partial(_rnn, jax.nn.relu),
}
for _name, _layer in _LAYERS.items():
    translates(_name, random_if=_is_dropping, keeps_half=True)(functools.partial(stack, _layer))
