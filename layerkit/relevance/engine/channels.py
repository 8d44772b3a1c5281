"""Follows a convolution's channels to the model's output, to tell which axis holds the classes."""

import math

from layerkit.relevance.engine import operations, patterns
from layerkit.relevance.engine.graph import Graph, Node, Value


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
                    is_stacked = node.name == "scan" and index >= node.params["carries"]
                    axes[output] = inner[result] + is_stacked
        if patterns.is_weighted(node):
            if node.name == "conv_general_dilated":
                axes[node.output] = node.params["dimension_numbers"].out_spec[1]
        elif not node.bodies:
            known = [value for value in node.dependents if value in axes]
            moved = (_moved(node, value, axes[value]) for value in known)
            if (axis := next((axis for axis in moved if axis is not None), None)) is not None:
                axes |= dict.fromkeys(node.outputs, axis)
    return axes


def _moved(node: Node, value: Value, axis: int) -> int | None:
    """Where an axis of an operand lies in the output, if it is still there."""
    old, new, params = value.shape, node.output.shape, node.params
    if node.name == "transpose":
        return list(params["permutation"]).index(axis)
    if node.name == "broadcast_in_dim":
        return int(params["broadcast_dimensions"][axis])
    if node.name == "stack":
        return axis + (params["axis"] <= axis)
    if node.name == "dot_general":
        return _in_product(node, value, axis)
    if node.name == "gather":
        numbers = params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        kept = [each for each in range(len(old)) if each not in dropped]
        if axis in kept:
            return numbers.offset_dims[kept.index(axis)]
    if node.name == "squeeze" or "axes" in params:
        gone = params.get("axes", params.get("dimensions", ())) if len(new) < len(old) else ()
        return None if axis in gone else axis - sum(each < axis for each in gone)
    if operations.is_reshape(node):
        before = math.prod(old[:axis])
        fits = [i for i, n in enumerate(new) if n == old[axis] and math.prod(new[:i]) == before]
        # Several fit only if there is one channel. It stays as near to its place as it can.
        return min(fits, key=lambda i: abs(i - axis), default=None)
    return axis if len(old) == len(new) else None


def _in_product(node: Node, value: Value, axis: int) -> int | None:
    side = node.inputs.index(value)
    contracted, batch = (group[side] for group in node.params["dimension_numbers"])
    free = [each for each in range(len(value.shape)) if each not in (*contracted, *batch)]
    if axis in free:
        return free.index(axis) + (len(node.output.shape) - len(free) if side else len(batch))
    return list(batch).index(axis) if axis in batch else None
