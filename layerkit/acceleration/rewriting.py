"""Runs a graph with its layers replaced."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from layerkit._core import sharding
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Graph, Node
from layerkit.acceleration import activations, calls, convolutions, layout, pools, resizes
from layerkit.acceleration.fusion import chains, fusing
from layerkit.acceleration.norms import moments, own, scaling
from layerkit.acceleration.norms.rows import backend
from layerkit.acceleration.replacement import DeclinedError, Replacement
from layerkit.acceleration.views import View, as_array

_NORMS = chains.NORM, "layerkit_train"


def find_replacements(graph: Graph) -> list[Replacement]:
    """The layers of one graph, without those of its bodies."""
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
    found = resizes.joined(found, consumers)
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
    note_fusion: Callable[[str, Node], None] = lambda description, node: None
    _found: dict[Graph, set[str | None]] = dataclasses.field(default_factory=dict)

    def changes(self, graph: Graph) -> bool:
        """Whether it, a body in it or a custom derivative in it may hold a layer."""
        return bool(self._kinds(graph)) or any(
            node.primitive.name == "layerkit_op"
            or calls.hides_code(node)
            or any(map(self.changes, node.bodies))
            for node in graph.nodes
        )

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Takes and returns arrays or views."""
        # Where types name shardings, a transpose or a reshape of ours could be refused.
        mesh = sharding.explicit_mesh(value.aval for value in graph.values())
        can_fuse = scaling.KIND in self._kinds(graph) or any(
            node.name == "conv_general_dilated" or chains.is_op(node, *chains.CONVOLUTIONS, *_NORMS)
            for node in graph.nodes
        )
        if mesh or not can_fuse or backend().implementation == "xla":
            return self._replace(graph, [], mesh, inputs)
        replaced = functools.partial(self._replace, graph, list(activations.find(graph)), None)
        return fusing.run(replaced, list(inputs), self.note_fusion)

    def _kinds(self, graph: Graph) -> set[str | None]:
        if graph not in self._found:
            self._found[graph] = {layer.kind for layer in find_replacements(graph)}
        return self._found[graph]

    def _replace(
        self, graph: Graph, more: Sequence[Replacement], mesh: Any, inputs: Sequence[Any]
    ) -> list[Any]:
        # They are found anew for each run, since they may keep what that run has computed.
        layers = {layer.last: layer for layer in [*more, *find_replacements(graph)]}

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
                if not mesh and chains.is_op(node, "layerkit_train"):
                    return own.split(node.params["spec"], *held)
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
