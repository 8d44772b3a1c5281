"""Pools, in the ways that they are written, and what only resembles them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from jax import lax

from layerkit import accelerate
from tests.acceleration.compare import assert_same, lowered, replaced, with_gradients
from tests.support import normal

X = normal((2, 6, 5, 4))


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


def test_what_is_made_of_python_numbers_stays_weakly_typed():
    def function(x):
        return x * nn.max_pool(jnp.broadcast_to(1.0, X.shape), (1, 1))

    assert jax.eval_shape(accelerate(function), X.astype(jnp.float16)).dtype == jnp.float16
