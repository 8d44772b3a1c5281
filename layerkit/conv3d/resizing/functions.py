"""The public resizing functions: they check their arguments, and hand a spec to the rule."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
from jax.typing import ArrayLike

from layerkit._core import arguments
from layerkit._core.arguments import Size, Triple
from layerkit._core.sharding import partitioned
from layerkit.conv3d.geometry import as_volume, merge_batch, split_batch
from layerkit.conv3d.resizing import gradient
from layerkit.conv3d.resizing.definition import ResampleSpec

_METHODS = ("linear", "nearest", "nearest-exact")


def resize3d(
    x: ArrayLike,
    size: Size,
    *,
    method: Literal["linear", "nearest", "nearest-exact"] = "linear",
    align_corners: bool = False,
) -> jax.Array:
    """Resizes a volume, as PyTorch's `interpolate` does.

    Nothing is smoothed before it shrinks: for that, use `adaptive_avg_pool3d`.

    Args:
      x: `(*batch, D, H, W, C)`.
      size: the new `(D, H, W)`, or one int for all three.
      method: `"linear"` is PyTorch's `"trilinear"`. `"nearest"` copies the voxel under an output's
        first corner, and `"nearest-exact"` the one under its centre, which shifts nothing. Those
        two keep `x`'s type, so they serve for labels.
      align_corners: for `"linear"`, line up the centres of the first and last voxels, and not
        their outer faces.

    Examples:
      >>> import jax.numpy as jnp
      >>> x = jnp.array([0, 4]).reshape(1, 1, 2, 1)
      >>> resize3d(x, (1, 1, 4)).ravel().tolist()
      [0.0, 1.0, 3.0, 4.0]
      >>> resize3d(x, (1, 1, 4), method="nearest").ravel().tolist()
      [0, 0, 4, 4]
    """
    op = "resize3d"
    x = _as_filled_volume(op, x)
    size = arguments.triple(op, "size", size)
    if method not in _METHODS:
        raise ValueError(
            f"{op}: unknown method {method!r}. Pass one of {_METHODS}. PyTorch's 'trilinear' is "
            "'linear', and its 'area' is adaptive_avg_pool3d."
        )
    align_corners = arguments.flag(op, "align_corners", align_corners)
    if method == "linear":
        x = x.astype(arguments.float_type(x))
    elif align_corners:
        raise ValueError(
            f"{op}: align_corners=True has no meaning for method={method!r}. "
            "Leave it out, or pass method='linear'."
        )
    spec = ResampleSpec(method, x.shape[-4:-1], size, align_corners)
    return split_batch(partitioned(gradient.resample, spec, merge_batch(x)), x)


def adaptive_avg_pool3d(x: ArrayLike, output_size: Size | Sequence[int | None]) -> jax.Array:
    """Averages a volume of any size to `output_size`, as PyTorch's function of this name does.

    Of `m` outputs along an axis of `n` voxels, output `o` is the mean of those from `⌊o·n/m⌋` up
    to `⌈(o+1)·n/m⌉`.

    Args:
      x: `(*batch, D, H, W, C)`.
      output_size: the new `(D, H, W)`, or one int for all three. An entry of None keeps its axis.

    Examples:
      >>> import jax.numpy as jnp
      >>> x = jnp.array([1, 3, 8]).reshape(1, 1, 3, 1)
      >>> adaptive_avg_pool3d(x, (None, None, 2)).ravel().tolist()
      [2.0, 5.5]
    """
    op = "adaptive_avg_pool3d"
    x = _as_filled_volume(op, x)
    requested: Any = output_size
    if isinstance(requested, tuple | list) and len(requested) == 3:
        requested = [n if m is None else m for n, m in zip(x.shape[-4:-1], requested, strict=True)]
    size = arguments.triple(op, "output_size", requested)
    volume = merge_batch(x).astype(arguments.float_type(x))
    return split_batch(partitioned(_average, size, volume), x)


def _average(output_size: Triple, x: jax.Array) -> jax.Array:
    """Axes that divide evenly need no taps: one mean serves them all."""
    y = x.astype(arguments.accumulator_type(x.dtype))
    pairs = zip(x.shape[1:4], output_size, strict=True)
    blocks = [(n, 1) if n % m else (m, n // m) for n, m in pairs]
    if any(length > 1 for _, length in blocks):
        y = y.reshape(x.shape[0], *blocks[0], *blocks[1], *blocks[2], x.shape[-1]).mean((2, 4, 6))
    if y.shape[1:4] != output_size:
        y = gradient.resample(ResampleSpec("average", y.shape[1:4], output_size), y)
    return y.astype(x.dtype)


def _as_filled_volume(op: str, value: Any) -> jax.Array:
    x = as_volume(op, "x", value)
    size = x.shape[-4:-1]
    if any(map(jax.export.is_symbolic_dim, size)):
        raise ValueError(
            f"{op}: x has the symbolic size {size}, but the taps are planned while tracing. "
            "Export it for a fixed D, H and W. The batch may be symbolic."
        )
    if 0 in size:
        raise ValueError(
            f"{op}: the volume has size {size}. Only batch axes may be empty: "
            "give D, H and W at least one voxel."
        )
    return x
