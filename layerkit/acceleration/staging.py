"""Records a graph in an outer trace, so that the platform chooses between its two forms."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from layerkit._graph.equations import WALKER
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Graph, Node
from layerkit._graph.tracing import ACCELERATED
from layerkit._graph.views import as_array
from layerkit.acceleration import calls
from layerkit.acceleration.rewriting import Rewriter


def has_symbolic_shapes(graph: Graph) -> bool:
    return any(jax.export.is_symbolic_dim(n) for value in graph.values() for n in value.shape)


def stage(graph: Graph, arrays: Sequence[Any], original: Callable[[], list[Any]]) -> list[Any]:
    """Other platforms than the CPU get `original`, which computes the graph as it was written."""
    rewriter = Rewriter()
    if has_symbolic_shapes(graph) or not rewriter.changes(graph):
        return original()
    if any(map(_cannot_branch, graph.walk())):
        return _InParts(rewriter).run(graph, arrays)
    # JAX differentiates each branch twice, and does so from its cache if the branch is a `jit`.
    original = jax.jit(original)

    def faster() -> list[jax.Array]:
        # `checkify` cannot look for NaN inside a kernel, but it reads equations whose results are
        # never used. Without `checkify`, the compiler drops these.
        if any(node.equations[0].effects for node in graph.nodes):
            Evaluation().evaluate(_without_effects(graph), arrays)
        else:
            original()
        return list(map(as_array, rewriter.run(graph, arrays)))

    with jax.named_scope(ACCELERATED):
        return jax.lax.platform_dependent(cpu=jax.jit(faster), default=original)


def _cannot_branch(node: Node) -> bool:
    """`vmap` refuses a `cond` that holds an `io_callback` or a mutable array."""
    has_reference = any(hasattr(v.aval, "inner_aval") for v in (*node.inputs, *node.outputs))
    return has_reference or node.primitive.name == "io_callback"


class _InParts:
    """Runs a graph with a choice of platform for each stretch between equations that bar one."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.changes = rewriter.changes

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        held = dict(zip(graph.inputs, map(as_array, inputs), strict=True))
        readers = graph.readers()

        def is_barred(node: Node) -> bool:
            return any(map(_cannot_branch, Graph([], [node], []).walk()))

        for barred, group in itertools.groupby(graph.nodes, is_barred):
            nodes = dict.fromkeys(group)
            ends = [
                value
                for node in nodes
                for value in node.outputs
                if value in graph.outputs or any(n not in nodes for n in readers.get(value, ()))
            ]
            part = Graph(list(held), list(nodes), ends), list(held.values())
            if barred:
                results = Evaluation(self._compute).evaluate(*part)
            else:
                jaxpr = jax.make_jaxpr(functools.partial(Evaluation().evaluate, *part))()
                results = stage(WALKER.graph(jaxpr), [], core.jaxpr_as_fun(jaxpr))
            held.update(zip(ends, results, strict=True))
        return [held.get(value, value.constant) for value in graph.outputs]

    def _compute(self, node: Node, values: Evaluation) -> list[Any]:
        with node.context():
            operands = [values[value] for value in node.inputs]
            results = calls.run(self, node, operands) if node.bodies else node.bind(operands)
        return list(map(as_array, results))


def _without_effects(graph: Graph) -> Graph:
    known, nodes = set(graph.inputs), []
    for node in graph.nodes:
        if not node.equations[0].effects and all(v in known or not v.producer for v in node.inputs):
            known.update(node.outputs)
            nodes.append(node)
    return Graph(graph.inputs, nodes, [])
