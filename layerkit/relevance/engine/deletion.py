"""Chooses for each sample whether relevance passes through the norms' deviations.

Both maps are made. The one wins whose highest patches, when they are deleted, lower the explained
logit more.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from layerkit._graph.graph import Graph
from layerkit.relevance import patches
from layerkit.relevance import start as starts
from layerkit.relevance.engine import propagation, routes, samples
from layerkit.relevance.engine.forward import Settings, Values
from layerkit.relevance.engine.plan import Plan
from layerkit.relevance.engine.routes import Route
from layerkit.relevance.explanation import LayerRelevance
from layerkit.relevance.scheduling import in_each_step

Array = jax.Array

# The share of a sample's patches that the test deletes.
_DELETED = 0.05
# The gradient must lower the logit by this much more than the constant does. So where the two are
# about as good, a sample keeps the map that conserves relevance, and faint noise does not flip it.
_MARGIN = 0.2


class Test(NamedTuple):
    """What the test runs.

    Attributes:
      graph: gives the model's output and, last, its logits.
      route: from those logits to the inputs, by every channel.
      batch: the leading axes of the inputs and the logits, which count the samples.
      data: the positions of the inputs that have those axes. All samples share the others.
    """

    graph: Graph
    route: Route
    batch: tuple[int, ...]
    data: list[int]


def plan_test(graph: Graph, plan: Plan, route: Route) -> Test | None:
    """None if no deviation on the route is to be measured, or if no map can reach the inputs.

    The deviations then count as constants.
    """
    norms = [
        each
        for segment in route.segments
        for each in segment.plan.layers()
        if each.rule == "measured"
    ]
    if not norms:
        return None
    whole = route if route.is_whole else routes.whole_route(plan, route.first)
    if whole.segments[0].plan.refusal():
        for norm in norms:
            norm.rule = "signal"
        return None
    batch = samples.batch_shape(graph)
    data = [graph.inputs.index(x) for x in samples.inputs_with(graph, batch)]
    return Test(graph, whole, batch, data)


def follow_route(
    test: Test,
    route: Route,
    inputs: Sequence[Array],
    settings: Settings,
    start: Array,
    start_of: Callable[[Values], Array],
    masks: Mapping[str, Array],
) -> tuple[list[Array], list[LayerRelevance], Array]:
    """As `propagation.follow_route`. It also returns which samples' deviations got relevance.

    Each pass computes the model's values anew, so that it needs the memory of one explanation.
    `start_of` gives `start` from those values.
    """

    def forward(through: Array) -> Values:
        fresh = [in_each_step(through, x) for x in inputs]
        return Values(test.graph, fresh, settings._replace(through_deviation=through))

    def attempt(through: Array) -> tuple[list[Array], Array]:
        values = forward(through)
        start = start_of(values)
        weights = starts.weights_of(start, values.widened(test.graph.outputs[-1]))
        relevance, _ = propagation.follow_route(test.route, values, start, {})
        rest = jax.lax.stop_gradient(_without_highest(test, inputs, relevance))
        logits = Values(test.graph, rest, settings._replace(exact=())).outputs[-1]
        drop = start - starts.weigh(weights, logits)
        return relevance, drop.sum(range(len(test.batch), drop.ndim))

    def cross(through: Array) -> propagation.Result:
        own = _where(chosen == through, start, 0)
        return propagation.follow_route(route, forward(through), own, masks)

    both = jnp.array([False, True])
    maps, drops = jax.lax.map(attempt, both)
    chosen = drops[1] > drops[0] + _MARGIN * jnp.abs(drops[0])

    # The samples need not lie on a hidden layer's first axis, so each treatment starts from its
    # own samples alone, and the two add up. Under `jit`, this runs only if its results are used.
    if math.prod(test.batch) == 1:
        relevance, lines = cross(chosen.reshape(()))
    else:
        relevance, lines = jax.tree.map(lambda pair: pair.sum(0), jax.lax.map(cross, both))
    for index in test.data if route is test.route else ():
        relevance[index] = _where(chosen, maps[index][1], maps[index][0])
    return relevance, lines, chosen


def _where(samples: Array, array: Array, other: Array | int) -> Array:
    return jnp.where(jnp.expand_dims(samples, range(samples.ndim, array.ndim)), array, other)


def _without_highest(test: Test, inputs: Sequence[Array], relevance: list[Array]) -> list[Array]:
    """The inputs, with zeros in each sample's most relevant patches."""
    count, rank, data = math.prod(test.batch), len(test.batch), test.data
    maps = [relevance[index].reshape(count, *inputs[index].shape[rank:]) for index in data]
    shapes = [(patches.default_size(each.shape[1:]),) * (each.ndim - 1) for each in maps]
    pooled = list(map(patches.pool, maps, shapes))
    sizes = [math.prod(each.shape[1:]) for each in pooled]
    sums = jnp.hstack([each.reshape(count, n) for each, n in zip(pooled, sizes, strict=True)])
    _, highest = jax.lax.top_k(sums, math.ceil(_DELETED * sum(sizes)))
    deleted = (highest[..., None] == jnp.arange(sum(sizes))[None, None]).any(1)
    result, parts = list(inputs), jax.lax.split(deleted, sizes, 1)
    for index, part, grid, patch, full in zip(data, parts, pooled, shapes, maps, strict=True):
        spread, x = patches.spread(part.reshape(grid.shape), patch, full.shape), inputs[index]
        spread = spread.reshape(test.batch + spread.shape[1:])
        result[index] = jnp.where(spread, jnp.zeros_like(x), x)
    return result
