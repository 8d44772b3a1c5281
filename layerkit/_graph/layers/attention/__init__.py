"""Attention: a product of queries and keys, a softmax, and its product with the values."""

import functools
from collections.abc import Iterator

from layerkit._graph import matching
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.layers.attention import running, steps
from layerkit._graph.matching import MismatchError
from layerkit._graph.operations import ENTRY_BY_ENTRY, VIEWS

_KIND = "attention"


def find(graph: Graph) -> Iterator[Node]:
    readers, consumers = graph.readers(), graph.sole_consumers()
    for node in graph.nodes:
        for side, weights in enumerate(node.inputs if node.name == "dot_general" else ()):
            powers = (p for p in _behind(weights, "exp", "exp2") if _is_normalized(p, readers))
            if not (scores := [dot for p in powers for dot in _behind(p.output, "dot_general")]):
                continue
            try:
                found = steps.read(node, side, consumers)
            except MismatchError as reason:
                yield scores[0].left(_KIND, str(reason))
                yield node.left(_KIND, str(reason), is_listed=False)
            else:
                run = functools.partial(running.run, found)
                yield found.scores.as_layer(_KIND, run, found.inputs, node.outputs)
            break


def _behind(value: Value, *names: str) -> list[Node]:
    """The equations of these names that it is an entrywise function of, the nearest first.

    A mask may be long, so the search keeps to the floats that are as large as the value.
    """

    def operands(each: Value) -> list[Value]:
        node = each.producer
        inputs = node.inputs if node and node.name in ENTRY_BY_ENTRY else ()
        return [v for v in inputs if v.aval.size == value.aval.size and v.dtype != bool]

    return list(filter(None, (each.made_by(*names) for each in matching.search(value, operands))))


def _is_normalized(power: Node, readers: matching.Readers) -> bool:
    """Whether something is divided by the sum of these exponentials, which may be masked."""
    later = matching.followers(power, readers, {power.name, *VIEWS, "select_n"})
    sums = (node for node in later if node.name == "reduce_sum")
    uses = (
        matching.followers(node, readers, {*VIEWS, "reduce_sum", "add", "max"}) for node in sums
    )
    return any(node.name in ("div", "integer_pow") for each in uses for node in each)
