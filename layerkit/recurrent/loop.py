"""Runs any step over a sequence, under the sequence options."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit.recurrent.schedule import Schedule, make_schedule, select
from layerkit.recurrent.states import check_step_keeps_state, laid_out_like, starting_states

Step = Callable[[Any, Any], tuple[Any, Any]]


def unroll(
    step: Step,
    x: Any,
    state: Any,
    *,
    time_axis: int = 1,
    mask: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    initial_state: Any = None,
    reverse: bool = False,
    hold_outputs: bool = False,
    return_states: bool = False,
    truncate_gradient: int | None = None,
) -> tuple[Any, ...]:
    """Runs `state, y[t] = step(state, x[t])` along `time_axis`.

    The options from `mask` on mean the same for `rnn`, `lstm`, `gru`, `ntm` and the modules.

    Args:
      step: a pure function `(state, x_t) -> (state, y_t)`. It sees the whole batch, with
        zeros for the input of a masked step.
      x: a pytree of arrays `(*batch, T, ...)`.
      state: a pytree of arrays `(*batch, ...)`, or `None` to start from `initial_state`.
      time_axis: the axis of `T`. The axes before it are batch axes.
      mask: `(*batch, T)` booleans or integers. A false step keeps the state and outputs zeros,
        and its input affects no value or gradient. It may lie anywhere in the sequence.
      lengths: `(*batch,)` integers. Masks every step `t >= lengths`.
      resets: like `mask`. True at `t` marks a boundary between steps `t - 1` and `t`. The
        first valid step past it, in running order, starts from `initial_state`.
      initial_state: what a reset restores, with or without the batch axes. By default `state`.
      reverse: runs from the last step to the first. Outputs stay in the order of `x`.
      hold_outputs: a masked step repeats the last output, zeros before the first.
      return_states: adds a third result, the state after every step.
      truncate_gradient: differentiates only this many valid steps, the last in running
        order, of each entry of the batch.

    Returns:
      `(outputs, state)`, or `(outputs, state, states)`. `outputs` and `states` have time
      on `time_axis`.

    Examples:
      A running sum that skips one step and restarts at another:

      >>> import jax.numpy as jnp
      >>> from layerkit.recurrent import unroll
      >>> def add(total, x_t):
      ...     return total + x_t, total + x_t
      >>> sums, total = unroll(
      ...     add,
      ...     jnp.array([[1, 2, 3, 4, 5]]),
      ...     jnp.array([0]),
      ...     mask=jnp.array([[1, 0, 1, 1, 1]]),
      ...     resets=jnp.array([[0, 0, 0, 1, 0]]),
      ... )
      >>> sums.tolist(), total.tolist()
      ([[1, 0, 4, 4, 9]], [9])
    """
    x = jax.tree.map(jnp.asarray, x)
    shape = _batch_and_time(x, time_axis)
    schedule = make_schedule(
        "unroll",
        shape,
        mask=mask,
        lengths=lengths,
        resets=resets,
        reverse=reverse,
        hold_outputs=hold_outputs,
        return_states=return_states,
        truncate_gradient=truncate_gradient,
    )
    template = jax.tree.map(jnp.asarray, initial_state if state is None else state)
    _check_batch_axes("initial_state" if state is None else "state", template, shape[:-1])
    state, initial_state = starting_states("unroll", template, state, initial_state, shape[:-1])

    def checked_step(state: Any, x_t: Any) -> tuple[Any, Any]:
        new_state, y_t = check_step_keeps_state("unroll", state, step(state, x_t))
        y_t = jax.tree.map(jnp.asarray, y_t)
        _check_batch_axes("step's output", y_t, shape[:-1])
        return new_state, y_t

    held = None
    if schedule.hold_outputs and schedule.valid is not None:
        x_t = jax.tree.map(lambda leaf: leaf.sum(time_axis, dtype=leaf.dtype), x)
        _, y_t = jax.eval_shape(checked_step, state, x_t)
        held = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), y_t)
    x = schedule.without_padding(x)
    outputs, state, states = scan_steps(
        checked_step, x, state, initial_state, held, schedule, time_axis
    )
    return (outputs, state, states) if schedule.return_states else (outputs, state)


def scan_steps(
    step: Step,
    x: Any,
    state: Any,
    initial_state: Any,
    held: Any,
    schedule: Schedule,
    time_axis: int,
) -> tuple[Any, Any, Any]:
    """The loop behind every layer. Returns outputs, the last state, and all states or `None`.

    `x` is already without padding. `held` is the output before the first valid step, and
    is read only where outputs are held.
    """
    holds = schedule.hold_outputs and schedule.valid is not None

    def scheduled_step(carry: tuple[Any, Any], inputs: tuple[Any, Schedule]) -> tuple[Any, Any]:
        (previous, held), (x_t, now) = carry, inputs
        start = previous if now.restart is None else select(now.restart, initial_state, previous)
        state, y_t = step(start, x_t)
        if now.valid is not None:
            state = select(now.valid, state, previous)
            y_t = select(now.valid, y_t, held) if holds else now.without_padding(y_t)
        if now.frozen is not None:
            state, y_t = select(now.frozen, lax.stop_gradient((state, y_t)), (state, y_t))
        return (state, y_t if holds else None), (y_t, state if now.return_states else None)

    carry = laid_out_like((state, held if holds else None), (x, schedule, initial_state), time_axis)
    (state, _), stacked = scan_over_time(
        scheduled_step, carry, (x, schedule), time_axis, reverse=schedule.reverse
    )
    outputs, states = stacked
    return outputs, state, states


def scan_over_time(
    step: Step, carry: Any, inputs: Any, time_axis: int, *, reverse: bool
) -> tuple[Any, Any]:
    """`lax.scan` along `time_axis` of the inputs and of the stacked results."""
    inputs = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, time_axis, 0), inputs)
    carry, stacked = lax.scan(step, carry, inputs, reverse=reverse)
    return carry, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, time_axis), stacked)


def check_time_axis(caller: str, time_axis: int, tree_name: str, rank: int) -> None:
    """Raises unless `time_axis` is a static axis of arrays with `rank` axes."""
    if arguments.integer(caller, "time_axis", time_axis, minimum=None) not in range(rank):
        raise ValueError(
            f"{caller}: time_axis is {time_axis}, but must lie between 0 and {rank - 1} for "
            f"this {tree_name}. It is the number of batch axes: 0 for a single sequence."
        )


def _batch_and_time(x: Any, time_axis: int) -> tuple[int, ...]:
    shapes = [leaf.shape for leaf in jax.tree.leaves(x)]
    if not shapes:
        raise ValueError(f"unroll: x holds no array: {x!r}. To run without inputs, use generate.")
    check_time_axis("unroll", time_axis, "x", min(map(len, shapes)))
    if len({shape[: time_axis + 1] for shape in shapes}) > 1:
        raise ValueError(
            f"unroll: the arrays in x have shapes {shapes}, but must share their batch and "
            f"time axes, the first {time_axis + 1}."
        )
    return shapes[0][: time_axis + 1]


def _check_batch_axes(name: str, tree: Any, batch: tuple[int, ...]) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if leaf.shape[: len(batch)] != batch:
            raise ValueError(
                f"unroll: {name}{jax.tree_util.keystr(path)} has shape {leaf.shape}, but must "
                f"lead with the batch axes of x, {batch}: those before time_axis."
            )
