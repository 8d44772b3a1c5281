"""The Neural Turing Machine over a sequence."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments, autodiff, dispatch
from layerkit._core.dispatch import Implementation
from layerkit.recurrent import checks
from layerkit.recurrent.definition import Cell
from layerkit.recurrent.schedule import make_schedule
from layerkit.recurrent.states import laid_out_like, starting_states
from layerkit.recurrent.turing import gradient, heads
from layerkit.recurrent.turing.heads import HeadParams
from layerkit.recurrent.turing.step import NTMParams, NTMState

INITIAL_MEMORY = 1e-6  # A small constant learns faster than noise (Collier and Beel 2018).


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
    implementation: Implementation = None,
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
      implementation: `"native"`, `"xla"`, or `None` for the fastest on the platform.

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
    state, initial_state = laid_out_like((state, initial_state), x, len(batch))
    cell = Cell(arguments.matmul_precision("ntm", precision))
    backend = dispatch.choose_backend("ntm", implementation, x.dtype)
    # The gradient rule gains nothing where no kernel can follow.
    run = _compiled_definition if backend.implementation == "xla" else gradient.recurrence
    results = checks.cast(run((backend, cell), params, x, state, initial_state, schedule), dtype)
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
        jnp.full((*batch, rows, heads.columns(reading, writing)), INITIAL_MEMORY, dtype),
        checks.zero_state(kind, (*batch, size), dtype),
        first_weights(reading),
        first_weights(writing),
    )


# Outside `jax.jit`, a bare scan would be compiled anew at every call.
_compiled_definition = jax.jit(gradient.turing_machine, static_argnums=0)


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
    columns, width = heads.columns(reading, writing), reading.kernel.shape[-1]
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
