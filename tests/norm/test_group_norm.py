"""Group norm and its modules against PyTorch, Flax and NumPy."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import layerkit
from layerkit import linen
from layerkit.norm import group_norm
from layerkit.relevance import epsilon_plus, explain
from tests.conv3d.oracles import channels_first, channels_last, torch_output_and_gradients
from tests.support import F, assert_close, normal, output_and_gradients

X = 2 + 3 * normal((2, 3, 4, 5, 6))
RANDOM = {"scale_init": nn.initializers.normal(1.0), "bias_init": nn.initializers.normal(1.0)}
MODULES = [
    ("GroupNorm", {"num_groups": 2, **RANDOM}),
    ("GroupNorm", {"num_groups": None, "group_size": 2, "use_bias": False, "epsilon": 0.5}),
    ("InstanceNorm", RANDOM),
    ("InstanceNorm", {"use_scale": False, "use_bias": False}),
]


@settings(max_examples=8)
@given(
    batch=st.integers(1, 5),
    size=st.lists(st.integers(3, 13), min_size=1, max_size=3),
    groups=st.sampled_from([1, 2, 3, 8, 27]),
    group_size=st.sampled_from([1, 2, 5, 16]),
)
@example(batch=3000, size=[], groups=2, group_size=15)
@example(batch=3, size=[23, 21, 29], groups=3, group_size=4)
@example(batch=2, size=[11, 9, 13], groups=43, group_size=3)
def test_matches_torch(batch, size, groups, group_size, implementation):
    shape = (batch, *size, groups * group_size)
    *inputs, cotangent = normal(shape, shape[-1], shape[-1], shape)

    def theirs(x, scale, bias):
        return channels_last(F.group_norm(channels_first(x), groups, scale, bias, 1e-6))

    ours = functools.partial(group_norm, num_groups=groups, implementation=implementation)
    expected = torch_output_and_gradients(theirs, inputs, cotangent)
    assert_close(output_and_gradients(ours, inputs, cotangent), expected)


@pytest.mark.parametrize("groups", [1, 6])
def test_variance_beside_a_large_mean(groups, implementation):
    x = 3000 + normal((2, 40, 40, 40, 6))
    y = np.float64(group_norm(x, num_groups=groups, implementation=implementation))
    np.testing.assert_allclose(y.reshape(2, -1, groups, 6 // groups).var((1, 3)), 1, rtol=1e-3)


def test_nan_stays_in_its_sample_and_group(implementation):
    x = X.copy()
    x[1, 0, 0, 0, 3] = np.nan
    expected = np.array(group_norm(X, num_groups=3))
    expected[1, ..., 2:4] = np.nan
    assert_close(group_norm(x, num_groups=3, implementation=implementation), expected)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.int16])
def test_narrow_types(dtype, either_implementation):
    x = (400 + 100 * X).astype(dtype)
    y = group_norm(x, num_groups=2, implementation=either_implementation)
    assert y.dtype == (np.float32 if dtype is np.int16 else dtype)
    assert_close(y, group_norm(np.float32(x), num_groups=2), 1e-2)


def test_empty_batch(either_implementation):
    norm = functools.partial(group_norm, num_groups=2, implementation=either_implementation)
    y, (_, dscale) = output_and_gradients(norm, [X[:0], normal(6)], X[:0])
    assert y.shape == X[:0].shape
    np.testing.assert_array_equal(dscale, np.zeros(6))


@pytest.mark.parametrize(("name", "options"), MODULES)
def test_nnx_matches_flax(name, options):
    ours, theirs = (getattr(m, name)(6, **options, rngs=nnx.Rngs(0)) for m in (layerkit, nnx))
    chex.assert_trees_all_equal(nnx.state(ours), nnx.state(theirs))
    assert_close(ours(X), jax.jit(theirs)(X))


@pytest.mark.parametrize(("name", "options"), MODULES)
def test_linen_matches_flax(name, options):
    actual, expected = (
        jax.jit(getattr(module, name)(**options).init_with_output)(jax.random.key(0), X)
        for module in (linen, nn)
    )
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.parametrize("deviation", ["constant", "gradient"])
@pytest.mark.parametrize(("name", "options"), [MODULES[0], MODULES[2]])
def test_explained_as_flaxs_is(name, options, deviation, float64):
    def relevance(module):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Conv(6, 6, (1, 1, 3), rngs=rngs),
            getattr(module, name)(6, **options, rngs=rngs),
            nnx.relu,
            lambda x: x.mean((1, 2, 3)),
        )
        rules = epsilon_plus(deviation=deviation)
        return jax.jit(lambda x: explain(model, x, rules=rules).relevance)(np.float64(X))

    assert_close(relevance(layerkit), relevance(nnx), 1e-6)


def linen_call(module, x):
    return module.apply(module.init(jax.random.key(0), X), x)


RNGS = {"rngs": nnx.Rngs(0)}
CHANNELS_FIRST = np.moveaxis(X, -1, 1)
ERRORS = {
    r"num_groups is 4.*6 channels.*divisor": lambda: group_norm(X, num_groups=4),
    r"num_groups must be at least 1": lambda: group_norm(X, num_groups=0),
    r"\(N, \.\.\., C\), got shape \(6,\).*x\[None\]": lambda: group_norm(np.ones(6), num_groups=2),
    r"scale has shape \(2,\).*needs \(6,\)": lambda: group_norm(X, np.ones(2), num_groups=2),
    r"GroupNorm: num_groups is 32.*6 channels": lambda: layerkit.GroupNorm(6, **RNGS),
    r"group_size is 2.*None for the other": lambda: layerkit.GroupNorm(6, group_size=2, **RNGS),
    r"by itself.*x\[None\]": lambda: layerkit.InstanceNorm(6, **RNGS)(X[0, 0, 0]),
    r"InstanceNorm: num_features is 6 but x has 5.*channels-last": (
        lambda: layerkit.InstanceNorm(6, **RNGS)(CHANNELS_FIRST)
    ),
    r"GroupNorm: num_features is 6 but x has 5.*channels-last": (
        lambda: linen_call(linen.GroupNorm(2), CHANNELS_FIRST)
    ),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


@pytest.mark.parametrize(
    "norm",
    [
        functools.partial(group_norm, num_groups=6),
        layerkit.InstanceNorm(6, **RNGS),
        layerkit.GroupNorm(6, 6, **RNGS),
        functools.partial(linen_call, linen.InstanceNorm()),
        functools.partial(linen_call, linen.GroupNorm(6)),
    ],
)
def test_a_norm_over_one_value_warns(norm):
    with pytest.warns(UserWarning, match=r"\(2, 1, 1, 1, 6\).*one value.*erases its input"):
        assert not norm(X[:, :1, :1, :1]).any()


@pytest.mark.filterwarnings("error")
def test_one_voxel_in_a_group_of_several_channels_is_no_mistake():
    assert group_norm(X[:, :1, :1, :1], num_groups=2).all()


def test_a_large_constant_patch_gives_zeros(implementation):
    air = np.full((1, 60, 61, 62, 2), -1000.3, np.float32)
    assert not group_norm(air, num_groups=2, implementation=implementation).any()
