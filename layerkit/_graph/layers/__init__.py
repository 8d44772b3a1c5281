"""One file for each kind of layer: how it is recognised, whoever wrote it, and how it is run.

A file's `find` gives the layers that are exactly what a kernel computes, in their derivatives too,
and the near misses with their reasons. What else it offers is a looser match, for `explain`.
"""

from layerkit._graph.graph import Graph, Node
from layerkit._graph.layers import (
    affine,
    attention,
    linear,
    norm,
    pool,
    recurrence,
    resize,
    unmatched,
)


def find(graph: Graph) -> list[Node]:
    """The layers of a graph, without those in its bodies. For one output, the last one wins."""
    found = [layer for kind in (linear, pool, recurrence, resize) for layer in kind.find(graph)]
    statistics = list(norm.find(graph))
    ends = {value for layer in found for value in layer.outputs}
    ends |= {layer.inputs[0] for layer in statistics}
    left = [*unmatched.find(graph), *attention.find(graph)]
    return [*left, *affine.find(graph, ends), *statistics, *found]
