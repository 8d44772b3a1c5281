"""Traces the model that is to be explained."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core.capture import capture
from layerkit._graph.graph import Graph
from layerkit._graph.tracing import Walker
from layerkit.conv3d.pooling.definition import max_pool
from layerkit.conv3d.resizing.definition import resample
from layerkit.norm.definition import add_rounding_error
from layerkit.relevance.marks import is_explained


def _stays_whole(call: Any) -> bool:
    """The rules of a max pool and a linear resize are made of their own gradients.

    Those are far faster than their definitions', and need none of the values inside.
    """
    op, dtype = call.params["op"], call.invars[0].aval.dtype
    is_resize = op is resample and call.params["spec"].method == "linear"
    is_pool = op is max_pool and jnp.issubdtype(dtype, jnp.floating)
    return op is add_rounding_error or is_pool or (is_resize and dtype in (np.float32, np.float64))


WALKER = Walker("values", keeps_whole=_stays_whole)


def trace(model: Callable[..., Any], x: Any, args: tuple[Any, ...]) -> Graph:
    """The graph from the leaves of `x` to `model(x, *args)`. The model's arrays are constants."""
    captured = capture(model, args)
    with is_explained(True):
        jaxpr, output = jax.make_jaxpr(captured.call, return_shape=True)(captured.arrays, x)
    _check_output(output)
    graph = WALKER.graph(jaxpr)
    for value, array, path in zip(graph.inputs, captured.arrays, captured.paths, strict=False):
        value.constant, value.path = array, path
    del graph.inputs[: len(captured.arrays)]
    for node in graph.walk():
        if node.name == "layerkit_mark":
            node.name = "copy" if node.params["role"] == "gate" else f"mark_{node.params['role']}"
    return graph


def _check_output(output: Any) -> None:
    if not isinstance(output, jax.ShapeDtypeStruct):
        entries = jax.tree.leaves_with_path(output)
        first = jax.tree_util.keystr(entries[0][0]) if entries else "[0]"
        raise TypeError(
            f"explain: the model must return one array, got a {type(output).__name__} with "
            f"{len(entries)} arrays. Choose one: explain(lambda x: model(x){first}, x)."
        )
    if not jnp.issubdtype(output.dtype, jnp.floating):
        raise TypeError(
            f"explain: the model must return real scores, got dtype {output.dtype}. "
            "Return the logits, without argmax or a threshold."
        )
