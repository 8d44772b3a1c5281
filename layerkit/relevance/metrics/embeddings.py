"""Removes tokens from a traced model's input, by scaling the embeddings that they look up."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from layerkit._graph import operations
from layerkit._graph.graph import Graph, Node, Value
from layerkit.relevance.engine import roles
from layerkit.relevance.metrics import explained

Array = jax.Array


def reads_tokens(op: str, graph: Graph) -> bool:
    """Whether the model's input is token ids, and not numbers that happen to be integers."""
    lookups = {node for node in graph.walk() if roles.looked_up_tokens(node)}
    if not lookups or not graph.inputs[0].has_type(jnp.integer):
        return False
    if not lookups.issubset(graph.nodes):
        raise ValueError(
            f"{op}: the model looks its tokens up inside a scan or a cond, where they cannot be "
            "removed. Look them up first, and pass the embeddings as x, with patch_size=1."
        )
    return True


def run_scaled(graph: Graph, tokens: Array, scales: Array, baseline: Array | None) -> list[Array]:
    """The outputs with each token's embedding `e` replaced by `s·e + (1 − s)·b`.

    `b` is the embedding of `baseline`, or zero. Whatever else the model reads from the ids, such
    as a mask of the padding, stays as it is.
    """
    lookups = [n for n in graph.nodes if roles.looked_up_tokens(n) and not _gives_ids(n)]
    rows = [node.output for node in lookups]
    front = Graph(graph.inputs, graph.nodes, rows)
    front.prune()
    spread = _follow(front, tokens, jnp.broadcast_to(scales, tokens.shape))
    own = explained.run(front, [tokens])
    others = map(jnp.zeros_like, own) if baseline is None else explained.run(front, [baseline])
    mixed = [
        (spread[row] * e + (1 - spread[row]) * b).astype(e.dtype)
        for row, e, b in zip(rows, own, others, strict=True)
    ]
    rest = [node for node in graph.nodes if node not in lookups]
    return explained.run(Graph([*graph.inputs, *rows], rest, graph.outputs), [tokens, *mixed])


def _gives_ids(lookup: Node) -> bool:
    """A table of integers only maps one vocabulary to another."""
    return not lookup.output.has_type(jnp.floating)


def _follow(front: Graph, tokens: Array, scales: Array) -> dict[Value, Array]:
    """Moves the scales as the model moves the ids, and on into the rows that those look up."""
    known = {front.inputs[0]: scales}
    for node in front.nodes:
        if known.keys().isdisjoint(node.inputs):
            continue
        if node.name == "gather" and roles.looked_up_tokens(node) and node.inputs[1] in known:
            # The last axis of a gather's indices holds the parts of one index.
            offsets = node.params["dimension_numbers"].offset_dims
            results = [jnp.expand_dims(known[node.inputs[1]].prod(-1), offsets)]
        elif node.name in operations.ELEMENTWISE or roles.looked_up_tokens(node):
            sources = [value for value in node.inputs if value in known]
            results = [known[max(sources, key=lambda value: value.dependent)]]
        elif node.name in operations.MOVES and not known.keys().isdisjoint(operations.data(node)):
            results = node.bind(_operands(node, front, tokens, known))
        else:
            continue
        for value, result in zip(node.outputs, results, strict=True):
            known[value] = jnp.broadcast_to(result, value.shape)
    ones = functools.partial(jnp.ones, dtype=scales.dtype)
    return {row: known[row] if row in known else ones(row.shape) for row in front.outputs}


def _operands(move: Node, front: Graph, tokens: Array, known: dict[Value, Array]) -> list[Array]:
    """Scales in place of its data, with 1 for a constant such as an added start token."""
    indices = dataclasses.replace(front, outputs=move.inputs)
    indices.prune()
    operands, dtype = explained.run(indices, [tokens]), known[front.inputs[0]].dtype
    for position in operations.data_positions(move):
        value = move.inputs[position]
        operands[position] = known[value] if value in known else jnp.ones(value.shape, dtype)
    return operands
