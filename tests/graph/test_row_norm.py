"""Layer norm and RMS norm are found however they are written, and near misses are not."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen as nn
from jax import lax

from layerkit import accelerate
from tests.acceleration.compare import assert_same, replaced, with_gradients
from tests.support import assert_close, normal

X, SCALE, BIAS = normal((2, 19, 19), (19,), (19,))


def row(weights):
    return weights[None, None]


def centred(x):
    return x - x.mean(-1, keepdims=True)


def variance(x):
    return x.var(-1, keepdims=True)


def equinox(x, s, b):
    layer = eqx.tree_at(lambda m: (m.weight, m.bias), eqx.nn.LayerNorm(19), (s, b))
    return jax.vmap(jax.vmap(layer))(x)


def folded(x, s, b):
    """As Keras writes it."""
    gain = lax.rsqrt(variance(x) + 1e-3) * row(s)
    return x * gain + (row(b) - x.mean(-1, keepdims=True) * gain)


def channels_first(x, s, b):
    x = lax.conv(x, jnp.eye(19)[..., None], [1], "VALID")
    mean = x.mean(1, keepdims=True)
    unit = (x - mean) / jnp.sqrt(((x - mean) ** 2).mean(1, keepdims=True) + 1e-6)
    return s[None, :, None] * unit + b[None, :, None]


FOUND = {
    "Flax's": lambda x, s, b: nn.LayerNorm().apply({"params": {"scale": s, "bias": b}}, x),
    "no weights": lambda x, s, b: nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x),
    "Equinox's": equinox,
    "folded": folded,
    "a scale around one": lambda x, s, b: jax.nn.standardize(x) * row(1 + s),
    "RMS": lambda x, s, b: nn.RMSNorm().apply({"params": {"scale": s}}, x),
}


@pytest.mark.parametrize("name", FOUND)
def test_it_is_found_and_means_the_same(name):
    kind = "RMS norm" if name == "RMS" else "layer norm"
    assert replaced(FOUND[name], X, SCALE, BIAS) == [kind]
    assert_same(FOUND[name], X, SCALE, BIAS)


def test_channels_that_come_first_are_last_in_memory_after_a_convolution():
    assert replaced(channels_first, X, SCALE, BIAS) == ["convolution", "layer norm"]
    assert_same(channels_first, X, SCALE, BIAS)


MISSES = {
    "an unbiased variance": lambda x: centred(x) * lax.rsqrt(x.var(-1, keepdims=True, ddof=1) + 1),
    "ε outside the root": lambda x: centred(x) / (jnp.sqrt(variance(x)) + 1e-5),
    "a floor for ε": lambda x: centred(x) * lax.rsqrt(jnp.maximum(variance(x), 1e-5)),
    "a frozen deviation": lambda x: centred(x) * lax.stop_gradient(lax.rsqrt(variance(x) + 1e-5)),
    "other rows' deviations": lambda x: centred(x) * lax.rsqrt(variance(x) + 1e-5).mT,
    "a mean with a floor": lambda x: (
        (c := x - jnp.maximum(x.mean(-1, keepdims=True), 0))
        * lax.rsqrt((c * c).mean(-1, keepdims=True) + 1e-5)
    ),
    "no centring": lambda x: x * lax.rsqrt(variance(x) + 1e-5),
}


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_is_not_taken_for_one(name):
    assert not {"layer norm", "RMS norm"} & set(replaced(MISSES[name], X))
    assert_same(MISSES[name], X)


@pytest.mark.parametrize("columns", [8, 16, 64])
def test_an_epsilon_that_is_traced_is_not_guessed(columns):
    def function(x, epsilon):
        return centred(x) * lax.rsqrt(variance(x) + epsilon)

    assert_same(function, normal((16, columns)), np.float32(0.01))


def test_a_scale_for_each_row_is_not_the_norms():
    assert_same(lambda x, s: jax.nn.standardize(x) * s[None, :, None], X, SCALE)


def test_a_norm_down_the_rows_keeps_its_own_kernels():
    assert replaced(lambda x: jax.nn.standardize(x, 1), X) == ["norm statistics", "norm scaling"]


@pytest.mark.parametrize("columns", [8, 45, 1000])
def test_far_from_zero_it_matches_torch_in_float64(columns, instruction_set):
    x, scale, bias = normal((3, 50, columns), (columns,), (columns,))
    x[0, 0], x[1] = 7, x[1] + 30
    inputs = [torch.tensor(np.float64(a), requires_grad=True) for a in (x, scale, bias)]
    y = torch.nn.functional.layer_norm(inputs[0], [columns], *inputs[1:], 1e-6)
    (y * torch.arange(y.numel()).double().cos().reshape(y.shape)).sum().backward()
    expected = y.detach().numpy(), tuple(each.grad.numpy() for each in inputs)
    assert_close(jax.jit(with_gradients(accelerate(FOUND["Flax's"])))(x, scale, bias), expected)


def test_second_derivatives_vmap_and_two_devices():
    def measures(function, x):
        def penalty(*args):
            return jnp.square(jax.grad(lambda *a: jnp.sin(function(*a)).sum())(*args)).sum()

        mapped = jax.vmap(with_gradients(function), (None, 0, None))
        return jax.grad(penalty, (0, 1))(x, SCALE, BIAS), mapped(x, np.stack([SCALE, BIAS]), BIAS)

    x = jax.device_put(X, jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "n"), jax.P("n")))
    assert_close(
        *jax.jit(lambda x: [measures(accelerate(folded), x), measures(folded, x)])(x), 1e-4
    )
