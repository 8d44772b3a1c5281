"""The faithfulness of an order of patches, and the orders that `rank_rules` compares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from layerkit._core import arguments
from layerkit._graph.graph import Graph
from layerkit.relevance import patches
from layerkit.relevance.composites import Composite
from layerkit.relevance.functions import explain
from layerkit.relevance.metrics import embeddings, explained
from layerkit.relevance.metrics.batches import InBatches
from layerkit.relevance.metrics.shapes import Shape

Array = jax.Array

# The midpoints of five equal steps, so that the mean is the area between the two curves.
FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)
INTEGRATION_STEPS = 16


class Samples(NamedTuple):
    """Arrays that have the samples first.

    Attributes:
      baseline: shaped like `x`, or None for zero.
      removable: broadcasts to `x`.
      others: those of the model's other arguments that go with the samples.
    """

    x: Any
    baseline: Any
    removable: Any
    others: list[Any]


# From `Samples.others` to the model and its further arguments.
Bind = Callable[[list[Any]], tuple[Callable[..., Array], tuple[Any, ...]]]


class ScaledModel:
    """A model's results as a function of a scale for each patch: 1 keeps it, and 0 removes it.

    Scales and relevance have the shape `(N, patches)`.
    """

    def __init__(
        self, op: str, bind: Bind, samples: Samples, patch: Shape, batch: int, start_at: str | None
    ) -> None:
        self._op, self._bind, self._samples, self._batch = op, bind, samples, batch
        self._patch, self._start_at = patch, start_at
        sizes = zip(samples.x.shape[1:], patch, strict=True)
        self._grid = tuple(-(-size // each) for size, each in sizes)
        counts = InBatches(lambda samples: self._pool(samples, 1), batch)(samples)
        self.removable: np.ndarray = counts > 0
        self.whole = np.ones(counts.shape, np.float32)
        self._outputs = InBatches(self._run, batch)
        self._gradient = InBatches(jax.grad(self._total), batch)

    def outputs(self, scales: np.ndarray) -> list[np.ndarray]:
        """The output and the logits."""
        return self._outputs(scales, self._samples)

    def gradient(self, scales: np.ndarray, weights: Array) -> np.ndarray:
        return self._gradient(scales, self._samples, weights)

    def relevance(self, rules: Composite, start: np.ndarray) -> np.ndarray:
        def pooled(samples: Samples, start: Array) -> Array:
            model, args = self._bind(samples.others)
            explanation = explain(
                model,
                samples.x,
                *args,
                output_relevance=start,
                rules=rules,
                start_at=self._start_at,
            )
            return self._pool(samples, explanation.relevance)

        return InBatches(pooled, self._batch)(self._samples, start)

    def _pool(self, samples: Samples, values: Array | int) -> Array:
        kept = jnp.broadcast_to(jnp.where(samples.removable, values, 0), samples.x.shape)
        return jax.lax.collapse(patches.pool(kept, self._patch), 1)

    def _total(self, scales: Array, samples: Samples, weights: Array) -> Array:
        return explained.weighted_sum(weights, self._run(scales, samples)[1]).sum()

    def _run(self, scales: Array, samples: Samples) -> list[Array]:
        model, args = self._bind(samples.others)
        graph = explained.trace_logits(self._op, model, samples.x, args, self._start_at)
        spread = patches.spread(scales.reshape(-1, *self._grid), self._patch, samples.x.shape)
        with jax.numpy_dtype_promotion("standard"):
            return _run_scaled(graph, samples, jnp.where(samples.removable, spread, 1))


def _run_scaled(graph: Graph, samples: Samples, scales: Array) -> list[Array]:
    x, baseline = samples.x, samples.baseline
    if jnp.issubdtype(x.dtype, jnp.integer):
        return embeddings.run_scaled(graph, x, scales, baseline)
    scales = scales.astype(arguments.accumulator_type(x.dtype))
    mixed = scales * x if baseline is None else scales * x + (1 - scales) * baseline
    return explained.run(graph, [mixed.astype(x.dtype)])


def faithfulness(model: ScaledModel, weights: Array, relevance: np.ndarray) -> np.ndarray:
    """For each sample, the mean logit with the least relevant patches removed, less the most.

    Relevance that is not finite gives no order, and its sample gets NaN.
    """
    removable = model.removable
    counts = [np.rint(fraction * removable.sum(1, keepdims=True)) for fraction in FRACTIONS]

    def mean_logit(order: np.ndarray) -> np.ndarray:
        # Ties go in one order from either end, so a constant map scores exactly 0.
        ranks = np.where(removable, order, np.inf).argsort(1, kind="stable").argsort(1)
        logits = (model.outputs((ranks >= count).astype(np.float32))[1] for count in counts)
        return np.mean([explained.weighted_sum(weights, jnp.asarray(y)) for y in logits], 0)

    is_finite = (np.isfinite(relevance) | ~removable).all(1)
    with np.errstate(invalid="ignore"):
        return np.where(is_finite, mean_logit(relevance) - mean_logit(-relevance), np.nan)


def gradient_times_input(model: ScaledModel, weights: Array) -> np.ndarray:
    """By the chain rule, a scale's gradient is gradient × input summed over its patch."""
    return model.gradient(model.whole, weights)


def integrated_gradients(model: ScaledModel, weights: Array) -> np.ndarray:
    """From the input with every patch removed (Sundararajan et al. 2017), by the midpoint rule."""
    path = [(step + 0.5) / INTEGRATION_STEPS for step in range(INTEGRATION_STEPS)]
    return np.mean([model.gradient(scale * model.whole, weights) for scale in path], axis=0)


def random_order(model: ScaledModel, _: Array) -> np.ndarray:
    return np.random.default_rng(0).random(model.removable.shape)


REFERENCES = {
    "gradient × input": gradient_times_input,
    "integrated gradients": integrated_gradients,
    "random order": random_order,
}
