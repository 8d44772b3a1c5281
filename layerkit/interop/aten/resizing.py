"""Every mode of `interpolate`, and `grid_sample`."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit.conv3d import resize3d
from layerkit.interop.aten.table import Array, Result, of_integers, translates, widened
from layerkit.interop.aten.volumes import from_volume, to_volume, triple


def _cubic(distance: Any, sharpness: float, xp: Any = np) -> Any:
    """Keys's (1981) kernel."""
    d, a = xp.abs(distance), sharpness
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return xp.where(d < 1, near, xp.where(d < 2, far, 0))


def _triangle(distance: Any) -> Any:
    return np.maximum(1 - np.abs(distance), 0)


# Each filter's radius and kernel.
_FILTERS: dict[str, tuple[int, Callable[[Any], Any]]] = {
    "linear": (1, _triangle),
    "cubic": (2, functools.partial(_cubic, sharpness=-0.75)),
    "smoothed linear": (1, _triangle),
    "smoothed cubic": (2, functools.partial(_cubic, sharpness=-0.5)),
    "smoothed lanczos": (3, lambda d: np.where(np.abs(d) < 3, np.sinc(d) * np.sinc(d / 3), 0)),
}

# Up to this sum of height and width, PyTorch's nearest method ignores a factor that leaves an axis
# as long as it was, or twice as long.
_SMALL_IMAGE = 128


def interpolate(rank: int, method: Any, x: Array, _: Any, *options: Any, result: Result) -> Array:
    """`options` are `align_corners`, unless it is a nearest method, and then the scale factors."""
    align_corners, *given = (False, *options) if "nearest" in method else options
    factors = given[0] if isinstance(given[0], list) else (given * rank)[:rank]
    old, new = x.shape[-rank:], result.shape[-rank:]
    if method.startswith("smoothed") and new[1] == 1 and new[0] not in (1, old[0]):
        raise NotImplementedError(
            f"from_torch: interpolate has antialias=True and the size {new}. With one column, "
            "PyTorch gives every row the first one's value. Transpose, and resize to one row."
        )
    pairs = list(zip(old, new, strict=True))
    spacings = [_spacing(n, m, f, align_corners) for (n, m), f in zip(pairs, factors, strict=True)]
    # A factor sets the spacing of the samples, even where the size that it gives was rounded.
    is_plain = align_corners or all(
        np.float32(spacing) == np.float32(n / m)
        for (n, m), spacing in zip(pairs, spacings, strict=True)
    )
    if is_plain and method in ("linear", "nearest", "nearest-exact"):
        size = triple(new, rank)
        y = resize3d(to_volume(x, rank), size, method=method, align_corners=align_corners)
        return from_volume(y, rank)
    is_small_image = rank == 2 and sum(new) <= _SMALL_IMAGE
    for axis, (n, m), spacing in zip(range(x.ndim - rank, x.ndim), pairs, spacings, strict=True):
        if method == "nearest" and is_small_image and m in (n, 2 * n):
            spacing = n / m
        if "nearest" in method:
            x = jnp.take(x, _nearest(method, n, m, spacing), axis, mode="clip")
        elif n != m or method == "cubic":
            x = _weighted_sum(x, axis, *_taps(method, n, m, spacing, align_corners))
    return x


def _spacing(old: int, new: int, factor: float | None, align_corners: bool) -> float:
    if align_corners:
        return (old - 1) / (new - 1) if new > 1 else 0
    return 1 / factor if factor else old / new


def _nearest(method: str, old: int, new: int, spacing: float) -> np.ndarray:
    """In float32, as PyTorch has it, since rounding decides between two neighbours."""
    centres = np.arange(new, dtype=np.float32) + np.float32(0.5 * (method == "nearest-exact"))
    return np.minimum(np.floor(centres * np.float32(spacing)), old - 1).astype(int)


def _taps(
    method: str, old: int, new: int, spacing: float, align_corners: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The positions that each output reads, and their weights: `(new, taps)`."""
    radius, kernel = _FILTERS[method]
    is_smoothed = method.startswith("smoothed")
    outputs = np.arange(new)[:, None]
    centres = (
        outputs * spacing if align_corners and not is_smoothed else (outputs + 0.5) * spacing - 0.5
    )
    centres = np.maximum(centres, 0) if method == "linear" else centres
    width = max(spacing, 1) if is_smoothed else 1
    reach = math.ceil(radius * width)
    positions = np.floor(centres).astype(int) + np.arange(1 - reach, reach + 1)
    weights = kernel((positions - centres) / width)
    if is_smoothed:
        weights *= (positions >= 0) & (positions < old)
        weights /= weights.sum(1, keepdims=True)
        # A tap beyond the filter's reach must not read a NaN, so it reads the heaviest one's entry.
        heaviest = np.take_along_axis(positions, weights.argmax(1)[:, None], 1)
        positions = np.where(weights == 0, heaviest, positions)
    return np.clip(positions, 0, old - 1), weights


def _weighted_sum(x: Array, axis: int, positions: np.ndarray, weights: np.ndarray) -> Array:
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    taps = jnp.take(x.astype(widened(x.dtype)), positions, axis, mode="clip")
    return (taps * jnp.asarray(weights, taps.dtype)).sum(axis + 1)


for _name, (_rank, _method) in {
    **{f"upsample_nearest{rank}d": (rank, "nearest") for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": (rank, "nearest-exact") for rank in (1, 2, 3)},
    "upsample_linear1d": (1, "linear"),
    "upsample_bilinear2d": (2, "linear"),
    "upsample_trilinear3d": (3, "linear"),
    "upsample_bicubic2d": (2, "cubic"),
    "_upsample_bilinear2d_aa": (2, "smoothed linear"),
    "_upsample_bicubic2d_aa": (2, "smoothed cubic"),
    "_upsample_lanczos2d_aa": (2, "smoothed lanczos"),
}.items():
    # PyTorch weighs bytes in fixed point, and rounds after each axis.
    _unless = None if "nearest" in _method else of_integers
    translates(_name, keeps_half=True, unless=_unless)(
        functools.partial(interpolate, _rank, _method)
    )


# PyTorch's numbers for the options of `grid_sample`.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@translates("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Array, grid: Array, method: int, padding: int, align_corners: bool) -> Array:
    """`grid` runs from -1 to 1, and lists the last axis of `x` first."""
    sizes = x.shape[2:]
    axes = [
        _grid_taps(grid[..., -1 - axis], size, method, padding, align_corners)
        for axis, size in enumerate(sizes)
    ]
    # Reading zeros from a margin is three times as quick as a gather that fills them in.
    channels_last = jnp.pad(jnp.moveaxis(x, 1, -1), [(0, 0), *[(0, 1)] * len(sizes), (0, 0)])
    read = jax.vmap(lambda sample, *at: sample.at[at].get(mode="clip"))
    total: Any = 0
    for corner in itertools.product(*axes):
        positions, weights = zip(*corner, strict=True)
        total += read(channels_last, *positions) * jnp.expand_dims(math.prod(weights), -1)
    return jnp.moveaxis(total, -1, 1)


def _grid_taps(
    grid: Array, size: int, method: int, padding: int, align_corners: bool
) -> Sequence[tuple[Array, Array]]:
    """The positions that each point reads along one axis, each with its weight.

    One outside the input is `size`, in the margin.
    """
    centres = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    inside = functools.partial(_folded, size=size, padding=padding, align_corners=align_corners)
    if method == _CUBIC:
        around = [jnp.floor(centres) + offset for offset in range(-1, 3)]
        taps = [(inside(at), _cubic(at - centres, -0.75, jnp)) for at in around]
    elif method == _NEAREST:
        taps = [(jnp.round(inside(centres)), jnp.ones_like(centres))]
    else:
        centres = inside(centres)
        below = jnp.floor(centres)
        taps = [(below, below + 1 - centres), (below + 1, centres - below)]
    return [(jnp.where((at >= 0) & (at < size), at, size).astype(jnp.int32), w) for at, w in taps]


def _folded(positions: Array, size: int, padding: int, align_corners: bool) -> Array:
    if padding == _ZEROS:
        return positions
    if padding == _REFLECTION:
        low, span = (0, max(size - 1, 1)) if align_corners else (-0.5, size)
        positions = low + span - jnp.abs((positions - low) % (2 * span) - span)
    return jnp.where(positions <= 0, 0, jnp.where(positions >= size - 1, size - 1, positions))
