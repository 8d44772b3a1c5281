"""Channels-first functions are transposed at their ends, and mean the same."""

import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from layerkit import accelerate
from layerkit._graph.views import View
from tests.acceleration.compare import assert_same, lowered, with_gradients
from tests.support import normal

X, KERNEL, VECTOR = normal((2, 3, 6, 5), (4, 3, 1, 1), (1, 4, 1, 1))


def conv(x, kernel):
    return lax.conv(x, kernel, (1, 1), "SAME")


def transposes(text, least):
    """How many transposes in a program move at least so many entries."""
    shapes = re.findall(r"stablehlo.transpose.*-> tensor<([\dx]+)x\w+>", text)
    return sum(math.prod(map(int, shape.split("x"))) >= least for shape in shapes)


@pytest.mark.parametrize(
    "between",
    [
        lambda y: jax.nn.relu(y * VECTOR) + jax.nn.gelu(y) + jnp.where(y > VECTOR, 1.0, y),
        lambda y: (
            jnp.clip(y, -1, 1).astype(jnp.bfloat16).astype(y.dtype) * 0 + y * jax.nn.softmax(y, 1)
        ),
        lambda y: y * jax.nn.sigmoid(y.mean((2, 3)))[..., None, None] - y.max(1, keepdims=True),
        lambda y: jnp.concatenate([y[:, 1:3], y[:, ::-2]], 1),
        lambda y: jnp.concatenate(jnp.split(y, 2, 1)[::-1], 1).cumsum(2),
        lambda y: jnp.pad(y, [(0, 0), (0, 0), (1, 2), (0, 1)], "reflect"),
        lambda y: jnp.pad(y, [(0, 0), (0, 0), (1, 2), (0, 1)]).repeat(2, 2),
        lambda y: jax.image.resize(y, (2, 4, 12, 10), "linear"),
        lambda y: jax.checkpoint(lambda y: jnp.sin(conv(y[:, :3], KERNEL)))(y),
        lambda y: jax.vmap(eqx.nn.GroupNorm(2, channelwise_affine=False))(y),
    ],
)
def test_a_transpose_sinks_through(between):
    def function(x, kernel):
        return conv(between(conv(x, kernel)), kernel[:, :1].repeat(4, 1))

    assert transposes(lowered(accelerate(function), X, KERNEL), 100) == 2
    assert transposes(lowered(with_gradients(accelerate(function)), X, KERNEL), 100) == 4
    assert_same(function, X, KERNEL)


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.reshape(2, 3, 8, 5) * np.arange(8.0, dtype="f")[None, None, :, None],
        lambda y: y.reshape(2, 24, 5) + y.swapaxes(1, 2).reshape(2, 24, 5),
        lambda y: y[:, :, :1] * y[:, :1] + y.mean(3)[..., None],
        lambda y: jnp.broadcast_to(y[:, :, :1], y.shape).sum((0, 2)),
        lambda y: (y.argmax(1), jnp.sort(y, 2), y[:, :0], y.sum()),
        lambda y: jnp.einsum("nchw,ncvw->nhv", y, y),
    ],
)
def test_any_other_use_of_a_view(after):
    assert_same(lambda x, kernel: after(conv(x, kernel)), X, KERNEL)


@settings(max_examples=40)
@given(st.data())
def test_views_agree_with_numpy(data):
    array = np.arange(24).reshape(2, 3, 4)
    # A NumPy array serves as the memory, so that little is compiled.
    view = View(array, View.of(array).layout)
    for _ in range(4):
        step = data.draw(st.sampled_from(["transpose", "reshape", "broadcast"]))
        if step == "transpose":
            order = data.draw(st.permutations(range(array.ndim)))
            array, view = array.transpose(order), view.transpose(order)
        elif step == "reshape":
            first = data.draw(st.sampled_from([1, 2, 3, 4, 6]))
            shape = data.draw(st.permutations([first, array.size // first // 2, 2]))
            array, view = array.reshape(shape), view.reshape(shape)
        else:
            axis = data.draw(st.integers(0, array.ndim))
            places = [each + (each >= axis) for each in range(array.ndim)]
            array = np.expand_dims(array, axis).repeat(2, axis)
            view = view.broadcast(array.shape, places)
    for each in (view, view.expanded()):
        offsets = sum(
            index * factor.stride
            for index, factor in zip(
                np.indices([f.size for f in each.factors]), each.factors, strict=True
            )
        )
        np.testing.assert_array_equal(np.ravel(each.memory)[offsets].reshape(each.shape), array)
