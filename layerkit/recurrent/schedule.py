"""The sequence options, reduced to what each step of each sequence must do."""

import dataclasses
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from layerkit._core import arguments


class SequenceOptions(TypedDict, total=False):
    """The keyword options that modules hand on; `unroll` documents them."""

    mask: ArrayLike | None
    lengths: ArrayLike | None
    resets: ArrayLike | None
    initial_state: Any
    reverse: bool
    hold_outputs: bool
    return_states: bool
    truncate_gradient: int | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """Flags of shape `(*batch, T)`, in the input's order. `None` costs nothing.

    Every implementation reads these, and none reads the options themselves.
    """

    valid: Array | None  # The step runs. `None`: all do.
    restart: Array | None  # The step is valid, and starts from the initial state.
    frozen: Array | None  # Neither the step's output nor its state is differentiated.
    reverse: bool = dataclasses.field(metadata={"static": True})
    hold_outputs: bool = dataclasses.field(metadata={"static": True})
    return_states: bool = dataclasses.field(metadata={"static": True})

    def without_padding(self, tree: Any) -> Any:
        """Zeroes the masked steps, so that NaN in them reaches no product."""
        if self.valid is None:
            return tree
        return select(self.valid, tree, jax.tree.map(jnp.zeros_like, tree))


def select(flags: Array, chosen: Any, otherwise: Any) -> Any:
    """`jnp.where` over two trees whose leaves all lead with the axes of `flags`."""

    def select_leaf(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, a.ndim)), a, b)

    return jax.tree.map(select_leaf, chosen, otherwise)


def make_schedule(
    caller: str,
    shape: tuple[int, ...],
    *,
    mask: ArrayLike | None,
    lengths: ArrayLike | None,
    resets: ArrayLike | None,
    reverse: bool,
    hold_outputs: bool,
    return_states: bool,
    truncate_gradient: int | None,
) -> Schedule:
    """Checks the sequence options against `shape`, which is `(*batch, T)`."""
    valid = None if mask is None else _step_flags(caller, "mask", mask, shape)
    if lengths is not None:
        within = _within_lengths(caller, lengths, shape)
        valid = within if valid is None else valid & within
    reverse = arguments.flag(caller, "reverse", reverse)
    running = jnp.ones(shape, bool) if valid is None else valid

    restart = None
    if resets is not None:
        restart = _restarts(_step_flags(caller, "resets", resets, shape), running, reverse)

    frozen = None
    if truncate_gradient is not None:
        steps = arguments.integer(
            caller, "truncate_gradient (None for all steps)", truncate_gradient
        )
        remaining = lax.cumsum(running.astype(jnp.int32), len(shape) - 1, reverse=not reverse)
        frozen = remaining > min(steps, jnp.iinfo(jnp.int32).max)

    return Schedule(
        valid,
        restart,
        frozen,
        reverse,
        arguments.flag(caller, "hold_outputs", hold_outputs),
        arguments.flag(caller, "return_states", return_states),
    )


@jax.jit(static_argnames="reverse")
def _restarts(resets: Array, valid: Array, reverse: bool) -> Array:
    """Marks the first valid step past each boundary, in running order."""
    if resets.size == 0:
        return resets
    axis = resets.ndim - 1
    # `segment` counts the boundaries crossed on the way to each step. In reverse, the
    # boundary that `resets[t]` marks is crossed after step t.
    boundaries = resets.astype(jnp.int32)
    segment = lax.cumsum(boundaries, axis, reverse=reverse) - (boundaries if reverse else 0)
    latest_run = lax.cummax(jnp.where(valid, segment, 0), axis, reverse=reverse)
    one_step_on = (-1, 1, 0) if reverse else (1, -1, 0)
    previous_run = lax.pad(latest_run, jnp.int32(0), [(0, 0, 0)] * axis + [one_step_on])
    return valid & (segment > previous_run)


def _step_flags(caller: str, name: str, flags: ArrayLike, shape: tuple[int, ...]) -> Array:
    flags = arguments.as_array(caller, name, flags)
    if flags.shape != shape:
        raise ValueError(
            f"{caller}: {name} has shape {flags.shape}, but x calls for {shape}: "
            "one flag for each step of each sequence, as (*batch, T)."
        )
    return arguments.as_flags(caller, name, flags)


def _within_lengths(caller: str, lengths: ArrayLike, shape: tuple[int, ...]) -> Array:
    lengths = arguments.as_array(caller, "lengths", lengths)
    if lengths.shape != shape[:-1]:
        raise ValueError(
            f"{caller}: lengths has shape {lengths.shape}, but x calls for {shape[:-1]}: "
            "one length for each sequence. Flags for each step go in mask."
        )
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(
            f"{caller}: lengths must be integers, but has dtype {lengths.dtype}. "
            "Use lengths.astype(int)."
        )
    # Beside an int32, a large uint32 would turn negative.
    step_type = jnp.uint32 if jnp.issubdtype(lengths.dtype, jnp.unsignedinteger) else jnp.int32
    with jax.numpy_dtype_promotion("standard"):
        return lax.broadcasted_iota(step_type, shape, len(shape) - 1) < lengths[..., None]
