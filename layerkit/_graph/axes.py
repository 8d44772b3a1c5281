"""Follows axes through equations."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from layerkit._graph import operations
from layerkit._graph.graph import SEARCH_LIMIT, Node, Value
from layerkit._graph.operations import ELEMENTWISE


def varying_axes(value: Value) -> set[int]:
    """The axes along which a constant may vary, as far as its last few equations show."""
    found: set[int] = set()
    pending: list[tuple[Value, Sequence[int]]] = [(value, range(len(value.shape)))]
    for index, (each, places) in enumerate(pending):
        node = each.producer if index < SEARCH_LIMIT else None
        if node and node.name == "broadcast_in_dim":
            pending += [(node.inputs[0], [places[a] for a in node.params["broadcast_dimensions"]])]
        elif node and node.name in ELEMENTWISE:
            pending += [(operand, places) for operand in node.inputs if operand.shape]
        else:
            found.update(place for place, n in zip(places, each.shape, strict=True) if n != 1)
    return found


def moved(x: Any, moves: Sequence[Node]) -> Any:
    """Does transposes, reshapes and pads to an array or a view."""
    for move in moves:
        if move.name == "transpose":
            x = x.transpose(move.params["permutation"])
        elif move.name == "pad":
            x = padded(x, move.params["padding_config"])
        else:
            x = x.reshape(move.output.shape)
    return x


def unmoved(x: Any, steps: Sequence[Node]) -> Any:
    """Undoes the transposes, reshapes and pads among the steps."""
    for step in reversed(steps):
        if step.name == "transpose":
            x = x.transpose(np.argsort(step.params["permutation"]).tolist())
        elif step.name == "pad":
            x = padded(x, step.params["padding_config"], -1)
        elif operations.is_reshape(step):
            x = x.reshape(step.inputs[0].shape)
    return x


def padded(array: jax.Array, widths: Sequence[Sequence[int]], sign: int = 1) -> jax.Array:
    config = [(sign * low, sign * high, 0) for low, high, *_ in widths]
    return jax.lax.pad(array, np.zeros((), array.dtype), config) if config else array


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
