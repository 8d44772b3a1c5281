"""Passes relevance through the standard deviation of a norm over positions.

A lesion raises the deviation, and so shrinks every other voxel. Some networks detect the lesion
itself, and some detect that. With the deviation held constant, the latter give the lesion the wrong
sign. The architecture does not tell which kind a network is, so `deletion` measures it.
"""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from layerkit._graph.graph import Node, Value
from layerkit._graph.layers.norm import centring
from layerkit._graph.operations import ELEMENTWISE, MOVES
from layerkit.relevance.engine import treatments
from layerkit.relevance.engine.forward import Values
from layerkit.relevance.shares import stabilized_ratio, unbroadcast

_STATISTICS = ("square", "variance", "deviation")


class Deviation(NamedTuple):
    """A norm's divisor or its reciprocal, and the equations that make it from `sources`."""

    value: Value
    nodes: list[Node]
    sources: list[Value]


def deviation(norm: Node, signal: Value, over_positions: Container[Node]) -> Deviation | None:
    """That by which `norm` divides `signal`, if it is made by one of the sums `over_positions`."""
    (value,) = (each for each in norm.inputs if each is not signal)
    sums = [node for node in _history(value, 0).nodes if node in over_positions]
    return _history(value, max(_size(node.inputs[0]) for node in sums)) if sums else None


def _history(deviation: Value, entries: int) -> Deviation:
    """Goes back to what is squared, and on to tensors of `entries` whose mean is taken off."""
    found = Deviation(deviation, [], [])

    def visit(value: Value) -> None:
        node = value.made_by(*ELEMENTWISE, *MOVES, "reduce_sum")
        if value in found.sources or node in found.nodes:
            return
        is_statistic = value.facts.role in _STATISTICS or _size(value) < entries
        if node and (is_statistic or centring(node)):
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
    total = jnp.where(values.settings.through_deviation, unbroadcast(relevance[0], factor.shape), 0)
    gradients = transpose([stabilized_ratio(total if norm.name == "mul" else -total, factor, 0)])
    # In a constant channel, the root of a variance of zero has no derivative.
    parts = [x * jnp.where(jnp.isfinite(g), g, 0) for x, g in zip(sources, gradients, strict=True)]
    return [unbroadcast(relevance[0], signal.shape), *parts]
