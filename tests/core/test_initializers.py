"""The quick initialisers give JAX's own numbers for a key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import layerkit
from layerkit._core import initializers


@pytest.mark.parametrize("shape", [(3, 3, 3, 2, 5), (7, 12), (512, 512), (513, 512)])
@pytest.mark.parametrize("key", [jax.random.key(4), jax.random.key(4, impl="rbg")], ids=["", "rbg"])
def test_lecun_normal(shape, key):
    expected = jax.nn.initializers.lecun_normal()(key, shape)
    np.testing.assert_allclose(initializers.lecun_normal(key, shape), expected, rtol=1e-6)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (5, 4), (32, 3)])
def test_orthogonal(size, count):
    key = jax.random.key(4)
    expected = jnp.concatenate(jax.random.orthogonal(key, size, (count,)), axis=1)
    np.testing.assert_allclose(initializers.orthogonal(key, size, count), expected, atol=1e-5)


def test_a_module_is_the_same_under_jit():
    def state():
        return nnx.state(layerkit.LSTM(3, 4, rngs=nnx.Rngs(1)))

    for made, traced in zip(*map(jax.tree.leaves, (state(), jax.jit(state)())), strict=True):
        np.testing.assert_allclose(made, traced, atol=1e-5)
