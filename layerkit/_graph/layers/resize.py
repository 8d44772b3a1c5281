"""The products and gathers of `jax.image.resize`.

They are known by the values of their weights and indices, so any other kernel or offset stays.
"""

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from layerkit._graph import matching, numbers
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.views import View
from layerkit.conv3d.resizing import gradient, taps
from layerkit.conv3d.resizing.definition import ResampleSpec

# `explain` asks about each product many times.
_INTERPOLATES: weakref.WeakKeyDictionary[Node, bool] = weakref.WeakKeyDictionary()


class _Resize(NamedTuple):
    """From the equation `first` on: resamples some axes of `x`, and then transposes by `order`."""

    first: Node
    x: Value
    specs: dict[int, ResampleSpec]
    order: Sequence[int]


def find(graph: Graph) -> Iterator[Node]:
    """A resize along one axis is joined with those of the same kind that lead to it."""
    consumers, found = graph.sole_consumers(), dict[Value, _Resize]()
    for node in graph.nodes:
        match = {"dot_general": _linear, "gather": _nearest}.get(node.name)
        if not (resize := match and match(node)):
            continue
        x, moves = matching.preceding(
            resize.x, lambda each: each.name == "transpose" and each.output in consumers
        )
        if x in consumers and x in found:
            resize = _joined(found[x], moves, resize) or resize
        found[node.output] = resize
        kind = "linear resize" if node.name == "dot_general" else "nearest resize"
        yield resize.first.as_layer(kind, functools.partial(_run, resize), [resize.x], node.outputs)


def _joined(earlier: _Resize, transposes: Sequence[Node], later: _Resize) -> _Resize | None:
    order = earlier.order
    for transpose in transposes:
        order = [order[axis] for axis in transpose.params["permutation"]]
    specs = earlier.specs | {order[axis]: spec for axis, spec in later.specs.items()}
    kinds = {(spec.method, spec.transposed) for spec in specs.values()}
    if len(kinds) > 1 or not len(earlier.specs) < len(specs) <= 3:
        return None
    return earlier._replace(specs=specs, order=[order[axis] for axis in later.order])


def _weights(product: Node, weights: Value) -> np.ndarray | None:
    """The matrix `(inputs, outputs)`, if the program's text gives it."""
    side = product.inputs.index(weights)
    matrix = numbers.array(weights) if _changes_length(product, weights) else None
    contracted = product.params["dimension_numbers"][0][side]
    return None if matrix is None else np.moveaxis(matrix, contracted[0], 0)


def _changes_length(product: Node, weights: Value) -> bool:
    is_matrix = len(weights.shape) == 2 and weights.shape[0] != weights.shape[1]
    return is_matrix and len(product.params["dimension_numbers"][0][0]) == 1


def _linear(node: Node) -> _Resize | None:
    contracted, batch = node.params["dimension_numbers"]
    is_float = node.output.has_type(jnp.floating)
    if any(batch) or not is_float or any(v.dtype != node.output.dtype for v in node.inputs):
        return None
    for side, (x, weights) in enumerate((node.inputs, node.inputs[::-1])):
        matrix = _weights(node, weights)
        if matrix is not None and all(x.shape) and (spec := _linear_spec(matrix)):
            (axis,) = contracted[side]
            others = [each for each in range(len(x.shape)) if each != axis]
            return _Resize(node, x, {axis: spec}, [axis, *others] if side else [*others, axis])
    return None


def _linear_spec(matrix: np.ndarray) -> ResampleSpec | None:
    """The resize, or the gradient of one, that has this matrix."""
    for transposed, forward in ((False, matrix), (True, matrix.T)) if min(matrix.shape) > 1 else ():
        size, output_size = forward.shape
        each, expected = taps.linear(size, output_size, False), np.zeros(forward.shape)
        np.add.at(expected, (each.indices, np.arange(output_size)[:, None]), each.weights)
        # The positions are rounded to float32, so the weights' error grows with the size.
        if np.abs(forward - expected).max() < 4e-7 * max(forward.shape):
            return ResampleSpec("linear", (1, 1, size), (1, 1, output_size), False, transposed)
    return None


def _nearest(node: Node) -> _Resize | None:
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
    return _Resize(node, x, {axis: spec}, range(len(x.shape)))


def _run(resize: _Resize, view: View) -> list[View]:
    """One pass serves the axes that are neighbours in memory."""
    stored = [axis for axis in view.order if view.shape[axis] > 1 or axis in resize.specs]
    for is_resized, run in itertools.groupby(stored, resize.specs.__contains__):
        if is_resized:
            view = _resample(view, {axis: resize.specs[axis] for axis in run})
    return [view.transpose(resize.order)]


def _resample(view: View, specs: Mapping[int, ResampleSpec]) -> View:
    order, ones = view.order, (1,) * (3 - len(specs))
    spec = dataclasses.replace(
        next(iter(specs.values())),
        size=(*ones, *(each.size[2] for each in specs.values())),
        output_size=(*ones, *(each.output_size[2] for each in specs.values())),
    )
    before = math.prod(view.shape[axis] for axis in order[: order.index(next(iter(specs)))])
    x = view.transpose(order).array().reshape(before, *ones, *(view.shape[a] for a in specs), -1)
    y = gradient.resample(spec, x)
    lengths = dict(zip(specs, y.shape[1 + len(ones) : 4], strict=True))
    shape = [lengths.get(axis, view.shape[axis]) for axis in order]
    return View.of(y).reshape(shape).untranspose(order)


def interpolates(product: Node, weights: Value) -> bool:
    """Whether a product changes an axis's length, and makes each entry a mean around its place."""
    if product.name != "dot_general" or not _changes_length(product, weights):
        return False
    if not all(isinstance(size, int) for size in weights.shape):
        # An export may leave the size of an image open, but not that of a kernel.
        return True
    if product not in _INTERPOLATES:
        matrix = _weights(product, weights)
        _INTERPOLATES[product] = matrix is not None and _is_even_mean(matrix)
    return _INTERPOLATES[product]


def _is_even_mean(matrix: np.ndarray) -> bool:
    inputs, outputs = matrix.shape
    step = inputs / max(outputs, 1)
    offsets = (np.arange(inputs) + 0.5) @ matrix - (np.arange(outputs) + 0.5) * step
    return np.allclose(matrix.sum(0), 1, atol=1e-3) and bool(np.all(abs(offsets) <= max(step, 1)))
