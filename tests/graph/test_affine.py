"""Runs of scales and shifts, and those that must not be folded into one."""

import jax
import pytest

from layerkit import accelerate
from tests.acceleration.compare import assert_same, replaced
from tests.support import normal

X, SCALE, SHIFT = normal((2, 6, 5, 4), (1, 1, 1, 4), (1, 1, 1, 4))


@pytest.mark.parametrize(
    ("function", "runs"),
    [
        (lambda x, s, b: x * s + b, 1),
        (lambda x, s, b: (b - x) / (s**2 + 1), 1),
        (lambda x, s, b: b - (x + b) * s, 1),
        (lambda x, s, b: (x * s).transpose(0, 2, 1, 3) + b, 1),
        (lambda x, s, b: (x * s + b) * s + b, 2),
        (lambda x, s, b: x * s, 0),
        (lambda x, s, b: 2 * x + b, 0),
        (lambda x, s, b: s / (x**2 + 1) + b, 0),
        (lambda x, s, b: x * x[:1] + b, 0),
    ],
)
def test_runs(function, runs):
    assert replaced(function, X, SCALE, SHIFT) == ["norm scaling"] * runs
    assert_same(function, X, SCALE, SHIFT)


def test_a_long_run_of_scales():
    def function(x, scale):
        for _ in range(300):
            x = (x - scale) * scale
        return x

    assert jax.eval_shape(accelerate(function), X, X[:1, :, :1, :1]).shape == X.shape
