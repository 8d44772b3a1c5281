"""A filter in time and a mix of electrodes, in a cheaper order, against the two as written."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from layerkit import accelerate, freeze
from tests.acceleration.compare import assert_same, fused, lowered
from tests.support import assert_close, normal

ELECTRODES, FILTERS = 12, 8
X, IN_TIME, SHIFT = normal((2, ELECTRODES, 20, 1), (1, 9, 1, FILTERS), (1, 1, 1, FILTERS))
EACH, ACROSS = normal((ELECTRODES, 1, 1, 2 * FILTERS), (ELECTRODES, 1, FILTERS, 3), seed=1)


def conv(x, kernel, padding="VALID", strides=(1, 1), **options):
    options |= {"feature_group_count": x.shape[-1] // kernel.shape[2]}
    return lax.conv_general_dilated(
        x, kernel / 4, strides, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
    )


def frozen(x, shift):
    return (x - shift / 2) * shift + shift**2


def block(x, in_time, mixing, shift):
    y = conv(frozen(conv(nn.relu(x), in_time, "SAME"), shift), mixing)
    return nn.elu(frozen(y + 1, mixing[:1, :1, :1]))


@pytest.mark.parametrize("mixing", [EACH, ACROSS], ids=["swapped", "merged"])
def test_the_filtered_volume_is_never_made(mixing):
    args = X, IN_TIME, mixing, SHIFT
    filtered = f"x{ELECTRODES}x20x{FILTERS}xf32"
    assert filtered in lowered(block, *args)
    assert filtered not in lowered(jax.grad(lambda *a: accelerate(block)(*a).sum(), 1), *args)
    assert_same(block, *args)
    assert_close(freeze(lambda x: block(x, *args[1:]))(X), block(*args))


def test_a_nan_reaches_the_outputs_that_read_it():
    x = X.copy()
    x[1, 3, 17] = np.nan
    ours, theirs = (jax.jit(f)(x, IN_TIME, EACH, SHIFT) for f in (accelerate(block), block))
    np.testing.assert_array_equal(np.isnan(ours), np.isnan(theirs))


LEFT = {
    "an activation between": lambda y: conv(nn.relu(y), ACROSS),
    "padding around the bias": lambda y: conv(y, ACROSS, "SAME"),
    "both along time": lambda y: conv(y, ACROSS.reshape(6, 2, FILTERS, 3)),
    "plain sums": lambda y: conv(y, ACROSS, precision="highest"),
    "a volume that is read again": lambda y: (conv(y, ACROSS), y.max()),
    "no saving": lambda y: conv(y, np.tile(ACROSS[:1], 16)),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_is_left_in_its_order(name):
    rows = fused(lambda x: LEFT[name](conv(x, IN_TIME, "SAME") + SHIFT), X)
    assert all(row.count("convolution") == 1 for row in rows)


@settings(max_examples=8)
@given(
    groups=st.sampled_from([1, 2, 24]),
    strides=st.tuples(st.integers(1, 2), st.integers(1, 3)),
    dilation=st.integers(1, 2),
    padding=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    has_bias=st.booleans(),
)
def test_any_geometry(groups, strides, dilation, padding, has_bias):
    shapes = (2, 21, 200, 1), (1, 41, 1, 24), (19, 1, 24 // groups, groups), (1, 1, 1, 24)
    x, in_time, mixing, bias = normal(*shapes)

    def function(x):
        y = conv(x, in_time, ((0, 0), padding), (1, strides[1]), rhs_dilation=(1, dilation))
        return conv(y + bias if has_bias else y, mixing, strides=(strides[0], 1))

    assert fused(function, x) == ["convolution + convolution"]
    assert_close(*jax.jit(lambda x: (accelerate(function)(x), function(x)))(x))
