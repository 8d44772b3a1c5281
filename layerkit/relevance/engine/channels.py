"""Follows a convolution's channels to the model's output, to tell which axis holds the classes."""

from layerkit._graph.axes import moved_axis
from layerkit._graph.graph import Graph, Value, is_stacked
from layerkit.relevance.engine import roles


def class_axis(graph: Graph) -> int:
    """The last axis of the output, unless a convolution's channels lie on another."""
    axis = _channel_axes(graph, {}).get(graph.outputs[0])
    return len(graph.outputs[0].shape) - 1 if axis is None else axis


def _channel_axes(graph: Graph, axes: dict[Value, int]) -> dict[Value, int]:
    for node in graph.nodes:
        for body in node.bodies:
            inner = _channel_axes(body, {})
            for index, (output, result) in enumerate(zip(node.outputs, body.outputs, strict=True)):
                if result in inner:
                    axes[output] = inner[result] + is_stacked(node, index)
        if roles.is_weighted(node):
            if node.name == "conv_general_dilated":
                axes[node.output] = node.params["dimension_numbers"].out_spec[1]
        elif not node.bodies:
            known = [value for value in node.dependents if value in axes]
            moved = (moved_axis(node, value, axes[value]) for value in known)
            if (axis := next((axis for axis in moved if axis is not None), None)) is not None:
                axes |= dict.fromkeys(node.outputs, axis)
    return axes
