"""Attention: a product of queries and keys, a softmax, and its product with the values."""

from collections.abc import Iterator

from layerkit._graph import matching
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.operations import ENTRY_BY_ENTRY, VIEWS

_KIND, _REASON = "attention", "layerkit has no kernel for it"


def find(graph: Graph) -> Iterator[Node]:
    readers = graph.readers()
    for node in graph.nodes:
        if node.name != "dot_general":
            continue
        for power in (each for weights in node.inputs for each in _behind(weights, "exp", "exp2")):
            if _is_normalized(power, readers) and (scores := _behind(power.output, "dot_general")):
                yield scores[0].left(_KIND, _REASON)
                yield node.left(_KIND, _REASON, is_listed=False)
                break


def _behind(value: Value, *names: str) -> list[Node]:
    """The equations of these names that it is an entrywise function of, the nearest first."""
    near = matching.history(value, lambda node: node.name in ENTRY_BY_ENTRY)
    return list(filter(None, (each.made_by(*names) for each in near)))


def _is_normalized(power: Node, readers: matching.Readers) -> bool:
    """Whether something is divided by the sum of these exponentials, which may be masked."""
    later = matching.followers(power, readers, {power.name, *VIEWS, "select_n"})
    sums = (node for node in later if node.name == "reduce_sum")
    uses = (
        matching.followers(node, readers, {*VIEWS, "reduce_sum", "add", "max"}) for node in sums
    )
    return any(node.name == "div" for each in uses for node in each)
