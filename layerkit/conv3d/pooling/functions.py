"""The public pooling functions: they check their arguments, and hand a spec to the rules."""

import math
from collections.abc import Sequence
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from layerkit._core import arguments, failures
from layerkit._core.arguments import Size
from layerkit._core.dispatch import Implementation, choose_backend
from layerkit._core.sharding import partitioned
from layerkit.conv3d import geometry
from layerkit.conv3d.geometry import Geometry, Padding, as_volume, merge_batch, split_batch
from layerkit.conv3d.pooling import definition, gradient

_MOST_INDEXED_VOXELS = 2**31


@overload
def max_pool3d(
    x: ArrayLike,
    window: Size,
    *,
    strides: Size | None = ...,
    padding: Padding = ...,
    window_dilation: Size = ...,
    ceil_mode: bool = ...,
    return_indices: Literal[False] = ...,
    implementation: Implementation = ...,
) -> jax.Array: ...


@overload
def max_pool3d(
    x: ArrayLike,
    window: Size,
    *,
    strides: Size | None = ...,
    padding: Padding = ...,
    window_dilation: Size = ...,
    ceil_mode: bool = ...,
    return_indices: Literal[True],
    implementation: Implementation = ...,
) -> tuple[jax.Array, jax.Array]: ...


def max_pool3d(
    x: ArrayLike,
    window: Size,
    *,
    strides: Size | None = None,
    padding: Padding = "VALID",
    window_dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The maximum of each window, in `x`'s own type.

    The first of equal maxima wins and takes the whole gradient. NaN beats every number, and
    padding never wins.

    Args:
      x: `(*batch, D, H, W, C)`.
      window: an int, or one for each spatial axis.
      strides: by default the window.
      padding: `"VALID"`, `"SAME"`, `"FULL"`, an int, three ints, or three `(low, high)` pairs.
      window_dilation: the distance between taps.
      ceil_mode: keep a last, partial window, unless it would start in the padding.
      return_indices: also return where each maximum was, as int32 offsets into the flattened
        `(D, H, W)`.
      implementation: `"native"`, `"xla"`, or None for the fastest on the platform.

    Examples:
      >>> x = jnp.array([3, 7, 7, 5, 1]).reshape(1, 1, 5, 1)
      >>> y, indices = max_pool3d(x, (1, 1, 3), ceil_mode=True, return_indices=True)
      >>> y.ravel().tolist(), indices.ravel().tolist()
      ([7, 5], [1, 3])
    """
    op = "max_pool3d"
    x = as_volume(op, "x", x)
    windows = _slide(op, x, window, strides, padding, window_dilation, ceil_mode)
    if arguments.flag(op, "return_indices", return_indices):
        _check_indexable(op, "x", windows.size)
    spec = definition.MaxPoolSpec(
        windows, choose_backend(op, implementation, x.dtype), bool(return_indices)
    )
    y, winners = partitioned(gradient.max_pool, spec, merge_batch(x))
    if return_indices:
        return split_batch(y, x), split_batch(definition.offsets(windows, winners), x)
    return split_batch(y, x)


def max_unpool3d(y: ArrayLike, indices: ArrayLike, output_size: Size) -> jax.Array:
    """Puts each value back where `max_pool3d` found it, in a volume of zeros.

    An index that is negative or too large is an error, also under `jit`. Where several name one
    voxel, the last one's value is written, and it alone gets a gradient.

    Args:
      y: `(*batch, D', H', W', C)`.
      indices: shaped like `y`; offsets into the flattened `output_size`.
      output_size: `(D, H, W)` before pooling.

    Examples:
      >>> y, indices = jnp.array([7, 5]).reshape(1, 1, 2, 1), jnp.array([1, 3]).reshape(1, 1, 2, 1)
      >>> max_unpool3d(y, indices, (1, 1, 5)).ravel().tolist()
      [0, 7, 0, 5, 0]
    """
    op = "max_unpool3d"
    y, indices = as_volume(op, "y", y), arguments.as_array(op, "indices", indices)
    size = arguments.triple(op, "output_size", output_size)
    remedy = "Pass the indices that max_pool3d(..., return_indices=True) returns."
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"{op}: indices must be integers, got dtype {indices.dtype}. {remedy}")
    if indices.shape != y.shape:
        raise ValueError(f"{op}: indices has shape {indices.shape} but y {y.shape}. {remedy}")
    _check_indexable(op, "output_size", size)
    voxels = math.prod(size)
    message = (
        f"{op}: indices holds {{}}, but output_size {size} has the offsets 0 to {voxels - 1}. "
        f"{remedy} output_size must be the size before pooling."
    )
    indices = failures.require_between(indices, 0, voxels, message).astype(jnp.int32)
    flat = (math.prod(y.shape[:-4]), math.prod(y.shape[-4:-1]), y.shape[-1])
    x = partitioned(gradient.unpool, size, y.reshape(flat), indices.reshape(flat))
    if indices.size and jnp.issubdtype(x.dtype, jnp.floating):
        # A program that cannot raise has put all indices out of range instead.
        x = jnp.where(indices.max() <= voxels - 1, x, np.nan)
    return x.reshape(*y.shape[:-4], *size, y.shape[-1])


def avg_pool3d(
    x: ArrayLike,
    window: Size,
    *,
    strides: Size | None = None,
    padding: Padding = "VALID",
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> jax.Array:
    """The mean of each window.

    Args:
      count_include_pad: count the padding's zeros in the mean. What a partial window overhangs
        under `ceil_mode` never counts.

    The other arguments are those of `max_pool3d`.

    Examples:
      >>> x = jnp.array([1, 3, 8]).reshape(1, 1, 3, 1)
      >>> avg_pool3d(x, (1, 1, 2), ceil_mode=True).ravel().tolist()
      [2.0, 8.0]
    """
    op = "avg_pool3d"
    x = as_volume(op, "x", x)
    spec = definition.AvgPoolSpec(
        _slide(op, x, window, strides, padding, 1, ceil_mode),
        arguments.flag(op, "count_include_pad", count_include_pad),
    )
    return split_batch(
        partitioned(gradient.avg_pool, spec, merge_batch(x).astype(arguments.float_type(x))), x
    )


def _slide(
    op: str,
    x: jax.Array,
    window: Size,
    strides: Size | None,
    padding: Padding,
    dilation: Size,
    ceil_mode: bool,
) -> Geometry:
    window = arguments.triple(op, "window", window)
    windows = geometry.slide(
        op,
        x.shape[-4:-1],
        window,
        window if strides is None else arguments.triple(op, "strides", strides),
        arguments.triple(op, "window_dilation", dilation),
        geometry.check_padding(op, padding),
        ceil_mode=arguments.flag(op, "ceil_mode", ceil_mode),
    )
    for name, axis in zip("DHW", windows, strict=True):
        if max(axis.low, axis.high) >= axis.extent:
            raise ValueError(
                f"{op}: padding {(axis.low, axis.high)} along {name} holds a whole window, which "
                f"spans {axis.extent}. Pad by at most {axis.extent - 1}."
            )
        if axis.dilation > axis.size:
            starts = np.arange(axis.output_size) * axis.stride - axis.low
            if np.any(starts % axis.dilation >= axis.size):
                raise ValueError(
                    f"{op}: with window_dilation {axis.dilation} along {name}, a window steps over "
                    f"the whole input, of size {axis.size}. Use less dilation or less padding."
                )
    return windows


def _check_indexable(op: str, name: str, size: Sequence[int]) -> None:
    if math.prod(size) > _MOST_INDEXED_VOXELS:
        raise ValueError(
            f"{op}: {name} has {math.prod(size)} voxels, size {tuple(size)}, but int32 indices "
            f"reach only 2**31 = {_MOST_INDEXED_VOXELS}. Split the volume into parts."
        )
