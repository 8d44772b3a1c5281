"""Prints how faithful `explain` and three baselines are to four pretrained models.

Faithfulness is the explained logit with the least relevant parts of the input removed, less that
with the most relevant removed, averaged over the fractions removed. A random order scores 0.
"""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.pretrained import TASKS, Task
from layerkit.relevance import explain

# The midpoints of five equal steps, so that the mean is the area between the two curves.
FRACTIONS = (0.1, 0.3, 0.5, 0.7, 0.9)
INTEGRATION_STEPS = 16


class PredictedLogit:
    """The logit of each input's predicted class, as a function of a scale for each of its parts."""

    def __init__(self, task: Task):
        def logits(model, scales: jax.Array) -> jax.Array:
            y = task.run_scaled(model, jnp.where(task.removable, scales, 1), *task.inputs)
            return y - y.mean(-1, keepdims=True) if task.centered else y

        self.task, self._logits = task, jax.jit(logits)
        self.whole = np.ones(task.removable.shape, np.float32)
        classes = self._logits(task.model, self.whole).argmax(-1)
        self._chosen = np.arange(len(classes)), np.asarray(classes)
        self._gradient = jax.jit(jax.grad(lambda *each: logits(*each)[self._chosen].sum(), 1))

    def __call__(self, scales: np.ndarray) -> np.ndarray:
        return np.asarray(self._logits(self.task.model, scales))[self._chosen]

    def gradient(self, scales: np.ndarray) -> np.ndarray:
        return np.asarray(self._gradient(self.task.model, scales))


def relevance(logit: PredictedLogit) -> np.ndarray:
    task = logit.task
    run = jax.jit(lambda *arguments: explain(*arguments, centered=task.centered).relevance)
    return np.asarray(task.sum_parts(run(task.model, *task.inputs)))


def gradient_times_input(logit: PredictedLogit) -> np.ndarray:
    """By the chain rule, a scale's gradient is gradient × input summed over its part."""
    return logit.gradient(logit.whole)


def integrated_gradients(logit: PredictedLogit) -> np.ndarray:
    """From the input with every part removed (Sundararajan et al. 2017), by the midpoint rule."""
    path = [(step + 0.5) / INTEGRATION_STEPS for step in range(INTEGRATION_STEPS)]
    return np.mean([logit.gradient(scale * logit.whole) for scale in path], axis=0)


def random_order(logit: PredictedLogit) -> np.ndarray:
    return np.random.default_rng(0).random(logit.whole.shape)


METHODS = {
    "`explain`": relevance,
    "Gradient × input": gradient_times_input,
    "Integrated gradients": integrated_gradients,
    "Random order": random_order,
}


def faithfulness(logit: PredictedLogit, scores: np.ndarray) -> np.ndarray:
    """One value for each input, from `scores` of shape `(N, parts)`."""
    if not np.isfinite(scores).all():
        raise ValueError("faithfulness: some scores are not finite, so they give no order.")
    removable = logit.task.removable

    def mean_logit(order: np.ndarray) -> np.ndarray:
        ranks = np.where(removable, order, np.inf).argsort(1).argsort(1)
        counts = [np.rint(fraction * removable.sum(1, keepdims=True)) for fraction in FRACTIONS]
        return np.mean([logit(np.float32(ranks >= count)) for count in counts], axis=0)

    return mean_logit(scores) - mean_logit(-scores)


def mean_and_error(values: np.ndarray) -> str:
    return f"{values.mean():.2f} ± {values.std(ddof=1) / np.sqrt(len(values)):.2f}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks faithfulness", description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(TASKS)}; by default all")
    names = parser.parse_args(arguments).models or list(TASKS)
    if unknown := [name for name in names if name not in TASKS]:
        parser.error(f"there is no model {unknown[0]}. Choose from {', '.join(TASKS)}")

    print(f"| Model | Inputs | {' | '.join(METHODS)} |\n|---|{'---:|' * (1 + len(METHODS))}")
    for name in names:
        logit = PredictedLogit(TASKS[name]())
        print(f"| {name} | {len(logit.whole)} |", end="", flush=True)
        for method in METHODS.values():
            print(f" {mean_and_error(faithfulness(logit, method(logit)))} |", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
