"""Max pools, their gradients, and the window sums of average pools, over one to three axes."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from layerkit._core.arguments import accumulator_type
from layerkit._graph.graph import Graph, Node
from layerkit._graph.views import View
from layerkit.conv3d.pooling.functions import max_pool3d

# For each axis: the window's size, its stride, and the padding before and after.
Windows = Sequence[tuple[int, int, tuple[int, int]]]
_UNPOOLED = (1, 1, (0, 0))
_KINDS = {
    "reduce_window_max": "max pool",
    "reduce_window_sum": "average pool",
    "select_and_scatter_add": "max pool gradient",
}


def find(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        if (kind := _KINDS.get(node.name)) is None:
            continue
        if not node.output.has_type(jnp.floating) or node.output.dtype.itemsize == 1:
            yield node.left(kind, f"its type is {node.output.dtype}")
        elif "select_prim" in node.params and node.params["select_prim"].name != "ge":
            yield node.left("min pool gradient", "layerkit has no min pool")
        elif reason := obstacle(node):
            yield node.left(kind, reason)
        else:
            yield node.as_layer(kind, functools.partial(_run, node))


def windows_of(params: Mapping[str, Any]) -> Windows:
    keys = "window_dimensions", "window_strides", "padding"
    return list(zip(*(params[key] for key in keys), strict=True))


def obstacle(node: Node) -> str | None:
    """Why layerkit has no such pool, if it has none."""
    params, windows = node.params, windows_of(node.params)
    if not 1 <= (count := sum(window != _UNPOOLED for window in windows)) <= 3:
        return f"it pools {count} axes"
    if max((1, *params.get("base_dilation", ()), *params.get("window_dilation", ()))) > 1:
        return "it is dilated"
    reached = _reached(windows, node.inputs[-1].shape)
    if not all(0 <= pad < size for size, _, pair in reached for pad in pair):
        return "its padding is negative, or holds a whole window"
    return None if all(all(v.shape) for v in (*node.inputs, node.output)) else "it is empty"


def window_order(node: Node, view: View) -> list[int]:
    """The order of axes in which to run a window: the memory's, as far as that keeps the winners.

    The first of equal entries wins, so the axes that a window spans must stay in their order.
    """
    if node.name == "reduce_window_sum":
        return view.order
    window = node.params["window_dimensions"]
    spanned = (axis for axis, size in enumerate(window) if size > 1)
    return [next(spanned) if window[axis] > 1 else axis for axis in view.order]


def _run(node: Node, *views: View) -> list[View]:
    order = window_order(node, views[-1])
    windows = tuple(windows_of(node.params)[axis] for axis in order)
    *cotangent, x = (view.transpose(order).array() for view in views)
    if node.name == "reduce_window_sum":
        result = _window_sums(windows, x.astype(accumulator_type(x.dtype))).astype(x.dtype)
    elif node.name == "reduce_window_max":
        result = max_pool(windows, x)
    else:
        # The winners are those of the forward pass, whose call XLA finds again.
        (result,) = jax.vjp(functools.partial(max_pool, windows), x)[1](*cotangent)
    return [View.of(result).untranspose(order)]


def max_pool(windows: Windows, x: jax.Array) -> jax.Array:
    axes = [axis for axis, window in enumerate(windows) if window != _UNPOOLED]
    reached, missing = _reached(windows, x.shape), 3 - len(axes)
    size, strides, padding = zip(*[_UNPOOLED] * missing, *(reached[a] for a in axes), strict=True)
    # The last axis serves as the channels, unless it is pooled itself.
    channels_last = axes[-1] < x.ndim - 1
    x = x if channels_last else x[..., None]
    places = range(x.ndim - 1 - len(axes), x.ndim - 1)
    dummies = range(places.start, places.start + missing)
    x = jnp.expand_dims(jnp.moveaxis(x, axes, places), dummies)
    y = max_pool3d(x, size, strides=strides, padding=padding)
    y = jnp.moveaxis(jnp.squeeze(y, tuple(dummies)), places, axes)
    return y if channels_last else y[..., 0]


def _reached(windows: Windows, shape: Sequence[int]) -> Windows:
    """Without the padding that no window reaches, such as Equinox adds for `use_ceil`."""
    return [
        (n, step, (low, high if high < n else max(high - (low + size + high - n) % step, 0)))
        for size, (n, step, (low, high)) in zip(shape, windows, strict=True)
    ]


def _sum(windows: Windows, x: jax.Array) -> jax.Array:
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, *zip(*windows, strict=True))


def _sum_axis_by_axis(windows: Windows, x: jax.Array) -> jax.Array:
    """Its transpose takes fewer additions than that of one sum over the whole window."""
    for axis, window in enumerate(windows):
        if window != _UNPOOLED:
            x = _sum([window if a == axis else _UNPOOLED for a in range(x.ndim)], x)
    return x


# It is no mean times a count, which would round: a sum may count, and then has to be exact.
_window_sums = jax.custom_jvp(_sum, nondiff_argnums=(0,))
_window_sums.defjvp(
    lambda windows, x, dx: (_window_sums(windows, *x), _sum_axis_by_axis(windows, *dx))
)
