"""The passes that take a graph to its faster form, and the code that then runs it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from layerkit._core import sharding
from layerkit._graph import layers
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Graph, Node
from layerkit._graph.matching import MismatchError
from layerkit._graph.views import View, as_array
from layerkit.acceleration import calls, layout
from layerkit.acceleration.fusion import fusing, parts


@dataclasses.dataclass(frozen=True)
class Rewriter:
    """`note(node, reason)` learns of each layer that runs, with the reason if it ran as written."""

    note: Callable[[Node, str], None] | None = None
    _found: dict[Graph, list[Node]] = dataclasses.field(default_factory=dict)

    def changes(self, graph: Graph) -> bool:
        """Whether it, a body in it or a custom derivative in it may hold a layer to run or note."""
        found = (node.layer for node in self._layers(graph) if node.layer)
        return any(layer.run or self.note for layer in found) or any(
            node.primitive.name == "layerkit_op"
            or calls.hides_code(node)
            or any(map(self.changes, node.bodies))
            for node in graph.nodes
        )

    def run(self, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Recognises the layers, lays them out and fuses them. Operands may be arrays or views."""
        found = self._layers(graph)
        # Where types name shardings, a transpose or a reshape of ours could be refused.
        if sharding.explicit_mesh(value.aval for value in graph.values()):
            return self._emit(graph.with_layers(map(_on_mesh, found)), Node.bind, inputs)
        if not fusing.may_gain(graph, found):
            return self._emit(graph.with_layers(found), layout.run, inputs)
        recognised = graph.with_layers([*parts.find(graph), *found])
        # A layout follows from those before it, so that pass is a trace.
        lay_out = functools.partial(self._emit, recognised, layout.run)
        jaxpr, results = jax.make_jaxpr(lay_out, return_shape=True)(list(inputs))
        outputs = self._emit(fusing.fuse(jaxpr), Node.bind, jax.tree.leaves(inputs), opens=False)
        return jax.tree.unflatten(jax.tree.structure(results), outputs)

    def _layers(self, graph: Graph) -> list[Node]:
        if graph not in self._found:
            self._found[graph] = layers.find(graph)
        return self._found[graph]

    def _emit(
        self, graph: Graph, bind: Callable[..., Any], inputs: Sequence[Any], *, opens: bool = True
    ) -> list[Any]:
        """`bind(node, operands)` runs an equation. If it `opens` bodies, they are rewritten."""
        note = self.note or (lambda node, reason: None)

        def compute(node: Node, values: Evaluation) -> Sequence[Any]:
            held, layer = [values[value] for value in node.inputs], node.layer
            if layer and layer.run and layer.holds_others:
                note(node, "")
                with node.context():
                    return calls.accelerated(self, layer.run, *held)
            if layer and layer.run:
                # A layer that ran as written leaves None for what only it would have computed.
                if all(each is not None for each in held):
                    try:
                        with node.context():
                            results = layer.run(*map(View.of, held))
                        note(node, "")
                        return results
                    except MismatchError as reason:
                        note(node, str(reason))
                return [values[value] for value in node.outputs]
            if layer:
                note(node, layer.reason)
            with node.context():
                return calls.run(self, node, held) if node.bodies and opens else bind(node, held)

        return Evaluation(compute).evaluate(graph, inputs)


def _on_mesh(node: Node) -> Node:
    """The same layer, with the explicit axes of a mesh left to XLA's partitioner inside it."""
    assert node.layer
    if (run := node.layer.run) is None or node.layer.holds_others:
        return node
    mesh = sharding.explicit_mesh(value.aval for value in (*node.outputs, *node.inputs))

    def on_arrays(*arrays: jax.Array) -> list[jax.Array]:
        return list(map(as_array, run(*map(View.of, arrays))))

    function: Callable[..., Any] = on_arrays
    if mesh:
        layouts = [jax.NamedSharding(mesh, value.aval.sharding.spec) for value in node.outputs]
        function = sharding.automatically(on_arrays, mesh, layouts)
    layer = node.layer._replace(run=lambda *views: function(*map(as_array, views)))
    return dataclasses.replace(node, layer=layer)
