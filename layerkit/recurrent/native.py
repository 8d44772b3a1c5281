"""The layers as calls of the C++ kernels in `csrc/recurrent`, whose `layer.h` reads them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from layerkit._core.native import Library, Options
from layerkit.recurrent.cells import LSTMParams, LSTMState, RNNParams, hidden_of
from layerkit.recurrent.definition import Cell
from layerkit.recurrent.schedule import Schedule
from layerkit.recurrent.xla import Saved

_VALID, _RESTART, _FROZEN = 1, 2, 4
# The activations of an RNN that have a kernel, and the names of those kernels' cells.
RNN_CELLS = {jnp.tanh: "rnn_tanh", jax.nn.relu: "rnn_relu"}


def run(library: Library, cell: Cell, *args: Any) -> tuple[Array, Any, Any]:
    """`definition.run`."""
    return _forward(library, cell, *args, save=False)[0]


def forward(library: Library, cell: Cell, *args: Any) -> tuple[Any, Saved]:
    """`xla.forward`."""
    results, saved = _forward(library, cell, *args, save=True)
    parts = len(jax.tree.leaves(results[1]))
    return results, Saved(_as_state(saved[:parts]), tuple(saved[parts:]))


def backward(
    library: Library,
    cell: Cell,
    params: Any,
    x: Array,
    schedule: Schedule,
    saved: Saved,
    cotangents: Any,
) -> tuple[Any, Array, Any, Any]:
    """`xla.backward`."""
    d_outputs, d_state, d_states = cotangents
    d_traces = [d_outputs]
    if schedule.return_states:
        *d_others, d_hidden = jax.tree.leaves(d_states)
        d_shown = d_outputs if schedule.hold_outputs else schedule.without_padding(d_outputs)
        d_traces = [*d_others, d_hidden + d_shown]
    weights, parts = _weights(params), jax.tree.leaves(d_state)
    batch = x.shape[:-2]
    per_sequence = [
        _merge(array, 0, batch) for array in (_flags(schedule, x), x, *parts, *d_traces)
    ]
    per_step = [_merge(array, 1, batch) for array in jax.tree.leaves(saved)]
    like_results = x, *parts, *parts
    results = library.call(
        "recurrent_backward",
        [_floats(_merge(array, 0, batch).shape) for array in like_results]
        + [_floats(array.shape) for array in weights],
        *per_sequence,
        *per_step,
        *weights,
        options=_options(cell, params, schedule),
        batch_axes=(
            [0] * len(per_sequence) + [1] * len(per_step) + [None] * len(weights),
            [0] * len(like_results) + [None] * len(weights),
        ),
    )
    d_x, *gradients = (
        result.reshape(like.shape)
        for result, like in zip(results, (*like_results, *weights), strict=True)
    )
    count = len(parts)
    pairs = zip(params, gradients[2 * count :], strict=False)
    d_params = type(params)(*(None if weight is None else gradient for weight, gradient in pairs))
    return d_params, d_x, _as_state(gradients[:count]), _as_state(gradients[count : 2 * count])


def _forward(
    library: Library,
    cell: Cell,
    params: Any,
    x: Array,
    state: Any,
    initial_state: Any,
    schedule: Schedule,
    *,
    save: bool,
) -> tuple[Any, list[Array]]:
    *batch, steps, _ = x.shape
    size, parts = params.hidden_kernel.shape[0], len(jax.tree.leaves(state))
    traces = parts if schedule.return_states else 1
    per_sequence = [_flags(schedule, x), x, *jax.tree.leaves((state, initial_state))]
    gates = 1 if isinstance(params, RNNParams) else 4
    weights, kept = _weights(params), parts + gates if save else 0
    results = library.call(
        "recurrent_forward",
        [_floats((math.prod(batch), size))] * parts
        + [_floats((math.prod(batch), steps, size))] * traces
        + [_floats((steps, math.prod(batch), size))] * kept,
        *(_merge(array, 0, batch) for array in per_sequence),
        *weights,
        options=_options(cell, params, schedule),
        sample_inputs=0 if save else len(per_sequence),
        batch_axes=(
            [0] * len(per_sequence) + [None] * len(weights),
            [0] * (parts + traces) + [1] * kept,
        ),
    )
    shown = [array.reshape(*batch, *array.shape[1:]) for array in results[: parts + traces]]
    outputs, states = shown[-1], _as_state(shown[parts:]) if schedule.return_states else None
    if schedule.return_states and not schedule.hold_outputs:
        outputs = schedule.without_padding(hidden_of(states))
    saved = [array.reshape(steps, *batch, size) for array in results[parts + traces :]]
    return (outputs, _as_state(shown[:parts]), states), saved


def _merge(array: Array, axis: int, batch: Sequence[int]) -> Array:
    """Makes one axis of the batch axes, which start at `axis`."""
    return array.reshape(*array.shape[:axis], math.prod(batch), *array.shape[axis + len(batch) :])


def _options(cell: Cell, params: Any, schedule: Schedule) -> Options:
    if isinstance(params, LSTMParams):
        kind = "lstm" if params.peephole is None else "lstm_with_peepholes"
    elif isinstance(params, RNNParams):
        kind = RNN_CELLS[cell.activation]
    else:
        kind = "gru" if cell.reset_after else "gru_reset_first"
    return {
        "cell": kind,
        "reverse": schedule.reverse,
        # The states at every step are held outputs.
        "holds": schedule.hold_outputs or schedule.return_states,
        "all_parts": schedule.return_states,
    }


def _flags(schedule: Schedule, x: Array) -> Array:
    valid = jnp.ones(x.shape[:-1], bool) if schedule.valid is None else schedule.valid
    flags = _VALID * valid.astype(jnp.uint8)
    for bit, marked in ((_RESTART, schedule.restart), (_FROZEN, schedule.frozen)):
        if marked is not None:
            flags += bit * marked.astype(jnp.uint8)
    return flags


def _weights(params: Any) -> list[Array]:
    """The two kernels, the bias, and up to `3H` more: the peepholes or the hidden bias."""
    input_kernel, hidden_kernel, bias, extra = (*params, None)[:4]
    size, width = hidden_kernel.shape
    bias = jnp.zeros(width, jnp.float32) if bias is None else bias
    extra = jnp.zeros(min(3 * size, width), jnp.float32) if extra is None else extra
    return [input_kernel, hidden_kernel, bias, extra]


def _as_state(parts: Any) -> Any:
    return LSTMState(*parts) if len(parts) == 2 else parts[0]


def _floats(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
