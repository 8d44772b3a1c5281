"""Runs a function of many samples on a few at a time, from one compilation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph.evaluation import Evaluation
from layerkit._graph.tracing import Walker


class InBatches:
    """`function` compiled for `size` samples. Its arrays, in and out, have the samples first."""

    def __init__(self, function: Callable[..., Any], size: int) -> None:
        self._function, self._size = function, size
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        count, size = len(jax.tree.leaves(inputs)[0]), self._size
        results = []
        for done in range(0, count, size):
            # The last batch reaches back, so that it has the others' shape.
            first = min(done, count - size)
            batch = _samples(inputs, slice(first, first + size))
            self._compiled = self._compiled or _compile(self._function, batch)
            results.append(_samples(self._compiled(batch), slice(done - first, None)))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def _samples(tree: Any, chosen: slice) -> Any:
    return jax.tree.map(lambda array: np.asarray(array)[chosen], tree)


def _compile(function: Callable[..., Any], example: Any) -> Callable[..., Any]:
    """The arrays that `function` refers to become inputs. XLA is slow to compile weights in."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*example)
    graph = Walker("meaning").graph(jaxpr)
    read = dict.fromkeys(value for node in graph.nodes for value in node.inputs)
    stored = [value for value in read if value.constant is not None and value.shape]
    arrays = [jnp.asarray(value.constant) for value in stored]
    graph.inputs += stored

    @jax.jit
    def run(inputs: list[jax.Array]) -> list[jax.Array]:
        return Evaluation().evaluate(graph, inputs)

    structure = jax.tree.structure(shapes)
    return lambda batch: jax.tree.unflatten(structure, run(jax.tree.leaves(batch) + arrays))
