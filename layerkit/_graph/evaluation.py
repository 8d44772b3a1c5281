"""Runs a graph, one node at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layerkit._graph.graph import Graph, Node, Value


def _as_written(node: Node, values: "Evaluation") -> Sequence[Any]:
    with node.context():
        return node.bind([values[value] for value in node.inputs])


class Evaluation:
    """What each value of a graph holds in one run. `run(node, self)` computes a node.

    A value that the graph leaves out, since a layer stands for it, is computed when it is read:
    by the best layer for it that is not asking for it, or else as it was written.
    """

    def __init__(self, run: Callable[[Node, Any], Sequence[Any]] = _as_written) -> None:
        self._run = run
        self._known: dict[Value, Any] = {}
        self._makers: Mapping[Value, Sequence[Node]] = {}
        self._tried: set[Node] = set()

    def evaluate(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        self._known.update(zip(graph.inputs, inputs, strict=True))
        self._makers = graph.makers
        for node in graph.nodes:
            self._compute(node)
        return [self[value] for value in graph.outputs]

    def __getitem__(self, value: Value) -> Any:
        if value not in self._known:
            untried = [each for each in self._makers.get(value, ()) if each not in self._tried]
            if (node := untried[-1] if untried else value.producer) is None:
                return value.constant
            self._compute(node)
        return self._known[value]

    def _compute(self, node: Node) -> None:
        self._tried.add(node)
        self._known.update(zip(node.outputs, self._run(node, self), strict=True))
