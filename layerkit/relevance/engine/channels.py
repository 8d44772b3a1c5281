"""Follows a layer's channels through the model, to tell which axis holds them, or the classes."""

from layerkit._graph.axes import moved_axis, output_axes_of_kernel
from layerkit._graph.graph import Graph, Value, is_stacked
from layerkit.relevance.engine import roles


def class_axis(graph: Graph) -> int:
    """The last axis of the output, unless a convolution's channels lie on another."""
    axis = _channel_axes(graph, of_dense=False).get(graph.outputs[0])
    return len(graph.outputs[0].shape) - 1 if axis is None else axis


def channel_axis(graph: Graph, value: Value) -> int:
    """Where a hidden value has the channels of the last weighted layer before it, else its last."""
    return _channel_axes(graph, of_dense=True).get(value, len(value.shape) - 1)


def _channel_axes(graph: Graph, *, of_dense: bool) -> dict[Value, int]:
    axes: dict[Value, int] = {}
    for node in graph.nodes:
        for body in node.bodies:
            inner = _channel_axes(body, of_dense=of_dense)
            for index, (output, result) in enumerate(zip(node.outputs, body.outputs, strict=True)):
                if result in inner:
                    axes[output] = inner[result] + is_stacked(node, index)
        if roles.is_weighted(node):
            if node.name == "conv_general_dilated":
                axes[node.output] = node.params["dimension_numbers"].out_spec[1]
            elif of_dense and (features := list(output_axes_of_kernel(node))):
                axes[node.output] = features[-1]
        elif not node.bodies:
            known = [value for value in node.dependents if value in axes]
            moved = (moved_axis(node, value, axes[value]) for value in known)
            if (axis := next((axis for axis in moved if axis is not None), None)) is not None:
                axes |= dict.fromkeys(node.outputs, axis)
    return axes
