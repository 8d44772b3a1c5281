"""Tells which leading axes of a model's input and output count independent samples."""

import math

from layerkit._graph.axes import moved_axis
from layerkit._graph.graph import Graph, Node, Value, scan_parts
from layerkit._graph.operations import CUMULATIVE, REDUCTIONS
from layerkit.relevance.engine import axes


def batch_shape(graph: Graph) -> tuple[int, ...]:
    """The leading axes that the output shares with an input, as far as their entries stay apart."""
    shape = graph.outputs[0].shape
    batches = (shape[:rank] for rank in range(len(shape), 0, -1))
    return next((each for each in batches if _is_batch(graph, each)), ())


def inputs_with(graph: Graph, batch: tuple[int, ...]) -> list[Value]:
    return [x for x in graph.inputs if x.dependent and x.shape[: len(batch)] == batch]


def _is_batch(graph: Graph, batch: tuple[int, ...]) -> bool:
    """An input of the highest rank must have these axes: a small one may match by chance."""
    ranks = [len(x.shape) for x in inputs_with(graph, batch)]
    return max(len(x.shape) for x in inputs_with(graph, ())) in ranks and not _mixes(graph, batch)


def _mixes(graph: Graph, batch: tuple[int, ...]) -> bool:
    given = {x: set(range(len(batch))) for x in inputs_with(graph, batch)}
    known = axes.follow(graph, axes.parts, given)

    def long_axes(value: Value) -> set[int]:
        return {axis for axis in known.get(value, ()) if value.shape[axis] != 1}

    for node in graph.walk():
        if any(long_axes(value) & _mixed_axes(node, value) for value in node.dependents):
            return True
        # A first axis is a batch unless shown otherwise. Further ones must be seen to stay whole.
        followed = [value for value in node.outputs if value.dependent and value in known]
        counts = {math.prod(value.shape[axis] for axis in known[value]) for value in followed}
        if len(batch) > 1 and not node.bodies and counts - {math.prod(batch)}:
            return True
    return False


def _mixed_axes(node: Node, operand: Value) -> set[int]:
    """The axes of an operand along which an equation combines entries."""
    if node.name == "conv_general_dilated":
        return set(node.params["dimension_numbers"].lhs_spec[1:])
    if node.name == "scan":
        _, carries, sequences = scan_parts(node, node.bodies[0].inputs)
        is_stepped = sequences and operand in scan_parts(node, node.inputs)[2]
        return {0} if is_stepped and any(value.dependent for value in carries) else set()
    if node.name in CUMULATIVE:
        return {node.params["axis"]}
    if node.name == "dot_general" or node.name in REDUCTIONS:
        every = range(len(operand.shape))
        return {axis for axis in every if moved_axis(node, operand, axis) is None}
    return set()
