"""The layers as calls of the C++ kernels in `csrc/recurrent`, whose `layer.h` reads them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from layerkit._core.native import Library, Options
from layerkit._core.partitioning import BatchAxes
from layerkit.recurrent.cells import LSTMParams, RNNParams
from layerkit.recurrent.definition import Cell
from layerkit.recurrent.schedule import Schedule
from layerkit.recurrent.xla import Saved

_VALID, _RESTART, _FROZEN = 1, 2, 4
# The activations of an RNN that have a kernel, and the names of those kernels' cells.
RNN_CELLS: dict[Any, str] = {jnp.tanh: "rnn_tanh", jax.nn.relu: "rnn_relu"}


class Memory(NamedTuple):
    """What makes a cell the controller of an NTM, whose state then starts with its bank."""

    # Rows, columns, read heads, write heads and shifts.
    sizes: Sequence[int]
    # The kernel and the bias that give the edits, and then those that give the controls.
    weights: list[Array]

    def saved_widths(self, size: int) -> list[int]:
        """Those of what was read, of the edits, of the controls and of the output."""
        _, columns, reads, *_ = self.sizes
        return [reads * columns, *(len(bias) for bias in self.weights[1::2]), size]


class _Request(NamedTuple):
    """One direction's part of a kernel's call. `finish` takes that part's results."""

    kernel: str
    results: list[jax.ShapeDtypeStruct]
    inputs: list[Array]
    options: Options
    batch_axes: BatchAxes
    finish: Callable[[Sequence[Array]], Any]
    sample_inputs: int = 0


def _call(library: Library, first: _Request, *second: _Request) -> list[Any]:
    requests, count = (first, *second), len(first.results)
    results = library.call(
        first.kernel,
        first.results * len(requests),
        *(array for request in requests for array in request.inputs),
        options={**first.options, "both_directions": bool(second)},
        sample_inputs=0 if second else first.sample_inputs,
        batch_axes=(
            list(first.batch_axes[0]) * len(requests),
            list(first.batch_axes[1]) * len(requests),
        ),
    )
    return [each.finish(results[i * count : (i + 1) * count]) for i, each in enumerate(requests)]


def forward(library: Library, *args: Any, **options: Any) -> tuple[Any, Any]:
    """`xla.forward`. Without `save`, its second result is `None`."""
    return _call(library, _forward(*args, **options))[0]


def backward(library: Library, *args: Any, **options: Any) -> tuple[Any, Array, Any, Any]:
    """`xla.backward`. With a `memory`, the first gradient is that of `(params, memory.weights)`."""
    return _call(library, _backward(*args, **options))[0]


def forward_both(library: Library, cell: Cell, directions: Any, *, save: bool) -> list[Any]:
    """`forward` on each of two tuples of arguments. They differ in direction, and in no shape."""
    return _call(library, *(_forward(cell, *args, save=save) for args in directions))


def backward_both(library: Library, cell: Cell, directions: Any) -> list[Any]:
    return _call(library, *(_backward(cell, *args) for args in directions))


def run(library: Library, cell: Cell, *args: Any) -> tuple[Array, Any, Any]:
    """`definition.run`."""
    return forward(library, cell, *args, save=False)[0]


def _forward(
    cell: Cell,
    params: Any,
    x: Array,
    state: Any,
    initial_state: Any,
    schedule: Schedule,
    *,
    save: bool = True,
    memory: Memory | None = None,
) -> _Request:
    *batch, steps, _ = x.shape
    parts, structure = jax.tree.flatten(state)
    widths, count = [part.shape[-1] for part in parts], len(parts)
    shown_widths = widths if schedule.return_states else widths[-1:]
    saved_widths = widths + widths[-1:] * (1 if isinstance(params, RNNParams) else 4)
    saved_widths += memory.saved_widths(widths[-1]) if memory else []
    saved_widths = saved_widths if save else []
    per_sequence = [_flags(schedule, x), x, *parts, *jax.tree.leaves(initial_state)]
    weights, returned = _weights(params, memory), count + len(shown_widths)

    def finish(results: Sequence[Array]) -> tuple[Any, Any]:
        shown = [array.reshape(*batch, *array.shape[1:]) for array in results[:returned]]
        outputs = shown[-1]
        states = jax.tree.unflatten(structure, shown[count:]) if schedule.return_states else None
        if schedule.return_states and not schedule.hold_outputs:
            outputs = schedule.without_padding(outputs)
        kept = [array.reshape(steps, *batch, array.shape[-1]) for array in results[returned:]]
        saved = (
            Saved(jax.tree.unflatten(structure, kept[:count]), tuple(kept[count:]))
            if save
            else None
        )
        return (outputs, jax.tree.unflatten(structure, shown[:count]), states), saved

    return _Request(
        "recurrent_forward",
        [_floats((math.prod(batch), width)) for width in widths]
        + [_floats((math.prod(batch), steps, width)) for width in shown_widths]
        + [_floats((steps, math.prod(batch), width)) for width in saved_widths],
        [*(_merge(array, 0, batch) for array in per_sequence), *weights],
        _options(cell, params, schedule, memory),
        ([0] * len(per_sequence) + [None] * len(weights), [0] * returned + [1] * len(saved_widths)),
        finish,
        sample_inputs=0 if save else len(per_sequence),
    )


def _backward(
    cell: Cell,
    params: Any,
    x: Array,
    schedule: Schedule,
    saved: Saved,
    cotangents: Any,
    *,
    memory: Memory | None = None,
) -> _Request:
    d_outputs, d_state, d_states = cotangents
    d_traces = [d_outputs]
    if schedule.return_states:
        *d_others, d_hidden = jax.tree.leaves(d_states)
        d_shown = d_outputs if schedule.hold_outputs else schedule.without_padding(d_outputs)
        d_traces = [*d_others, d_hidden + d_shown]
    weights, (parts, structure) = _weights(params, memory), jax.tree.flatten(d_state)
    batch = x.shape[:-2]
    per_sequence = [
        _merge(array, 0, batch) for array in (_flags(schedule, x), x, *parts, *d_traces)
    ]
    per_step = [_merge(array, 1, batch) for array in jax.tree.leaves(saved)]
    like_results = x, *parts, *parts

    def finish(results: Sequence[Array]) -> tuple[Any, ...]:
        d_x, *gradients = (
            result.reshape(like.shape)
            for result, like in zip(results, (*like_results, *weights), strict=True)
        )
        count = len(parts)
        pairs = zip(params, gradients[-4:], strict=False)
        d_params = type(params)(
            *(None if weight is None else gradient for weight, gradient in pairs)
        )
        d_first, d_initial = (
            jax.tree.unflatten(structure, gradients[start : start + count]) for start in (0, count)
        )
        return (
            (d_params, gradients[2 * count : -4]) if memory else d_params,
            d_x,
            d_first,
            d_initial,
        )

    return _Request(
        "recurrent_backward",
        [_floats(_merge(array, 0, batch).shape) for array in like_results]
        + [_floats(array.shape) for array in weights],
        [*per_sequence, *per_step, *weights],
        _options(cell, params, schedule, memory),
        (
            [0] * len(per_sequence) + [1] * len(per_step) + [None] * len(weights),
            [0] * len(like_results) + [None] * len(weights),
        ),
        finish,
    )


def _merge(array: Array, axis: int, batch: Sequence[int]) -> Array:
    """Makes one axis of the batch axes, which start at `axis`."""
    return array.reshape(*array.shape[:axis], math.prod(batch), *array.shape[axis + len(batch) :])


def _options(cell: Cell, params: Any, schedule: Schedule, memory: Memory | None) -> Options:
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
        "summed": params.input_kernel is None,
        **({"memory": memory.sizes} if memory else {}),
    }


def _flags(schedule: Schedule, x: Array) -> Array:
    valid = jnp.ones(x.shape[:-1], bool) if schedule.valid is None else schedule.valid
    flags = _VALID * valid.astype(jnp.uint8)
    for bit, marked in ((_RESTART, schedule.restart), (_FROZEN, schedule.frozen)):
        if marked is not None:
            flags += bit * marked.astype(jnp.uint8)
    return flags


def _weights(params: Any, memory: Memory | None) -> list[Array]:
    """The heads', the two kernels, the bias, and up to `3H` more: peepholes or the hidden bias."""
    input_kernel, hidden_kernel, bias = params[:3]
    extra = params[3] if len(params) > 3 else None
    width = hidden_kernel.shape[1]
    input_kernel = jnp.zeros((0, width), jnp.float32) if input_kernel is None else input_kernel
    extras = width // 4 * 3 if isinstance(params, LSTMParams) else width
    bias = jnp.zeros(width, jnp.float32) if bias is None else bias
    extra = jnp.zeros(extras, jnp.float32) if extra is None else extra
    return [*(memory.weights if memory else ()), input_kernel, hidden_kernel, bias, extra]


def _floats(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)
