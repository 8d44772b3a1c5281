"""Which norms hand relevance to their deviation.

Under `Epsilon`, a network of ReLUs is explained by gradient × input. So JAX's gradient is the
reference: as it is where the deviation counts, and with the deviation stopped where it does not.
"""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import layerkit
from layerkit.interop import from_torch
from layerkit.relevance import Composite, Epsilon
from tests.relevance.oracles import explained
from tests.support import assert_close, normal

X, KERNEL, SCALE, SHIFT, DENSE = normal((2, 4, 4, 6, 4), (3, 1, 1, 4, 4), (4,), (4,), (4, 4))
SPACE = (1, 2, 3)
RULES = Composite(conv=Epsilon(0), dense=Epsilon(0), stabilizer=0)


def conv(x):
    return layerkit.conv3d.conv3d(x, KERNEL, padding="SAME")


def by_hand(x, axes=SPACE, held=False):
    deviation = x.std(axes, keepdims=True) + 1e-3
    deviation = jax.lax.stop_gradient(deviation) if held else deviation
    scale, shift = (np.expand_dims(each, (0, *SPACE)) for each in (SCALE, SHIFT))
    return (x - x.mean(axes, keepdims=True)) / deviation * scale + shift


def with_weights(norm):
    norm.scale[...], norm.bias[...] = SCALE, SHIFT
    return norm


def in_equinox():
    norm = jax.vmap(eqx.nn.GroupNorm(4, 4))
    return lambda x: jnp.moveaxis(norm(jnp.moveaxis(x, -1, 1)), 1, -1)


def in_keras():
    os.environ["KERAS_BACKEND"] = "jax"
    norm = pytest.importorskip("keras").layers.GroupNormalization(groups=-1)
    norm.build(X.shape)
    norm.set_weights([SCALE, SHIFT])
    return norm


def gradient_times_input(model):
    return X * jax.jit(jax.grad(lambda x: model(x).sum()))(X)


def assert_explained_as(model, reference):
    assert_close(explained(model, X, rules=RULES).relevance, gradient_times_input(reference), 1e-3)


NORMS = {
    "layerkit": lambda: with_weights(layerkit.InstanceNorm(4, rngs=nnx.Rngs(0))),
    "flax": lambda: with_weights(nnx.InstanceNorm(4, rngs=nnx.Rngs(0))),
    "a_group_each": lambda: with_weights(nnx.GroupNorm(4, 4, rngs=nnx.Rngs(0))),
    "equinox": in_equinox,
    "keras": in_keras,
    "by_hand": lambda: by_hand,
}


@pytest.mark.parametrize("kind", NORMS)
def test_the_deviation_counts_however_the_norm_is_written(kind):
    norm = NORMS[kind]()

    def model(x):
        return nnx.relu(norm(conv(nnx.leaky_relu(norm(conv(x)))))).mean(SPACE) @ DENSE

    assert_explained_as(model, model)


@pytest.mark.parametrize("pool", [torch.nn.AdaptiveAvgPool3d(1), torch.nn.AvgPool3d((2, 2, 3))])
def test_the_deviation_counts_in_a_model_from_pytorch(pool):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.tensor(np.moveaxis(X, -1, 1), requires_grad=True)
    first = nn.Conv3d(4, 4, 3, padding=1, padding_mode="reflect"), nn.InstanceNorm3d(4), nn.PReLU(4)
    second = nn.MaxPool3d(2), nn.Conv3d(4, 4, 1), nn.GroupNorm(4, 4), nn.ReLU()
    source = nn.Sequential(*first, *second, pool, nn.Flatten(), nn.Linear(4, 2)).eval()
    source(x).sum().backward()
    result = explained(from_torch(source, x.detach()), x.detach().numpy(), rules=RULES)
    assert_close(result.relevance, (x * x.grad).detach().numpy(), 1e-3)


POOLED = {
    "in_steps": lambda h: h.mean(1).max(1).sum(1),
    "flattened": lambda h: h.reshape(2, -1, 4).mean(1),
    "one_window": lambda h: nnx.avg_pool(h, X.shape[1:4]),
    "after_layers": lambda h: nnx.relu(conv(nnx.max_pool(h, (2, 2, 2))) @ DENSE).mean(SPACE),
    "beside_a_skip": lambda h: jnp.concatenate([h, h + conv(h)], -1)[:, 1:].mean(SPACE),
}
NOT_POOLED = {
    "segmentation": conv,
    "also_returned": lambda h: h + h.mean(SPACE, keepdims=True),
    "some_axes": lambda h: h.mean((1, 2)),
    "dense": lambda h: h.reshape(2, -1) @ normal((X[0].size, 2)),
    "one_voxel": lambda h: h[:, 1, 2, 3],
    "crop": lambda h: h[:, :, :, :2].mean(SPACE),
    "mask": lambda h: (h * (X > 0)).sum(SPACE),
    "where": lambda h: jnp.where(X > 0, h, 0).sum(SPACE),
}


@pytest.mark.parametrize("head", [*POOLED, *NOT_POOLED])
def test_the_deviation_counts_only_before_a_pool_of_every_position(head):
    def model(x, held=False):
        return (POOLED | NOT_POOLED)[head](nnx.relu(by_hand(x, held=held)))

    assert_explained_as(model, lambda x: model(x, held=head in NOT_POOLED))


@pytest.mark.parametrize("axes", [(4,), (1, 2, 3, 4), (1, 2, 4)])
def test_a_deviation_over_channels_is_constant(axes):
    def model(x, held=False):
        return nnx.relu(by_hand(x, axes, held)).mean(SPACE)

    assert_explained_as(model, lambda x: model(x, held=True))


@pytest.mark.parametrize("kind", [nnx.GroupNorm, layerkit.GroupNorm])
def test_the_deviation_of_a_group_is_constant(kind):
    norm = kind(4, 2, rngs=nnx.Rngs(0))
    result = explained(lambda x: nnx.relu(norm(x)).mean(SPACE), X, rules=RULES)
    assert_close(result.relevance.sum(), result.start.sum(), 1e-3)


def test_the_deviation_is_constant_where_shifts_pass():
    rules = Composite(conv=Epsilon(), dense=Epsilon(), norm_shift="pass")
    result = explained(lambda x: nnx.relu(by_hand(x)).mean(SPACE), X, rules=rules)
    assert_close(result.relevance.sum(), result.start.sum(), 1e-3)


def test_a_constant_channel_gives_no_nan():
    x = X * np.float32([0, 1, 1, 1])
    result = explained(lambda x: nnx.relu(by_hand(x)).mean(SPACE), x, rules=RULES)
    assert not result.relevance[..., 0].any()
    expected = gradient_times_input(lambda x: nnx.relu(by_hand(x)).mean(SPACE))
    assert_close(result.relevance[..., 1:], expected[..., 1:], 1e-3)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_max_pool_in_a_half_type_is_a_layer_like_any_other(dtype):
    def model(x):
        return layerkit.MaxPool3D(2)(by_hand(x.astype(jnp.float32)).astype(dtype)).mean(SPACE)

    result = explained(model, X.astype(dtype), rules=RULES)
    assert {"deviation", "winner"} <= {layer.rule for layer in result.layers}
    rounded = X.astype(dtype).astype(np.float32)
    assert_close(result.relevance, rounded * jax.grad(lambda x: model(x).sum())(rounded), 0.02)
