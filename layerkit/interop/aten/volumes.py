"""Between PyTorch's signals, images and volumes, and the channels-last volumes of layerkit's ops.

`accelerate` cancels the transposes of neighbouring layers.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from layerkit.interop.aten.table import Array


def to_volume(x: Array, rank: int) -> Array:
    """From `(*batch, C, *spatial)`, with `rank` spatial axes, to `(*batch, D, H, W, C)`."""
    x = jnp.moveaxis(x, -rank - 1, -1)
    return x.reshape(*x.shape[: -rank - 1], *[1] * (3 - rank), *x.shape[-rank - 1 :])


def from_volume(x: Array, rank: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:-4], *x.shape[-rank - 1 :]), -1, -rank - 1)


def triple(sizes: Any, rank: int, neutral: Any = 1) -> tuple[Any, Any, Any]:
    """One entry for each axis of the volume. PyTorch lets one stand for all of its own."""
    sizes = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    depth, height, width = [neutral] * (3 - rank) + sizes * (rank // len(sizes))
    return depth, height, width
