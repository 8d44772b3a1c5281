"""Joins the slices that cut one array into parts, as into queries, keys and values.

The gradient of each slice is a padded copy of the whole, and those are then added. That of a split
is one concatenation.
"""

import functools
from collections.abc import Iterator, Sequence

import jax
from jax import lax

from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.views import View
from layerkit.acceleration.fusion import chains


def find(graph: Graph) -> Iterator[Node]:
    families: dict[tuple[Value, tuple[int, ...], int], list[Node]] = {}
    for node in graph.nodes:
        if node.name == "slice" and max(node.params["strides"] or [1]) == 1:
            whole = node.inputs[0]
            cut = [a for a, n in enumerate(whole.shape) if node.output.shape[a] != n]
            if len(cut) == 1:
                families.setdefault((chains.origin(whole), whole.shape, cut[0]), []).append(node)
    for (*_, axis), nodes in families.items():
        parts = sorted(nodes, key=lambda node: node.params["start_indices"][axis])
        starts, ends = (
            [n.params[key][axis] for n in parts] for key in ("start_indices", "limit_indices")
        )
        if starts == [0, *ends[:-1]] and ends[-1] == nodes[0].inputs[0].shape[axis]:
            run = functools.partial(
                _split, [end - start for start, end in zip(starts, ends, strict=True)], axis
            )
            yield nodes[0].as_layer(
                "split", run, outputs=[n.output for n in parts], is_listed=False
            )


def _split(sizes: Sequence[int], axis: int, whole: View) -> Sequence[jax.Array]:
    return lax.split(whole.array(), sizes, axis)
