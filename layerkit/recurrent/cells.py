"""The parameters of each cell, and the mathematics of one step.

A step takes `projected = x_t @ input_kernel + bias`, which needs no loop. The LSTM and
GRU steps also return their gates, which the gradient rule keeps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import PrecisionLike


class RNNParams(NamedTuple):
    """The weights of `rnn`: shapes `(F, H)`, `(H, H)` and `(H,)`."""

    input_kernel: Array
    hidden_kernel: Array
    bias: Array | None = None


class LSTMParams(NamedTuple):
    """The weights of `lstm`: shapes `(F, 4H)`, `(H, 4H)`, `(4H,)` and `(3, H)`.

    The gates lie side by side in the order `i, f, g, o`; the peepholes are `i, f, o`.
    """

    input_kernel: Array
    hidden_kernel: Array
    bias: Array | None = None
    peephole: Array | None = None


class GRUParams(NamedTuple):
    """The weights of `gru`: shapes `(F, 3H)`, `(H, 3H)`, `(3H,)` and `(3H,)`.

    The gates lie side by side in the order `r, z, n`.
    """

    input_kernel: Array
    hidden_kernel: Array
    bias: Array | None = None
    hidden_bias: Array | None = None


class DenseParams(NamedTuple):
    """A feed-forward controller for `ntm`, `tanh(x @ input_kernel + bias)`: `(F, H)`, `(H,)`."""

    input_kernel: Array
    bias: Array | None = None


class LSTMState(NamedTuple):
    """The state of `lstm`: two arrays `(*batch, H)`, in Flax's order."""

    cell: Array
    hidden: Array


CellParams = RNNParams | LSTMParams | GRUParams | DenseParams


def affine(x: Array, kernel: Array, bias: Array | None, precision: PrecisionLike) -> Array:
    """`x @ kernel + bias`, over any leading axes."""
    y = jnp.matmul(x, kernel, precision=precision)
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def hidden_of(state: Any) -> Array:
    """The part of a cell's state that is also its output."""
    return state.hidden if isinstance(state, LSTMState) else state


def rnn_step(
    params: RNNParams,
    hidden: Array,
    projected: Array,
    precision: PrecisionLike,
    activation: Callable[[Array], Array] = jnp.tanh,
) -> Array:
    activated = activation(projected + affine(hidden, params.hidden_kernel, None, precision))
    if jnp.shape(activated) != hidden.shape:
        raise ValueError(
            f"rnn: activation turned shape {hidden.shape} into {jnp.shape(activated)}. "
            "Pass a function that keeps the shape, such as jax.nn.relu."
        )
    return activated


def lstm_step(
    params: LSTMParams, state: LSTMState, projected: Array, precision: PrecisionLike
) -> tuple[LSTMState, tuple[Array, ...]]:
    total = projected + affine(state.hidden, params.hidden_kernel, None, precision)
    i, f, g, o = jnp.split(total, 4, axis=-1)
    i = jax.nn.sigmoid(add_peephole(i, params, 0, state.cell))
    f = jax.nn.sigmoid(add_peephole(f, params, 1, state.cell))
    g = jnp.tanh(g)
    cell = f * state.cell + i * g
    o = jax.nn.sigmoid(add_peephole(o, params, 2, cell))
    return LSTMState(cell, o * jnp.tanh(cell)), (i, f, g, o)


def add_peephole(total: Array, params: LSTMParams, row: int, value: Array) -> Array:
    """`total + peephole[row] * value`, or `total` for a cell without peepholes."""
    if params.peephole is None:
        return total
    return total + lax.broadcast_to_rank(params.peephole[row], value.ndim) * value


def gru_step(
    params: GRUParams,
    hidden: Array,
    projected: Array,
    precision: PrecisionLike,
    reset_after: bool = True,
) -> tuple[Array, tuple[Array, ...]]:
    """Returns `r, z, n` and a fourth term: `h @ U_n + b_n`, or `r * h` if the reset comes first."""
    boundary = 2 * hidden.shape[-1]
    x_r, x_z, x_n = jnp.split(projected, 3, axis=-1)
    if reset_after:
        h_r, h_z, h_n = jnp.split(gru_recur(params, hidden, slice(None), precision), 3, axis=-1)
    else:
        h_r, h_z = jnp.split(gru_recur(params, hidden, slice(boundary), precision), 2, axis=-1)
    r = jax.nn.sigmoid(x_r + h_r)
    z = jax.nn.sigmoid(x_z + h_z)
    if reset_after:
        n = jnp.tanh(x_n + r * h_n)
    else:
        h_n = r * hidden
        n = jnp.tanh(x_n + gru_recur(params, h_n, slice(boundary, None), precision))
    return (1 - z) * n + z * hidden, (r, z, n, h_n)


def gru_recur(params: GRUParams, source: Array, columns: slice, precision: PrecisionLike) -> Array:
    """Those `columns` of `source @ hidden_kernel + hidden_bias`."""
    bias = None if params.hidden_bias is None else params.hidden_bias[columns]
    return affine(source, params.hidden_kernel[:, columns], bias, precision)
