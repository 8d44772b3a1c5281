"""The NTM under the gradient rule of the other layers, in plain JAX and on the kernels.

The forward pass saves the state that each step started from, and what `step.step` reports. Plain
JAX differentiates each step again from that state. docs/gradients.md has the kernels' formulas.

Both passes work on a state `(bank, controller)`. A bank is the memory's columns and then each
head's weights, end to end, which is how the kernels read them (`csrc/recurrent/turing/shape.h`).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from layerkit._core.native import Library
from layerkit.recurrent import gradient, native, xla
from layerkit.recurrent.cells import DenseParams, RNNParams, hidden_of
from layerkit.recurrent.definition import Cell
from layerkit.recurrent.schedule import Schedule
from layerkit.recurrent.turing import heads, step
from layerkit.recurrent.turing.step import NTMParams, NTMState
from layerkit.recurrent.xla import Saved


def _banked(state: NTMState | None) -> tuple[Array, Any] | None:
    if state is None:
        return None
    runs = jnp.concatenate([state.memory.mT, state.read_weights, state.write_weights], axis=-2)
    return _merge_last_two(runs), state.controller


def _unbanked(params: NTMParams, state: tuple[Array, Any] | None) -> Any:
    if state is None:
        return None
    (bank, controller), (rows, columns, reads, writes, _) = state, _sizes(params)
    runs = bank.reshape(*bank.shape[:-1], columns + reads + writes, rows)
    memory, *weights = jnp.split(runs, [columns, columns + reads], axis=-2)
    return NTMState(memory.mT, controller, *weights)


def _merge_last_two(array: Array) -> Array:
    return lax.collapse(array, array.ndim - 2)


def _sizes(params: NTMParams) -> tuple[int, ...]:
    """The memory's rows and columns, the read heads, the write heads, and the shifts."""
    reading, writing = params.read_heads, params.write_heads
    (reads, rows), columns = reading.initial_logits.shape, heads.columns(reading, writing)
    return rows, columns, reads, len(writing.bias), reading.bias.shape[1] - heads.SCALARS - columns


def _layers(params: NTMParams) -> tuple[Any, ...]:
    return params.controller, *step.head_layers(params)


def _plain_forward(
    cell: Cell, params: NTMParams, x: Array, state: Any, initial_state: Any, schedule: Schedule
) -> tuple[Any, Saved]:
    layers = _layers(params)

    def saving_step(start: NTMState, x_t: Array) -> tuple[NTMState, Saved]:
        state, (*gates, edits, controls, hidden) = step.step(cell, layers, start, x_t)
        kept = *gates, _merge_last_two(edits), _merge_last_two(controls), hidden
        return state, Saved(_banked(start), kept)

    def output_of(state: NTMState) -> Array:
        return hidden_of(state.controller)

    x = schedule.without_padding(x)
    return xla.scan_saving(saving_step, output_of, x, state, initial_state, schedule)


def _plain_backward(
    cell: Cell, params: NTMParams, x: Array, schedule: Schedule, saved: Saved, cotangents: Any
) -> tuple[Any, Array, Any, Any]:
    layers, to_params = jax.vjp(_layers, params)

    def step_back(d_layers: Any, kept: Any, d_end: NTMState) -> tuple[Any, Any, Array]:
        start, x_t = kept
        advance = functools.partial(step.step, cell)
        _, pullback, _ = jax.vjp(advance, layers, _unbanked(params, start), x_t, has_aux=True)
        d_own, d_start, d_x = pullback(d_end)
        return jax.tree.map(jnp.add, d_layers, d_own), d_start, d_x

    def with_output(d_end: NTMState, d_output: Array) -> NTMState:
        return d_end._replace(controller=xla.add_to_hidden(d_end.controller, d_output))

    kept = xla.move_time(saved.start, 0, x.ndim - 2), schedule.without_padding(x)
    zeros = jax.tree.map(jnp.zeros_like, layers)
    d_layers, d_x, *d_states = xla.scan_back(
        step_back, with_output, zeros, kept, schedule, cotangents
    )
    return to_params(d_layers)[0], schedule.without_padding(d_x), *d_states


def _kernel_weights(params: NTMParams) -> tuple[Any, list[Array]]:
    """The controller and the heads' layers. A dense controller is an RNN that reads no state."""
    controller = params.controller
    if isinstance(controller, DenseParams):
        kernel, bias = controller
        controller = RNNParams(kernel, kernel[:0], bias)
    return controller, list(map(_merge_last_two, jax.tree.leaves(step.head_layers(params))))


def _native_forward(
    library: Library,
    cell: Cell,
    params: NTMParams,
    x: Array,
    state: NTMState,
    initial_state: NTMState,
    schedule: Schedule,
    *,
    save: bool = True,
) -> tuple[Any, Saved]:
    controller, weights = _kernel_weights(params)
    args = controller, x, _banked(state), _banked(initial_state), schedule
    memory = native.Memory(_sizes(params), weights)
    (outputs, *states), saved = native.forward(library, cell, *args, save=save, memory=memory)
    return (outputs, *(_unbanked(params, each) for each in states)), saved


def _native_run(*args: Any) -> tuple[Array, Any, Any]:
    return _native_forward(*args, save=False)[0]


def _native_backward(
    library: Library,
    cell: Cell,
    params: NTMParams,
    x: Array,
    schedule: Schedule,
    saved: Saved,
    cotangents: Any,
) -> tuple[Any, Array, Any, Any]:
    (controller, weights), to_params = jax.vjp(_kernel_weights, params)
    d_outputs, *d_states = cotangents
    args = controller, x, schedule, saved, (d_outputs, *map(_banked, d_states))
    memory = native.Memory(_sizes(params), weights)
    d_weights, d_x, *d_states = native.backward(library, cell, *args, memory=memory)
    d_first, d_initial = (_unbanked(params, each) for each in d_states)
    return to_params(d_weights)[0], d_x, d_first, d_initial


def turing_machine(spec: gradient.Spec, *args: Any) -> tuple[Array, Any, Any]:
    """What forward mode differentiates."""
    _, cell = spec
    return step.run(cell, *args)


recurrence: Callable[..., tuple[Array, Any, Any]] = gradient.through_time(
    turing_machine,
    plain=gradient.Passes(step.run, _plain_forward, _plain_backward),
    kernels=gradient.Passes(_native_run, _native_forward, _native_backward),
)
