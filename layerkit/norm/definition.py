"""Normalisation in the plainest JAX, as two steps: take the moments, then normalise by them.

Statistics and parameters have `x`'s shape without the reduced axes, and float32 at least.
In a group norm, each channel holds a copy of its group's statistics.
A `mask` has `x`'s rank and broadcasts to it.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from layerkit._core import identity
from layerkit._core.arguments import accumulator_type
from layerkit._core.dispatch import Backend

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class NormSpec:
    axes: tuple[int, ...]
    epsilon: float
    backend: Backend
    # How many neighbours along the last axis share their statistics.
    group_size: int = 1

    def pooled(self, statistic: Array) -> Array:
        """Gives each channel the mean of its group. This map is its own transpose."""
        if self.group_size == 1:
            return statistic
        *others, channels = statistic.shape
        groups = statistic.reshape(*others, channels // self.group_size, self.group_size)
        means = groups.mean(-1, keepdims=True)
        return jnp.broadcast_to(means, groups.shape).reshape(statistic.shape)

    def spread(self, statistic: Array) -> Array:
        """Gives a statistic the rank of `x`."""
        return jnp.expand_dims(statistic, self.axes)


def kept_shape(x: Array, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes)


def count(spec: NormSpec, x: Array, mask: Array | None) -> Array:
    """How many entries reach each statistic."""
    dtype = accumulator_type(x.dtype)
    shape = x.shape if mask is None else mask.shape
    copies = math.prod(x.shape[axis] for axis in spec.axes if mask is None or shape[axis] == 1)
    if mask is None:
        return jnp.asarray(copies, dtype)
    return mask.sum(spec.axes).astype(dtype) * jnp.asarray(copies, dtype)


def visible(values: Array, mask: Array | None) -> Array:
    """Zeros what the mask hides. A product with the mask would let NaN through."""
    return values if mask is None else jnp.where(mask, values, 0)


def centred(spec: NormSpec, x: Array, mean: Array, mask: Array | None) -> Array:
    return visible(x.astype(mean.dtype) - spec.spread(mean), mask)


def moments(spec: NormSpec, x: Array, mask: Array | None) -> tuple[Array, Array]:
    """The mean and the biased variance. Both are zero where nothing is visible."""
    x = x.astype(accumulator_type(x.dtype))
    divisor = jnp.maximum(count(spec, x, mask), 1)

    def average(values: Array) -> Array:
        return spec.pooled(values.sum(spec.axes) / divisor)

    mean = average(visible(x, mask))
    # A long sum of large values, such as the air in a CT scan, is off by more than their spread.
    error = average(centred(spec, x, mean, mask))
    mean = identity.call(add_rounding_error, add_rounding_error, None, mean, error)
    return mean, average(jnp.square(centred(spec, x, mean, mask)))


def add_rounding_error(_: None, value: Array, rounding_error: Array) -> Array:
    """In exact arithmetic this copies `value`. It is an op, so that a graph knows it for a copy."""
    return value + lax.stop_gradient(rounding_error)


def gain(spec: NormSpec, var: Array, scale: Array) -> Array:
    return scale * lax.rsqrt(var + spec.epsilon)


def normalize(
    spec: NormSpec, x: Array, mean: Array, var: Array, scale: Array, bias: Array, mask: Array | None
) -> Array:
    return affine(spec, x, mean, gain(spec, var, scale), bias, mask)


def train(spec: NormSpec, x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
    mean, var = moments(spec, x, None)
    return normalize(spec, x, mean, var, scale, bias, None), mean, var


def affine(
    spec: NormSpec, x: Array, mean: Array, gain: Array, bias: Array, mask: Array | None
) -> Array:
    """`(x − mean)·gain + bias`, in which hidden entries depend on `x` alone."""

    def apply(x: Array, mean: Array, gain: Array, bias: Array) -> Array:
        return centred(spec, x, mean, None) * spec.spread(gain) + spec.spread(bias)

    y = apply(visible(x, mask), mean, gain, bias)
    if mask is not None:
        y = jnp.where(mask, y, apply(x, *lax.stop_gradient((mean, gain, bias))))
    return y.astype(x.dtype)


def gradient_sums(
    spec: NormSpec, dy: Array, x: Array, mean: Array, mask: Array | None
) -> tuple[Array, Array]:
    """`Σ dy` and `Σ dy·(x − mean)`, over the visible entries."""
    dy = visible(dy.astype(mean.dtype), mask)
    return dy.sum(spec.axes), (dy * centred(spec, x, mean, mask)).sum(spec.axes)


def input_gradient(
    spec: NormSpec, dy: Array, x: Array, mean: Array, gain: Array, slope: Array, offset: Array
) -> Array:
    through_statistics = centred(spec, x, mean, None) * spec.spread(slope) + spec.spread(offset)
    return (dy.astype(gain.dtype) * spec.spread(gain) + through_statistics).astype(x.dtype)
