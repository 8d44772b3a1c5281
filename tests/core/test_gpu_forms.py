"""What a GPU or TPU runs in place of the definitions, run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

from layerkit._core.dispatch import Backend
from layerkit.conv3d import geometry, max_pool3d
from layerkit.conv3d.pooling import definition as pooling
from layerkit.conv3d.pooling import xla_gpu as gpu_pooling
from layerkit.norm import xla_gpu as gpu_norm
from layerkit.norm.definition import NormSpec
from tests.conv3d.test_pooling import pools
from tests.core.ops import OPS
from tests.recurrent import samples
from tests.support import assert_close, normal

PLAIN = Backend("test", "xla")


def as_on_a_gpu(function, *args):
    """Runs on the CPU the program that is lowered for a TPU, which has the GPU's forms."""
    exported = jax.export.export(
        jax.jit(function),
        platforms=["tpu"],
        disabled_checks=[jax.export.DisabledSafetyCheck.platform()],
    )(*args)
    return exported.call(*args)


@pytest.mark.parametrize("name", OPS)
def test_values_and_gradients(name):
    function, shapes = OPS[name]
    args = [normal(shape) for shape in shapes]
    gradient = jax.value_and_grad(lambda args: jnp.sin(function(*args)).sum())
    assert_close(as_on_a_gpu(gradient, args), jax.jit(gradient)(args))


@pytest.mark.parametrize("cell", samples.CELLS)
def test_recurrent_layers(cell):
    params, x = samples.random_inputs(cell, (), 1, 2, 3)[0], normal((3, 6, 2))
    options = {**samples.random_flags(3, 6), "reverse": True, "hold_outputs": True}

    def layer(params, x):
        return samples.layer(cell)(params, x, **options, return_states=True)

    assert_close(as_on_a_gpu(layer, params, x), jax.jit(layer)(params, x))


def test_the_gradient_of_a_turing_machine():
    inputs = samples.random_inputs("ntm_lstm", (3,), 6, 2, 3)
    options = {**samples.random_flags(3, 6), "hold_outputs": True, "truncate_gradient": 3}

    @jax.value_and_grad
    def gradient(inputs):
        *args, initial = inputs
        results = samples.layer("ntm")(*args, initial_state=initial, **options, return_states=True)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results))

    assert_close(as_on_a_gpu(gradient, inputs), jax.jit(gradient)(inputs))


@settings(max_examples=8)
@given(pool=pools(most_dilation=2))
def test_max_pool_with_ties_nan_and_the_least_value(pool):
    x, window, strides, padding, dilation, ceil_mode = pool
    x = np.where(x > 3, np.nan, np.where(x < 1, -np.inf, x))
    pads = geometry.check_padding("test", padding)
    windows = geometry.slide(
        "test", x.shape[1:4], window, strides, dilation, pads, ceil_mode=ceil_mode
    )

    @jax.jit
    def both(x):
        y, winners = gpu_pooling.max_pool(pooling.MaxPoolSpec(windows, PLAIN), x)
        options = {"strides": strides, "padding": padding, "window_dilation": dilation}
        expected = max_pool3d(x, window, **options, ceil_mode=ceil_mode, return_indices=True)
        return (y, pooling.offsets(windows, winners)), expected

    np.testing.assert_array_equal(*both(x))


@pytest.mark.parametrize("dtype", [bool, np.int16, jnp.bfloat16])
def test_max_pool_of_other_types(dtype):
    def pool(x):
        return max_pool3d(x, 2, padding=1, return_indices=True)

    x = np.round(normal((1, 3, 4, 5, 2))).astype(dtype)
    assert_close(as_on_a_gpu(pool, x), pool(x), 0)


def moments(x, axes, group_size=1):
    spec = NormSpec(axes, 0.0, PLAIN, group_size)
    return jax.jit(gpu_norm.moments, static_argnums=0)(spec, x, None)


@pytest.mark.parametrize("axes", [(0,), (0, 1, 2), (1, 2), (0, 2, 3), (1, 3)])
def test_moments_over_any_axes(axes):
    x = normal((3, 257, 6, 5))
    assert_close(moments(x, axes), (x.mean(axes), x.var(axes)))


@pytest.mark.parametrize("air", [np.s_[:0], np.s_[0, 0, 0, 0], np.s_[:, :, ::8, 0]])
def test_variance_of_ct_data(air):
    """In the last case every block starts with its only outlier, which is the worst case."""
    x = 3000 + normal((2, 32, 32, 32, 4))
    x[air] = -1024
    expected = x.var((0, 1, 2, 3), np.float64)
    np.testing.assert_allclose(moments(x, (0, 1, 2, 3))[1], expected, rtol=1e-3)
    expected = x.reshape(2, -1, 2, 2).var((1, 3), np.float64).repeat(2, 1)
    np.testing.assert_allclose(moments(x, (1, 2, 3), 2)[1], expected, rtol=1e-3)


def test_moments_of_a_constant_are_exact():
    air = np.full((1, 30, 31, 32, 3), -1000.3, np.float32)
    mean, var = moments(air, (1, 2, 3), 3)
    np.testing.assert_array_equal((mean, var), (air[:, 0, 0, 0], np.zeros((1, 3))))
