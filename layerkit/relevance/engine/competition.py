"""Tells whether a model's outputs are known to compete, so that only their differences count.

That holds after a softmax, and for the logits over a vocabulary. Any other raw outputs may be
independent, as in a regression or with several labels.
"""

import math

import jax.numpy as jnp

from layerkit._graph.axes import input_axes_of_kernel, output_axes_of_kernel
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.layers import softmax
from layerkit.relevance.engine import axes, roles

# The smallest usual vocabulary is one of characters, and a large one is of words or their pieces.
_FEW_WORDS, _MANY_WORDS = 64, 4096


def outputs_compete(graph: Graph, axis: int) -> bool:
    """`graph` is tagged, and returns the output and its logits. `axis` holds the classes."""
    output, logits = graph.outputs
    classes = output.shape[axis] if output.shape else 1
    if not isinstance(classes, int) or classes < 2:
        return False
    if logits is not output:
        return _are_softmax(graph, axis)
    head = _head(graph, axis)
    return head is not None and _is_vocabulary(graph, head, classes)


def _are_softmax(graph: Graph, axis: int) -> bool:
    """Whether the classes are all those of a softmax. Of only some, the mean logit is unknown."""
    output = graph.outputs[0]

    def step(node: Node, known: axes.Axes) -> set[int] | None:
        if normalized := roles.softmax_axes(node):
            size = math.prod(node.output.shape[each] for each in normalized)
            return normalized if size == output.shape[axis] else None
        return None if roles.is_weighted(node) else axes.whole(node, known)

    return axis in axes.follow(graph, step).get(output, ())


def _head(graph: Graph, axis: int) -> Node | None:
    """The last dense layer, if its features are the classes."""
    output, heads = graph.outputs[0], list[Node]()

    def step(node: Node, known: axes.Axes) -> set[int] | None:
        if not roles.is_weighted(node):
            return axes.whole(node, known)
        features = set(output_axes_of_kernel(node)) if node.name == "dot_general" else set()
        # A vocabulary may be padded to a round size, and its logits cut back.
        if len(features) != 1 or node.output.shape[min(features)] < output.shape[axis]:
            return None
        heads.append(node)
        return features

    return heads[-1] if axis in axes.follow(graph, step).get(output, ()) else None


def _is_vocabulary(graph: Graph, head: Node, classes: int) -> bool:
    lookups = [node for node in graph.walk() if roles.looked_up_tokens(node)]
    if classes in map(_rows, lookups):
        return True
    width = math.prod(head.dependents[0].shape[axis] for axis in input_axes_of_kernel(head))
    if classes <= width or classes < _FEW_WORDS:
        return False
    if any(_are_embeddings(x, width) for x in graph.inputs):
        return True
    in_steps = (node.name == "scan" or softmax.softmax(node) for node in graph.walk())
    return classes >= _MANY_WORDS and bool(lookups or any(in_steps))


def _rows(lookup: Node) -> int:
    """How many different tokens it can look up."""
    if lookup.name == "convert_element_type":
        return lookup.output.shape[-1] if lookup.output.shape else 0
    return lookup.inputs[0].shape[0]


def _are_embeddings(x: Value, width: int) -> bool:
    """Whether it holds sequences of vectors that are as wide as those that the head reads."""
    return x.has_type(jnp.floating) and len(x.shape) == 3 and x.shape[-1] == width
