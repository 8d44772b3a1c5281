"""The RNN, LSTM and GRU over a sequence, in the plainest JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from layerkit.recurrent import cells
from layerkit.recurrent.loop import scan_steps
from layerkit.recurrent.schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Cell:
    """What defines a step, beside the type of its parameters."""

    precision: PrecisionLike = None
    reset_after: bool = True
    activation: Callable[[Array], Array] = jnp.tanh

    def step(self, params: Any, state: Any, projected: Array) -> tuple[Any, tuple[Array, ...]]:
        """Returns the next state, and the gates that led to it."""
        if isinstance(params, cells.LSTMParams):
            return cells.lstm_step(params, state, projected, self.precision)
        if isinstance(params, cells.GRUParams):
            return cells.gru_step(params, state, projected, self.precision, self.reset_after)
        if isinstance(params, cells.RNNParams):
            hidden = cells.rnn_step(params, state, projected, self.precision, self.activation)
        else:
            hidden = self.activation(projected)
        return hidden, (hidden,)

    def project(self, params: Any, x: Array) -> Array:
        """The input's share of every gate. Without an input kernel, `x` is that already."""
        if params.input_kernel is None:
            return x
        return cells.affine(x, params.input_kernel, params.bias, self.precision)


def run(
    cell: Cell, params: Any, x: Array, state: Any, initial_state: Any, schedule: Schedule
) -> tuple[Array, Any, Any]:
    """Returns the outputs, the last state, and all states or `None`."""

    def step(state: Any, projected: Array) -> tuple[Any, Array]:
        state, _ = cell.step(params, state, projected)
        return state, cells.hidden_of(state)

    projected = cell.project(params, schedule.without_padding(x))
    held = cells.hidden_of(state)
    return scan_steps(step, projected, state, initial_state, held, schedule, x.ndim - 2)
