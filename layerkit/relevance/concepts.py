"""The channels that `through` lets relevance pass by."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core import arguments


def check_through(through: Any) -> Mapping[str, Any]:
    if through is not None and not isinstance(through, Mapping):
        raise TypeError(
            f"explain: through must map layers' names to channels, got {through!r}. "
            "Pass a dict such as {'layers/0': [3, 5]}."
        )
    return through or {}


def channel_mask(name: str, channels: Any, shape: tuple[int, ...], axis: int) -> jax.Array:
    """True where an output of `shape` passes relevance on. It broadcasts to that shape."""
    label = f"through[{name!r}]"
    if not shape:
        raise ValueError(f"explain: {label} names a layer whose output is a scalar. Omit it.")
    count = shape[axis]
    if isinstance(channels, slice):
        channels = range(count)[channels]
    chosen = arguments.as_array("explain", label, channels)
    along_axis = tuple(count if each == axis else 1 for each in range(len(shape)))
    if chosen.dtype == bool:
        mask = chosen.reshape(along_axis) if chosen.shape == (count,) else chosen
        sizes = zip(mask.shape, shape, strict=False)
        if mask.ndim != len(shape) or any(size not in (1, full) for size, full in sizes):
            raise ValueError(
                f"explain: {label} is a mask of shape {chosen.shape}, but the layer's output has "
                f"{shape}. Pass a mask of shape {(count,)}, or one with all of the output's axes."
            )
        return mask
    if chosen.size and not jnp.issubdtype(chosen.dtype, jnp.integer):
        raise TypeError(
            f"explain: {label} must be integers or booleans, got dtype {chosen.dtype}. "
            "Pass the channels' indices."
        )
    if chosen.ndim > 1:
        raise ValueError(
            f"explain: {label} has shape {chosen.shape}. Pass one channel or a list of them. For "
            "other channels in each sample, pass a boolean mask with all of the output's axes."
        )
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(channels)):
        known = np.asarray(channels).astype(np.int64)
        if (outside := known[(known < -count) | (known >= count)]).size:
            raise ValueError(
                f"explain: {label} holds {outside[0]}, but the layer's output has shape {shape}, "
                f"with the channels on axis {axis}. Pass channels from 0 to {count - 1}."
            )
    indices = chosen.astype(jnp.int32).reshape(-1, 1)
    indices = jnp.where(indices < 0, indices + count, indices)
    return (indices == jnp.arange(count, dtype=jnp.int32)[None]).any(0).reshape(along_axis)
