"""Runs a step on its own outputs."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit.recurrent.loop import Step, check_time_axis
from layerkit.recurrent.states import check_step_keeps_state, laid_out_like


def generate(
    step: Step,
    first: Any,
    state: Any,
    *,
    length: int,
    feedback: Callable[[Any, Any], Any],
    key: Array | None = None,
    time_axis: int = 1,
) -> tuple[Any, Any]:
    """Repeats `state, y = step(state, x)` and `x = feedback(y, key)`, from `x = first`.

    Args:
      step: a pure function `(state, x_t) -> (state, y_t)`, as for `unroll`.
      first: the first input, a pytree of arrays `(*batch, ...)`.
      state: the state to start from.
      length: how many inputs to generate.
      feedback: makes the next input from an output and a fresh key, which is `None` if
        `key` is. `temperature_sampler` makes one for logits.
      key: a random key.
      time_axis: where time goes in the result: the number of batch axes.

    Returns:
      The `length` generated inputs, without `first`, and the state. The step has not yet
      seen the last of them: to go on, pass it as `first` with that state.

    Examples:
      >>> import jax.numpy as jnp
      >>> from layerkit.recurrent import generate
      >>> def fibonacci(previous, current):
      ...     return current, previous + current
      >>> numbers, _ = generate(fibonacci, 1, 0, length=6, feedback=lambda y, _: y, time_axis=0)
      >>> numbers.tolist()
      [1, 2, 3, 5, 8, 13]
    """
    length = arguments.integer("generate", "length", length, minimum=0)
    first, state = jax.tree.map(jnp.asarray, (first, state))
    rank = min((leaf.ndim for leaf in jax.tree.leaves(first)), default=0)
    check_time_axis("generate", time_axis, "first", rank + 1)

    def advance(state: Any, x_t: Any, key: Array | None) -> tuple[Any, Any]:
        state, y_t = check_step_keeps_state("generate", state, step(state, x_t))
        return state, jax.tree.map(jnp.asarray, feedback(y_t, key))

    _, second = jax.eval_shape(advance, state, first, key)
    shapes = [jax.tree.map(jnp.shape, inputs) for inputs in (first, second)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"generate: first has shape {shapes[0]}, but feedback returns shape {shapes[1]}. "
            "Both are one step's input, without a time axis."
        )

    def promote(x_t: Any) -> Any:
        # Bytes may start a text that goes on in int32.
        return jax.tree.map(
            lambda leaf, a, b: leaf.astype(jnp.result_type(a, b)), x_t, first, second
        )

    def loop_step(carry: tuple[Any, Any], key: Array | None) -> tuple[Any, Any]:
        state, x_next = advance(*carry, key)
        x_next = promote(x_next)
        return (state, x_next), x_next

    keys = None if key is None else jax.random.split(key, length)
    carry = laid_out_like((state, promote(first)), (first, state, key), time_axis)
    (state, _), inputs = lax.scan(loop_step, carry, keys, length=length)
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, time_axis), inputs), state


def temperature_sampler(temperature: ArrayLike = 1.0) -> Callable[[Array, Array | None], Array]:
    """A `feedback` for `generate` that draws a token from `softmax(logits / temperature)`.

    A temperature of zero takes the largest logit, and needs no key. The temperature may be
    traced, and may hold one value for each sequence.

    Examples:
      >>> import jax.numpy as jnp
      >>> from layerkit.recurrent import temperature_sampler
      >>> temperature_sampler(0)(jnp.array([[0.1, 2.0, 0.3]]), None).tolist()
      [1]
    """
    known = None if isinstance(temperature, jax.core.Tracer) else np.asarray(temperature)
    if known is not None and not np.all((known >= 0) & np.isfinite(known)):
        raise ValueError(
            f"temperature_sampler: temperature must be finite and at least 0, but is {temperature}."
        )

    def sample(logits: Array, key: Array | None) -> Array:
        if jnp.shape(temperature) not in ((), logits.shape[:-1]):
            raise ValueError(
                f"temperature_sampler: temperature has shape {jnp.shape(temperature)}, but logits "
                f"of shape {logits.shape} call for a scalar or {logits.shape[:-1]}."
            )
        if known is not None and not known.any():
            return jnp.argmax(logits, axis=-1)
        if key is None:
            raise ValueError(
                f"temperature_sampler: sampling at temperature {temperature} needs a key. "
                "Pass key=jax.random.key(0) to generate, or a temperature of 0."
            )
        # The Gumbel-max trick, with the noise scaled and not the logits: nothing is
        # divided by a small temperature, and zero is greedy.
        noise = jax.random.gumbel(key, logits.shape, arguments.accumulator_type(logits.dtype))
        scale = jnp.broadcast_to(jnp.asarray(temperature, noise.dtype), logits.shape[:-1])[
            ..., None
        ]
        return jnp.argmax(logits.astype(noise.dtype) + scale * noise, axis=-1)

    return sample
