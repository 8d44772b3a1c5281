"""One step of the Neural Turing Machine, and the loop over it, in the plainest JAX."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from layerkit.recurrent.cells import CellParams, hidden_of
from layerkit.recurrent.definition import Cell
from layerkit.recurrent.loop import scan_steps
from layerkit.recurrent.schedule import Schedule
from layerkit.recurrent.turing import heads
from layerkit.recurrent.turing.heads import HeadParams


class NTMParams(NamedTuple):
    """The weights of `ntm`. The type of `controller` selects the cell.

    The controller's input is `x[t]` and then each read head's vector, so its `input_kernel`
    has `F + read heads · M` rows.
    """

    controller: CellParams
    read_heads: HeadParams
    write_heads: HeadParams


class NTMState(NamedTuple):
    """The state of `ntm`.

    Attributes:
      memory: `(*batch, N, M)`.
      controller: an `LSTMState`, or the controller's last output `(*batch, H)`.
      read_weights: `(*batch, read heads, N)`, where the next step reads.
      write_weights: `(*batch, write heads, N)`, where the next step writes.
    """

    memory: Array
    controller: Any
    read_weights: Array
    write_weights: Array


# A kernel `(H, heads, P)` and its bias.
Dense = tuple[Array, Array]


def head_layers(params: NTMParams) -> tuple[Dense, Dense]:
    """The layer that tells the write heads what to erase and add, and the one that moves all heads.

    All heads move alike, so they move as one group: a step is bound by its count of operations.
    """
    reading, writing = params.read_heads, params.write_heads
    width = reading.bias.shape[1]
    editing = writing.kernel[..., width:], writing.bias[:, width:]
    addressing = (
        jnp.concatenate([reading.kernel, writing.kernel[..., :width]], axis=1),
        jnp.concatenate([reading.bias, writing.bias[:, :width]]),
    )
    return editing, addressing


def step(
    cell: Cell, layers: tuple[CellParams, Dense, Dense], state: NTMState, x_t: Array
) -> tuple[NTMState, tuple[Array, ...]]:
    """Returns the next state, and what led to it. `layers` are the controller and `head_layers`.

    What led to it is the controller's gates, what was read, the heads' numbers before the clip, and
    the output.
    """
    (params, editing, addressing), precision = layers, cell.precision
    edits = heads.instructions(*editing, hidden_of(state.controller), precision)
    memory = heads.write(state.memory, state.write_weights, heads.clipped(edits), precision)
    recalled = heads.read(memory, state.read_weights, precision)
    projected = cell.project(params, jnp.concatenate([x_t, recalled], axis=-1))
    controller, gates = cell.step(params, state.controller, projected)
    hidden = hidden_of(controller)
    controls = heads.instructions(*addressing, hidden, precision)
    weights = jnp.concatenate([state.read_weights, state.write_weights], axis=-2)
    weights = heads.address(memory, weights, heads.clipped(controls), precision)
    read_weights, write_weights = jnp.split(weights, [state.read_weights.shape[-2]], axis=-2)
    state = NTMState(memory, controller, read_weights, write_weights)
    return state, (*gates, recalled, edits, controls, hidden)


def run(
    cell: Cell,
    params: NTMParams,
    x: Array,
    state: NTMState,
    initial_state: NTMState,
    schedule: Schedule,
) -> tuple[Array, NTMState, NTMState | None]:
    """Returns the outputs, the last state, and all states or `None`."""
    layers = params.controller, *head_layers(params)

    # Recomputing a step costs no more than storing its many arrays the size of the memory.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def output_step(state: NTMState, x_t: Array) -> tuple[NTMState, Array]:
        state, _ = step(cell, layers, state, x_t)
        return state, hidden_of(state.controller)

    held = hidden_of(state.controller)
    x = schedule.without_padding(x)
    return scan_steps(output_step, x, state, initial_state, held, schedule, x.ndim - 2)
