"""Pools, norms and resizes, in the ways that they are written, and what only resembles them."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from layerkit import accelerate
from tests.acceleration.compare import assert_same, count, lowered, replaced, with_gradients
from tests.support import assert_close, normal

X, SCALE, SHIFT = normal((2, 6, 5, 4), (1, 1, 1, 4), (1, 1, 1, 4))
NORM = ["norm statistics", "norm scaling"]


def window(x, initial, operation, **options):
    return lax.reduce_window(x, initial, operation, (1, 2, 2, 1), (1, 2, 1, 1), "SAME", **options)


@pytest.mark.parametrize(
    ("function", "layers"),
    [
        (lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"), ["max pool"]),
        (lambda x: nn.max_pool(jax.nn.relu(x) * 0 + jnp.round(x), (2,), (1,)), ["max pool"]),
        (lambda x: jax.vmap(eqx.nn.MaxPool2d(2, 2, use_ceil=True))(x), ["max pool"]),
        (lambda x: nn.avg_pool(x, (3, 2), (2, 2), "SAME"), ["average pool"]),
        (lambda x: window(x, 0.0, lax.add, base_dilation=(1, 2, 1, 1)), []),
        (lambda x: window(x, jnp.inf, lax.min), []),
        (lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2, 2, 2)), []),
        (lambda x: nn.avg_pool(x, (2, 2), padding=((2, 0), (0, 0))), []),
    ],
)
def test_pools(function, layers):
    assert replaced(function, X) == layers
    assert_same(function, X)


def test_a_maximum_from_another_start_stays():
    assert replaced(lambda x: window(x, 0.5, lax.max), X) == []


def test_a_max_pools_gradient_runs_on_the_kernels():
    step = with_gradients(lambda x: nn.max_pool(x, (2, 2), (2, 2)))
    assert "select_and_scatter" not in lowered(accelerate(step), X)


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


def test_a_volume_is_resized_along_each_axis():
    assert_same(lambda x: jax.image.resize(x[None], (1, 4, 9, 10, 4), "linear"), X)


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


def test_a_long_run_of_scales():
    def function(x, scale):
        for _ in range(300):
            x = (x - scale) * scale
        return x

    assert jax.eval_shape(accelerate(function), X, X[:1, :, :1, :1]).shape == X.shape


def test_what_is_made_of_python_numbers_stays_weakly_typed():
    def function(x):
        return x * nn.max_pool(jnp.broadcast_to(1.0, X.shape), (1, 1))

    assert jax.eval_shape(accelerate(function), X.astype(jnp.float16)).dtype == jnp.float16


def resize(size, method, **options):
    return lambda x: jax.image.resize(x, (2, *size, 4), method, **options)


def shifted(x):
    scale, translation = jnp.full(1, 2.0), jnp.full(1, 0.01)
    return jax.image.scale_and_translate(x, (2, 12, 5, 4), (1,), scale, translation, "linear")


@pytest.mark.parametrize(
    ("function", "layers"),
    [
        (resize((12, 7), "linear"), ["linear resize"]),
        (resize((4, 5), "linear", antialias=False), ["linear resize"]),
        (resize((12, 15), "nearest"), ["nearest resize"]),
        (resize((4, 5), "linear"), []),
        (resize((12, 5), "cubic"), []),
        (resize((9, 5), "nearest"), []),
        (shifted, []),
        (lambda x: x[:, jnp.arange(12) % 6], []),
    ],
)
def test_resizes(function, layers):
    assert replaced(function, X) == layers
    assert_same(function, X)


def test_a_linear_resizes_gradient_is_a_resize_too():
    assert not count(
        "dot_general", lowered(accelerate(with_gradients(resize((12, 7), "linear"))), X)
    )
