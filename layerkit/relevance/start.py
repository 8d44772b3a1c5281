"""The relevance that an explanation begins with."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from layerkit._core import arguments
from layerkit.relevance.shares import MASKED_BELOW

Array = jax.Array
OutputRelevance = ArrayLike | Callable[[Array], ArrayLike]


def check_unambiguous(op: str, output_shape: tuple[int, ...], x: Any) -> None:
    """Refuses an output that could hold a score for each sample, or for each class."""
    if len(output_shape) == 1 and any(a.shape[:1] == output_shape for a in jax.tree.leaves(x)):
        raise ValueError(
            f"{op}: the output has shape {output_shape}, as long as x's first axis, so it could "
            "hold a score for each sample or for each class. For samples, pass "
            "output_relevance=lambda y: y, or make the model return y[:, None]. For classes, pass "
            "output_relevance=lambda y: y * jax.nn.one_hot(target, len(y)), or make the model "
            "return y[None]."
        )


def check_class_axis(op: str, class_axis: Any, shape: tuple[int, ...]) -> int:
    axis = arguments.integer(op, "class_axis", class_axis, minimum=None)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"{op}: class_axis is {axis}, but the output has shape {shape}. "
            "Pass the axis that holds the classes."
        )
    return axis % len(shape)


def target_mask(op: str, target: Any, output: Array, logits: Array, axis: int) -> Array:
    """Marks the target along `axis`: by default the largest output."""
    if output.ndim == 0:
        if target is not None:
            raise ValueError(f"{op}: target is {target!r}, but the output is a scalar. Omit it.")
        return jnp.ones_like(output, bool)
    if target is None:
        # A sigmoid or a softmax can round different logits to the same output.
        largest = ~(output < output.max(axis, keepdims=True))
        least = jnp.finfo(logits.dtype).min
        index = jnp.where(largest, logits, least).argmax(axis, keepdims=True)
    else:
        index = _check_target(op, target, output.shape, axis)
    return jax.lax.broadcasted_iota(index.dtype, output.shape, axis) == index


def target_start(chosen: Array, logits: Array, axis: int, centered: Any) -> Array:
    """The target's logit; if `centered`, less the mean logit. `centered` may be traced."""
    start = jnp.where(chosen, logits, 0)
    if not isinstance(centered, jax.core.Tracer):
        if not arguments.flag("explain", "centered", centered):
            return start
        if logits.ndim == 0 or logits.shape[axis] == 1:
            raise ValueError(
                f"explain: centered is True, but the output has shape {logits.shape}, with one "
                "class, whose centred logit is zero. Omit centered."
            )
    if logits.ndim == 0:
        return start
    counts = (logits > MASKED_BELOW) & chosen.any(axis, keepdims=True) & (centered != 0)
    return start - jnp.where(counts, logits, 0) / jnp.maximum(counts.sum(axis, keepdims=True), 1)


def lacks_target(target: Any, shape: tuple[int, ...], axis: int) -> Array:
    """For each entry of `target`, or each sample if it is one number: is it out of range?"""
    index = jnp.asarray(target).astype(jnp.int32)
    outside = (index < -shape[axis]) | (index >= shape[axis])
    return outside if outside.ndim or axis == 0 else jnp.broadcast_to(outside, shape[:1])


def given_start(output_relevance: OutputRelevance, logits: Array, dtype: DTypeLike) -> Array:
    given = output_relevance(logits) if callable(output_relevance) else output_relevance
    start = arguments.as_array("explain", "output_relevance", given).astype(dtype)
    try:
        return jnp.zeros_like(logits, dtype) + jnp.broadcast_to(start, logits.shape)
    except ValueError as error:
        raise ValueError(
            f"explain: output_relevance has shape {start.shape}, which does not broadcast to the "
            f"output's {logits.shape}. Give it the output's shape."
        ) from error


def weights_of(start: Array, logits: Array) -> Array:
    """The weights that make `start` of the logits, and so say what is explained for any input."""
    counts = (start != 0) & (logits != 0)
    return jnp.where(counts, start, 0) / jnp.where(counts, logits, 1)


def weigh(weights: Array, logits: Array) -> Array:
    """Their product, which is zero where a weight is, even for a masked logit of −∞."""
    return weights * jnp.where(weights == 0, 0, logits.astype(weights.dtype))


def _check_target(op: str, target: Any, shape: tuple[int, ...], axis: int) -> Array:
    index = arguments.as_array(op, "target", target)
    if not jnp.issubdtype(index.dtype, jnp.integer):
        raise TypeError(
            f"{op}: target must be an integer or one for each sample, got dtype {index.dtype}. "
            "For one-hot labels, pass labels.argmax(-1)."
        )
    samples, classes = shape[:axis] + shape[axis + 1 :], shape[axis]
    if index.shape != tuple(samples[: index.ndim]):
        raise ValueError(
            f"{op}: target has shape {index.shape}, but the output has {shape}, with the classes "
            f"on axis {axis}. Pass one int, or an array of shape {tuple(samples)}."
        )
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(target)):
        known = np.asarray(target).astype(np.int64)
        outside = known[(known < -classes) | (known >= classes)]
        if outside.size:
            raise ValueError(
                f"{op}: target {outside[0]} is outside the output's axis {axis}, of size "
                f"{classes}. Pass a target from 0 to {classes - 1}, or another class_axis."
            )
    index = index.astype(jnp.int32).reshape(index.shape + (1,) * (len(samples) - index.ndim))
    index = jnp.expand_dims(index, axis)
    return jnp.where(index < 0, index + classes, index)
