"""Runs a `reduce_window` over one to three axes as one of layerkit's pools."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._graph.graph import Node

GEOMETRY = ("window_dimensions", "window_strides", "padding")
# Those three for an axis that is left as it is.
UNPOOLED = (1, 1, (0, 0))


def pooled_axes(params: Mapping[str, Any]) -> list[int]:
    settings = zip(*(params[key] for key in GEOMETRY), strict=True)
    return [axis for axis, setting in enumerate(settings) if setting != UNPOOLED]


def obstacle(node: Node) -> str | None:
    """Why layerkit has no such pool, if it has none."""
    params, values = node.params, (*node.inputs, node.output)
    if not 1 <= len(pooled_axes(params)) <= 3:
        return f"it pools {len(pooled_axes(params))} axes"
    if max((1, *params.get("base_dilation", ()), *params.get("window_dilation", ()))) > 1:
        return "it is dilated"
    pads = zip(_padding(params, node.inputs[-1].shape), params["window_dimensions"], strict=True)
    if not all(0 <= pad < window for pair, window in pads for pad in pair):
        return "its padding is negative, or holds a whole window"
    return None if all(all(value.shape) for value in values) else "it is empty"


def pool(function: Callable[..., jax.Array], params: Mapping[str, Any], x: jax.Array) -> jax.Array:
    """Applies `max_pool3d` or `avg_pool3d` with the window of an equation."""
    axes, padding = pooled_axes(params), _padding(params, x.shape)
    missing = 3 - len(axes)
    # The last axis serves as the channels, unless it is pooled itself.
    channels_last = axes[-1] < x.ndim - 1
    x = x if channels_last else x[..., None]
    places = range(x.ndim - 1 - len(axes), x.ndim - 1)
    dummies = range(places.start, places.start + missing)
    y = function(
        jnp.expand_dims(jnp.moveaxis(x, axes, places), dummies),
        [1] * missing + [params["window_dimensions"][axis] for axis in axes],
        strides=[1] * missing + [params["window_strides"][axis] for axis in axes],
        padding=[(0, 0)] * missing + [padding[axis] for axis in axes],
    )
    y = jnp.moveaxis(jnp.squeeze(y, tuple(dummies)), places, axes)
    return y if channels_last else y[..., 0]


def _padding(params: Mapping[str, Any], shape: Sequence[int]) -> list[tuple[int, int]]:
    """The padding without what no window reaches, such as Equinox adds for `use_ceil`."""
    settings = zip(shape, *(params[key] for key in GEOMETRY), strict=True)
    return [
        (low, high if high < window else max(high - (low + size + high - window) % stride, 0))
        for size, window, stride, (low, high) in settings
    ]
