"""Leaves the explicit axes of a mesh to XLA's partitioner while a graph is explained.

JAX cannot infer the sharding of a transposed convolution, and rules are full of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import primitives
from jax.sharding import NamedSharding, PartitionSpec

from layerkit._core import sharding
from layerkit._graph.graph import Graph, Node, Value

Start = Callable[[jax.Array, jax.Array], jax.Array]
# From the inputs, and the start for an output and its logits: relevance, output, start, account.
Run = Callable[[Any, Start], tuple[Any, ...]]


def run_on_mesh(
    run: Run, graph: Graph, inputs: Any, start: Start, begin: Value, ends: Sequence[Value]
) -> Any:
    """Calls `run`. The relevance is then split as `ends` are, and the output as `begin`."""
    mesh = sharding.explicit_mesh(value.aval for value in graph.values())
    if mesh is None:
        return run(inputs, start)
    *layouts, output = (NamedSharding(mesh, value.aval.sharding.spec) for value in (*ends, begin))
    stored = [value for value in set(graph.values()) if isinstance(value.constant, jax.Array)]

    def automatic(inputs: Any, constants: list[jax.Array]) -> tuple[Any, ...]:
        for value, constant in zip(stored, constants, strict=True):
            value.constant = constant
        for node in graph.walk():
            _forget_layout(node)
        # The start may read the user's arrays, whose axes are still explicit.
        axes = mesh.explicit_axes
        return run(inputs, jax.sharding.explicit_axes(start, axes=axes, in_sharding=output.spec))

    results = layouts, output, output, NamedSharding(mesh, PartitionSpec())
    constants = [value.constant for value in stored]
    # Outside `jax.set_mesh`, only a compiled call learns the devices, from its arguments.
    return jax.jit(sharding.automatically(automatic, mesh, results))(inputs, constants)


def _forget_layout(node: Node) -> None:
    if node.name in ("reshard", "sharding_constraint"):
        node.primitive, node.params = primitives.copy_p, {}
    node.params = {k: None if isinstance(v, NamedSharding) else v for k, v in node.params.items()}
