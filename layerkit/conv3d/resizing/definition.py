"""Resampling in plain JAX, on `(N, D, H, W, C)`, one axis at a time.

The taps are gathered. A product with a dense matrix, as in `jax.image.resize`, costs as much for
each voxel as the axis is long, and spreads one NaN over the whole volume.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.arguments import accumulator_type
from layerkit._core.dispatch import Backend, choose_backend
from layerkit.conv3d.resizing import taps
from layerkit.conv3d.resizing.taps import Taps

Array = jax.Array

# Beyond this, a term for each tap takes longer to compile than it saves.
_MOST_UNROLLED_TAPS = 16


@dataclasses.dataclass(frozen=True)
class ResampleSpec:
    """`method` is one of `resize3d`'s, or `"average"`. `transposed` describes the gradient."""

    method: str
    size: tuple[int, ...]
    output_size: tuple[int, ...]
    align_corners: bool = False
    transposed: bool = False
    # What serves float32 and the half types.
    backend: Backend = dataclasses.field(
        default_factory=lambda: choose_backend("resize3d", None, np.float32)
    )

    @property
    def copies(self) -> bool:
        return self.method.startswith("nearest") and not self.transposed

    def steps(self) -> list[tuple[int, Taps]]:
        """The axes that change, and their taps.

        Those that shrink come first, and the outer ones meet the largest arrays, since their
        slices are the longest.
        """
        pairs = enumerate(zip(self.size, self.output_size, strict=True), 1)
        steps = [(axis, self._taps(size, to)) for axis, (size, to) in pairs if size != to]
        if self.transposed:
            steps = [(axis, each.transposed()) for axis, each in steps]
        shrinking = [(axis, each) for axis, each in steps if len(each.indices) < each.size]
        growing = [(axis, each) for axis, each in steps if len(each.indices) > each.size]
        return shrinking + growing[::-1]

    def along(self, axis: int) -> Taps:
        """The taps of depth, height or width, whether it changes or not."""
        size, output_size = self.size[axis], self.output_size[axis]
        if size == output_size:
            return taps.nearest(size, size, 0.0)
        each = self._taps(size, output_size)
        return each.transposed() if self.transposed else each

    def _taps(self, size: int, output_size: int) -> Taps:
        if self.method == "linear":
            return taps.linear(size, output_size, self.align_corners)
        if self.method == "average":
            return taps.average(size, output_size)
        return taps.nearest(size, output_size, 0.5 if self.method == "nearest-exact" else 0.0)


def resample(spec: ResampleSpec, x: Array) -> Array:
    return _each_axis(_sum_taps, spec, x)


def resample_on_cpu(spec: ResampleSpec, x: Array) -> Array:
    """XLA's CPU code is several times faster for a sum of terms than for a short reduction."""
    return _each_axis(_add_taps, spec, x)


def _each_axis(step: Callable[[Array, int, Taps], Array], spec: ResampleSpec, x: Array) -> Array:
    if spec.copies:
        for axis, each in spec.steps():
            x = _gather(x, axis, each.indices[:, 0])
        return x
    y = x.astype(accumulator_type(x.dtype))
    for axis, each in spec.steps():
        y = step(y, axis, each)
    return y.astype(x.dtype)


def _sum_taps(x: Array, axis: int, taps: Taps) -> Array:
    return _terms(x, axis, taps.indices, taps.weights).sum(axis + 1)


def _add_taps(x: Array, axis: int, taps: Taps) -> Array:
    if taps.indices.shape[1] > _MOST_UNROLLED_TAPS:
        return _sum_taps(x, axis, taps)
    columns = zip(taps.indices.T, taps.weights.T, strict=True)
    return functools.reduce(operator.add, (_terms(x, axis, *column) for column in columns))


def _terms(x: Array, axis: int, indices: np.ndarray, weights: np.ndarray) -> Array:
    shape = (1,) * axis + weights.shape + (1,) * (x.ndim - 1 - axis)
    return _gather(x, axis, indices) * weights.reshape(shape).astype(x.dtype)


def _gather(x: Array, axis: int, indices: np.ndarray) -> Array:
    if indices.max() < x.shape[axis]:
        return jnp.take(x, indices, axis, mode="clip")
    # A weight of zero would not do: it turns an infinity into a NaN.
    return jnp.take(x, indices, axis, mode="fill", fill_value=0)
