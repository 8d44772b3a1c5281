"""Pooling in the plainest JAX, on `(N, D, H, W, C)`.

A window's *winner* is the number of its winning tap, counted in row-major order. Unlike an offset
into the volume, it fits an int32 however large the volume is.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit._core.arguments import accumulator_type
from layerkit._core.dispatch import Backend
from layerkit.conv3d.geometry import Axis, Geometry

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class MaxPoolSpec:
    geometry: Geometry
    backend: Backend
    # Without this, a kernel may give zeros for the winners.
    finds_winners: bool = True


@dataclasses.dataclass(frozen=True)
class AvgPoolSpec:
    geometry: Geometry
    count_include_pad: bool


def max_pool(spec: MaxPoolSpec, x: Array) -> tuple[Array, Array]:
    """Returns the maxima and the winners.

    The maxima are gathered, because `reduce_window`'s own can drop a NaN, and with dilation
    have no reverse derivative.
    """
    winners = _find_winners(spec.geometry, lax.stop_gradient(x))
    return x.at[_subscripts(spec.geometry, winners)].get(mode="promise_in_bounds"), winners


def add_at_winners(spec: MaxPoolSpec, dy: Array, winners: Array) -> Array:
    shape = (dy.shape[0], *spec.geometry.size, dy.shape[-1])
    zeros = jnp.zeros_like(dy, accumulator_type(dy.dtype), shape)
    at_winners = zeros.at[_subscripts(spec.geometry, winners)]
    return at_winners.add(dy.astype(zeros.dtype), mode="promise_in_bounds").astype(dy.dtype)


def offsets(geometry: Geometry, winners: Array) -> Array:
    """Turns winners into offsets into the flattened `(D, H, W)`."""
    _, depth, row, column, _ = _subscripts(geometry, winners)
    _, height, width = geometry.size
    return (depth * height + row) * width + column


def unpool(size: tuple[int, ...], y: Array, indices: Array) -> Array:
    """`y` and `indices` are `(N, windows, C)`, and the result is `(N, voxels, C)`."""
    return jnp.take_along_axis(y, last_writers(size, indices), 1, mode="fill", fill_value=0)


def last_writers(size: tuple[int, ...], indices: Array) -> Array:
    """For each voxel, the last window whose index names it, or else the number of windows."""
    batch, windows, channels = indices.shape
    sample, window, channel = (lax.broadcasted_iota(jnp.int32, indices.shape, a) for a in range(3))
    writers = jnp.full_like(indices, -1, jnp.int32, (batch, math.prod(size), channels))
    writers = writers.at[sample, indices, channel].max(
        window, mode="drop", wrap_negative_indices=False
    )
    return jnp.where(writers < 0, windows, writers)


def avg_pool(spec: AvgPoolSpec, x: Array) -> Array:
    geometry = spec.geometry
    sums = lax.reduce_window(
        x.astype(accumulator_type(x.dtype)),
        0.0,
        lax.add,
        (1, *geometry.window, 1),
        (1, *geometry.strides, 1),
        [(0, 0), *((axis.low, max(axis.reach, 0)) for axis in geometry), (0, 0)],
    )
    return (sums / window_counts(spec, sums.dtype)).astype(x.dtype)


def spread_over_windows(spec: AvgPoolSpec, dy: Array) -> Array:
    """The transpose of `avg_pool`."""
    return _spread(spec, dy, [(1, 2, 3)])


def spread_axis_by_axis(spec: AvgPoolSpec, dy: Array) -> Array:
    """The same with fewer additions and more passes, which suits a CPU."""
    return _spread(spec, dy, [(1,), (2,), (3,)])


def _spread(spec: AvgPoolSpec, dy: Array, passes: list[tuple[int, ...]]) -> Array:
    wide = accumulator_type(dy.dtype)
    dx = dy.astype(wide) / window_counts(spec, wide)
    for indices in passes:
        pads, window = [(0, 0, 0)] * 5, [1] * 5
        for index in indices:
            axis = spec.geometry.axes[index - 1]
            pads[index] = axis.window - 1 - axis.low, axis.window - 1 - axis.reach, axis.stride - 1
            window[index] = axis.window
        dx = lax.reduce_window(lax.pad(dx, jnp.zeros((), wide), pads), 0.0, lax.add, window)
    return dx.astype(dy.dtype)


def window_counts(spec: AvgPoolSpec, dtype: np.dtype) -> Array:
    """The divisor of each window's sum, as `(1, D', H', W', 1)`."""
    counts = jnp.ones((1,) * 5, dtype)
    for index, axis in enumerate(spec.geometry, 1):
        first, end = (
            (-axis.low, axis.size + axis.high) if spec.count_include_pad else (0, axis.size)
        )
        begins = np.arange(axis.output_size) * axis.stride - axis.low
        lengths = np.minimum(begins + axis.window, end) - np.maximum(begins, first)
        counts *= jnp.asarray(lengths, dtype).reshape(along(index, -1, 1))
    return counts


def along(index: int, value: object, others: object) -> tuple:
    """One entry for each of the five axes: `value` at `index`, and `others` elsewhere."""
    return tuple(value if axis == index else others for axis in range(5))


def _find_winners(geometry: Geometry, x: Array) -> Array:
    """Reduces W, then H, then D, which keeps the first of equal maxima in row-major order."""
    winners = jnp.zeros_like(x, jnp.int32)
    inner_taps = 1
    for index, axis in reversed(list(enumerate(geometry, 1))):
        x, found, winners = lax.reduce_window(
            (x, jnp.zeros_like(winners) + positions(x, index), winners),
            (least(x.dtype), np.int32(np.iinfo(np.int32).max), np.int32(0)),
            first_maximum,
            along(index, axis.window, 1),
            along(index, axis.stride, 1),
            along(index, (axis.low, max(axis.reach, 0)), (0, 0)),
            window_dilation=along(index, axis.dilation, 1),
        )
        winners += (found - starts(x, index, axis)) // axis.dilation * inner_taps
        inner_taps *= axis.window
    return winners


def first_maximum(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
    """Chooses between two tuples that start with a value and its position."""
    (value, position, *_), (other, other_position, *_) = a, b
    is_nan, other_is_nan = value != value, other != other
    tied = (value == other) | (is_nan & other_is_nan)
    wins = jnp.where(tied, position < other_position, is_nan | (value > other))
    return tuple(jnp.where(wins, first, second) for first, second in zip(a, b, strict=True))


def least(dtype: np.dtype) -> np.ndarray:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.array(-np.inf, dtype)
    return np.array(False if dtype.kind == "b" else jnp.iinfo(dtype).min, dtype)


def positions(like: Array, index: int) -> Array:
    return lax.broadcasted_iota(jnp.int32, like.shape, index)


def starts(like: Array, index: int, axis: Axis) -> Array:
    return positions(like, index) * axis.stride - axis.low


def _subscripts(geometry: Geometry, winners: Array) -> tuple[Array, ...]:
    taps = jnp.unravel_index(winners, geometry.window)
    voxel = (
        starts(winners, index, axis) + tap.astype(jnp.int32) * axis.dilation
        for index, (axis, tap) in enumerate(zip(geometry, taps, strict=True), 1)
    )
    return positions(winners, 0), *voxel, positions(winners, 4)
