"""Runs a graph, one node at a time."""

from collections.abc import Callable, Sequence
from typing import Any

from layerkit._graph.graph import Graph, Node, Value


def _as_written(node: Node, values: "Evaluation") -> Sequence[Any]:
    with node.context():
        return node.bind([values[value] for value in node.inputs])


class Evaluation:
    """What each value of a graph holds in one run. `run(node, self)` computes a node.

    A value that the graph leaves out, since a layer stands for it, is computed when it is read.
    """

    def __init__(self, run: Callable[[Node, Any], Sequence[Any]] = _as_written) -> None:
        self._run = run
        self._known: dict[Value, Any] = {}

    def evaluate(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        self._known.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            self._compute(node)
        return [self[value] for value in graph.outputs]

    def __getitem__(self, value: Value) -> Any:
        if value not in self._known:
            if value.producer is None:
                return value.constant
            self._compute(value.producer)
        return self._known[value]

    def _compute(self, node: Node) -> None:
        self._known.update(zip(node.outputs, self._run(node, self), strict=True))
