"""Runs a graph, one equation at a time."""

from collections.abc import Callable, Container, Sequence
from typing import Any

from layerkit._graph.graph import Graph, Node, Value


class Evaluation:
    """What each value of a graph holds in one run. `run(node, self)` computes an equation."""

    def __init__(self, run: Callable[[Node, Any], Sequence[Any]]) -> None:
        self._run = run
        self._known: dict[Value, Any] = {}

    def evaluate(
        self, graph: Graph, inputs: Sequence[Any], deferred: Container[Node] = ()
    ) -> list[Any]:
        """Returns the outputs. The `deferred` equations run only if their results are read."""
        self._known.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if node not in deferred:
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
