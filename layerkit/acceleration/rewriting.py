"""Runs a graph with its layers replaced."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from layerkit._core import sharding
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Graph, Node
from layerkit.acceleration import calls, convolutions, layout, pools, resizes
from layerkit.acceleration.norms import moments, scaling
from layerkit.acceleration.replacement import DeclinedError, Replacement
from layerkit.acceleration.views import View, as_array


def find_replacements(graph: Graph) -> list[Replacement]:
    """The layers of one graph, without those of its bodies. A fused layer would join them here."""
    consumers, found = graph.sole_consumers(), []
    for node in graph.nodes:
        if node.name == "conv_general_dilated":
            found.append(convolutions.find(node, consumers))
        elif node.name in pools.KINDS:
            found.append(pools.find(node))
        elif finder := {"dot_general": resizes.find_linear, "gather": resizes.find_nearest}.get(
            node.name
        ):
            found += filter(None, [finder(node)])
    sums = list(moments.find(graph))
    biased = {layer.last.output for layer in found}
    scalings = scaling.find(graph, biased | {layer.inputs[0] for layer in sums})
    # Two convolutions whose results are added may each take the other's for its bias.
    layers = {layer.last: layer for layer in [*scalings, *sums, *found]}
    # What is made of Python numbers alone promotes differently from a kernel's result.
    return [layer for last, layer in layers.items() if not last.output.aval.weak_type]


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """`note(layer, reason)` learns of each layer, and of why it stays as it is if it does."""

    note: Callable[[Replacement, str | None], None] = lambda layer, reason: None
    _has_layers: dict[Graph, bool] = dataclasses.field(default_factory=dict)

    def changes(self, graph: Graph) -> bool:
        """Whether it, a body in it or a custom derivative in it may hold a layer."""
        if graph not in self._has_layers:
            self._has_layers[graph] = bool(find_replacements(graph))
        return self._has_layers[graph] or any(
            node.primitive.name == "layerkit_op"
            or calls.hides_code(node)
            or any(map(self.changes, node.bodies))
            for node in graph.nodes
        )

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Takes and returns arrays or views."""
        # They are found anew for each run, since they may keep what that run has computed.
        layers = {layer.last: layer for layer in find_replacements(graph)}
        # Where types name shardings, a transpose or a reshape of ours could be refused.
        mesh = sharding.explicit_mesh(value.aval for value in graph.values())

        def compute(node: Node, values: Evaluation) -> Sequence[Any]:
            if layer := layers.get(node):
                held = [values[value] for value in layer.inputs]
                try:
                    with layer.subject.context():
                        result = _on_mesh(layer, held) if mesh else layer.run(*map(View.of, held))
                except DeclinedError as reason:
                    self.note(layer, str(reason))
                else:
                    self.note(layer, None)
                    return [result]
            held = [values[value] for value in node.inputs]
            with node.context():
                if node.bodies:
                    return calls.run(self, node, held)
                return node.bind(held) if mesh else layout.run(node, held)

        covered = {node for layer in layers.values() for node in layer.covers}
        return Evaluation(compute).evaluate(graph, inputs, covered)


def _on_mesh(layer: Replacement, arrays: Sequence[Any]) -> jax.Array:
    def run(*arrays: jax.Array) -> jax.Array:
        return as_array(layer.run(*map(View.of, arrays)))

    output = layer.last.output.aval
    mesh = sharding.explicit_mesh([output, *(value.aval for value in layer.inputs)])
    if mesh is None:
        return run(*arrays)
    return sharding.automatically(run, mesh, jax.NamedSharding(mesh, output.sharding.spec))(*arrays)
