"""Instance norms before a global pool, whose standard deviation gets relevance.

Each channel leaves an instance norm with the same mean and variance, whatever came in. So what a
pool then sees of a lesion is mostly that it raised the deviation, and so shrank every other voxel.
With the deviation held constant, as in other norms, the lesion would get the wrong sign.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from layerkit._graph import operations, patterns
from layerkit._graph.axes import moved_axes, moved_axis, varying_axes
from layerkit._graph.graph import Graph, Node, Value
from layerkit._graph.operations import ELEMENTWISE, MOVES
from layerkit.relevance.engine import treatments
from layerkit.relevance.engine.forward import Values
from layerkit.relevance.shares import stabilized_ratio, unbroadcast

_STATISTICS = ("square", "variance", "deviation")
_POOLS = ("reduce_sum", "reduce_max", "reduce_min")
_WINDOWS = ("reduce_window_sum", "reduce_window_max", "layerkit_max_pool", "layerkit_resample")
_KEEPING_AXES = {
    *ELEMENTWISE,
    *("broadcast_in_dim", "concatenate", "pad", "rev", "slice", "split"),
    *("dot_general", "mark_activation"),
}


class Deviation(NamedTuple):
    """A norm's divisor or its reciprocal, and the equations that make it from `sources`."""

    value: Value
    nodes: list[Node]
    sources: list[Value]


def pooled_axes(graph: Graph, consumers: Mapping[Value, Node]) -> dict[Value, set[int]]:
    """For each value, the axes that a pool takes away on every path from it to the outputs."""
    pooled: dict[Value, set[int]] = {value: set() for value in graph.outputs}
    for node in reversed(graph.nodes):
        later = [pooled[value] for value in node.outputs if value.dependent and value in pooled]
        for value in node.dependents if later else ():
            axes = _pooled_before(node, value, set.intersection(*later))
            if value in consumers:
                axes -= _cropped_axes(node)
            pooled[value] = pooled.get(value, axes) & axes
    return pooled


def _pooled_before(node: Node, operand: Value, later: set[int]) -> set[int]:
    axes, shape = range(len(operand.shape)), node.output.shape
    if node.name == "conv_general_dilated" and operand is node.inputs[0]:
        numbers = node.params["dimension_numbers"]
        pairs = zip(numbers.lhs_spec[2:], numbers.out_spec[2:], strict=True)
        return {old for old, new in pairs if new in later}
    if node.name in _WINDOWS:
        return later | {axis for axis in axes if shape[axis] == 1 < operand.shape[axis]}
    if node.name in _POOLS:
        return {axis for axis in axes if moved_axis(node, operand, axis) in (None, *later)}
    if operations.is_layout(node):
        # A reshape may merge axes, which are then pooled only if all of them are.
        kept = {axis for axis, size in enumerate(shape) if size != 1} - later
        others = ((axis, set(axes) - {axis}) for axis in axes if operand.shape[axis] != 1)
        return {axis for axis, rest in others if kept <= moved_axes(node, rest)}
    if node.name in _KEEPING_AXES:
        later = later - _masked_axes(node)
        return {axis for axis in axes if moved_axis(node, operand, axis) in later}
    return set()


def _cropped_axes(node: Node) -> set[int]:
    """A sum over a crop scores a region, as of a segmentation. Trimming a border does not count."""
    if node.name != "slice":
        return set()
    extents = node.params["start_indices"], node.params["limit_indices"], node.inputs[0].shape
    spans = enumerate(zip(*extents, strict=True))
    return {axis for axis, (start, limit, size) in spans if 2 * (limit - start) < size}


def _masked_axes(node: Node) -> set[int]:
    """A sum under a mask scores a region too. An activation's test of its own input is no mask."""
    axes: set[int] = set()
    for value in node.inputs if node.name in ("mul", "select_n") else ():
        origin = patterns.viewed(value).producer
        if not (value.dependent or (origin and origin.dependents)):
            axes |= varying_axes(value)
    return axes


def deviation(norm: Node, signal: Value, pooled: set[int]) -> Deviation | None:
    """That by which `norm` divides `signal`, if it is taken over pooled axes and no others."""
    if not pooled:
        return None
    (value,) = (each for each in norm.inputs if each is not signal)
    sums = [node for node in _history(value, 0).nodes if node.name == "reduce_sum"]
    shared = math.prod(norm.output.shape[axis] for axis in pooled - varying_axes(value))
    if not sums or min(_size(node.output) for node in sums) * shared != _size(norm.output):
        return None
    return _history(value, max(_size(node.inputs[0]) for node in sums))


def _history(deviation: Value, entries: int) -> Deviation:
    """Goes back to what is squared, and on to tensors of `entries` whose mean is taken off."""
    found = Deviation(deviation, [], [])

    def visit(value: Value) -> None:
        node = value.made_by(*ELEMENTWISE, *MOVES, "reduce_sum")
        if value in found.sources or node in found.nodes:
            return
        is_statistic = value.facts.role in _STATISTICS or _size(value) < entries
        if node and (is_statistic or patterns.centring(node)):
            for operand in node.dependents:
                visit(operand)
            found.nodes.append(node)
        else:
            found.sources.append(value)

    visit(deviation)
    return found


def _size(value: Value) -> int:
    return math.prod(value.shape)


def share(
    norm: Node, signal: Value, found: Deviation, values: Values, relevance: Sequence[jax.Array]
) -> list[jax.Array]:
    """The signal gets `R`. The deviation `σ` gets `−ΣR`, and hands it on as `x·∂(log σ)/∂x`."""
    sources = [values.widened(value) for value in found.sources]
    function = treatments.as_function(found.nodes, found.sources, [found.value], values)
    (factor,), transpose = jax.vjp(function, *sources)
    total = unbroadcast(relevance[0], factor.shape)
    gradients = transpose([stabilized_ratio(total if norm.name == "mul" else -total, factor, 0)])
    # In a constant channel, the root of a variance of zero has no derivative.
    parts = [x * jnp.where(jnp.isfinite(g), g, 0) for x, g in zip(sources, gradients, strict=True)]
    return [unbroadcast(relevance[0], signal.shape), *parts]
