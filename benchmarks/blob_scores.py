"""Scores `explain` on the small networks of `blobs.py`, for which the right answer is known."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

from benchmarks import blobs
from layerkit.relevance import Composite, explain, perturbation_curve, pointing_game
from layerkit.relevance.composites import default_composite

SCANS, PATCH = 50, 2
# A network has learnt if it gets this share of new scans right, or reaches this Dice score.
LEAST_ACCURACY, LEAST_DICE = 0.9, 0.8
LEAST_HITS = 0.8
# The design of the default was settled on networks with seeds below this.
FIRST_SEED = 2000
CANDIDATES = {
    "No options": None,
    **{
        f'`deviation="{name}"`': dataclasses.replace(default_composite(), deviation=name)
        for name in ("constant", "gradient")
    },
}


class Score(NamedTuple):
    """A network's mean faithfulness, and the share of scans whose peak lies in the ball."""

    faithfulness: float
    hits: float


@functools.partial(jax.jit, static_argnums=(0, 1))
def _maps(graph, rules: Composite | None, state, x, region):
    start = {"output_relevance": lambda y: y * region} if region.ndim > 2 else {"target": 1}
    return explain(nnx.merge(graph, state), x, rules=rules, **start).relevance


@functools.partial(jax.jit, static_argnums=0)
def _score(graph, state, x, region, relevance, mask) -> Score:
    """Faithfulness is that of `rank_rules`, which would compile again for each network."""
    curve = functools.partial(
        perturbation_curve,
        nnx.merge(graph, state),
        x,
        relevance,
        output_relevance=lambda y: y * region,
        steps=10,
        patch_size=PATCH,
    )
    gaps = curve(order="least_first") - curve(order="most_first")
    return Score(gaps[:, 1::2].mean(), pointing_game(relevance, mask).mean())


@functools.partial(jax.jit, static_argnums=0)
def _predict(graph, state, x):
    return nnx.merge(graph, state)(x).argmax(-1)


def score_network(
    build: Callable[[nnx.Rngs], nnx.Module], evidence: str, seed: int, candidates: dict
) -> dict[str, Score] | None:
    """Trains it and scores each candidate, or returns None if it has not learnt.

    A classifier's logit for "there is a ball" is explained, and a U-Net's mean logit in the ball.
    """
    segments, rng = isinstance(build, blobs.UNet), np.random.default_rng([seed, 1])
    network = nnx.split(blobs.train(build, seed, evidence, segments=segments))
    has_blob = np.arange(SCANS if segments else 2 * SCANS) < SCANS
    x, mask = blobs.draw_scans(rng, has_blob, evidence)
    found = np.asarray(_predict(*network, x)) == 1
    if segments and 2 * np.sum(found & mask) < LEAST_DICE * (found.sum() + mask.sum()):
        return None
    if not segments and np.mean(found == has_blob) < LEAST_ACCURACY:
        return None
    x, mask, region = x[has_blob], mask[has_blob], np.float32([[0, 1]])
    if segments:
        region = np.float32(mask / mask.sum((1, 2, 3), keepdims=True))[..., None] * region
    graph, state = network
    return {
        name: _score(graph, state, x, region, _maps(graph, rules, state, x, region), mask)
        for name, rules in candidates.items()
    }


def score_networks(
    builds: Sequence[Callable], repeats: int, candidates: dict = CANDIDATES
) -> Iterator[dict[str, Score] | None]:
    """Each architecture learns each kind of evidence `repeats` times, always from a new seed."""
    cases = list(itertools.product(builds, blobs.EVIDENCE, range(repeats)))
    for seed, (build, evidence, _) in enumerate(tqdm(cases, "networks", leave=False), FIRST_SEED):
        yield score_network(build, evidence, seed, candidates)


def print_table(builds: Sequence[Callable], repeats: int) -> None:
    results = list(score_networks(builds, repeats))
    learnt = [each for each in results if each]
    print(f"{len(learnt)} of {len(results)} networks have learnt.\n")
    print("| | Worse than random | Peak in the ball in under 80% | Peaks in the ball, % | Mean |")
    print(f"|---|{'---:|' * 4}")
    for name in CANDIDATES:
        faithfulness, hits = np.transpose([each[name] for each in learnt])
        counts = f"{np.sum(faithfulness <= 0)} | {np.sum(hits < np.float32(LEAST_HITS))}"
        print(f"| {name} | {counts} | {100 * hits.mean():.1f} | {faithfulness.mean():.2f} |")


def print_classifiers() -> None:
    print_table(list(blobs.architectures()), repeats=2)


def print_segmenters() -> None:
    print_table([blobs.UNet(norm) for norm in ("1 group", "2 groups", "instance norm")], repeats=2)
