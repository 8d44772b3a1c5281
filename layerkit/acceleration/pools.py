"""Replaces max pools, their gradients, and the window sums of average pools."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from layerkit._core.arguments import accumulator_type
from layerkit._graph import pooling
from layerkit._graph.graph import Node
from layerkit.acceleration import layout
from layerkit.acceleration.replacement import Replacement, declined
from layerkit.acceleration.views import View
from layerkit.conv3d.pooling.functions import max_pool3d

# For each axis: the window's size, its stride, and the padding before and after.
_Windows = Sequence[tuple[int, int, tuple[int, int]]]

KINDS = {
    "reduce_window_max": "max pool",
    "reduce_window_sum": "average pool",
    "select_and_scatter_add": "max pool gradient",
}


def find(node: Node) -> Replacement:
    kind = KINDS[node.name]
    if not node.output.has_type(jnp.floating) or node.output.dtype.itemsize == 1:
        return declined(kind, node, f"its type is {node.output.dtype}")
    if "select_prim" in node.params and node.params["select_prim"].name != "ge":
        return declined("min pool gradient", node, "layerkit has no min pool")
    if reason := pooling.obstacle(node):
        return declined(kind, node, reason)
    return Replacement(kind, node, node, node.inputs, functools.partial(_run, node))


def _run(node: Node, *views: View) -> View:
    order = layout.window_order(node, views[-1])
    params = layout.permuted(node.params, order, "reduce_window_max")
    *cotangent, x = (view.transpose(order).array() for view in views)
    if node.name == "reduce_window_sum":
        geometry = zip(*(params[key] for key in pooling.GEOMETRY), strict=True)
        wide = x.astype(accumulator_type(x.dtype))
        result = _window_sums(tuple(geometry), wide).astype(x.dtype)
    elif node.name == "reduce_window_max":
        result = pooling.pool(max_pool3d, params, x)
    else:
        # The winners are those of the forward pass, whose call XLA finds again.
        _, pullback = jax.vjp(functools.partial(pooling.pool, max_pool3d, params), x)
        (result,) = pullback(*cotangent)
    return View.of(result).untranspose(order)


def _sum(windows: _Windows, x: jax.Array) -> jax.Array:
    return jax.lax.reduce_window(x, 0.0, jax.lax.add, *zip(*windows, strict=True))


def _sum_axis_by_axis(windows: _Windows, x: jax.Array) -> jax.Array:
    """Its transpose takes fewer additions than that of one sum over the whole window."""
    for axis, window in enumerate(windows):
        if window != pooling.UNPOOLED:
            x = _sum([window if a == axis else pooling.UNPOOLED for a in range(x.ndim)], x)
    return x


# It is no mean times a count, which would round: a sum may count, and then has to be exact.
_window_sums = jax.custom_jvp(_sum, nondiff_argnums=(0,))
_window_sums.defjvp(
    lambda windows, x, dx: (_window_sums(windows, *x), _sum_axis_by_axis(windows, *dx))
)
