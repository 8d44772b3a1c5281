"""Follows axes through equations."""

import math

from layerkit._graph import operations
from layerkit._graph.graph import Node, Value
from layerkit._graph.operations import ELEMENTWISE


def varying_axes(value: Value, depth: int = 8) -> set[int]:
    """The axes along which a constant may vary, as far as its last few equations show."""
    node = value.producer
    axes = {axis for axis, size in enumerate(value.shape) if size != 1}
    if node is None or depth == 0:
        return axes
    if node.name == "broadcast_in_dim":
        placed = node.params["broadcast_dimensions"]
        return {int(placed[axis]) for axis in varying_axes(node.inputs[0], depth - 1)}
    if node.name in ELEMENTWISE:
        return set().union(*(varying_axes(operand, depth - 1) for operand in node.inputs))
    return axes


def output_axes_of_kernel(product: Node) -> dict[int, int]:
    """Maps each axis of the output that the kernel has too, to the kernel's."""
    side = int(product.inputs[0].dependent)
    numbers = product.params["dimension_numbers"]
    if product.name == "conv_general_dilated":
        return {numbers.out_spec[1]: numbers.rhs_spec[0]} if side else {}
    contracted, batch = numbers[0][side], numbers[1][side]
    rank = len(product.inputs[side].shape)
    free = [axis for axis in range(rank) if axis not in (*contracted, *batch)]
    first = len(product.output.shape) - len(free) if side else len(batch)
    return dict(enumerate(batch)) | dict(enumerate(free, first))


def input_axes_of_kernel(product: Node) -> dict[int, int]:
    """Maps each axis of the input that the kernel has too, to the kernel's."""
    side = int(product.inputs[0].dependent)
    numbers = product.params["dimension_numbers"]
    if product.name == "conv_general_dilated":
        plain = side and product.params["batch_group_count"] == 1
        return {numbers.lhs_spec[1]: numbers.rhs_spec[1]} if plain else {}
    return {a: b for pair in numbers for a, b in zip(pair[1 - side], pair[side], strict=True)}


def moved_axes(move: Node, channels: set[int]) -> set[int]:
    """The axes after a transpose or a reshape that are made of these axes alone."""
    if move.name == "transpose":
        return {new for new, old in enumerate(move.params["permutation"]) if old in channels}
    old, new = move.inputs[0].shape, move.output.shape

    def span(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
        return math.prod(shape[axis + 1 :]), math.prod(shape[axis:])

    def apart(a: tuple[int, int], b: tuple[int, int]) -> bool:
        return 0 in (*a, *b) or a[0] % b[1] == 0 or b[0] % a[1] == 0

    others = [span(old, axis) for axis, n in enumerate(old) if axis not in channels and n != 1]
    return {axis for axis in range(len(new)) if all(apart(span(new, axis), o) for o in others)}


def moved_axis(node: Node, value: Value, axis: int) -> int | None:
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
        # Several fit only if there is one channel. It stays as near to its place as it can, and is
        # never taken for a batch of one.
        fits = [i for i in fits if i or old[axis] != 1]
        return min(fits, key=lambda i: abs(i - axis), default=None)
    return axis if len(old) == len(new) else None


def _in_product(node: Node, value: Value, axis: int) -> int | None:
    side = node.inputs.index(value)
    contracted, batch = (group[side] for group in node.params["dimension_numbers"])
    free = [each for each in range(len(value.shape)) if each not in (*contracted, *batch)]
    if axis in free:
        return free.index(axis) + (len(node.output.shape) - len(free) if side else len(batch))
    return list(batch).index(axis) if axis in batch else None
