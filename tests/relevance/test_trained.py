"""Explanations of trained networks, where the answer is known."""

import functools

import jax
import numpy as np
import pytest

from benchmarks.blobs import UNet, draw_scans, train
from layerkit.relevance import Epsilon, explain, pointing_game
from tests.relevance import blobs

SEEDS = [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)]


@functools.cache
def trained(build, seed):
    return train(build, seed, segments=isinstance(build, UNet))


def hit_rate(relevance, mask):
    return np.mean(jax.jit(pointing_game)(relevance, mask))


@functools.cache
def explained(build, seed, rules):
    """The explanation of "there is a blob" in 100 new scans that have one, and where it is."""
    x, mask = draw_scans(np.random.default_rng(100), np.ones(100, bool))
    run = jax.jit(lambda model, x: explain(model, x, target=1, rules=rules))
    explanation = run(trained(build, seed), x)
    return np.asarray(explanation.relevance), np.asarray(explanation.output), mask


@pytest.mark.parametrize(("rules", "least"), [(None, 0.9), (Epsilon(), 0.95)], ids=["default", "ε"])
@pytest.mark.parametrize("build", blobs.CLASSIFIERS)
@pytest.mark.parametrize("seed", SEEDS)
def test_the_peak_lies_in_the_blob(seed, build, rules, least):
    relevance, output, mask = explained(build, seed, rules)
    assert np.mean(output.argmax(-1) == 1) >= 0.95
    assert hit_rate(relevance, mask) >= least


@pytest.mark.parametrize("seed", SEEDS)
def test_faint_noise_leaves_the_map_of_a_unet_with_instance_norm_as_it_is(seed):
    rng = np.random.default_rng(100)
    x, mask = draw_scans(rng, np.ones(20, bool))
    x = (x - x.mean((1, 2, 3), keepdims=True)) / x.std((1, 2, 3), keepdims=True)
    region = mask[..., None] * np.float32([0, 1])
    run = jax.jit(lambda m, x: explain(m, x, output_relevance=lambda y: y * region))
    model = trained(UNet("instance norm"), seed)
    clean, noisy = run(model, x), run(model, x + np.float32(rng.normal(0, 0.01, x.shape)))

    found = np.asarray(clean.output).argmax(-1) == 1
    assert 2 * np.sum(found & mask) / (found.sum() + mask.sum()) >= 0.85
    maps = [np.reshape(each.relevance, (len(x), -1)) for each in (clean, noisy)]
    assert min(np.corrcoef(pair)[0, 1] for pair in zip(*maps, strict=True)) >= 0.99
    assert hit_rate(clean.relevance, mask) >= 0.9
