"""Splits a traced call into what its constants alone give, which is computed now, and the rest."""

import hashlib
import math
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._graph import operations, tracing
from layerkit._graph.equations import WALKER, CautiousWalker
from layerkit._graph.evaluation import Evaluation
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.views import as_array
from layerkit.acceleration.rewriting import Rewriter

# XLA computes these as it reads their results, so it never stores one that is only a broadcast.
_FUSED = {*operations.ENTRY_BY_ENTRY, *operations.REDUCTIONS, "iota", "slice", "pad", "concatenate"}


def compile_frozen(jaxpr: Any) -> tuple[Callable[..., list[jax.Array]], list[jax.Array]]:
    """A compiled function of some constants and of the jaxpr's inputs, and those constants."""
    graph = _flat(jaxpr)
    nodes, folded = _split(graph)
    weights = list(filter(_is_stored, dict.fromkeys(_values_behind(graph, folded))))
    computed = [value for value in folded if value.producer]
    once = Graph(weights, list(graph.nodes), computed)
    once.prune()
    results = jax.jit(lambda arrays: Evaluation().evaluate(once, arrays))(
        [w.constant for w in weights]
    )
    known = dict(zip(computed, results, strict=True))
    constants = [
        known[value] if value.producer else jnp.asarray(value.constant) for value in folded
    ]
    each_call = Graph([*folded, *graph.inputs], nodes, graph.outputs)

    def frozen(constants: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return Evaluation().evaluate(each_call, [*constants, *arrays])

    return jax.jit(frozen), constants


def _flat(jaxpr: Any) -> Graph:
    """Accelerated, with every call inlined, down to those of the kernels."""
    if jax.default_backend() != "cpu":
        return tracing.Walker("meaning").graph(jaxpr)
    graph = WALKER.graph(jaxpr)
    if not all(map(tracing.is_accelerated, graph.nodes)):
        graph = CautiousWalker("meaning", accelerated="original").graph(jaxpr)
        faster = jax.make_jaxpr(lambda *arrays: list(map(as_array, Rewriter().run(graph, arrays))))
        jaxpr = faster(*(value.aval for value in graph.inputs))
    return tracing.Walker("effects", accelerated="faster").graph(jaxpr)


def _split(graph: Graph) -> tuple[list[Node], list[Value]]:
    """The equations of each call, and the constants that they read."""
    varying = set(graph.inputs)
    # How many entries each constant is made from. It has more if it is a broadcast of those.
    origins: dict[Value, int] = {}
    for node in graph.nodes:
        if node.equations[0].effects or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        elif node.name in _FUSED:
            sizes = (origins.get(value, math.prod(value.shape)) for value in node.inputs)
            origins[node.output] = max(sizes, default=1)
    # For each value that a call needs, whether XLA would compute it in passing.
    needed, nodes = dict.fromkeys(graph.outputs, True), []
    for node in reversed(graph.nodes):
        is_spread = any(
            needed.get(v) and origins.get(v, math.inf) < math.prod(v.shape) for v in node.outputs
        )
        if node.equations[0].effects or is_spread or not varying.isdisjoint(node.outputs):
            nodes.append(node)
            for value in node.inputs:
                needed[value] = needed.get(value, True) and node.name in _FUSED
    made = {value for node in nodes for value in node.outputs} | varying
    folded = [v for v in needed if v not in made and (v.producer or _is_stored(v))]
    return nodes[::-1], folded


def _values_behind(graph: Graph, values: Sequence[Value]) -> list[Value]:
    part = Graph([], list(graph.nodes), list(values))
    part.prune()
    return [value for node in part.nodes for value in node.inputs]


def _is_stored(value: Value) -> bool:
    """Whether it is an array that the model holds. XLA would compile one into the program."""
    return value.producer is None and value.constant is not None and bool(value.shape)


def shared(array: jax.Array, known: MutableMapping[Hashable, jax.Array]) -> jax.Array:
    """An equal array, if one is known."""
    if jax.default_backend() != "cpu" or jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        return array
    content = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()
    return known.setdefault((jax.typeof(array), content), array)
