import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from layerkit.relevance import (
    explain,
    perturbation_area,
    perturbation_curve,
    pointing_game,
    relevance_mass,
)
from tests.support import assert_close, normal


@pytest.mark.parametrize("order", ["most_first", "least_first"])
def test_perturbation_curve_matches_a_loop(order):
    x, baseline, scores, kernel = normal((2, 4, 3, 2), (2,), (2, 4, 3), (24, 5))

    def model(x, scale):
        return jnp.tanh(x.reshape(len(x), -1) @ kernel) * scale

    curve = perturbation_curve(
        model, x, scores, 2.0, steps=3, fraction=0.5, baseline=baseline, order=order
    )

    expected = np.zeros((2, 4))
    for sample in range(2):
        target = np.argmax(x[sample].ravel() @ kernel)
        ranking = np.argsort(scores[sample].ravel())[:: -1 if order == "most_first" else 1]
        for step in range(4):
            pixels = x[sample].reshape(12, 2).copy()
            pixels[ranking[: 2 * step]] = baseline
            expected[sample, step] = 2 * np.tanh(pixels.ravel() @ kernel)[target]
    assert_close(curve, expected)
    assert_close(perturbation_area(curve), expected[:, 0] - expected.mean(1))


def test_perturbation_curve_replaces_tokens_under_jit():
    table = jnp.array([[0.0, 0.0], [1.0, 5.0], [2.0, 7.0]])

    @jax.jit
    def curve(tokens, scores, target):
        return perturbation_curve(lambda t: table[t].sum(1), tokens, scores, target=target, steps=2)

    result = curve(jnp.array([[1, 2], [1, 2]]), jnp.array([[0.0, 1], [1, 0]]), jnp.array([0, 1]))
    assert result.tolist() == [[3, 1, 0], [12, 7, 0]]


def replace_patches(sample, scores, patch, count):
    """Zeroes the `count` patches with the largest sums."""
    corners = itertools.product(*map(range, [0] * sample.ndim, sample.shape, patch))
    boxes = [tuple(slice(a, a + n) for a, n in zip(at, patch, strict=True)) for at in corners]
    changed = sample.copy()
    for box in sorted(boxes, key=lambda box: -scores[box].sum())[:count]:
        changed[box] = 0
    return changed


@pytest.mark.parametrize(
    ("layout", "shape", "patch_size", "patch"),
    [
        ("NHWC", (5, 4, 2), 2, (2, 2, 2)),
        ("NCHW", (2, 5, 4), 2, (2, 2, 2)),
        ("NCHW", (3, 5, 4), (2, 3), (3, 2, 3)),
        ("NCHW", (3, 5, 4), (1, 3, 9), (1, 3, 4)),
    ],
)
def test_a_region_is_scored_in_patches_as_by_a_loop(layout, shape, patch_size, patch):
    channels = shape[layout.index("C") - 1]
    x, scores, kernel = normal((2, *shape), (2, *shape), (3, 3, channels, 2))

    def logits(x):
        numbers = layout, "HWIO", layout
        return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers)

    options = {"output_relevance": lambda y: y * (y > 0), "steps": 3, "patch_size": patch_size}
    curve = jax.jit(
        lambda x: perturbation_curve(lambda x: jax.nn.sigmoid(logits(x)), x, scores, **options)
    )(x)

    region = logits(x) > 0
    for step in range(4):
        changed = [replace_patches(*each, patch, 2 * step) for each in zip(x, scores, strict=True)]
        assert_close(curve[:, step], (logits(np.stack(changed)) * region).sum((1, 2, 3)))


def test_the_curve_follows_what_explain_starts_from():
    x, kernel = normal((2, 4), (4, 3))

    def model(x, *, gain):
        return jax.nn.softmax(gain * x @ kernel)

    explanation = explain(model, x, target=1, centered=True, gain=2.0)
    half = np.where(x >= np.median(x, 1, keepdims=True), 0, x)
    expected = [2 * each @ (kernel[:, 1] - kernel.mean(1)) for each in (x, half)]
    for options in ({"target": 1, "centered": True}, {"output_relevance": explanation.start}):
        with jax.numpy_dtype_promotion("strict"):
            curve = perturbation_curve(model, x, x, steps=1, fraction=0.5, gain=2.0, **options)
        assert_close(curve, np.transpose(expected))


def test_channels_that_come_first_are_pooled_by_an_axis_of_size_one():
    relevance, mask = np.array([[[2.0, 3.0], [1.0, -2.0]]]), np.array([[[True, False]]])
    assert relevance_mass(relevance, mask).tolist() == [0.75]
    assert pointing_game(relevance, mask).tolist() == [True]
    pixels = relevance.sum(1, keepdims=True)
    curve = perturbation_curve(lambda x: x.sum((1, 2))[:, None], relevance, pixels, steps=2)
    assert curve.tolist() == [[4, 1, 0]]


def test_relevance_mass_pools_channels_and_counts_positive_relevance():
    relevance = np.array([[[2.0, 1.0], [3.0, -2.0], [-4.0, 0.0]], [[-1.0, 0.0]] * 3])
    mask = np.array([[1, 0, 1], [1, 0, 0]])
    assert relevance_mass(relevance, mask).tolist() == [0.75, 0]
    assert relevance_mass(relevance, mask[..., None]).tolist() == [0.75, 0]


@given(st.integers(0, 999), st.sampled_from([0, 1, 2, 2.5]), st.sampled_from([1, 0.5, 2]))
def test_pointing_game_matches_a_distance_transform(seed, tolerance, thickness):
    relevance, noise = normal((6, 4, 5, 6, 2), (6, 4, 5, 6), seed=seed)
    mask = noise == noise.max((1, 2, 3), keepdims=True)
    spacing = (thickness, 1, 1)
    expected = [
        ndimage.distance_transform_edt(~inside, spacing).flat[scores.sum(-1).argmax()] <= tolerance
        for scores, inside in zip(relevance, mask, strict=True)
    ]
    assert pointing_game(relevance, mask, tolerance=tolerance, spacing=spacing).tolist() == expected


def test_pointing_game_misses_without_a_peak_or_a_mask():
    relevance = np.array([[0, 0, 0], [np.nan, 1, 0], [2, 1, 0]])
    mask = np.array([[1, 1, 1], [1, 1, 1], [0, 0, 0]])
    assert not pointing_game(relevance, mask, tolerance=9).any()


X = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: relevance_mass(X, X.T), r"mask has shape \(3, 2\), but relevance has \(2, 3\)"),
        (lambda: relevance_mass(X[0], X[0]), r"pass relevance\[None\]"),
        (lambda: pointing_game(X, X, tolerance=-1), "tolerance must be from 0"),
        (lambda: pointing_game(X, X, spacing=(1, 1)), "one size for each"),
        (lambda: perturbation_area(1.0), "no points"),
        (lambda: perturbation_curve(jnp.sin, X, X, order="best"), "unknown order 'best'"),
        (lambda: perturbation_curve(jnp.sin, X, X, baseline=X.T), "baseline has shape"),
        (lambda: perturbation_curve(jnp.sin, X, X, steps=0), "steps must be at least 1"),
        (lambda: perturbation_curve(jnp.sin, X, X, patch_size=(1, 1)), "each of its 1 axes"),
        (lambda: perturbation_curve(jnp.sin, X, X, target=0, output_relevance=X), "only one"),
        (lambda: perturbation_curve(lambda x: (x, x), X, X), "must return one array"),
        (lambda: perturbation_curve(lambda x: x.sum(1), X, X), r"y\[:, None\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
