"""The NNX and Linen `BatchNorm` against Flax's and PyTorch's."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import layerkit
from layerkit import linen
from tests.support import assert_close, normal, torch

BATCHES = 2 + 3 * normal((3, 4, 3, 5, 3))
OPTIONS = [
    {},
    {"axis": 1, "momentum": 0.8, "epsilon": 0.1, "use_bias": False},
    {"use_scale": False, "bias_init": nn.initializers.normal(1.0)},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_nnx_matches_flax(options):
    ours, theirs = (m.BatchNorm(3, **options, rngs=nnx.Rngs(0)) for m in (layerkit, nnx))
    step = nnx.jit(lambda norm, x: norm(x))
    for x in BATCHES:
        assert_close(step(ours, x), step(theirs, x))
    chex.assert_trees_all_close(nnx.state(ours), nnx.state(theirs), rtol=1e-5)
    ours.eval()
    assert_close(ours(x), theirs(x, use_running_average=True))
    chex.assert_trees_all_close(nnx.state(ours), nnx.state(theirs), rtol=1e-5)


@pytest.mark.parametrize("options", OPTIONS)
def test_linen_matches_flax(options):
    def run(norm):
        variables = norm.init(jax.random.key(0), BATCHES[0], False)
        y, updates = norm.apply(variables, BATCHES[1], False, mutable="batch_stats")
        return y, norm.apply(variables | updates, BATCHES[2], True), variables, updates

    actual, expected = (run(module.BatchNorm(**options)) for module in (linen, nn))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)


def test_unbiased_running_var_matches_torch():
    ours = layerkit.BatchNorm(3, axis=1, momentum=0.9, unbiased_running_var=True, rngs=nnx.Rngs(0))
    theirs = torch.nn.BatchNorm2d(3)
    for x in BATCHES:
        assert_close(ours(x), theirs(torch.tensor(x)).detach().numpy())
    expected = theirs.running_mean.numpy(), theirs.running_var.numpy()
    assert_close((ours.mean[...], ours.var[...]), expected)


def test_one_value_leaves_the_unbiased_variance_alone():
    norm = layerkit.BatchNorm(2, momentum=0.5, unbiased_running_var=True, rngs=nnx.Rngs(0))
    np.testing.assert_array_equal(norm(np.array([[4.0, 6.0]])), 0)
    assert_close((norm.mean[...], norm.var[...]), (np.array([2, 3]), np.ones(2)), 0)


@pytest.mark.parametrize(("x", "mask"), [(BATCHES[0], False), (BATCHES[0, :0], None)])
def test_nothing_visible_leaves_the_statistics_alone(x, mask):
    norm = layerkit.BatchNorm(3, rngs=nnx.Rngs(0))
    norm(BATCHES[1])
    before = norm.mean[...], norm.var[...]
    assert np.isfinite(norm(x, mask=mask)).all()
    chex.assert_trees_all_equal((norm.mean[...], norm.var[...]), before)


def test_view_sets_the_mode():
    norm = layerkit.BatchNorm(3, rngs=nnx.Rngs(0))
    assert_close(nnx.view(norm, use_running_average=True)(BATCHES[0]), BATCHES[0])
    assert not norm.use_running_average


def test_statistics_update_under_grad():
    norm = layerkit.BatchNorm(3, momentum=0.0, rngs=nnx.Rngs(0))
    nnx.grad(lambda norm: jnp.sin(norm(BATCHES[0])).sum())(norm)
    assert_close(norm.mean[...], BATCHES[0].mean((0, 1, 2)))


def test_dtype_is_the_outputs_alone():
    norm = layerkit.BatchNorm(3, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert (norm(BATCHES[0]).dtype, norm.var.dtype) == (jnp.bfloat16, jnp.float32)


def test_channels_first_is_named():
    x, message = np.ones((2, 3, 4, 4, 4)), r"num_features is 3 but x has 4.*channels-last"
    with pytest.raises(ValueError, match=message):
        layerkit.BatchNorm(3, rngs=nnx.Rngs(0))(x)
    norm = linen.BatchNorm(use_running_average=True)
    with pytest.raises(ValueError, match=message):
        norm.apply(norm.init(jax.random.key(0), BATCHES[0]), x)
