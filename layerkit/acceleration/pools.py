"""Replaces max pools, their gradients, and the window sums of average pools."""

import functools
import math

import jax
import jax.numpy as jnp

from layerkit._graph import pooling
from layerkit._graph.graph import Node
from layerkit.acceleration import layout
from layerkit.acceleration.replacement import Replacement, declined
from layerkit.acceleration.views import View
from layerkit.conv3d.pooling.functions import avg_pool3d, max_pool3d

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
    order = views[-1].order
    params = layout.permuted(node.params, order, "reduce_window_max")
    *cotangent, x = (view.transpose(order).array() for view in views)
    if node.name == "reduce_window_sum":
        result = pooling.pool(avg_pool3d, params, x) * math.prod(params["window_dimensions"])
    elif node.name == "reduce_window_max":
        result = pooling.pool(max_pool3d, params, x)
    else:
        # The winners are those of the forward pass, whose call XLA finds again.
        _, pullback = jax.vjp(functools.partial(pooling.pool, max_pool3d, params), x)
        (result,) = pullback(*cotangent)
    return View.of(result).untranspose(order)
