"""Replaces the products and gathers of `jax.image.resize`, one axis at a time.

They are known by the values of their weights and indices, so any other kernel or offset stays.
"""

import dataclasses
import functools
import math

import jax.numpy as jnp
import numpy as np

from layerkit._graph import numbers
from layerkit._graph.graph import Node
from layerkit.acceleration.replacement import Replacement
from layerkit.acceleration.views import View
from layerkit.conv3d.resizing import gradient, taps
from layerkit.conv3d.resizing.definition import ResampleSpec


def find_linear(node: Node) -> Replacement | None:
    contracted, batch = node.params["dimension_numbers"]
    same_type = all(value.dtype == node.output.dtype for value in node.inputs)
    if (
        any(batch)
        or len(contracted[0]) != 1
        or not (same_type and node.output.has_type(jnp.floating))
    ):
        return None
    for side, (x, weights) in enumerate((node.inputs, node.inputs[::-1])):
        matrix = numbers.array(weights) if len(weights.shape) == 2 else None
        spec = None if matrix is None else _linear(np.moveaxis(matrix, contracted[1 - side][0], 0))
        if spec and all(x.shape):
            place = 0 if side else len(x.shape) - 1
            run = functools.partial(_run, spec, contracted[side][0], place)
            return Replacement("linear resize", node, node, [x], run)
    return None


def _linear(matrix: np.ndarray) -> ResampleSpec | None:
    """The resize, or the gradient of one, that has this matrix `(inputs, outputs)`."""
    for transposed, forward in ((False, matrix), (True, matrix.T)):
        size, output_size = forward.shape
        if size == output_size or min(forward.shape) < 2:
            return None
        each, expected = taps.linear(size, output_size, False), np.zeros(forward.shape)
        np.add.at(expected, (each.indices, np.arange(output_size)[:, None]), each.weights)
        # The positions are rounded to float32, so the weights' error grows with the size.
        if np.abs(forward - expected).max() < 4e-7 * max(forward.shape):
            return ResampleSpec("linear", (1, 1, size), (1, 1, output_size), False, transposed)
    return None


def find_nearest(node: Node) -> Replacement | None:
    """Matches a gather that repeats each entry along one axis."""
    (x, indices), dimensions = node.inputs, node.params["dimension_numbers"]
    if len(dimensions.start_index_map) != 1 or len(indices.shape) != 2 or not all(x.shape):
        return None
    (axis,), length = dimensions.start_index_map, indices.shape[0]
    size, others = x.shape[axis], tuple(i for i in range(len(x.shape)) if i != axis)
    is_plain = (
        x.has_type(jnp.floating)
        and dimensions.collapsed_slice_dims == (axis,)
        and dimensions.offset_dims == others
        and all(node.output.shape[i] == x.shape[i] for i in others)
        and not dimensions.operand_batching_dims
        and length > size
        and length % size == 0
    )
    known = numbers.array(indices) if is_plain else None
    if known is None or not np.array_equal(known[:, 0], np.arange(size).repeat(length // size)):
        return None
    spec = ResampleSpec("nearest-exact", (1, 1, size), (1, 1, length))
    return Replacement("nearest resize", node, node, [x], functools.partial(_run, spec, axis, axis))


def _run(spec: ResampleSpec, axis: int, place: int, view: View) -> View:
    """Resamples `axis`, which the equation's output has at `place`."""
    order = view.order
    x, at = view.transpose(order).array(), order.index(axis)
    shape = (
        *x.shape[:at],
        spec.size[2] if spec.transposed else spec.output_size[2],
        *x.shape[at + 1 :],
    )
    if x.ndim == 5 and 1 <= at <= 3:
        sizes = (shape[1:4], x.shape[1:4]) if spec.transposed else (x.shape[1:4], shape[1:4])
        y = gradient.resample(dataclasses.replace(spec, size=sizes[0], output_size=sizes[1]), x)
    else:
        lines = x.reshape(math.prod(x.shape[:at]), 1, 1, x.shape[at], -1)
        y = gradient.resample(spec, lines).reshape(shape)
    axes = [each for each in range(x.ndim) if each != axis]
    return View.of(y).untranspose(order).transpose([*axes[:place], axis, *axes[place:]])
