"""The NNX and Linen modules against Flax's and PyTorch's, on the same parameters."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import layerkit
from layerkit import linen
from layerkit.conv3d import avg_pool3d, max_pool3d
from tests.conv3d.oracles import channels_first, channels_last
from tests.support import F, assert_close, normal, torch

X = normal((2, 5, 6, 7, 4))
WINDOW = (2, 3, 4)
MASK = normal((*WINDOW, 4, 6)) > 0
SHARED = [
    {},
    {"strides": (2, 2, 3), "use_bias": False},
    {"strides": (3, 4, 2), "padding": "VALID"},
    {"strides": (2, 1, 3), "kernel_dilation": (1, 2, 2)},
    {"mask": MASK},
    {"dtype": jnp.bfloat16},
    {"param_dtype": jnp.float16},
]
CASES = [
    *(("Conv3D", "Conv", options) for options in SHARED),
    ("Conv3D", "Conv", {"padding": "CIRCULAR", "kernel_dilation": 2}),
    ("Conv3D", "Conv", {"padding": "REFLECT", "strides": 2}),
    ("Conv3D", "Conv", {"padding": [1, (0, 2), 0], "feature_group_count": 2}),
    *(("ConvTranspose3D", "ConvTranspose", options) for options in SHARED),
    ("ConvTranspose3D", "ConvTranspose", {"strides": (3, 2, 2), "transpose_kernel": True}),
]


def assert_same_output(actual, expected):
    assert actual.dtype == expected.dtype
    assert_close(actual, expected, max(2e-5, 2 * float(jnp.finfo(actual.dtype).eps)))


@pytest.mark.parametrize(("ours", "theirs", "options"), CASES)
def test_convolutions_match_flax(ours, theirs, options):
    options = options | {"bias_init": nn.initializers.normal(1.0)}
    layer, flax_layer = (
        module(4, 6, WINDOW, **options, rngs=nnx.Rngs(0))
        for module in (getattr(layerkit, ours), getattr(nnx, theirs))
    )
    chex.assert_trees_all_equal(nnx.state(layer), nnx.state(flax_layer))
    assert_same_output(nnx.jit(lambda layer, x: layer(x))(layer, X), flax_layer(X))

    (y, variables), (expected, flax_variables) = (
        module(6, WINDOW, **options).init_with_output(jax.random.key(0), X)
        for module in (getattr(linen, ours), getattr(nn, theirs))
    )
    chex.assert_trees_all_equal(variables, flax_variables)
    assert_same_output(y, expected)


@pytest.mark.parametrize("transpose_kernel", [False, True])
@pytest.mark.parametrize(
    ("strides", "padding", "extra", "dilation", "groups"),
    [(2, 1, 1, 1, 1), ((1, 2, 3), (0, 1, 2), (0, 1, 2), 1, 2), (1, 0, 2, 3, 2)],
)
def test_numeric_transposed_padding_is_torchs(
    strides, padding, extra, dilation, groups, transpose_kernel, either_implementation
):
    layer = layerkit.ConvTranspose3D(
        4, 6, WINDOW, strides, padding=padding, output_padding=extra, kernel_dilation=dilation,
        feature_group_count=groups, transpose_kernel=transpose_kernel,
        implementation=either_implementation, rngs=nnx.Rngs(0),
    )  # fmt: skip
    kernel = torch.tensor(np.array(layer.kernel[...]))
    if not transpose_kernel:
        kernel = torch.cat([part.mT for part in kernel.flip(0, 1, 2).chunk(groups, -1)], -1)
    x = channels_first(torch.tensor(X)).requires_grad_()
    weight = kernel.permute(4, 3, 0, 1, 2)
    y = F.conv_transpose3d(x, weight, None, strides, padding, extra, groups, dilation)
    y.square().sum().backward()
    assert_close(layer(X), channels_last(y).detach().numpy())
    assert_close(jax.grad(lambda x: jnp.square(layer(x)).sum())(X), channels_last(x.grad).numpy())


def test_int_kernel_size_is_a_cube_and_arrays_are_settings():
    layer = layerkit.Conv3D(4, 6, np.int64(3), np.array([1, 2, 1]), rngs=nnx.Rngs(0))
    assert layer.kernel.shape == (3, 3, 3, 4, 6)
    assert jax.jit(lambda layer: layer(X))(layer).shape == (2, 5, 3, 7, 6)


def test_output_size_in_the_call():
    y, _ = linen.ConvTranspose3D(1, 3, 2).init_with_output(
        jax.random.key(0), X, output_size=(9, 12, 13)
    )
    layer = layerkit.ConvTranspose3D(4, 1, 3, 2, rngs=nnx.Rngs(0))
    assert y.shape == layer(X, output_size=(9, 12, 13)).shape == (2, 9, 12, 13, 1)


@pytest.mark.parametrize("module", [linen.Conv3D, linen.ConvTranspose3D])
def test_linen_names_channels_first_data(module):
    variables = module(6, 3).init(jax.random.key(0), X)
    with pytest.raises(ValueError, match=r"4 input channels but x has 7.*channels-last"):
        module(6, 3).apply(variables, np.moveaxis(X, -1, 1))


@pytest.mark.parametrize(
    ("name", "function", "options"),
    [
        ("MaxPool3D", max_pool3d, {"window_dilation": 2, "return_indices": True}),
        ("AvgPool3D", avg_pool3d, {"count_include_pad": False}),
    ],
)
def test_pools_pass_on_every_option(name, function, options):
    options = options | {"strides": (2, 2, 3), "padding": 1, "ceil_mode": True}
    expected = function(X, 3, **options)
    chex.assert_trees_all_equal(getattr(layerkit, name)(3, **options)(X), expected)
    chex.assert_trees_all_equal(getattr(linen, name)(3, **options).apply({}, X), expected)
