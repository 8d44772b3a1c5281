"""One file for each kind of layer: how it is recognised, whoever wrote it, and how it is run.

A file's `find` gives the layers that are exactly what a kernel computes, in their derivatives too,
and the near misses with their reasons. What else it offers is a looser match, for `explain`.
"""

from layerkit._graph.graph import Graph, Node
from layerkit._graph.layers import (
    affine,
    attention,
    dense,
    linear,
    norm,
    pool,
    recurrence,
    resize,
    row_norm,
    unmatched,
)


def find(graph: Graph) -> list[Node]:
    """The layers of a graph, without those in its bodies.

    For one output the last one wins, and if that cannot run, the one before it.
    """
    kinds = dense, attention, linear, pool, recurrence, resize
    found = [layer for kind in kinds for layer in kind.find(graph)]
    statistics = list(norm.find(graph))
    ends = {value for node in found if node.layer and node.layer.run for value in node.outputs}
    ends |= {layer.inputs[0] for layer in statistics}
    norms = *affine.find(graph, ends), *statistics, *row_norm.find(graph)
    return [*unmatched.find(graph), *norms, *found]
