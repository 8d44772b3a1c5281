"""The public norms: they check their arguments, and hand a `NormSpec` to the rules."""

import dataclasses
import warnings
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from layerkit._core import arguments, sharding
from layerkit._core.autodiff import vary_together
from layerkit._core.dispatch import Implementation, choose_backend
from layerkit.norm import definition, gradient
from layerkit.norm.definition import NormSpec

Axes = int | Sequence[int]


class Statistics(NamedTuple):
    mean: jax.Array
    var: jax.Array
    entries: jax.Array


def batch_norm_train(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes | None = None,
    epsilon: float = 1e-5,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Normalises `x` by its own statistics (Ioffe and Szegedy 2015).

    `y = (x − mean) / √(var + epsilon) · scale + bias`. Gradients flow through all three results.

    Args:
      x: an array of any rank.
      scale: `x`'s shape without the reduced axes.
      bias: likewise.
      reduction_axes: by default every axis but the last.
      epsilon: added to the variance.
      mask: booleans or integers that broadcast to `x`. An entry where it is false, even a NaN,
        is normalised like the rest, but reaches neither the statistics nor any gradient but its
        own.
      axis_name: an axis of `vmap` or `shard_map` to take the statistics over too. Each shard
        weighs as much as it has visible entries.
      implementation: `"native"`, `"xla"`, or None for the fastest on the platform.

    Returns:
      `(y, mean, var)`. The variance is biased. Both statistics are float32 at least, and zero
      where no entry is visible.

    Examples:
      >>> y, mean, var = batch_norm_train(jnp.array([[1.0], [5.0]]), epsilon=0.0)
      >>> y.ravel().tolist(), mean.tolist(), var.tolist()
      ([-1.0, 1.0], [3.0], [4.0])
    """
    y, statistics = train(
        "batch_norm_train", x, scale, bias, reduction_axes, epsilon, mask, axis_name, implementation
    )
    return y, statistics.mean, statistics.var


def batch_norm_inference(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    reduction_axes: Axes | None = None,
    epsilon: float = 1e-5,
) -> jax.Array:
    """Normalises `x` by given statistics: `(x − mean) / √(var + epsilon) · scale + bias`.

    `mean` and `var` are shaped like `scale`, and do not affect the result's type. The other
    arguments are those of `batch_norm_train`.

    Examples:
      >>> mean, var = jnp.array([3.0]), jnp.array([4.0])
      >>> batch_norm_inference(jnp.array([[7.0]]), mean, var, epsilon=0.0).tolist()
      [[2.0]]
    """
    op = "batch_norm_inference"
    spec, x, scale, bias = _check(op, x, scale, bias, reduction_axes, epsilon, None)
    mean, var = (
        _per_feature(op, name, value, x, spec.axes).astype(scale.dtype)
        for name, value in (("mean", mean), ("var", var))
    )
    return gradient.normalize(spec, x, mean, var, scale, bias, None)


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    epsilon: float = 1e-6,
    implementation: Implementation = None,
) -> jax.Array:
    """Normalises each group of channels in each sample (Wu and He 2018).

    `y = (x − mean) / √(var + epsilon) · scale + bias`, with the mean and the biased variance taken
    over every axis but the first, within a group. A group for each channel gives instance norm.

    Args:
      x: `(N, ..., C)`. Axis 0 is always the batch, so give a single sample one: `x[None]`.
      scale: `(C,)`.
      bias: `(C,)`.
      num_groups: divides `C`. Neighbouring channels form a group.
      epsilon: added to the variance. PyTorch's default is 1e-5.
      implementation: `"native"`, `"xla"`, or None for the fastest on the platform.

    Examples:
      >>> group_norm(jnp.array([[1.0, 5.0, 7.0, 6.0]]), num_groups=2, epsilon=0.0).tolist()
      [[-1.0, 1.0, 1.0, -1.0]]
    """
    return in_groups("group_norm", x, scale, bias, num_groups, epsilon, implementation)


def in_groups(
    op: str,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    num_groups: int,
    epsilon: float,
    implementation: Implementation,
) -> jax.Array:
    """`group_norm`, whose errors name `op`."""
    x = as_samples(op, x)
    size = divide_channels(op, x.shape[-1], "num_groups", num_groups)
    if size == 1 and all(length == 1 for length in x.shape[1:-1]):
        warnings.warn(
            f"{op}: x has shape {x.shape}, so each group holds one value. The norm erases its "
            "input, and returns the bias. Use a larger input, less downsampling, or fewer groups.",
            stacklevel=3,
        )
    spec, x, scale, bias = _check(op, x, scale, bias, None, epsilon, implementation)
    spec = dataclasses.replace(spec, axes=spec.axes[1:], group_size=size)
    return sharding.partitioned(_each_sample, spec, x, scale, bias)


def _each_sample(spec: NormSpec, x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
    shape = definition.kept_shape(x, spec.axes)
    return gradient.train(spec, x, jnp.broadcast_to(scale, shape), jnp.broadcast_to(bias, shape))[0]


def as_samples(op: str, x: ArrayLike) -> jax.Array:
    x = arguments.as_array(op, "x", x)
    if x.ndim < 2:
        raise ValueError(
            f"{op}: x must be (N, ..., C), got shape {x.shape}. For one sample, use x[None]."
        )
    return x


def divide_channels(
    op: str, channels: int, name: str, value: int, hint: str = arguments.CHANNELS_LAST
) -> int:
    divisor = arguments.integer(op, name, value)
    if channels % divisor or not channels:
        raise ValueError(
            f"{op}: {name} is {divisor}, but there are {channels} channels. "
            f"Pass a divisor of that. {hint}"
        )
    return channels // divisor


def train(
    op: str,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    reduction_axes: Axes | None,
    epsilon: float,
    mask: ArrayLike | None,
    axis_name: Hashable | None,
    implementation: Implementation,
) -> tuple[jax.Array, Statistics]:
    """`batch_norm_train`, which also tells how many entries the statistics stand for."""
    spec, x, scale, bias = _check(op, x, scale, bias, reduction_axes, epsilon, implementation)
    mask = None if mask is None else _check_mask(op, mask, x)
    entries = definition.count(spec, x, mask)
    if mask is None and axis_name is None:
        y, mean, var = gradient.train(spec, x, scale, bias)
        return y, Statistics(mean, var, entries)
    mean, var = gradient.moments(spec, x, mask)
    statistics = Statistics(mean, var, entries)
    if axis_name is not None:
        statistics = _across_shards(op, statistics, axis_name)
    y = gradient.normalize(spec, x, statistics.mean, statistics.var, scale, bias, mask)
    return y, statistics


def _across_shards(op: str, shard: Statistics, axis_name: Hashable) -> Statistics:
    """Merges means and variances as Chan et al. (1979) do, without squaring a large mean."""
    try:
        lax.axis_size(axis_name)
    except NameError as error:
        raise ValueError(
            f"{op}: axis_name {axis_name!r} is not bound. Call it inside a jax.vmap or "
            "jax.shard_map over that axis; under jax.jit alone, leave axis_name out."
        ) from error
    shard = vary_together(shard)
    entries = lax.psum(shard.entries, axis_name)
    weight = shard.entries / jnp.maximum(entries, 1)
    mean = lax.psum(weight * shard.mean, axis_name)
    var = lax.psum(weight * (shard.var + jnp.square(shard.mean - mean)), axis_name)
    return Statistics(mean, var, entries)


def check_axes(op: str, name: str, axes: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns axes of an array of `shape`, sorted and counted from the front."""
    entries = tuple(axes) if arguments.is_sequence(axes) else (axes,)
    numbers = [arguments.integer(op, name, entry, minimum=None) for entry in entries]
    rank = len(shape)
    distinct = {number % rank for number in numbers if -rank <= number < rank}
    if len(distinct) != len(numbers):
        raise ValueError(
            f"{op}: {name} is {axes!r}, but x has shape {shape}. "
            f"Pass distinct axes from {-rank} to {rank - 1}."
        )
    return tuple(sorted(distinct))


def _check(
    op: str,
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    reduction_axes: Axes | None,
    epsilon: float,
    implementation: Implementation,
) -> tuple[NormSpec, jax.Array, jax.Array, jax.Array]:
    """Returns `x` in the result's type, and a scale and a bias in that of the statistics."""
    x = arguments.as_array(op, "x", x)
    if reduction_axes is None:
        reduction_axes = range(x.ndim - 1)
    axes = check_axes(op, "reduction_axes", reduction_axes, x.shape)
    scale = None if scale is None else _per_feature(op, "scale", scale, x, axes)
    bias = None if bias is None else _per_feature(op, "bias", bias, x, axes)
    # A norm computes in float32 at least, so float32 parameters beside half data are no accident.
    with jax.numpy_dtype_promotion("standard"):
        dtype = arguments.float_type(x, scale, bias)
    wide, shape = arguments.accumulator_type(dtype), definition.kept_shape(x, axes)
    epsilon = arguments.real(op, "epsilon", epsilon, minimum=0.0)
    return (
        NormSpec(axes, epsilon, choose_backend(op, implementation, dtype)),
        x.astype(dtype),
        jnp.ones(shape, wide) if scale is None else scale.astype(wide),
        jnp.zeros(shape, wide) if bias is None else bias.astype(wide),
    )


def _per_feature(op: str, name: str, value: Any, x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    array = arguments.as_array(op, name, value)
    if array.shape != (shape := definition.kept_shape(x, axes)):
        raise ValueError(
            f"{op}: {name} has shape {array.shape}, but x of shape {x.shape} needs {shape}, the "
            f"shape of its axes other than {axes}. {arguments.CHANNELS_LAST}"
        )
    return array


def _check_mask(op: str, mask: ArrayLike, x: jax.Array) -> jax.Array:
    mask = arguments.as_array(op, "mask", mask)
    shape = (1,) * (x.ndim - mask.ndim) + mask.shape
    if len(shape) != x.ndim or any(m not in (1, n) for m, n in zip(shape, x.shape, strict=True)):
        raise ValueError(
            f"{op}: mask of shape {mask.shape} does not broadcast to x of shape {x.shape}. "
            "For a mask without the channel axis, pass mask[..., None]."
        )
    return arguments.as_flags(op, "mask", mask).reshape(shape)
