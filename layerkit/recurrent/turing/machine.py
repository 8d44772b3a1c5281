"""The Neural Turing Machine over a sequence."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments, autodiff
from layerkit.recurrent import checks
from layerkit.recurrent.cells import CellParams, hidden_of
from layerkit.recurrent.definition import Cell
from layerkit.recurrent.loop import scan_steps
from layerkit.recurrent.schedule import Schedule, make_schedule
from layerkit.recurrent.states import starting_states
from layerkit.recurrent.turing import heads
from layerkit.recurrent.turing.heads import HeadParams

INITIAL_MEMORY = 1e-6  # A small constant learns faster than noise (Collier and Beel 2018).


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


def ntm(
    params: NTMParams,
    x: ArrayLike,
    state: NTMState | None = None,
    *,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    initial_state: NTMState | None = None,
    reverse: bool = False,
    hold_outputs: bool = False,
    return_states: bool = False,
    truncate_gradient: int | None = None,
    precision: PrecisionLike = None,
) -> tuple[Any, ...]:
    """The Neural Turing Machine (Graves et al. 2014).

    A step writes, reads, runs the controller, and then addresses::

        M(i) = M(i) * (1 - w(i) * erase) + w(i) * add     erase and add from the previous h
        h    = controller(x[t], Σ_i w(i) * M(i))
        w    = gate * softmax(strength * cosine(key, M)) + (1 - gate) * w
        w    = softmax(sharpness * log(shift ⊛ w + ε))

    `unroll` documents the options from `mask` to `truncate_gradient`. By default the
    `initial_state` has a memory of 1e-6, a controller at zero, and the heads at the softmax
    of their `initial_logits`.

    Args:
      params: the weights, whose shapes give the memory's size and the range of shifts.
      x: `(*batch, T, F)`.
      state: the state to start from, or `None` for `initial_state`.
      precision: that of the matrix products, as in `jnp.matmul`.

    Returns:
      The controller's outputs `(*batch, T, H)` and the last `NTMState`; with
      `return_states`, also an `NTMState` with a time axis after the batch axes.

    Examples:
      >>> import jax.numpy as jnp
      >>> from layerkit.recurrent import DenseParams, HeadParams, NTMParams, ntm
      >>> features, hidden, rows, columns, shifts = 2, 8, 16, 4, 3
      >>> def one_head(width):
      ...     start = 10 * jnp.eye(1, rows)
      ...     return HeadParams(jnp.ones((hidden, 1, width)), jnp.zeros((1, width)), start)
      >>> params = NTMParams(
      ...     DenseParams(jnp.ones((features + columns, hidden))),
      ...     read_heads=one_head(3 + columns + shifts),
      ...     write_heads=one_head(3 + columns + shifts + 2 * columns),
      ... )
      >>> outputs, state = ntm(params, jnp.ones((5, 7, features)))
      >>> outputs.shape, state.memory.shape
      ((5, 7, 8), (5, 16, 4))
    """
    x = checks.as_sequences("ntm", x)
    batch = x.shape[:-2]
    _check_params(params, x.shape)
    schedule = make_schedule(
        "ntm",
        x.shape[:-1],
        mask=mask,
        lengths=lengths,
        resets=resets,
        reverse=reverse,
        hold_outputs=hold_outputs,
        return_states=return_states,
        truncate_gradient=truncate_gradient,
    )
    dtype, working = checks.result_and_working_types("ntm", params, x, state, initial_state)
    params, x = autodiff.vary_together(checks.cast((params, x), working))
    default = default_state(
        type(params.controller), params.read_heads, params.write_heads, batch, working
    )
    state, initial_state = starting_states("ntm", default, state, initial_state, batch)
    cell = Cell(arguments.matmul_precision("ntm", precision))
    results = checks.cast(_run(cell, params, x, state, initial_state, schedule), dtype)
    return results if schedule.return_states else results[:2]


def default_state(
    kind: type, reading: HeadParams, writing: HeadParams, batch: tuple[int, ...], dtype: DTypeLike
) -> NTMState:
    """The state that `ntm` starts from when given none, for a controller of type `kind`."""
    size, rows = reading.kernel.shape[0], reading.initial_logits.shape[-1]

    def first_weights(group: HeadParams) -> Array:
        weights = jax.nn.softmax(group.initial_logits.astype(dtype))
        return jnp.broadcast_to(weights, (*batch, *weights.shape))

    return NTMState(
        jnp.full((*batch, rows, _columns(reading, writing)), INITIAL_MEMORY, dtype),
        checks.zero_state(kind, (*batch, size), dtype),
        first_weights(reading),
        first_weights(writing),
    )


@jax.jit(static_argnums=0)
def _run(
    cell: Cell,
    params: NTMParams,
    x: Array,
    state: NTMState,
    initial_state: NTMState,
    schedule: Schedule,
) -> tuple[Array, NTMState, NTMState | None]:
    precision = cell.precision
    reading, writing = params.read_heads, params.write_heads
    reads, width = reading.bias.shape
    editing = writing.kernel[..., width:], writing.bias[:, width:]
    # All heads move alike, so they move as one group: a step is bound by its count of operations.
    addressing = (
        jnp.concatenate([reading.kernel, writing.kernel[..., :width]], axis=1),
        jnp.concatenate([reading.bias, writing.bias[:, :width]]),
    )

    # Recomputing a step costs no more than storing its many arrays the size of the memory.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(state: NTMState, x_t: Array) -> tuple[NTMState, Array]:
        edits = heads.instructions(*editing, hidden_of(state.controller), precision)
        memory = heads.write(state.memory, state.write_weights, edits, precision)
        recalled = heads.read(memory, state.read_weights, precision)
        projected = cell.project(params.controller, jnp.concatenate([x_t, recalled], axis=-1))
        controller, _ = cell.step(params.controller, state.controller, projected)
        hidden = hidden_of(controller)
        controls = heads.instructions(*addressing, hidden, precision)
        weights = jnp.concatenate([state.read_weights, state.write_weights], axis=-2)
        weights = heads.address(memory, weights, controls, precision)
        read_weights, write_weights = jnp.split(weights, [reads], axis=-2)
        return NTMState(memory, controller, read_weights, write_weights), hidden

    held = hidden_of(state.controller)
    x = schedule.without_padding(x)
    return scan_steps(step, x, state, initial_state, held, schedule, x.ndim - 2)


def _columns(reading: HeadParams, writing: HeadParams) -> int:
    """`M`: a write head takes an erase and an add vector more than a read head does."""
    return (writing.kernel.shape[-1] - reading.kernel.shape[-1]) // 2


def _check_params(params: NTMParams, x_shape: tuple[int, ...]) -> None:
    checks.check_type("ntm", "params", params, NTMParams)
    checks.check_type("ntm", "params.controller", params.controller, *checks.GATE_COUNTS)
    groups = {"params.read_heads": params.read_heads, "params.write_heads": params.write_heads}
    for name, group in groups.items():
        _check_heads(name, group)
    reading, writing = params.read_heads, params.write_heads

    if reading.initial_logits.shape[1] != writing.initial_logits.shape[1]:
        raise ValueError(
            f"ntm: initial_logits has shape {reading.initial_logits.shape} for the read heads and "
            f"{writing.initial_logits.shape} for the write heads, but both must end in the "
            "memory's number of rows."
        )
    columns, width = _columns(reading, writing), reading.kernel.shape[-1]
    shifts = width - heads.SCALARS - columns
    if min(columns, shifts) < 1 or shifts % 2 == 0 or writing.kernel.shape[-1] % 2 != width % 2:
        raise ValueError(
            f"ntm: kernel has shape {reading.kernel.shape} for the read heads and "
            f"{writing.kernel.shape} for the write heads. For M columns of memory and shifts up "
            "to R, their last axes must be 3 + M + (2R + 1), and 2M more than that."
        )
    recalled = reading.kernel.shape[1] * columns
    source = f"x of shape {x_shape} beside {recalled} values read from memory"
    features = x_shape[-1] + recalled
    size = checks.check_cell("ntm", "params.controller", params.controller, features, source)
    for name, group in groups.items():
        if group.kernel.shape[0] != size:
            raise ValueError(
                f"ntm: {name}.kernel has shape {group.kernel.shape}, but a controller of {size} "
                f"units calls for {(size, *group.kernel.shape[1:])}."
            )


def _check_heads(name: str, group: HeadParams) -> None:
    checks.check_type("ntm", name, group, HeadParams)
    kernel, bias, logits = (checks.shape_of(field) for field in group)
    ranks_fit = len(kernel) == 3 and len(logits) == 2
    if not ranks_fit or bias != kernel[1:] or logits[0] != kernel[1] or 0 in logits:
        raise ValueError(
            f"ntm: {name} has shapes {kernel}, {bias} and {logits}, but (H, heads, P), "
            "(heads, P) and (heads, N) are needed, with at least one head and one row."
        )
