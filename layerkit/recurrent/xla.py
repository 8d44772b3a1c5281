"""The layers and both passes of their rule in plain JAX. `gradient.py` has the formulas."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from layerkit.recurrent.cells import (
    GRUParams,
    LSTMParams,
    LSTMState,
    RNNParams,
    add_peephole,
    affine,
    gru_recur,
    hidden_of,
)
from layerkit.recurrent.definition import Cell
from layerkit.recurrent.loop import Step, scan_over_time, scan_steps
from layerkit.recurrent.schedule import Schedule, select
from layerkit.recurrent.states import laid_out_like


class Saved(NamedTuple):
    """What the forward pass keeps of each step: arrays `(T, *batch, H)`, zero where masked.

    The native kernels keep the same, so that either backward pass can follow either forward.
    """

    start: Any
    gates: tuple[Array, ...]


def run_on_gpu(
    cell: Cell, params: Any, x: Array, state: Any, initial_state: Any, schedule: Schedule
) -> tuple[Array, Any, Any]:
    """`definition.run`, which projects each input in its step, and so stores no gates."""

    def step(state: Any, x_t: Array) -> tuple[Any, Array]:
        state, _ = cell.step(params, state, cell.project(params, x_t))
        return state, hidden_of(state)

    x, held = schedule.without_padding(x), hidden_of(state)
    return scan_steps(step, x, state, initial_state, held, schedule, x.ndim - 2)


def forward(
    cell: Cell, params: Any, x: Array, state: Any, initial_state: Any, schedule: Schedule
) -> tuple[Any, Saved]:
    """Returns the results of `definition.run`, and what `backward` needs."""

    def step(start: Any, projected: Array) -> tuple[Any, Saved]:
        state, gates = cell.step(params, start, projected)
        return state, Saved(start, gates)

    projected = cell.project(params, schedule.without_padding(x))
    return scan_saving(step, hidden_of, projected, state, initial_state, schedule)


def scan_saving(
    step: Step,
    output_of: Callable[[Any], Array],
    x: Array,
    state: Any,
    initial_state: Any,
    schedule: Schedule,
) -> tuple[Any, Saved]:
    """`scan_steps`, for a step whose `y_t` is what it saves, and whose state holds its output."""
    time_axis = x.ndim - 2
    recording = dataclasses.replace(schedule, hold_outputs=False, return_states=True)
    saved, state, states = scan_steps(step, x, state, initial_state, None, recording, time_axis)
    outputs = output_of(states)
    if not schedule.hold_outputs:
        outputs = schedule.without_padding(outputs)
    results = outputs, state, states if schedule.return_states else None
    return results, move_time(saved, time_axis, 0)


def scan_back(
    step_back: Callable[[Any, Any, Any], tuple[Any, Any, Array]],
    with_output: Callable[[Any, Array], Any],
    totals: Any,
    kept: Any,
    schedule: Schedule,
    cotangents: Any,
) -> tuple[Any, Array, Any, Any]:
    """Carries the state's gradient from the last step to the first, under the sequence options.

    Args:
      step_back: from `totals`, a step's part of `kept` and the gradient of the state that it ended
        with, to the new `totals` and the gradients of its starting state and of its input.
      with_output: adds the gradient of an output to that of the state which showed it.

    Returns:
      The last `totals`, and the gradients of the inputs, of `state` and of `initial_state`.
    """
    d_outputs, d_state, d_states = cotangents
    time_axis = d_outputs.ndim - 2
    if not schedule.hold_outputs:
        d_outputs = schedule.without_padding(d_outputs)

    def step(carry: tuple[Any, ...], inputs: tuple[Any, ...]) -> tuple[Any, Array]:
        (totals, d_end, d_initial), (d_output, d_stacked, kept, now) = carry, inputs
        d_end = with_output(d_end, d_output)
        if d_stacked is not None:
            d_end = _add(d_end, d_stacked)
        zeros = jax.tree.map(jnp.zeros_like, d_end)
        if now.frozen is not None:
            d_end = select(now.frozen, zeros, d_end)
        totals, d_start, d_input = step_back(totals, kept, now.without_padding(d_end))
        if now.restart is not None:
            d_initial = _add(d_initial, select(now.restart, d_start, zeros))
            d_start = select(now.restart, zeros, d_start)
        if now.valid is not None:
            d_start = select(now.valid, d_start, d_end)
        return (totals, d_start, d_initial), d_input

    inputs = d_outputs, d_states, kept, schedule
    carry = laid_out_like((d_state, jax.tree.map(jnp.zeros_like, d_state)), inputs, time_axis)
    (totals, d_state, d_initial), d_inputs = scan_over_time(
        step, (totals, *carry), inputs, time_axis, reverse=not schedule.reverse
    )
    return totals, d_inputs, d_state, d_initial


def add_to_hidden(state: Any, addend: Array) -> Any:
    """Adds to the part of a cell's state that is also its output."""
    if isinstance(state, LSTMState):
        return state._replace(hidden=state.hidden + addend)
    return state + addend


def backward(
    cell: Cell, params: Any, x: Array, schedule: Schedule, saved: Saved, cotangents: Any
) -> tuple[Any, Array, Any, Any]:
    """Returns the gradients of `params`, `x`, `state` and `initial_state`."""
    saved = move_time(saved, 0, x.ndim - 2)
    cell_back, recurrent_sums = next(
        rules for kind, rules in _RULES.items() if isinstance(params, kind)
    )

    def step_back(_: None, kept: Saved, d_end: Any) -> tuple[None, Any, Array]:
        d_start, d_sums = cell_back(cell, params, kept, d_end)
        return None, d_start, d_sums

    _, d_sums, d_state, d_initial = scan_back(
        step_back, add_to_hidden, None, saved, schedule, cotangents
    )

    def sums(params: Any, x: Array) -> Array:
        return cell.project(params, schedule.without_padding(x)) + recurrent_sums(
            cell, params, saved
        )

    # With the saved states fixed, the sums are linear in each weight and in x. Their pullback
    # is one product for each, and gives it the sharding of its argument.
    d_params, d_x = jax.vjp(sums, params, x)[1](d_sums)
    return d_params, d_x, d_state, d_initial


def _rnn_step_back(cell: Cell, params: RNNParams, kept: Saved, d_end: Array) -> tuple[Array, Array]:
    (end,) = kept.gates
    d_sums = d_end * (1 - end**2) if cell.activation is jnp.tanh else jnp.where(end > 0, d_end, 0)
    return affine(d_sums, params.hidden_kernel.T, None, cell.precision), d_sums


def _rnn_recurrent_sums(cell: Cell, params: RNNParams, saved: Saved) -> Array:
    """The state's share of the sums, at every step."""
    return affine(saved.start, params.hidden_kernel, None, cell.precision)


def _lstm_step_back(
    cell: Cell, params: LSTMParams, kept: Saved, d_end: LSTMState
) -> tuple[LSTMState, Array]:
    (i, f, g, o), start = kept.gates, kept.start
    squashed = jnp.tanh(f * start.cell + i * g)
    d_o = d_end.hidden * squashed * o * (1 - o)
    d_cell = add_peephole(d_end.cell + d_end.hidden * o * (1 - squashed**2), params, 2, d_o)
    d_i = d_cell * g * i * (1 - i)
    d_f = d_cell * start.cell * f * (1 - f)
    d_g = d_cell * i * (1 - g**2)
    d_sums = jnp.concatenate([d_i, d_f, d_g, d_o], axis=-1)
    d_cell = add_peephole(add_peephole(d_cell * f, params, 0, d_i), params, 1, d_f)
    return LSTMState(d_cell, affine(d_sums, params.hidden_kernel.T, None, cell.precision)), d_sums


def _lstm_recurrent_sums(cell: Cell, params: LSTMParams, saved: Saved) -> Array:
    """The state's share of the gates' sums, at every step."""
    (i, f, g, _), start = saved.gates, saved.start
    total = affine(start.hidden, params.hidden_kernel, None, cell.precision)
    if params.peephole is None:
        return total
    to_i, to_f, to_g, to_o = jnp.split(total, 4, axis=-1)
    to_i = add_peephole(to_i, params, 0, start.cell)
    to_f = add_peephole(to_f, params, 1, start.cell)
    to_o = add_peephole(to_o, params, 2, f * start.cell + i * g)
    return jnp.concatenate([to_i, to_f, to_g, to_o], axis=-1)


def _gru_step_back(cell: Cell, params: GRUParams, kept: Saved, d_end: Array) -> tuple[Array, Array]:
    (r, z, n, h_n), hidden = kept.gates, kept.start

    def through(kernel: Array, *d_gates: Array) -> Array:
        return affine(jnp.concatenate(d_gates, axis=-1), kernel.T, None, cell.precision)

    d_n = d_end * (1 - z) * (1 - n**2)
    d_z = d_end * (hidden - n) * z * (1 - z)
    if cell.reset_after:
        d_r = d_n * h_n * r * (1 - r)
        d_hidden = through(params.hidden_kernel, d_r, d_z, r * d_n)
    else:
        gates_kernel, candidate_kernel = jnp.split(params.hidden_kernel, [2 * r.shape[-1]], axis=1)
        d_reset_hidden = through(candidate_kernel, d_n)
        d_r = d_reset_hidden * hidden * r * (1 - r)
        d_hidden = r * d_reset_hidden + through(gates_kernel, d_r, d_z)
    return d_end * z + d_hidden, jnp.concatenate([d_r, d_z, d_n], axis=-1)


def _gru_recurrent_sums(cell: Cell, params: GRUParams, saved: Saved) -> Array:
    """The state's share of the gates' sums, at every step."""
    (r, _, _, h_n), hidden = saved.gates, saved.start
    boundary = 2 * r.shape[-1]
    to_gates = gru_recur(params, hidden, slice(boundary), cell.precision)
    if cell.reset_after:
        to_candidate = r * gru_recur(params, hidden, slice(boundary, None), cell.precision)
    else:
        to_candidate = gru_recur(params, h_n, slice(boundary, None), cell.precision)
    return jnp.concatenate([to_gates, to_candidate], axis=-1)


_RULES: dict[type, tuple[Callable[..., Any], Callable[..., Array]]] = {
    RNNParams: (_rnn_step_back, _rnn_recurrent_sums),
    LSTMParams: (_lstm_step_back, _lstm_recurrent_sums),
    GRUParams: (_gru_step_back, _gru_recurrent_sums),
}


def _add(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


def move_time(tree: Any, source: int, destination: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)
