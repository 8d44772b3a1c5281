"""Replaces the products and gathers of `jax.image.resize`.

They are known by the values of their weights and indices, so any other kernel or offset stays.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from layerkit._graph import numbers
from layerkit._graph.graph import Node, Value
from layerkit.acceleration.replacement import Replacement
from layerkit.acceleration.views import View
from layerkit.conv3d.resizing import gradient, taps
from layerkit.conv3d.resizing.definition import ResampleSpec


class _Step(NamedTuple):
    """Resamples `axis`, unless `spec` is None, and then transposes by `order`."""

    spec: ResampleSpec | None
    axis: int
    order: Sequence[int]


@dataclasses.dataclass(frozen=True)
class _Resize:
    """Runs the steps of one resize. One pass serves the axes that are neighbours in memory."""

    steps: tuple[_Step, ...]

    def __call__(self, view: View) -> View:
        axes, specs = list(range(len(view.shape))), dict[int, ResampleSpec]()
        for spec, axis, order in self.steps:
            specs |= {axes[axis]: spec} if spec else {}
            axes = [axes[each] for each in order]
        stored = [axis for axis in view.order if view.shape[axis] > 1 or axis in specs]
        for is_resized, run in itertools.groupby(stored, specs.__contains__):
            if is_resized:
                view = _resample(view, {axis: specs[axis] for axis in run})
        return view.transpose(axes)


def joined(layers: Sequence[Replacement], consumers: Mapping[Value, Node]) -> list[Replacement]:
    """Joins each resize along one axis with those of the same kind that lead to it."""
    by_output = {layer.last.output: layer for layer in layers}
    for layer in layers:
        if not isinstance(layer.run, _Resize):
            continue
        value, moves = layer.inputs[0], list[Node]()
        while value in consumers and (node := value.made_by("transpose")):
            value, moves = node.inputs[0], [node, *moves]
        earlier = by_output.get(value) if value in consumers else None
        if earlier is None or not isinstance(earlier.run, _Resize):
            continue
        between = (_Step(None, 0, node.params["permutation"]) for node in moves)
        if _can_share_a_pass(steps := (*earlier.run.steps, *between, *layer.run.steps)):
            covers = [*earlier.covers, earlier.last, *moves]
            by_output[layer.last.output] = dataclasses.replace(
                earlier, last=layer.last, run=_Resize(steps), covers=covers
            )
    return list(by_output.values())


def _can_share_a_pass(steps: Sequence[_Step]) -> bool:
    axes, resized = list(range(len(steps[0].order))), []
    for spec, axis, order in steps:
        resized += [axes[axis]] if spec else []
        axes = [axes[each] for each in order]
    kinds = {(step.spec.method, step.spec.transposed) for step in steps if step.spec}
    return len(kinds) == 1 and len(set(resized)) == len(resized) <= 3


def _resize_of(spec: ResampleSpec, rank: int, axis: int, place: int) -> _Resize:
    """Resamples `axis`, which the equation's output has at `place`."""
    others = [each for each in range(rank) if each != axis]
    return _Resize((_Step(spec, axis, [*others[:place], axis, *others[place:]]),))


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
            run = _resize_of(spec, len(x.shape), contracted[side][0], place)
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
    return Replacement(
        "nearest resize", node, node, [x], _resize_of(spec, len(x.shape), axis, axis)
    )


def _resample(view: View, specs: Mapping[int, ResampleSpec]) -> View:
    """Resamples up to three axes that are neighbours in memory, as those of one volume."""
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
