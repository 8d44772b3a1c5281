"""Max pooling in plain JAX, in the form that moves the fewest bytes on a GPU or TPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from layerkit.conv3d.geometry import Geometry
from layerkit.conv3d.pooling import definition
from layerkit.conv3d.pooling.definition import MaxPoolSpec

Array = jax.Array

# The padding's offset, which loses every tie.
_NOWHERE = np.int32(np.iinfo(np.int32).max)


def max_pool(spec: MaxPoolSpec, x: Array) -> tuple[Array, Array]:
    """One pass for the maxima, and one for the winners, which XLA drops if nothing reads them."""
    geometry = spec.geometry
    voxels = math.prod(geometry.size)
    if jax.export.is_symbolic_dim(voxels) or voxels > _NOWHERE:
        return definition.max_pool(spec, x)
    windows: dict[str, Any] = {
        "window_dimensions": (1, *geometry.window, 1),
        "window_strides": (1, *geometry.strides, 1),
        "padding": [(0, 0), *((axis.low, max(axis.reach, 0)) for axis in geometry), (0, 0)],
        "window_dilation": (1, *geometry.dilation, 1),
    }
    least, offsets = definition.least(x.dtype), jnp.zeros_like(x, jnp.int32)
    for index, axis in enumerate(geometry, 1):
        offsets = offsets * axis.size + definition.positions(x, index)
    _, offsets = lax.reduce_window(
        (x, offsets), (least, _NOWHERE), definition.first_maximum, **windows
    )
    return lax.reduce_window(x, least, _maximum, **windows), _winners(geometry, offsets)


def _maximum(a: Array, b: Array) -> Array:
    """Unlike `lax.max`, this keeps a NaN under every compiler option."""
    return jnp.where((b > a) | (b != b), b, a)


def _winners(geometry: Geometry, offsets: Array) -> Array:
    """Undoes `definition.offsets`."""
    winners, inner_taps = jnp.zeros_like(offsets), 1
    for index, axis in reversed(list(enumerate(geometry, 1))):
        offsets, position = jnp.divmod(offsets, axis.size)
        winners += (
            (position - definition.starts(offsets, index, axis)) // axis.dilation * inner_taps
        )
        inner_taps *= axis.window
    return winners
