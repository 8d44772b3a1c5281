"""A NaN, an infinity or a huge number reaches just the sums that read it, by every method."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from layerkit import accelerate
from layerkit._core import native
from layerkit.conv3d import conv3d
from tests.conv3d.oracles import Conv, torch_output_and_gradients
from tests.conv3d.test_plans import FORCED, WINOGRAD, run_all_three
from tests.support import assert_close, normal, output_and_gradients


def assert_same(actual, expected, tolerance=2e-5):
    """Each NaN and infinity is in its place, and the other entries are close."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        pair = np.float64(ours), np.float64(theirs)
        np.testing.assert_array_equal(*(np.where(np.isfinite(each), 0, each) for each in pair))
        assert_close(*(np.where(np.isfinite(each), each, 0) for each in pair), tolerance)


def spoilt(conv):
    """Its arrays, with a NaN and both infinities in channels of their own."""
    (x, kernel, bias), dy = conv.arrays()
    for array in (x, dy):
        middle = tuple(size // 2 for size in array.shape[1:4])
        array[-1, *middle, 0] = np.inf
        array[-1, 0, 0, 0, 1] = np.nan
    # One in `dy` would meet the padding here, whose zeros an implementation may or may not read.
    x[0, -1, -1, -1, 2] = -np.inf
    return (x, kernel, bias), dy


@functools.cache
def torch_results(conv):
    return torch_output_and_gradients(conv.torch, *spoilt(conv))


@pytest.mark.parametrize("words", WINOGRAD)
def test_every_tile_keeps_nan_and_infinity_to_their_windows(words, instruction_set, monkeypatch):
    monkeypatch.setenv("LAYERKIT_DEBUG_FORCE_PLAN", words)
    conv = FORCED[words]
    y, (dx, dkernel, _) = torch_results(conv)
    assert_same(run_all_three(native.load(instruction_set), conv, spoilt(conv)), (y, dx, dkernel))


LAYERS = {
    "many samples in a block": Conv(7, (4, 4, 4), 32, 32),
    "stride 2": Conv(3, (9, 10, 11), 32, 32, strides=(2, 2, 2)),
    "uneven phases": Conv(2, (9, 10, 11), 3, 4, (5, 2, 3), (3, 3, 2), groups=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_keep_nan_and_infinity_to_their_windows(name, implementation):
    conv = LAYERS[name]
    ours = functools.partial(conv3d, **conv.options, implementation=implementation)
    assert_same(output_and_gradients(ours, *spoilt(conv)), torch_results(conv))


@pytest.mark.parametrize("huge", ["x", "kernel", "dy"])
def test_no_overflow_where_the_sums_are_finite(huge, instruction_set, monkeypatch):
    monkeypatch.setenv("LAYERKIT_DEBUG_FORCE_PLAN", "winograd tile=4x4 taps=3x3")
    conv = Conv(1, (4, 8, 8), 16, 16)
    (x, kernel, bias), dy = conv.arrays()
    arrays = {"x": x, "kernel": kernel, "dy": dy}
    x, kernel, dy = (
        np.sign(array) * np.float32(3e38 if name == huge else 1e-10)
        for name, array in arrays.items()
    )
    y, (dx, dkernel, _) = torch_output_and_gradients(conv.torch, (x, kernel, bias), dy)
    actual = run_all_three(native.load(instruction_set), conv, ((x, kernel, bias), dy))
    assert_close(actual, (y, dx, dkernel))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (jnp.bfloat16, 2e-2)])
def test_fused_ops_see_the_plain_sums(dtype, tolerance, instruction_set):
    """The last ReLU turns a sum of minus infinity into zero, and would leave a NaN."""

    def block(x, kernel, residual):
        layout = "NDHWC", "DHWIO", "NDHWC"
        y = jax.lax.conv_general_dilated(
            jax.nn.relu(x), kernel, (1, 1, 1), "SAME", None, None, layout
        )
        return jax.nn.relu(y + residual)

    volume = (3, 4, 12, 12, 32)
    arrays = normal(volume, (3, 3, 3, 32, 32), volume, dtype=dtype)
    arrays[0][1, 2, 5, 5, 0], arrays[0][2, 1, 7, 7, 3] = np.inf, -np.inf
    fast = jax.jit(accelerate(block)).lower(*arrays)
    assert re.search(r"has_residual = \w+<(i64: )?1>", fast.as_text())
    assert_same(fast.compile()(*arrays), block(*map(np.float32, arrays)), tolerance)
