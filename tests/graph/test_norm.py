"""Norms, in the ways that they are written, and what only resembles them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from layerkit import accelerate
from tests.acceleration.compare import assert_same, lowered, replaced
from tests.support import assert_close, normal

X, SCALE, SHIFT = normal((2, 6, 5, 4), (1, 1, 1, 4), (1, 1, 1, 4))
NORM = ["norm statistics", "norm scaling"]


def linen(module):
    variables = module.init(jax.random.key(0), X)

    def function(x, scale, shift):
        params = {"scale": scale.ravel(), "bias": shift.ravel()}
        return module.apply(variables | {"params": params}, x, mutable=["batch_stats"])

    return function


def moments(x, axes=(0, 1, 2)):
    return x.mean(axes, keepdims=True), x.var(axes, keepdims=True)


def as_keras(x, scale, shift):
    mean, var = moments(x)
    gain = lax.rsqrt(var + 1e-3) * scale
    return x * gain + (shift - mean * gain)


def as_haiku(x, scale, shift):
    mean, var, scale, shift = (
        jnp.broadcast_to(a, x.shape) for a in (*moments(x, (1, 2)), scale, shift)
    )
    return scale * lax.rsqrt(var + 1e-5) * (x - mean) + shift


def as_pytorch(x, scale, shift):
    """Group norm on channels-first data, which a pool has left channels-last in memory."""
    x = jnp.moveaxis(nn.max_pool(x, (1, 2)), -1, 1)
    groups = jax.nn.standardize(x.reshape(2, 2, -1), -1).reshape(x.shape)
    return groups * scale.reshape(1, 4, 1, 1) + shift.reshape(1, 4, 1, 1)


def by_hand(change):
    def function(x, scale, shift):
        mean = x.mean((0, 1, 2), keepdims=True)
        centred = x - mean
        return change(x, mean, centred) * scale + shift

    return function


def sum_of(squares):
    return squares.sum((0, 1, 2), keepdims=True)


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: linen(nn.BatchNorm(use_running_average=False)), NORM),
        (lambda: linen(nn.BatchNorm(False, use_fast_variance=False)), NORM),
        (lambda: linen(nn.BatchNorm(use_running_average=True)), ["norm scaling"]),
        (lambda: linen(nn.GroupNorm(2)), NORM),
        (lambda: linen(nn.InstanceNorm()), NORM),
        (lambda: as_keras, NORM),
        (lambda: as_haiku, NORM),
        (lambda: as_pytorch, ["max pool", *NORM]),
        # These are no textbook norms. Their sums may be replaced, but their meaning must stay.
        (lambda: by_hand(lambda x, m, d: d / (jnp.sqrt(sum_of(d * d) / 59) + 0.5)), NORM),
        (
            lambda: by_hand(lambda x, m, d: d * lax.rsqrt(sum_of((x - lax.stop_gradient(m)) ** 2))),
            NORM,
        ),
        (
            lambda: by_hand(
                lambda x, m, d: (m - x) / lax.stop_gradient(sum_of((x - 2 * m) ** 2.0)) ** 0.5
            ),
            NORM,
        ),
        (lambda: by_hand(lambda x, m, d: d / sum_of(d * lax.stop_gradient(d))), ["norm scaling"]),
        (lambda: by_hand(lambda x, m, d: d / sum_of(jnp.square(x - x[::-1]))), ["norm scaling"]),
        (lambda: by_hand(lambda x, m, d: d / sum_of(d**4)), ["norm scaling"]),
        (lambda: by_hand(lambda x, m, d: m / (9 + x)), ["norm scaling"]),
        (lambda: linen(nn.LayerNorm()), []),
    ],
)
def test_norms(make, layers):
    function = make()
    assert replaced(function, X, SCALE, SHIFT) == layers
    assert_same(function, X, SCALE, SHIFT)


@pytest.mark.parametrize(
    "after", [lambda y: y * jnp.sin(y), lambda y: y * jax.nn.sigmoid(y.max((1, 2), keepdims=True))]
)
def test_a_norm_whose_result_is_read_twice_is_computed_once(after):
    def function(x, scale, shift):
        return after(as_keras(x, scale, shift))

    text = lowered(accelerate(function), X, SCALE, SHIFT)
    assert len(re.findall(r"stablehlo.add .*tensor<2x6x5x4xf32>", text)) == 1


def test_a_norm_across_a_named_axis():
    norm = linen(nn.BatchNorm(use_running_average=False, axis_name="devices"))
    function = jax.vmap(norm, (0, None, None), axis_name="devices")
    assert_same(function, np.stack([X, 2 * X + 1]), SCALE, SHIFT)


def test_a_large_mean_does_not_spoil_the_variance():
    deviation = accelerate(lambda x: x.std((0, 1, 2)))(3000 + X)
    assert_close(deviation**2, np.float64(3000 + X).var((0, 1, 2)), 1e-4)


def test_the_sums_of_a_dice_score_stay_exact():
    def counts(mask):
        return mask.sum((0, 1, 2)), (mask**2).sum((0, 1, 2)), jnp.sqrt((mask**2).sum((0, 1, 2)))

    mask = np.float32(X > 0.3)
    assert replaced(counts, mask) == []
    np.testing.assert_array_equal(accelerate(counts)(mask)[0], mask.sum((0, 1, 2)))
