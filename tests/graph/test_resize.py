"""Resizes, and the products and gathers that only resemble them."""

import jax
import jax.numpy as jnp
import pytest

from layerkit import accelerate
from tests.acceleration.compare import assert_same, count, lowered, replaced, with_gradients
from tests.support import normal

X = normal((2, 6, 5, 4))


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


def test_a_volume_is_resized_along_each_axis():
    assert_same(lambda x: jax.image.resize(x[None], (1, 4, 9, 10, 4), "linear"), X)
