"""Follows a layer's channels through the model, to tell which axis holds them, or the classes."""

import functools

from layerkit._graph.axes import moved_axis, output_axes_of_kernel
from layerkit._graph.graph import Graph, Node, Value
from layerkit.relevance.engine import axes, roles


def class_axis(graph: Graph) -> int:
    """The last axis of the output, unless a convolution's channels lie on another."""
    return _axis_of_last_layer(graph, graph.outputs[0], of_dense=False)


def channel_axis(graph: Graph, value: Value) -> int:
    """Where a hidden value has the channels of the last weighted layer before it, else its last."""
    return _axis_of_last_layer(graph, value, of_dense=True)


def _axis_of_last_layer(graph: Graph, value: Value, *, of_dense: bool) -> int:
    found = axes.follow(graph, functools.partial(_channel_step, of_dense=of_dense)).get(value)
    return min(found) if found else len(value.shape) - 1


def _channel_step(node: Node, known: axes.Axes, *, of_dense: bool) -> set[int] | None:
    if not roles.is_weighted(node):
        return axes.whole(node, known)
    is_counted = of_dense or node.name == "conv_general_dilated"
    return set(_made_by(node)[-1:]) if is_counted else None


def _made_by(product: Node) -> list[int]:
    """The axes of a weighted layer's output that hold its channels."""
    if product.name == "conv_general_dilated":
        return [product.params["dimension_numbers"].out_spec[1]]
    return list(output_axes_of_kernel(product))


def input_axis(graph: Graph, x: Value) -> int | None:
    """The last axis of `x`, unless the first convolution shows another, or that there is none."""
    last = len(x.shape) - 1
    # For each value that `x` has become, where the axes of `x` lie in it.
    places = {x: {axis: axis for axis in range(1, last + 1)}}
    for node in graph.nodes:
        value = next((value for value in node.dependents if value in places), None)
        if value is None or node.bodies:
            continue
        if roles.looked_up_tokens(node):
            return None
        if not roles.is_weighted(node):
            moved = {own: moved_axis(node, value, axis) for own, axis in places[value].items()}
            places[node.output] = {own: axis for own, axis in moved.items() if axis is not None}
        elif node.name == "conv_general_dilated" and value is node.inputs[0]:
            _, features, *spatial = node.params["dimension_numbers"].lhs_spec
            read = [own for own, axis in places[value].items() if axis == features]
            return read[0] if read else None if places[value].get(last) in spatial else last
        else:
            break
    return last


def sums_over_positions(graph: Graph) -> set[Node]:
    """The sums of squares that span more than the channels at one position."""
    sums = [
        node
        for node in graph.walk()
        if node.name == "reduce_sum" and node.output.facts.role == "variance"
    ]
    if not sums:
        return set()
    given = {x: input_axis(graph, x) for x in graph.inputs}
    known = axes.follow(
        graph, _all_channels, {x: set() if axis is None else {axis} for x, axis in given.items()}
    )

    def spans_positions(node: Node) -> bool:
        shape = node.inputs[0].shape
        channels = known.get(node.inputs[0], {len(shape) - 1})
        return any(shape[axis] != 1 for axis in set(node.params["axes"]) - channels)

    return set(filter(spans_positions, sums))


def _all_channels(node: Node, known: axes.Axes) -> set[int] | None:
    if roles.is_weighted(node):
        return set(_made_by(node))
    if roles.looked_up_tokens(node):
        return {len(node.output.shape) - 1}
    return axes.parts(node, known)
