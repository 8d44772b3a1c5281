"""Max, average, adaptive and fractional pools of one to three axes, and unpooling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit.conv3d import adaptive_avg_pool3d, avg_pool3d, max_pool3d, max_unpool3d
from layerkit.interop.aten.table import Array, moves, of_each_rank, of_integers, translates, widened
from layerkit.interop.aten.volumes import from_volume, to_volume, triple

Sizes = Sequence[int]

# The kernels compute in float32, which would round integers.
_averages = functools.partial(translates, keeps_half=True, unless=of_integers)


def max_pool(
    rank: int,
    with_indices: Any,
    x: Array,
    window: Sizes,
    strides: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    pooled = max_pool3d(
        to_volume(x, rank),
        triple(window, rank),
        strides=triple(strides or window, rank),
        padding=triple(padding, rank, 0),
        window_dilation=triple(dilation, rank),
        ceil_mode=ceil_mode,
        return_indices=with_indices,
    )
    return jax.tree.map(lambda volume: from_volume(volume, rank), pooled)


def avg_pool(
    rank: int,
    x: Array,
    window: Sizes,
    strides: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None = None,
) -> Array:
    volume, window = to_volume(x, rank), triple(window, rank)
    strides, padding = triple(strides, rank) if strides else window, triple(padding, rank, 0)
    options: Any = {"strides": strides, "padding": padding, "ceil_mode": ceil_mode}
    y = avg_pool3d(volume, window, **options, count_include_pad=count_include_pad or bool(divisor))
    if divisor:
        # Only a last, partial window is divided by less than its size.
        sizes = zip(volume.shape[-4:-1], y.shape[-4:-1], window, strides, padding, strict=True)
        counts = [np.minimum(k, n + 2 * p - s * np.arange(m)) for n, m, k, s, p in sizes]
        y *= jnp.asarray(np.einsum("d,h,w->dhw", *counts)[..., None] / divisor, y.dtype)
    return from_volume(y, rank)


for _rank in (1, 2, 3):
    moves(f"max_pool{_rank}d")(functools.partial(max_pool, _rank, False))
    moves(f"max_pool{_rank}d_with_indices")(functools.partial(max_pool, _rank, True))
    _averages(f"avg_pool{_rank}d")(functools.partial(avg_pool, _rank))


@_averages(of_each_rank("adaptive_avg_pool{}d") + " _adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_avg_pool(x: Array, size: Sizes) -> Array:
    rank = len(size)
    if math.prod(size) == 1:
        return x.mean(range(-rank, 0), keepdims=True)
    return from_volume(adaptive_avg_pool3d(to_volume(x, rank), triple(size, rank)), rank)


@moves(of_each_rank("adaptive_max_pool{}d"))
def adaptive_max_pool(x: Array, size: Sizes) -> list[Array]:
    pairs = list(zip(x.shape[-len(size) :], size, strict=True))
    if not any(n % m for n, m in pairs):
        return max_pool(len(size), True, x, [n // m for n, m in pairs])
    windows = []
    for n, m in pairs:
        starts, ends = np.arange(m) * n // m, -(-np.arange(1, m + 1) * n // m)
        # A shorter window repeats its last entry.
        windows.append(
            np.minimum(starts[:, None] + np.arange(max(ends - starts)), ends[:, None] - 1)
        )
    return _largest_in(x, windows)


@moves("fractional_max_pool2d fractional_max_pool3d")
def fractional_max_pool(x: Array, window: Sizes, size: Sizes, samples: Array) -> list[Array]:
    """`samples`, from [0, 1), shift each channel's windows (Graham 2014)."""
    rank = len(size)
    samples = samples.reshape(*x.shape[:-rank], rank).astype(widened(samples.dtype))
    # For an image, PyTorch reads the width's sample first.
    samples = samples[..., ::-1] if rank == 2 else samples
    windows = []
    for axis, (n, m, k) in enumerate(zip(x.shape[-rank:], size, window, strict=True)):
        step, shift = (n - k) / max(m - 1, 1), samples[..., axis, None]
        starts = jnp.floor((jnp.arange(m) + shift) * step) - jnp.floor(shift * step)
        windows.append(starts.astype(int).at[..., -1].set(n - k)[..., None] + jnp.arange(k))
    return _largest_in(x, windows)


def _largest_in(x: Array, windows: Sequence[Any]) -> list[Array]:
    """Each axis has its windows' positions, `(outputs, taps)`, perhaps for each channel."""
    rank = len(windows)
    offsets = jnp.zeros((), int)
    for axis, (positions, length) in enumerate(zip(windows, x.shape[-rank:], strict=True)):
        others = [i - 2 * rank for i in range(2 * rank) if i % rank != axis]
        offsets = offsets * length + jnp.expand_dims(positions, others)
    leading, size = x.shape[:-rank], offsets.shape[-2 * rank : -rank]
    offsets = jnp.broadcast_to(offsets, leading + offsets.shape[-2 * rank :])
    offsets = offsets.reshape(*leading, *size, -1)
    flat = x.reshape(*leading, -1)
    taps = jnp.take_along_axis(flat, offsets.reshape(*leading, -1), -1).reshape(offsets.shape)
    winners = taps.argmax(-1, keepdims=True)
    return [jnp.take_along_axis(each, winners, -1)[..., 0] for each in (taps, offsets)]


@moves("max_unpool2d max_unpool3d")
def max_unpool(x: Array, indices: Array, size: Sizes, *_: Sizes) -> Array:
    rank = len(size)
    volume = _unpool(to_volume(x, rank), to_volume(indices, rank), triple(size, rank))
    return from_volume(volume, rank)


@functools.partial(jax.custom_jvp, nondiff_argnums=[2])
def _unpool(x: Array, indices: Array, size: Any) -> Array:
    return max_unpool3d(x, indices, size)


@_unpool.defjvp
def _(size: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Where windows overlap and share a winner, PyTorch gives each of them the gradient."""
    y, indices = _unpool(*primals, size), primals[1]
    flat = (math.prod(y.shape[:-4]), -1, y.shape[-1])
    indices = indices.reshape(flat)
    samples, _, channels = jnp.indices(indices.shape, indices.dtype, sparse=True)
    places = jnp.zeros_like(y).reshape(flat).at[samples, indices, channels]
    return y, places.add(tangents[0].reshape(flat)).reshape(y.shape)
